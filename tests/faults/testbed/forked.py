"""One node without Ray: `python -m tests.faults.testbed.forked SPEC [BUG]`.

Its actors are the real ones, each in its own process, but are forked from this one. So a host
reboots in a second, and many more faults fit in a run.
"""

import asyncio
import logging
import os
import select
import sys
import time
from pathlib import Path

import uvloop

from jetray.actors import actor, logs
from jetray.actors.limits import RESTART_PAUSE_S
from jetray.actors.node import node
from jetray.actors.replica.syncer import best_syncer
from jetray.actors.spec import ActorSpec, load_spec
from tests.faults.testbed.planted import BUGS

_log = logging.getLogger("jetray.forked")
_LAUNCH_BYTES = 64


class Launcher:
    """Asks the parent process, through a pipe, to fork an actor."""

    def __init__(self, pipe):
        self._pipe = pipe

    def launch(self, spec):
        os.write(self._pipe, f"{spec.id} {spec.node_id}".ljust(_LAUNCH_BYTES).encode())

    def has_idle_core(self):
        return True


def die(error):
    _log.error("the actor has failed", exc_info=error)
    os._exit(1)


def fork(spec, kind, run):
    if pid := os.fork():
        return pid

    def on_kind_changed(kind):
        formatter.set_actor(kind)
        Path("/proc/self/comm").write_text(f"jetray.{kind}")

    try:
        formatter = logs.start(Path(spec.data_dir), spec.config.log, spec.name, kind)
        on_kind_changed(kind)
        uvloop.run(run(on_kind_changed))
    except BaseException as error:
        die(error)
    os._exit(0)


async def run_actor(spec, on_kind_changed):
    process = actor.Actor(spec, best_syncer(), on_kind_changed, die)
    await process.run()


async def run_node(spec, launcher):
    if not await node.run_node(spec, launcher):
        await asyncio.Event().wait()


def main(path, bug=None):
    if bug:
        BUGS[bug].planted().start()
    spec = load_spec(Path(path))
    launches, pipe = os.pipe()
    while True:
        node_pid = fork(spec, "node", lambda _: run_node(spec, Launcher(pipe)))
        while os.waitpid(-1, os.WNOHANG)[0] != node_pid:
            if select.select([launches], [], [], 0.2)[0]:
                own = ActorSpec(*os.read(launches, _LAUNCH_BYTES).decode().split(), spec)
                fork(
                    spec, "spare", lambda on_kind_changed, own=own: run_actor(own, on_kind_changed)
                )
        time.sleep(RESTART_PAUSE_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
