"""Starts a cluster's deployed pools with it, and stops them before it.

A cluster that has never had a pool imports nothing for them.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from jetray.actors.data_dir.bootstrap import POOLS_FOLDER
from jetray.terminal import plain


def resume(data: Path, report: Callable[[str], None]) -> None:
    """Start the pools of a data directory, on the Ray that this process has joined."""
    if not (data / POOLS_FOLDER).is_dir():
        return
    from jetray.workers.pools.deployed.directory import PoolDirectory

    for pool in PoolDirectory.all_in(data / POOLS_FOLDER):
        try:
            pool.clear("suspend")
            if pool.is_deployed:
                from jetray.workers.pools.deployed import controller_actor

                controller_actor.start(pool)
                report(f"Resuming the pool {pool.name}")
        except Exception as error:  # no pool may keep the cluster from serving
            report(plain(f"The pool {pool.name} cannot be resumed: {error}"))


async def suspend(data: Path, report: Callable[[str], None], give_up: asyncio.Event) -> None:
    """Stop the pools until the next `resume`, and wait a little for their work in hand."""
    if not (data / POOLS_FOLDER).is_dir():
        return
    from jetray.workers.pools.deployed.directory import PoolDirectory
    from jetray.workers.pools.limits import STEP_S, SUSPEND_S

    pools = PoolDirectory.all_in(data / POOLS_FOLDER)
    deadline_s = time.monotonic() + SUSPEND_S
    while running := [pool for pool in pools if pool.is_locked("controller")]:
        try:
            for pool in running:
                pool.request("suspend")
        except OSError:  # the disk is full
            give_up.set()
        if give_up.is_set() or time.monotonic() > deadline_s:
            names = ", ".join(pool.name for pool in running)
            return report(f"Not waiting for {names}; unfinished messages will be delivered again.")
        await asyncio.sleep(STEP_S)
