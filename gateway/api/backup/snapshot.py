"""Sends one stream's backup to a subject, no faster than the subscriber answers."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from msgspec import convert, json

from jetray.backup.client.paging import all_names
from jetray.backup.format import limits
from jetray.backup.format.archive import (
    END_MARK,
    ArchivedConsumer,
    ArchivedStreamState,
    ArchiveHead,
    encode_head,
)
from jetray.gateway.api.backup.transfer import BackupTransfer
from jetray.gateway.api.context import ClientCall, Query, Unanswered
from jetray.gateway.api.leader_client import Fields, LeaderClient, map_concurrently, response_fields
from jetray.gateway.api.limits import RETRY_S
from jetray.protocol import headers
from jetray.protocol.api import backup_api, errors
from jetray.protocol.api.api_json import decode_request, format_time
from jetray.protocol.api.backup_api import SNAPSHOT_FAILED, SnapshotRequest
from jetray.protocol.api.errors import ApiError
from jetray.protocol.subjects import is_valid_literal

_FIRST_LOOK_S = 0.001


class SnapshotTransfer(BackupTransfer):
    kind = "snapshot"

    def __init__(self, leaders: LeaderClient, call: ClientCall, stream: str, id_: str) -> None:
        super().__init__(leaders, call, stream, id_)
        self._to = b""
        self._chunk_bytes = limits.CHUNK_BYTES
        self._buffer = bytearray()
        self._sent = 0
        self._unacked = 0
        self._window = 1
        self._ack = asyncio.Event()

    async def begin(self) -> Fields:
        call, leaders = self._call, self._leaders
        request = decode_request(call.body, SnapshotRequest)
        after = headers.lookup(call.header, backup_api.AFTER_SEQUENCE.encode()) or b"0"
        if not call.body.strip() or not after.isdigit() or len(after) > 19:
            raise errors.BAD_REQUEST()
        found = await leaders.meta(Query("STREAM.FIND", call.account, [self._stream]))
        self._group, self._to = found["group"], request.deliver_subject.encode()
        if not is_valid_literal(self._to):
            raise backup_api.SNAPSHOT_SUBJECT_INVALID()
        self._chunk_bytes = _clamp(
            request.chunk_size or limits.CHUNK_BYTES, limits.LARGEST_CHUNK_BYTES
        )
        window_bytes = _clamp(
            request.window_size or limits.WINDOW_BYTES, limits.LARGEST_WINDOW_BYTES
        )
        self._window = max(1, window_bytes // self._chunk_bytes)
        # Consumers go first, so that none is ahead of the messages.
        consumers = {} if request.no_consumers else await self._consumers()
        opened = response_fields(
            await leaders.group(self._group, self._query("BACKUP.OPEN", after))
        )
        head = ArchiveHead(convert(opened["state"], ArchivedStreamState), consumers)
        head.state.jetray_exact = True
        self._buffer += encode_head(head, time.time_ns())
        # Clients send this state back with a restore, where nats-server refuses unknown fields.
        shown = opened["state"].items()
        opened["state"] = {key: value for key, value in shown if not key.startswith("jetray_")}
        self._publish_advisory("CREATE", {"state": opened["state"]})
        return opened

    async def run(self) -> None:
        start = time.time_ns()
        status = headers.status(204)
        try:
            if await self._has_subscriber():
                await self._send_all()
                self._publish_advisory(
                    "COMPLETE", {"start": format_time(start), "end": format_time(time.time_ns())}
                )
            else:
                status = headers.status(408, b"No Interest")
        except TimeoutError:
            status = headers.status(408, b"No Flow Response")
        except ApiError as error:
            status = headers.status(500, error.body.description.encode())
        self._context.publish(self._call.account, self._to, b"", status)
        await self._context.try_request(
            self._group, self._query("BACKUP.CLOSE"), limits.SUBSCRIBER_TIMEOUT_S
        )

    def on_ack(self) -> None:
        self._unacked = max(0, self._unacked - 1)
        self._ack.set()

    async def _consumers(self) -> dict[str, ArchivedConsumer]:
        leaders, account = self._leaders, self._call.account

        async def page_at(offset: int) -> Fields:
            body = json.encode({"offset": offset})
            query = Query("CONSUMER.NAMES", account, [self._stream], body)
            return response_fields(await leaders.group(self._group, query))

        names = await all_names(page_at, "consumers")

        async def saved(name: str) -> ArchivedConsumer | None:
            try:
                query = Query("CONSUMER.BACKUP", account, [self._stream, name])
                return json.decode(
                    json.encode(response_fields(await leaders.consumer(query))),
                    type=ArchivedConsumer,
                )
            except ApiError as error:
                if error.body.err_code == errors.CONSUMER_NOT_FOUND.err_code:
                    return None
                raise SNAPSHOT_FAILED(f"consumer {name}: {error}") from None

        try:
            states = await map_concurrently(saved, names)
        except* ApiError as failures:
            raise failures.exceptions[0] from None
        return {name: state for name, state in zip(names, states, strict=True) if state}

    async def _has_subscriber(self) -> bool:
        """Clients subscribe only once they have the response, so a filter may be an onlooker's."""
        end_s, pause_s = time.monotonic() + limits.SUBSCRIBER_TIMEOUT_S, _FIRST_LOOK_S
        while not self._context.has_subscriber(self._call.account, self._to):
            if time.monotonic() > end_s:
                return self._context.has_subscriber(self._call.account, self._to, wildcards=True)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_S)
        return True

    async def _send_all(self) -> None:
        """Reads are answered in the order they were sent, and any that fails ends it."""
        flag, query = backup_api.MORE_AND_BUSY, self._query("BACKUP.READ")
        reads: deque[asyncio.Future[bytes | None]] = deque()
        try:
            while flag != backup_api.NO_MORE:
                start_s = time.monotonic()
                while len(reads) < (limits.READS_IN_FLIGHT if flag == backup_api.MORE else 1):
                    reads.append(self._context.request(self._group, query, limits.CLIENT_TIMEOUT_S))
                body = await _read(reads.popleft())
                flag = body[:1]
                self._buffer += END_MARK if flag == backup_api.NO_MORE else memoryview(body)[1:]
                if flag == backup_api.MORE_AND_BUSY:
                    rest_s = limits.BUSY_PAUSE_FACTOR * (time.monotonic() - start_s)
                    await asyncio.sleep(min(rest_s, RETRY_S))
                while len(self._buffer) >= self._chunk_bytes:
                    await self._send_chunk()
        finally:
            for read in reads:
                if not read.cancel() and not read.cancelled():
                    read.exception()  # or it would be logged
        if self._buffer:
            self._context.publish(self._call.account, self._to, bytes(self._buffer))

    async def _send_chunk(self) -> None:
        while self._unacked >= self._window:
            self._ack.clear()
            await asyncio.wait_for(self._ack.wait(), limits.CLIENT_TIMEOUT_S)
        self._sent += 1
        self._unacked += 1
        reply = f"$JS.SNAPSHOT.ACK.{self._stream}.{self._id}.{self._chunk_bytes}.{self._sent}"
        chunk = bytes(self._buffer[: self._chunk_bytes])
        del self._buffer[: self._chunk_bytes]
        self._context.publish(self._call.account, self._to, chunk, reply=reply.encode())

    def _query(self, action: str, body: bytes = b"") -> Query:
        return Query(action, self._call.account, [self._id], body)


async def _read(sent: asyncio.Future[bytes | None]) -> bytes:
    body = None
    with suppress(Unanswered):
        body = await sent
    if body is None:
        raise SNAPSHOT_FAILED("the stream's leader has changed")
    if body.startswith(b"{"):
        response_fields(body)
    return body


def _clamp(size_bytes: int, most_bytes: int) -> int:
    return min(max(size_bytes, limits.SMALLEST_BYTES), most_bytes)
