"""Reads a stream on another server through a pull consumer, for one source or mirror.

The source's cursor alone says where reading goes on. Whenever the consumer may be elsewhere, as
after a gap in its deliveries, it is created again, or reset if it is the durable one of a WorkQueue
or interest stream.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from msgspec import json
from msgspec.structs import astuple, replace
from nats.aio.msg import Msg

from jetray.gateway.remote.client import (
    REQUEST_TIMEOUT_S,
    RawClient,
    RemoteError,
    RemoteTimeout,
    api_request,
    header_of,
    subject_of,
)
from jetray.gateway.remote.consumer import delete_durable, open_consumer
from jetray.gateway.remote.start_cursor import find_start, with_time
from jetray.protocol.api import errors
from jetray.protocol.headers import status_of
from jetray.protocol.publish_headers import without_status
from jetray.protocol.subjects import matches
from jetray.wire import sources
from jetray.wire.batch import StoredBatch
from jetray.wire.sources import EndSource, SourceBatch, SourceCursor, SourceFetch

PULL_MESSAGES = 2048

_SECOND_NS = 10**9
_OVERHEAD_BYTES = 64 << 10  # what a pull counts for a message, beside its payload
_TIMED_OUT = b"Request Timeout"
_TOO_LARGE = b"Message Size Exceeds MaxBytes"
_ORDINARY_ENDS = (_TIMED_OUT, _TOO_LARGE, b"Batch Completed")
_REFUSALS = (b"Exceeded", b"Bad Request", b"Consumer is push based")


class ConsumerOutOfSync(Exception):
    """The remote consumer may not be at the source's cursor, and must be opened again."""


class RemoteReader:
    """Answers one source's fetches from a pull consumer on the other server."""

    def __init__(self, client: RawClient, stream: str) -> None:
        self.client = client
        self._stream = stream
        self._consumer = ""
        self._durable = False
        self._inbox = client.new_inbox()
        self._last: SourceBatch | None = None  # the last answer, which may be asked for again
        self._arrived: list[Msg] = []
        self._unacked: deque[tuple[int, str]] = deque()
        self._delivered = self._pending = 0  # as the remote consumer counts them
        self._pulls = self._outstanding = 0  # pulls sent, and messages that the open one may bring
        self._tail_seq = 0  # the origin's last, when the consumer was made
        self._pull_ends_s = 0.0
        self._pull_size = PULL_MESSAGES
        self._local_filters: list[bytes] = []  # applied here, if the consumer could not have them
        self._read_seq = self._read_ns = 0  # of the last new message delivered, wanted or not
        self._fault: Exception | None = None  # from a pull's status, for the next fetch to raise
        self._pull_timed_out = self._oversized = False
        self._ready = asyncio.Event()
        self._unsubscribe: Callable[[], Awaitable[None]] | None = None

    async def fetch(self, fetch: SourceFetch) -> SourceBatch:
        """Return the messages after the fetch's cursor, and ack those that the source committed."""
        last, cursor = self._last, fetch.cursor
        if last and cursor and _continues(cursor, last):
            start = cursor
            await self._ack(fetch.committed, start)
            taken = bisect_right(last.batch.seqs, cursor.seq)
            if taken < len(last.batch.seqs):
                rest = StoredBatch(*(column[taken:] for column in astuple(last.batch)))
                return replace(last, requested=cursor, start=start, batch=rest)
        else:
            start = await self._open(fetch)
            if not fetch.max_bytes:
                return SourceBatch(fetch.key, cursor, start, start.seq, self._pending, _empty())
        timeout_s = sources.SOURCE_WAIT_S if fetch.may_wait else sources.SOURCE_RETRY_S
        await self._pull()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._ready.wait()
        batch = await self._pop_batch(start.seq)
        upto = max(start.seq, self._read_seq)
        if not self._pending:
            upto = await self._skip_removed_tail(upto)
        await self._pull()
        self._last = SourceBatch(
            fetch.key, cursor, start, upto, self._pending, batch, self._read_ns
        )
        return self._last

    async def close(self) -> None:
        """Stop reading, and delete the remote consumer if it is ephemeral."""
        if self._unsubscribe is not None and self.client.is_connected:
            await self._unsubscribe()
            if not self._durable:
                subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._consumer}"
                await self.client.publish(subject, reply=self._inbox)
        self._unsubscribe = self._last = None

    async def remove_source(self, end: EndSource) -> bool:
        """Delete a removed source's consumer. Returns False if its replacement must exist first."""
        last = self._last
        if last and self._unacked:
            await self._ack(end.committed, last.start, confirmed=True)
        await self.close()
        if end.replaced:
            request = f"STREAM.INFO.{self._stream}"
            info = await api_request(self.client, request, absent=[errors.STREAM_NOT_FOUND])
            if info and info["config"]["retention"] == "interest":
                return False
        await delete_durable(self.client, self._stream, end.consumer.name)
        return True

    async def _open(self, fetch: SourceFetch) -> SourceCursor:
        """Open the remote consumer, and return the cursor after which it delivers."""
        await self.close()
        info = await self._stream_info()
        start = await find_start(self.client, fetch, info)
        self._pending = info["state"]["messages"]
        if not fetch.max_bytes:
            return start
        self._durable = info["config"]["retention"] != "limits"
        consumer = await open_consumer(self.client, info["config"], fetch, start.seq)
        self._consumer = consumer["name"]
        if fetch.cursor is None:
            start = replace(start, seq=max(start.seq, consumer["delivered"]["stream_seq"]))
        start = await with_time(self.client, start, info)
        if (await self._stream_info())["created"] != info["created"]:
            raise ConsumerOutOfSync  # the stream was recreated while the consumer was being opened
        self._delivered = consumer["delivered"]["consumer_seq"]
        self._pending = consumer["num_pending"]
        config = consumer["config"]
        self._pull_size = min(config.get("max_batch") or PULL_MESSAGES, PULL_MESSAGES)
        filtered = config.get("filter_subject") or config.get("filter_subjects")
        self._local_filters = [] if filtered else fetch.filters
        self._inbox, self._outstanding, self._fault = self.client.new_inbox(), 0, None
        self._tail_seq = 0 if fetch.filters else info["state"]["last_seq"]
        self._read_seq = self._read_ns = 0
        self._arrived.clear()
        self._unacked.clear()
        self._ready.clear()
        subscription = await self.client.subscribe(f"{self._inbox}.*", cb=self._on_message)
        self._unsubscribe = subscription.unsubscribe
        return start

    async def _stream_info(self) -> dict[str, Any]:
        """Return the stream's info, or raise if the stream has no leader.

        Without a leader, a replica that lags may answer, and seem to have lost messages.
        """
        info = await api_request(self.client, f"STREAM.INFO.{self._stream}")
        cluster = info.get("cluster", {})
        if cluster.get("replicas") and not cluster.get("leader"):
            raise RemoteError(f"stream {self._stream} has no leader")
        return info

    async def _pull(self) -> None:
        """Send a pull, unless one is open or messages are waiting to be fetched."""
        now_s = asyncio.get_running_loop().time()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._consumer}"
        if self._outstanding and now_s > self._pull_ends_s + REQUEST_TIMEOUT_S:
            raise RemoteTimeout(subject)
        if not self._outstanding and not self._arrived:
            if self._pull_timed_out:
                await self._check_delivery_count()
            pull = {"batch": 1, "expires": int(sources.SOURCE_WAIT_S * _SECOND_NS)}
            if not self._oversized:
                pull["batch"] = self._pull_size
                pull["max_bytes"] = self.client.max_payload + _OVERHEAD_BYTES
            self._pulls, self._outstanding, self._oversized = self._pulls + 1, pull["batch"], False
            self._pull_ends_s = now_s + sources.SOURCE_WAIT_S
            await self.client.publish(subject, json.encode(pull), f"{self._inbox}.{self._pulls}")

    async def _check_delivery_count(self) -> None:
        """Raise `ConsumerOutOfSync` if the consumer has delivered more than has arrived here.

        No gap shows when the last deliveries went elsewhere, as to an earlier leader's pull.
        """
        self._pull_timed_out = False
        info = await api_request(self.client, f"CONSUMER.INFO.{self._stream}.{self._consumer}")
        if info["delivered"]["consumer_seq"] != self._delivered:
            raise ConsumerOutOfSync

    async def _skip_removed_tail(self, after: int) -> int:
        """Return the origin's last sequence if all messages past `after` are gone, or `after`.

        No delivery shows that the last messages were removed, and a mirror must skip them too.
        """
        tail_seq, self._tail_seq = self._tail_seq, 0
        if tail_seq > after:
            request = f"STREAM.MSG.GET.{self._stream}"
            body = {"seq": after + 1, "next_by_subj": ">"}
            with suppress(RemoteTimeout):  # the login may not be allowed to ask
                if not await api_request(self.client, request, body, [errors.NO_MESSAGE_FOUND]):
                    return tail_seq
        return after

    async def _on_message(self, message: Msg) -> None:
        if message.reply:
            self._arrived.append(message)
            self._outstanding = max(self._outstanding - 1, 0)
            if not self._outstanding or message.reply.endswith(".0"):  # none is pending
                self._ready.set()
        elif message.subject == f"{self._inbox}.{self._pulls}":
            _, reason = status_of(header_of(message)) or (0, b"")
            if reason.startswith(_REFUSALS):
                self._fault = RemoteError(f"a pull was refused: {reason.decode(errors='replace')}")
            elif reason not in _ORDINARY_ENDS:
                self._fault = ConsumerOutOfSync()
            # A message that was stored under a higher `max_payload` fits no pull with a limit.
            self._oversized = reason == _TOO_LARGE and self._outstanding == self._pull_size
            self._outstanding, self._pull_timed_out = 0, reason == _TIMED_OUT
            self._ready.set()

    async def _pop_batch(self, after: int) -> StoredBatch:
        """Turn the messages that have arrived into a batch, leaving out those up to `after`."""
        arrived, self._arrived, batch = self._arrived, [], _empty()
        filters, unwanted = self._local_filters, []
        self._ready.clear()
        if self._fault:
            raise self._fault
        for message in arrived:
            tokens, subject = message.reply.split("."), subject_of(message)
            numbers = tokens[5:] if len(tokens) == 9 else tokens[7:11]  # an ack subject, v1 or v2
            seq, delivery, time_ns, self._pending = map(int, numbers)
            self._delivered += 1
            if delivery != self._delivered:
                raise ConsumerOutOfSync
            wanted = not filters or any(matches(text, subject) for text in filters)
            if self._durable and wanted:
                self._unacked.append((seq, message.reply))
            elif self._durable:
                unwanted.append(message.reply)
            if seq <= after:
                continue
            self._read_seq, self._read_ns = seq, time_ns
            after = seq
            if wanted:
                batch.seqs.append(seq)
                batch.times.append(time_ns)
                batch.subjects.append(subject)
                batch.headers.append(without_status(header_of(message)))
                batch.payloads.append(message.data)
        for reply in unwanted:  # only an interest origin's, since a WorkQueue always filters
            await self.client.publish(reply)
        return batch

    async def _ack(
        self, stored: SourceCursor | None, cursor: SourceCursor, confirmed: bool = False
    ) -> None:
        """Acknowledge what the source has committed. If `confirmed`, the last ack is awaited."""
        unacked = self._unacked
        while stored and stored.same_stream(cursor) and unacked and unacked[0][0] <= stored.seq:
            _, reply = unacked.popleft()
            if confirmed and not (unacked and unacked[0][0] <= stored.seq):
                await self.client.request(reply, timeout=REQUEST_TIMEOUT_S)
            else:
                await self.client.publish(reply)


def _continues(cursor: SourceCursor, last: SourceBatch) -> bool:
    """Whether the cursor lies within the last answer, so that the consumer can go on."""
    return cursor.same_stream(last.start) and last.start.seq <= cursor.seq <= last.upto


def _empty() -> StoredBatch:
    return StoredBatch([], [], [], [], [])
