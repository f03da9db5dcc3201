"""Fast ingest (ADR-50): storing any number of events in order, with flow control.

Events are taken from their source in chunks, and each chunk is one fast-ingest batch. So no batch
is open while the client waits for the source, which may take longer than a stream keeps one. Every
batch is in `fail` mode: it ends at a gap or a refusal, and what is stored is always a prefix.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing, suppress

from msgspec import DecodeError, Struct, json

from jetray.client.api import (
    Api,
    Cancellation,
    Denied,
    Interrupted,
    Msg,
    NoResponders,
    Replies,
    has_no_responders,
)
from jetray.client.errors import ClientError, IngestFailed, Unavailable
from jetray.client.events import EXPECTED_STREAM, Event, Ingested, checked_size
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ErrorBody

CHUNK_EVENTS = 20_000
CHUNK_BYTES = 8 << 20
CHUNK_WAIT_S = 0.1  # for more events from a slow source
ACK_EVERY = 500  # at most; the stream chooses
OUTSTANDING_ACKS = 4

_START, _APPEND, _END, _PING = 0, 1, 3, 4


class _Reply(Struct):
    """A flow ack, a gap, an error, or the ack that ends a batch."""

    type: str = ""
    stream: str = ""
    seq: int = 0
    msgs: int = 0
    count: int | None = None
    error: ErrorBody | None = None


async def ingest(api: Api, events: Iterable[Event] | AsyncIterable[Event]) -> Ingested:
    count = last_sequence = 0
    batch = _Batch(api, [])
    chunker = _Chunker(api.client.max_payload)
    chunks = chunker.of_async(events) if isinstance(events, AsyncIterable) else chunker.of(events)
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                batch = _Batch(api, chunk)
                await batch.send()
                count, last_sequence = count + len(chunk), batch.last_sequence or last_sequence
                batch = _Batch(api, [])
    except Exception as error:
        reason = str(error) if isinstance(error, ClientError) else repr(error)
        raise IngestFailed(reason, count + batch.stored, batch.uncertain) from error
    return Ingested(count, last_sequence)


class _Chunker:
    """Checks a source's events, and gathers them into chunks.

    If the source fails or gives a bad event, the events before that still make a last chunk.
    """

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._events: list[Event] = []
        self._size_bytes = 0

    async def of(self, source: Iterable[Event]) -> AsyncGenerator[list[Event], None]:
        due_s = time.monotonic() + CHUNK_WAIT_S
        try:
            for event in source:
                if self._add(event) or time.monotonic() > due_s:
                    yield self._take()
                    due_s = time.monotonic() + CHUNK_WAIT_S
        except Exception:
            if self._events:
                yield self._take()
            raise
        if self._events:
            yield self._take()

    async def of_async(self, source: AsyncIterable[Event]) -> AsyncGenerator[list[Event], None]:
        has_events, is_due, has_room = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def gather() -> None:
            try:
                async for event in source:
                    is_full = self._add(event)
                    has_events.set()
                    if is_full:
                        is_due.set()
                        has_room.clear()
                        await has_room.wait()
            finally:
                has_events.set()
                is_due.set()

        gathering = asyncio.create_task(gather())
        try:
            while self._events or not gathering.done():
                await has_events.wait()
                with suppress(TimeoutError):
                    async with asyncio.timeout(CHUNK_WAIT_S):
                        await is_due.wait()
                has_events.clear()
                is_due.clear()
                has_room.set()
                if self._events:
                    yield self._take()
            await gathering
        finally:
            gathering.cancel()
            await asyncio.gather(gathering, return_exceptions=True)

    def _add(self, event: Event) -> bool:
        """Add an event to the chunk, and return whether that is full."""
        self._size_bytes += checked_size(event, self._max_payload, with_id=True)
        self._events.append(event)
        return len(self._events) >= CHUNK_EVENTS or self._size_bytes >= CHUNK_BYTES

    def _take(self) -> list[Event]:
        events, self._events, self._size_bytes = self._events, [], 0
        return events


class _Batch:
    """One fast-ingest batch, and how far the stream has got with it."""

    def __init__(self, api: Api, events: list[Event]) -> None:
        self._api, self._events = api, events
        self._replies = Replies()
        self.stored = 0
        self.last_sequence = 0
        self._reset()

    @property
    def uncertain(self) -> int:
        """How many events after the stored ones may be stored too."""
        return 0 if self._has_ended else max(min(self._sent, self._most) - self.stored, 0)

    @property
    def _must_stop(self) -> bool:
        return self._is_over() or self._most < len(self._events) or self._failure is not None

    def _reset(self) -> None:
        self._sent = 0
        self._most = len(self._events)  # that can be stored, given the refusals so far
        self._ack_every = 0  # until the first ack
        self._has_ended = False  # with an ack that counts the stored events
        self._is_lost = False  # the stream does not know the batch
        self._failure: Exception | None = None

    async def send(self) -> None:
        """Send the events. A batch that the stream could not even start is started again."""
        api, tries = self._api, self._api.tries()
        while True:
            await api.connected(tries)
            try:
                async with api.inbox(self._on_reply, ".>") as inbox:
                    await self._run(f"{inbox}.{secrets.token_hex(8)}.{ACK_EVERY}.fail")
                return
            except Interrupted as reason:
                unstored = [event.subject for event in self._events[self.stored : self._most + 1]]
                api.check_stores(
                    (await api.info(api.tries())).config, unstored[: self.uncertain + 1]
                )
                if self.stored or self.uncertain:
                    raise Unavailable(str(reason)) from None
                await tries.pause(reason)
                self._reset()

    async def _run(self, prefix: str) -> None:
        api, events, earlier_error = self._api, self._events, self._api.client.last_error
        try:
            await self._start(prefix)
            while not self._must_stop and self._sent < len(events):
                with Cancellation():
                    for event in events[self._sent : self._sent + self._ack_every]:
                        self._sent += 1
                        reply, headers = f"{prefix}.{self._sent}.{_APPEND}.$FI", dict(event.headers)
                        await api.publish(event.subject, event.data, reply, headers or None)
                await asyncio.sleep(0)  # so that nats-py writes them while the next are prepared
                await self._wait(prefix, self._has_room, _PING)
        except asyncio.CancelledError:
            if api.client.is_connected and not api.client.pending_data_size:
                with suppress(Interrupted):  # or else the stream ends the batch when it is idle
                    await self._control(prefix, _END)
            raise
        if not self._is_over():
            await self._control(prefix, _END)
        await self._wait(prefix, self._is_over, _END)
        if self.stored < len(events):
            unstored = [event.subject for event in events[self.stored : self._sent]]
            gap = "the next event did not reach the stream"
            lost = "the stream no longer knows the batch, or its last ack was lost"
            failure = self._failure or api.denial(unstored, earlier_error)
            raise failure or Interrupted(gap if self._has_ended else lost)

    async def _start(self, prefix: str) -> None:
        """Send the first event, and wait to be told how often acks come."""
        api, first = self._api, self._events[0]
        self._sent, headers = 1, {**first.headers, EXPECTED_STREAM: api.stream}
        try:
            async with api.sending([first.subject]):
                await api.publish(first.subject, first.data, f"{prefix}.1.{_START}.$FI", headers)
                await self._wait(prefix, self._has_room, _PING)
        except Denied as denial:
            self._refused(1, denial)

    def _has_room(self) -> bool:
        in_flight = self._sent - self.stored
        return self._must_stop or in_flight <= (OUTSTANDING_ACKS - 1) * self._ack_every

    def _is_over(self) -> bool:
        return self._has_ended or self._is_lost or not self._most

    async def _wait(self, prefix: str, done: Callable[[], bool], operation: int) -> None:
        """Wait for replies. If none come, ask again: the stream then repeats an ack, or ends."""
        api, tries = self._api, self._api.tries()
        while not await self._replies.until(done, tries.wait_s):
            await tries.pause(api.no_reply(self._events[0].subject, tries))
            await api.connected(tries)
            await self._control(prefix, operation)

    async def _control(self, prefix: str, operation: int) -> None:
        """Send a message that is not stored: a ping, or the end."""
        number = self._sent + (operation == _END)
        await self._api.publish(self._events[0].subject, b"", f"{prefix}.{number}.{operation}.$FI")

    def _on_reply(self, message: Msg) -> None:
        self._replies.notify()
        _, number, operation, _ = message.subject.rsplit(b".", 3)
        is_event = int(operation) in (_START, _APPEND)
        if has_no_responders(message):
            if is_event:
                subject = self._events[int(number) - 1].subject
                self._refused(int(number), NoResponders(f"nothing answers on {subject!r}"))
            return
        try:
            reply = json.decode(message.data, type=_Reply)
        except DecodeError:
            return  # it is from another subscriber to the subject
        if reply.error and reply.error.err_code == errors.FAST_ID_UNKNOWN.err_code:
            if is_event:  # which may have gone to another stream
                self._refused(int(number), None)
            else:
                self._is_lost = True
        elif reply.error and reply.error.err_code == errors.OUTCOME_UNKNOWN.err_code:
            self._failure = self._failure or self._api.failure(reply.error)
        elif reply.error and is_event:
            self._refused(int(number), self._api.failure(reply.error))
        elif reply.type == "ack":
            self.stored, self._ack_every = max(self.stored, reply.seq), max(reply.msgs, 1)
        elif reply.count is not None and reply.stream == self._api.stream and not reply.error:
            self.stored, self.last_sequence, self._has_ended = reply.count, reply.seq, True

    def _refused(self, number: int, failure: Exception | None) -> None:
        """Note that an event was not stored, and so no later one. The earliest failure counts."""
        if number <= self._most:
            self._most, self._failure = number - 1, failure
