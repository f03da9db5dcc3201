"""Runs the node whose spec is named on the command line, without Ray, until it is killed."""

import asyncio
import sys
from pathlib import Path

from jetray.actors.replica.syncer import best_syncer
from jetray.actors.spec import load_spec
from jetray.testing.nodes import TaskLauncher


async def main():
    TaskLauncher(load_spec(Path(sys.argv[1])), best_syncer(), failures=[]).boot()
    await asyncio.Future()


asyncio.run(main())
