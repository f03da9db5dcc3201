"""Joins someone else's Ray as a driver, and asks jetray's supervisor there for its state."""

import logging
import os
import socket
import time
from contextlib import chdir
from typing import Any

import psutil
import ray
from msgspec import msgpack
from ray.exceptions import ActorDiedError, RayError

from jetray.actors.existing_ray import supervisor_actor
from jetray.actors.existing_ray.encryption import KeyPair
from jetray.actors.existing_ray.limits import CONNECT_WAIT_S, REPORT_TIMEOUT_S
from jetray.actors.existing_ray.supervisor import Report
from jetray.actors.existing_ray.supervisor_actor import Goal
from jetray.actors.hosts.limits import POLL_S, PROBE_TIMEOUT_S
from jetray.actors.ray.ray_actors import NAMESPACE

_WHERE_TO_RUN = "Run the command on a machine of the Ray cluster, or through `ray job submit`"


class DeployError(OSError):
    """jetray cannot be deployed, reached or undeployed. The message is for the operator."""


def connect(address: str, wait_s: float = CONNECT_WAIT_S) -> None:
    """Join the Ray at `HOST:PORT`, or with `auto` the one that runs on this machine."""
    if address != "auto":
        await_head(address, wait_s)
    try:
        # Ray has workers look for modules in the driver's directory, which may hold a checkout.
        with chdir(os.sep):
            ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        why = str(error).strip().partition("\n")[0] or type(error).__name__
        if not any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"])):
            why = f"{why.rstrip('.')}. No raylet runs here. {_WHERE_TO_RUN}"
        raise DeployError(f"cannot join the Ray at {address}: {why}") from None


def await_head(address: str, wait_s: float) -> None:
    """Fail unless the head listens. Ray itself would try for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise DeployError(
            f"Ray's address must be `auto` or its head's HOST:PORT, not {address}. {_WHERE_TO_RUN}"
        )
    deadline_s = time.monotonic() + wait_s
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), PROBE_TIMEOUT_S).close()
            return
        except OSError as error:
            if time.monotonic() > deadline_s:
                why = error.strerror or str(error)
                raise DeployError(f"no Ray answers at {address}: {why}") from None
        time.sleep(POLL_S)


def find_supervisor() -> Any:
    """Return the supervisor's actor handle, or None if there is none."""
    try:
        return ray.get_actor(supervisor_actor.NAME, NAMESPACE)
    except ValueError:
        return None


def fetch_goal(supervisor: Any) -> Goal | None:
    """Return what the supervisor was asked for, or None if it does not answer."""
    answer = _result(supervisor.goal.remote())
    return None if answer is None else msgpack.decode(answer, type=Goal)


def fetch_report(supervisor: Any) -> Report | None:
    """Return how far the supervisor has got, or None if it does not answer."""
    keys = KeyPair()
    answer = _result(supervisor.report.remote(keys.public))
    return None if answer is None else msgpack.decode(keys.decode(answer)[0], type=Report)


def _result(call: Any) -> bytes | None:
    try:
        answer: bytes = ray.get(call, timeout=REPORT_TIMEOUT_S)
    except ActorDiedError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise DeployError(f"jetray's supervisor has ended: {cause}") from None
    except RayError:  # it is starting, or moving to another host
        return None
    return answer
