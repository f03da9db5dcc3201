"""The Ray actor that runs the supervisor. Ray restarts it on any labelled host.

Ray keeps an actor's arguments for its restarts, so they hold no secret.
"""

import asyncio
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from msgspec import DecodeError, Struct, msgpack

from jetray.actors import logs
from jetray.actors.existing_ray import host_tasks
from jetray.actors.existing_ray.encryption import KeyPair
from jetray.actors.existing_ray.labelled_hosts import LabelledHosts, Placement
from jetray.actors.existing_ray.supervisor import LabelledSupervisor, Report
from jetray.actors.hosts.host_calls import HostError
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.hosts.limits import POLL_S
from jetray.actors.hosts.supervisor import REPROBE_S
from jetray.actors.ray.ray_actors import NAMESPACE
from jetray.files import make_private_directory

NAME = "supervisor"

_log = logging.getLogger(__name__)


class Goal(Struct, frozen=True):
    """What one run of `jetray deploy` asks for."""

    placement: Placement
    nodes: int  # how many hosts there must be before a cluster is founded
    revision: int  # of the settings, which are on the hosts' disks


class JetraySupervisor:
    """Runs a `LabelledSupervisor` in a thread, and answers the commands' calls meanwhile."""

    def __init__(self, goal: bytes) -> None:
        self._goal = msgpack.decode(goal, type=Goal)
        self._starting = Report()
        self._supervisor: LabelledSupervisor | None = None
        logs.to_stderr(NAME)  # which Ray keeps as the actor's log
        threading.Thread(target=self._run, daemon=True).start()

    def goal(self) -> bytes:
        return msgpack.encode(self._goal)

    def report(self, key: bytes) -> bytes:
        """Return the `Report`, encrypted to a public key."""
        report = self._supervisor.report if self._supervisor else self._starting
        return KeyPair().encode(msgpack.encode(report), key)

    def _run(self) -> None:
        try:
            hosts = LabelledHosts(self._goal.placement)
            while not (settings := self._find_settings(hosts)):
                self._starting = Report(["no labelled host has the settings; run `jetray deploy`"])
                _log.error("%s", *self._starting.problems)
                time.sleep(REPROBE_S)
            directory = HostDir(_empty_directory(host_tasks.supervisor_directory()))
            self._supervisor = LabelledSupervisor(directory, settings, self._goal.nodes, hosts)
            asyncio.run(self._supervisor.run())
        except Exception:
            _log.exception("the supervisor has failed")
            time.sleep(POLL_S)
        os._exit(1)

    def _find_settings(self, hosts: LabelledHosts) -> bytes | None:
        """Return the settings from this host, or from another if this one's are not the goal's."""
        with suppress(OSError):
            if self._is_current(own := host_tasks.read_settings()):
                return own
        for node in hosts.nodes():
            with suppress(HostError):
                if self._is_current(found := hosts.run_on_host(node.id, host_tasks.read_settings)):
                    return found
        return None

    def _is_current(self, settings: bytes) -> bool:
        try:
            return (
                msgpack.decode(settings, type=host_tasks.Settings).revision == self._goal.revision
            )
        except (DecodeError, UnicodeDecodeError):
            return False


def _empty_directory(path: Path) -> Path:
    make_private_directory(path)
    for file in path.iterdir():
        file.unlink()
    return path


def start(goal: Goal) -> None:
    """Start the supervisor. It outlives this process, and takes none of Ray's resources."""
    placement = goal.placement
    actor: Any = ray.remote(num_cpus=0, max_restarts=-1)(JetraySupervisor)
    actor.options(
        name=NAME,
        namespace=NAMESPACE,
        lifetime="detached",
        label_selector={placement.key: placement.value},
        runtime_env=placement.runtime_env(),
    ).remote(msgpack.encode(goal))
