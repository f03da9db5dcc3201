"""Runs the node whose spec is named on the command line, without Ray, until it is killed."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

from jetray.actors.replica.syncer import best_syncer
from jetray.actors.spec import load_spec
from tests.cluster import Machine


async def main():
    Machine(SimpleNamespace(syncer=best_syncer(), failures=[]), load_spec(Path(sys.argv[1]))).boot()
    await asyncio.Future()


asyncio.run(main())
