"""Creates and deletes the streams and consumers of a run.

Each stream's metadata names the run that made it. No stream without that mark is ever changed.
"""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import nats.errors
from nats.js.errors import APIError

from jetray.client import OutcomeUnknown, Unavailable
from jetray.login import CannotConnect
from loadtest.retrying import STREAM_NOT_FOUND
from loadtest.scenarios.settings import CannotRun, Settings

if TYPE_CHECKING:  # tests import this module's names, and must not import Locust
    from jetray.locust import Connection

EVENTS = "LOCUST_EVENTS"
JOBS = "LOCUST_JOBS"
KEYED = "LOCUST_KEYED"
WORKERS = "workers"
ECHO = "locust.echo"
MARK = "loadtest.run"

ATTEMPT_S = 2
RETRY_PAUSE_S = 0.05
GIVE_UP_S = 60
ACK_WAIT_S = 5
# A consumer whose process has died is removed after this long.
INACTIVE_S = 3600
UNAVAILABLE = 503
# What an outage raises. `OSError` includes timeouts and lost connections.
OUTAGE = nats.errors.Error, OSError, CannotConnect, OutcomeUnknown, Unavailable

T = TypeVar("T")


def retry(attempt: Callable[[], T]) -> T:
    """Repeat `attempt` until it succeeds, for `GIVE_UP_S` at most."""
    deadline = time.monotonic() + GIVE_UP_S
    while True:
        try:
            return attempt()
        except OUTAGE as error:
            if time.monotonic() > deadline or "permissions violation" in str(error):
                raise
            time.sleep(RETRY_PAUSE_S)


def api(connection: "Connection", subject: str, body: object = None) -> Any:
    """Make an API request through any outage. Returns None if its stream does not exist."""

    def attempt() -> Any:
        data = b"" if body is None else json.dumps(body).encode()
        answer = json.loads(connection.request(f"$JS.API.{subject}", data).data)
        if (error := answer.get("error")) is None:
            return answer
        if error.get("err_code") == STREAM_NOT_FOUND:
            return None
        if error["code"] == UNAVAILABLE:
            raise APIError(error["code"], error.get("description"))
        raise CannotRun(f"{subject}: {error.get('description')}")

    return retry(attempt)


def create(connection: "Connection", settings: Settings, run: str) -> None:
    """Replace the streams of any earlier run. Raises `CannotRun` if another is in the way."""
    configs: dict[str, dict[str, Any]] = {
        EVENTS: {"subjects": settings.patterns or ["locust.events.>"], "allow_atomic": True},
        JOBS: {"subjects": ["locust.jobs.>"], "retention": "workqueue"},
        KEYED: {"subjects": ["locust.keyed.>"], "retention": "workqueue"},
    }
    makers = {name: _maker(connection, name) for name in configs}
    for name, maker in makers.items():
        if maker == "":
            raise CannotRun(
                f"the stream {name} is not marked as a load test's, so it is left alone."
                f" If you do not need it: nats stream rm {name}"
            )
    for subject in ECHO, *(each for config in configs.values() for each in config["subjects"]):
        for name in api(connection, "STREAM.NAMES", {"subject": subject})["streams"] or ():
            if name not in configs:
                raise CannotRun(
                    f"the stream {name} takes messages on {subject}, and a load test publishes"
                    " only to streams of its own. Use other subjects, or another account."
                )
    common = {"storage": "file", "num_replicas": settings.replicas, "metadata": {MARK: run}}
    for name in filter(makers.get, configs):
        api(connection, f"STREAM.DELETE.{name}")
    try:
        for name, config in configs.items():
            api(connection, f"STREAM.CREATE.{name}", {"name": name} | common | config)
    except CannotRun:
        delete(connection, run)
        raise


def delete(connection: "Connection", run: str) -> None:
    """Delete the streams that this run made."""
    for name in EVENTS, JOBS, KEYED:
        if _maker(connection, name) == run:
            api(connection, f"STREAM.DELETE.{name}")


def _maker(connection: "Connection", name: str) -> str | None:
    """Return the run that made a stream, "" if no run did, or None if there is no such stream."""
    info = api(connection, f"STREAM.INFO.{name}")
    return info and str((info["config"].get("metadata") or {}).get(MARK, ""))


def create_consumer(connection: "Connection", stream: str, name: str, subjects: str = "") -> None:
    config = {
        "durable_name": name,
        "filter_subject": subjects,
        "ack_policy": "explicit",
        "ack_wait": ACK_WAIT_S * 10**9,
        "inactive_threshold": INACTIVE_S * 10**9,
        "max_ack_pending": -1,
        "max_waiting": 100_000,
        "metadata": {"jetray.group.key": "subject"} if stream == KEYED else {},
    }
    api(connection, f"CONSUMER.CREATE.{stream}.{name}", {"stream_name": stream, "config": config})


def wait_until_acked(connection: "Connection", stream: str, consumer: str) -> None:
    """Wait until a consumer has nothing left to deliver or to be acked."""
    while info := api(connection, f"CONSUMER.INFO.{stream}.{consumer}"):
        if not info["num_pending"] and not info["num_ack_pending"]:
            return
        time.sleep(RETRY_PAUSE_S)
