"""`Stream`, which checks each call's arguments and passes it on."""

import math
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from typing import Literal

from nats.aio.client import Client

from jetray.client import groups, ingesting, reading
from jetray.client.api import Api, Config, check_name
from jetray.client.appending import Append, Expected, is_own_id
from jetray.client.errors import Refused
from jetray.client.events import (
    Appended,
    Event,
    Ingested,
    StoredEvent,
    check_filter,
    check_header,
    checked_size,
)
from jetray.protocol import subjects

ID_BYTES = 256


class Stream:
    """One existing stream, used through a nats-py connection that the caller owns.

    It holds nothing that needs closing, and any number of tasks may share it. A call goes on
    through reconnects and elections for up to `timeout_s`. A read or an ingest has that long
    for each step.
    """

    def __init__(self, client: Client, name: str, *, timeout_s: float = 30.0) -> None:
        check_name(name, "stream")
        if not 0 < timeout_s < math.inf:
            raise ValueError(f"timeout_s must be over 0, not {timeout_s}")
        self.name = name
        self._api = Api(client, name, timeout_s)
        self._config: Config | None = None  # as last seen

    async def append(
        self,
        events: Iterable[Event],
        *,
        aggregate: str | None = None,
        expected_version: int | None = None,
        id: str | None = None,
    ) -> Appended:
        """Store events atomically, and at most once. The stream needs `allow_atomic`.

        `aggregate` is a subject or a wildcard that all the events match, and by default their one
        subject. With `expected_version`, they are stored only if that is the sequence of the
        aggregate's last message, or 0 and it has none. Otherwise this raises `Conflict`.

        Calls with the same `id` are one append. Pass one if you may repeat the call yourself, as
        after a cancellation or a crash. Only `OutcomeUnknown` leaves open whether it was stored.
        """
        batch = list(events)
        if not batch:
            raise ValueError("an append needs at least one event")
        expected = _expected(batch, aggregate, expected_version, self._api.client.max_payload)
        if id is not None:
            check_header("id", id)
            if not 0 < len(id.encode()) <= ID_BYTES:
                raise ValueError(f"an id must have 1 to {ID_BYTES} bytes")
        if (expected or id) and not is_own_id(id or ""):
            await self._require_guard(batch, expected)
        return await Append(self._api, batch, expected, id).run()

    def read(self, subject: str = ">", *, after: int = 0) -> AsyncGenerator[StoredEvent, None]:
        """Iterate over the messages that match a subject or a wildcard, after a sequence.

        The read has every write that was acknowledged before its first step, and no later one.
        """
        check_filter(subject)
        _check_sequence("after", after)
        return reading.read(self._api, subject, after)

    async def version(self, aggregate: str) -> int:
        """Return the sequence of the last message that matches a subject or a wildcard, or 0."""
        check_filter(aggregate)
        return await reading.version(self._api, aggregate, self._api.tries())

    async def ingest(self, events: Iterable[Event] | AsyncIterable[Event]) -> Ingested:
        """Store any number of events in order, but not atomically. It needs `allow_batched`.

        Any failure, the source's too, raises `IngestFailed`, which says how many are stored.
        """
        return await ingesting.ingest(self._api, events)

    async def create_group(
        self,
        name: str,
        *,
        key: str,
        filters: Sequence[str] = (),
        state: bool = False,
        dead_letter: str | None = None,
        on_dead: Literal["continue", "hold"] | None = None,
        max_deliver: int | None = None,
        ack_wait_s: float = 30.0,
        max_leases: int = 1000,
    ) -> groups.Group:
        """Create a message group, unless it exists with these settings. It needs jetray.

        `key` is `subject`, `header:NAME` or `tokens:N,M`. The settings and their defaults are those
        of `jetray group create`.
        """
        settings = groups.Settings(
            key=key,
            filters=filters,
            state=state,
            dead_letter=dead_letter,
            on_dead=on_dead,
            max_deliver=max_deliver,
            ack_wait_s=ack_wait_s,
            max_leases=max_leases,
        )
        return await groups.create(self._api, name, settings)

    def group(self, name: str) -> groups.Group:
        """Return a handle for an existing group. This makes no request."""
        return groups.Group(self._api, name)

    async def _require_guard(self, events: list[Event], expected: Expected | None) -> None:
        """Refuse an append whose expected version, or else whose id, the stream would ignore."""
        if self._config is None or _why_unguarded(self._config, events, expected):
            self._config = (await self._api.info(self._api.tries())).config
            if reason := _why_unguarded(self._config, events, expected):
                raise Refused(f"stream {self.name} {reason}")


def _why_unguarded(config: Config, events: list[Event], expected: Expected | None) -> str:
    if expected is None and not config.duplicate_window:
        return (
            "has a duplicate_window of 0, so it would store a repeated id again:"
            " set one, or pass expected_version"
        )
    if expected and (transform := config.subject_transform):
        for event in events:
            if subjects.matches((transform.src or ">").encode(), event.subject.encode()):
                return (
                    f"has a subject_transform for {event.subject!r}, so expected_version would not"
                    " see the stored events: remove the transform, or use another subject"
                )
    return ""


def _expected(
    events: list[Event], aggregate: str | None, version: int | None, max_payload: int
) -> Expected | None:
    """Check an append's events against its aggregate, and return what it expects."""
    if aggregate is not None:
        check_filter(aggregate)
    for event in events:
        checked_size(event, max_payload)
    if version is None:
        if aggregate is not None:
            raise ValueError("aggregate needs an expected_version, which is 0 for a new one")
        return None
    _check_sequence("expected_version", version)
    aggregate = aggregate or events[0].subject
    checked_size(events[0], max_payload - len(encoded := aggregate.encode()))
    for event in events:
        if not subjects.matches(encoded, event.subject.encode()):
            raise ValueError(
                f"{event.subject!r} is not in the aggregate {aggregate!r}:"
                " pass a wildcard that matches every event as aggregate"
            )
    return Expected(aggregate, version)


def _check_sequence(name: str, sequence: int) -> None:
    if not isinstance(sequence, int) or isinstance(sequence, bool):
        raise TypeError(f"{name} must be int, not {type(sequence).__name__}")
    if not 0 <= sequence < 2**62:
        raise ValueError(f"{name} must be a sequence or 0, not {sequence}")
