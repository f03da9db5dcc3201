"""Keeps the last seconds of a distributed run in its report.

A master that quits waits half a second for each worker's last report, which the worker sends only
once its users have stopped. A fetch that is waiting takes longer, and up to three seconds of that
worker's requests would be lost. So the master first has the users stop, and waits for that.
"""

import logging
import time
from typing import Any

import gevent
from locust.env import Environment
from locust.runners import STATE_MISSING, MasterRunner, WorkerRunner

# How long the master waits beyond `--stop-timeout`.
GRACE_S = 10
_POLL_S = 0.02
_STOP, _STOPPED = "jetray_stop_users", "jetray_users_stopped"

log = logging.getLogger("jetray.locust")


def install(environment: Environment, **_: object) -> None:
    if isinstance(environment.runner, WorkerRunner):
        _install_on_worker(environment.runner)
    elif isinstance(environment.runner, MasterRunner):
        _install_on_master(environment.runner)


def _install_on_worker(runner: WorkerRunner) -> None:
    def stop_users(**_: object) -> None:
        runner.stop()
        runner.send_message(_STOPPED)

    runner.register_message(_STOP, stop_users, concurrent=True)


def _install_on_master(runner: MasterRunner) -> None:
    stopped: set[str] = set()

    def on_stopped(msg: Any, **_: object) -> None:
        stopped.add(msg.node_id)

    def running() -> list[str]:
        workers = (each for each in runner.clients.values() if each.state != STATE_MISSING)
        return [each.id for each in workers if each.user_count and each.id not in stopped]

    def wait_for_users(environment: Environment, **_: object) -> None:
        stopped.clear()
        for worker in running():
            runner.send_message(_STOP, client_id=worker)
        deadline_s = time.monotonic() + (environment.stop_timeout or 0) + GRACE_S
        while running():
            if time.monotonic() > deadline_s:
                log.warning("Some users have not stopped, so the report may lack the last requests")
                return
            gevent.sleep(_POLL_S)

    runner.register_message(_STOPPED, on_stopped)
    runner.environment.events.test_stop.add_listener(wait_for_users)
