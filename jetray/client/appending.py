"""Appending events as one atomic batch (ADR-50), which is stored at most once.

The batch's last event has the append's id as its `Nats-Msg-Id`. From the moment that a commit may
have reached the stream unanswered, the append is *in doubt*. Then three rules hold:

- It is committed again only while the stream would recognize it, by its id or its expected version.
- Such a commit follows the ack of the staged events. A stream abandons an idle batch, so a commit
  that is held up in a buffer or on the network cannot take effect much later.
- Any failure is `OutcomeUnknown`, unless the stream shows what happened.
"""

import math
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import DecodeError, Struct, json

from jetray.client import reading
from jetray.client.api import (
    Api,
    Cancellation,
    Config,
    Denied,
    Interrupted,
    Msg,
    NoResponders,
    NotTaken,
    Replies,
    has_code,
    has_no_responders,
)
from jetray.client.errors import ClientError, Conflict, OutcomeUnknown, Refused
from jetray.client.events import EXPECTED_STREAM, MESSAGE_ID, Appended, Event
from jetray.protocol import subjects
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ErrorBody

BATCH_IDLE_S = 10.0  # after which both servers abandon an open batch, by default

_BATCH_ID, _BATCH_SEQUENCE, _COMMIT = "Nats-Batch-Id", "Nats-Batch-Sequence", "Nats-Batch-Commit"
_EXPECTED_VERSION = "Nats-Expected-Last-Subject-Sequence"
_EXPECTED_OF = "Nats-Expected-Last-Subject-Sequence-Subject"
_OWN_ID = re.compile(r"jetray-(\d{13})-[0-9a-f]{24}")  # with the milliseconds at which it was made
_WRONG_VERSION = errors.WRONG_LAST_SEQUENCE, errors.WRONG_LAST_SEQUENCE_IN_BATCH


class Expected(Struct, frozen=True):
    """The version at which an aggregate must be."""

    aggregate: str
    version: int


class _Ack(Struct):
    stream: str
    seq: int
    duplicate: bool = False


class _Reply(Struct):
    stream: str = ""
    error: ErrorBody | None = None


def is_own_id(id: str) -> bool:
    """Whether the client made this id, so that it shows when its first try began."""
    return _OWN_ID.fullmatch(id) is not None


class Append:
    """One call of `Stream.append`, through all its tries."""

    def __init__(
        self, api: Api, events: Sequence[Event], expected: Expected | None, id: str | None
    ) -> None:
        self._api, self._events, self._expected = api, events, expected
        self._subjects = [event.subject for event in events]
        self._tries = api.tries()
        self._id_is_given = id is not None
        self._id = id or f"jetray-{time.time_ns() // 10**6:013}-{secrets.token_hex(12)}"
        # When the first unanswered commit was sent, by the wall clock and the monotonic one. The
        # first may be set back, and the second stops while the machine sleeps.
        self._doubt_since: tuple[float, float] | None = None
        if own := _OWN_ID.fullmatch(id or ""):
            self._doubt_since = int(own[1]) / 1000, time.monotonic()

    async def run(self) -> Appended:
        try:
            appended = await self._try_until_answered()
            other = await self._other_aggregate(appended)
        except Conflict:
            raise
        except ClientError as error:
            if self._doubt_since is None:
                raise
            raise OutcomeUnknown(str(error), self._id) from error
        if other:
            raise Refused(
                f"the id {self._id!r} belongs to an append to {other!r}, in another aggregate:"
                " an id must be unique in the stream",
                errors.ATOMIC_DUPLICATE.err_code,
            )
        return appended

    async def _other_aggregate(self, appended: Appended) -> str:
        """Return the subject of the event that has the id, if it is outside the aggregate."""
        if appended.duplicate and self._id_is_given and self._expected:
            event = await reading.next_event(self._api, ">", appended.version - 1, self._tries)
            if event and event.sequence == appended.version:
                aggregate = self._expected.aggregate.encode()
                return "" if subjects.matches(aggregate, event.subject.encode()) else event.subject
        return ""

    async def _try_until_answered(self) -> Appended:
        api, stepwise = self._api, False
        while True:
            await api.connected(self._tries)
            try:
                try:
                    if self._doubt_since:
                        return await self._try_in_doubt()
                    return await (self._send_stepwise(math.inf) if stepwise else self._send())
                except Denied:
                    raise
                except Refused as refusal:
                    if not has_code(refusal, errors.ATOMIC_INCOMPLETE):
                        return await self._settle(refusal)
                    stepwise = True  # which shows whether an event was refused, and why
                    raise Interrupted(str(refusal)) from None
            except Interrupted as reason:
                if isinstance(reason, NoResponders):
                    api.check_stores((await api.info(self._tries)).config, self._subjects)
                await self._tries.pause(reason)

    async def _try_in_doubt(self) -> Appended:
        try:
            config = (await self._api.info(self._tries)).config
        except Refused as refusal:
            raise ClientError(str(refusal)) from None
        memory_s = self._memory_s(config)
        if self._doubt_s() + BATCH_IDLE_S < memory_s and not config.no_ack:
            return await self._send_stepwise(memory_s)
        self._api.check_stores(config, self._subjects)
        if version := await self._find():
            return Appended(version, duplicate=True)
        raise ClientError(
            f"no ack came, and the duplicate_window of stream {self._api.stream},"
            f" {config.duplicate_window / 1e9:g} s, is too short to send them again safely"
        )

    async def _send(self) -> Appended:
        """Send the whole batch at once, and wait only for the commit's reply."""
        *earlier, (last, headers) = self._batch()
        with Cancellation():
            for event, own in earlier:
                await self._api.publish(event.subject, event.data, headers=own)
        return await self._commit(last.subject, last.data, headers | {_COMMIT: "1"})

    async def _send_stepwise(self, memory_s: float) -> Appended:
        """Have every event staged and answered, and commit them if there is still time."""
        api, batch, replies = self._api, self._batch(), Replies()
        answers: dict[int, Msg] = {}

        def on_reply(reply: Msg) -> None:
            place = int(reply.subject.rpartition(b".")[2])
            if self._is_answer(reply) or not (reply.data or place in answers):
                answers[place] = reply
                replies.notify()

        async with api.inbox(on_reply, ".*") as inbox, api.sending(self._subjects):
            with Cancellation():
                for place, (event, headers) in enumerate(batch):
                    await api.publish(event.subject, event.data, f"{inbox}.{place}", headers)
            await replies.until(lambda: len(answers) == len(batch), self._tries.wait_s)
        for place, subject in enumerate(self._subjects):
            if place not in answers:
                raise api.no_reply(subject, self._tries)
            if has_no_responders(answers[place]):
                raise NoResponders(f"nothing answers on {subject!r}")
            if answers[place].data:
                api.decode(answers[place].data, _Ack)
        if self._doubt_s() + BATCH_IDLE_S >= memory_s:
            raise Interrupted("the events were staged too late")
        end = {_BATCH_ID: batch[0][1][_BATCH_ID], _BATCH_SEQUENCE: str(len(batch) + 1)}
        return await self._commit(self._subjects[-1], b"", end | {_COMMIT: "eob"})

    def _batch(self) -> list[tuple[Event, dict[str, str]]]:
        """Give each event its headers. Each try has a batch id of its own, so no two can mix."""
        batch_id = secrets.token_hex(8)
        batch = [
            (event, {**event.headers, _BATCH_ID: batch_id, _BATCH_SEQUENCE: str(number)})
            for number, event in enumerate(self._events, 1)
        ]
        batch[0][1][EXPECTED_STREAM] = self._api.stream
        if self._expected:
            batch[0][1][_EXPECTED_VERSION] = str(self._expected.version)
            batch[0][1][_EXPECTED_OF] = self._expected.aggregate
        batch[-1][1][MESSAGE_ID] = self._id
        return batch

    async def _commit(self, subject: str, data: bytes, headers: dict[str, str]) -> Appended:
        before = self._doubt_since
        self._doubt_since = before or (time.time(), time.monotonic())
        try:
            if before:
                reply = await self._request(subject, data, headers)
            else:  # this needs no subscription, but gives the first reply, whoever sent it
                reply = await self._api.request(subject, data, self._tries, headers)
            ack = self._api.decode(reply, _Ack)
        except (Refused, NotTaken):
            self._doubt_since = before
            raise
        return Appended(ack.seq, ack.duplicate)

    async def _request(self, subject: str, data: bytes, headers: dict[str, str]) -> bytes:
        """Publish a message, and return the stream's reply, though other subscribers reply too."""
        api, replies = self._api, Replies()
        answers: list[Msg] = []

        def on_reply(reply: Msg) -> None:
            if self._is_answer(reply):
                answers.append(reply)
                replies.notify()

        async with api.inbox(on_reply) as inbox, api.sending([subject]):
            await api.publish(subject, data, inbox, headers)
            if not await replies.until(lambda: bool(answers), self._tries.wait_s):
                raise api.no_reply(subject, self._tries)
        if has_no_responders(answers[0]):
            raise NoResponders(f"nothing answers on {subject!r}")
        return answers[0].data

    def _is_answer(self, reply: Msg) -> bool:
        """Whether a reply is an ack or an error of the server's."""
        try:
            answer = json.decode(reply.data, type=_Reply)
        except DecodeError:
            return has_no_responders(reply)
        return answer.stream == self._api.stream or answer.error is not None

    async def _settle(self, refusal: Refused) -> Appended:
        """Learn whether a refusal only means that the events are stored already, or raise it.

        nats-server refuses a repeated batch for its version or for its id, and never acks it.
        """
        repeated = has_code(refusal, errors.ATOMIC_DUPLICATE)
        stale = has_code(refusal, *_WRONG_VERSION)
        may_be_stored = repeated or self._doubt_since or (stale and self._id_is_given)
        if repeated:  # at an unknown time, so they must not be sent again
            self._doubt_since = -math.inf, -math.inf
        actual = await self._actual_version(refusal) if stale else None
        if may_be_stored and (version := await self._find()):
            return Appended(version, duplicate=True)
        if not self._expected or actual is None:
            raise refusal
        if self._doubt_since:
            config = (await self._api.info(self._tries)).config
            was_purged = actual < self._expected.version
            memory_s = config.duplicate_window / 1e9 if was_purged else self._memory_s(config)
            if self._doubt_s() >= memory_s:
                raise ClientError("the aggregate has moved on, and may have lost them since")
        raise Conflict(self._expected.aggregate, self._expected.version, actual)

    async def _actual_version(self, refusal: Refused) -> int:
        """Return the version that is not the expected one.

        A replicated stream of nats-server names none while another write is in flight, and that
        write may yet fail.
        """
        assert self._expected is not None
        if named := re.search(r"wrong last sequence: (\d+)$", str(refusal)):
            return int(named[1])
        actual = await reading.version(self._api, self._expected.aggregate, self._tries)
        if actual == self._expected.version:
            raise Interrupted("another write to the aggregate is in flight")
        return actual

    async def _find(self) -> int:
        """Return the sequence of the last event if the stream shows that it was stored, or 0."""
        return await self._find_by_id() or await self._find_after_version()

    async def _find_by_id(self) -> int:
        """Publish the id with an invalid header. A stream acks a duplicate, and refuses all else.

        Of the headers that can be invalid, only this one is checked after the id by jetray, one
        nats-server and a cluster of them, and before any of them records the id.
        """
        api = self._api
        headers = {MESSAGE_ID: self._id, EXPECTED_STREAM: api.stream, "Nats-Rollup": "none"}
        reply = await self._request(self._subjects[-1], b"", headers)
        with suppress(Refused):
            return api.decode(reply, _Ack).seq
        return 0

    async def _find_after_version(self) -> int:
        """Look where the batch would be: it is the first thing after the expected version."""
        if self._expected is None:
            return 0
        api, aggregate, tries = self._api, self._expected.aggregate, self._tries
        event = await reading.next_event(api, aggregate, self._expected.version, tries)
        if event and len(self._events) > 1:
            before_last = event.sequence + len(self._events) - 2
            event = await reading.next_event(api, aggregate, before_last, tries)
        return event.sequence if event and event.headers.get(MESSAGE_ID) == self._id else 0

    def _doubt_s(self) -> float:
        if self._doubt_since is None:
            return 0.0
        wall_s, monotonic_s = self._doubt_since
        return max(time.time() - wall_s, time.monotonic() - monotonic_s)

    def _memory_s(self, config: Config) -> float:
        """Return for how long after storing this append the stream would refuse to store it again.

        An expected version does that for as long as the stream keeps the events.
        """
        window_s = config.duplicate_window / 1e9
        may_remove = (
            config.retention != "limits"
            or max(config.max_msgs, config.max_bytes, config.max_msgs_per_subject) > 0
            or config.allow_rollup_hdrs
            or config.subject_transform is not None
        )
        if self._expected is None or may_remove:
            return window_s
        return max(window_s, config.max_age / 1e9 or math.inf)
