"""Sends one stream's backup to a subject, no faster than the subscriber acks its chunks.

The consumers' states are read before the messages are pinned, so no consumer in a backup is ahead
of its messages. Groups with state have their own rule, and their records follow the messages.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from functools import partial

from msgspec import convert, json

from jetray.backup.client.paging import all_names
from jetray.backup.format import archive, limits
from jetray.backup.format.archive import ArchivedConsumer
from jetray.consumer.api.calls import ConsumerCalls
from jetray.gateway.api.backup.group_snapshots import GroupSnapshots, from_each_consumer
from jetray.gateway.api.backup.transfer import BackupTransfer
from jetray.gateway.api.context import ApiContext, ClientCall
from jetray.gateway.api.limits import RETRY_S
from jetray.gateway.api.replica_client import Query, Sent, raise_if_error, response_or_none
from jetray.gateway.auth.api_permissions import call_violations
from jetray.gateway.auth.authorizer import violation_text
from jetray.meta.catalog.queries import CatalogQueries
from jetray.protocol import headers
from jetray.protocol.api import backup_api, errors
from jetray.protocol.api.api_json import decode_request, format_time
from jetray.protocol.api.backup_api import SNAPSHOT_FAILED, SnapshotRequest
from jetray.protocol.api.consumer_api import ConsumerPageRequest
from jetray.protocol.api.errors import ApiError
from jetray.protocol.subjects import is_valid_literal
from jetray.stream.api.backup import BackupHandler
from jetray.stream.consumers.requests import RegistryRequests
from jetray.wire.api_bodies import AssetLocation
from jetray.wire.api_call import ApiCall, Fields
from jetray.wire.api_effects import Effects

_FIRST_POLL_S = 0.001


class SnapshotTransfer(BackupTransfer):
    """Collects the consumers' states, and then relays the messages that the leader has pinned."""

    kind = "snapshot"

    def __init__(self, api: ApiContext, call: ClientCall, id_: str) -> None:
        super().__init__(api, call, id_)
        self._to = b""
        self._chunk_bytes = limits.CHUNK_BYTES
        self._buffer = bytearray()
        self._sent_chunks = self._unacked_chunks = 0
        self._window_chunks = 1
        self._acked = asyncio.Event()
        self._groups = GroupSnapshots(api, self._account, self._stream, id_)

    async def begin(self) -> Fields:
        call, leaders = self._call, self._api.leaders
        request = decode_request(call.body, SnapshotRequest)
        after = headers.lookup(call.header, backup_api.AFTER_SEQUENCE.encode()) or b"0"
        if not call.body.strip() or not after.isdigit() or len(after) > 19:
            raise errors.BAD_REQUEST()
        found = await leaders.meta(
            Query(CatalogQueries.find, call.account, call.names), AssetLocation
        )
        self._raft_group, self._to = found.raft_group, request.deliver_subject.encode()
        if not is_valid_literal(self._to):
            raise backup_api.SNAPSHOT_SUBJECT_INVALID()
        chunk_bytes = _clamp(request.chunk_size, limits.CHUNK_BYTES, limits.LARGEST_CHUNK_BYTES)
        window_bytes = _clamp(request.window_size, limits.WINDOW_BYTES, limits.LARGEST_WINDOW_BYTES)
        self._chunk_bytes, self._window_chunks = chunk_bytes, max(1, window_bytes // chunk_bytes)
        # Consumers go first, so that none is ahead of the messages.
        consumers = {} if request.no_consumers else await self._consumers()
        try:
            senders = await self._groups.prepare(consumers)
            query = Query(BackupHandler.open_snapshot, self._account, [self._id, *senders], after)
            opened = await leaders.raft_group(self._raft_group, query, Fields)
            positions = opened["state"].pop("jetray_output_positions", {})
            consumers = await self._groups.open(consumers, positions)
            self._check_targets(consumers)
        except ApiError:
            await self._close()
            raise
        head = archive.ArchiveHead(convert(opened["state"], archive.ArchivedStreamState), consumers)
        head.state.jetray_exact = True
        self._buffer += archive.encode_head(head, time.time_ns())
        # Clients send this state back with a restore, where nats-server refuses unknown fields.
        shown = opened["state"].items()
        opened["state"] = {key: value for key, value in shown if not key.startswith("jetray_")}
        self._send_advisory("create", state=opened["state"])
        return opened

    async def run(self) -> None:
        start, status = format_time(time.time_ns()), headers.status(204)
        try:
            if await self._wait_for_subscriber():
                await self._send_all()
                self._send_advisory("complete", start=start, end=format_time(time.time_ns()))
            else:
                status = headers.status(408, b"No Interest")
        except TimeoutError:
            status = headers.status(408, b"No Flow Response")
        except ApiError as error:
            status = headers.status(500, error.body.description.encode())
        self._api.publish(self._account, self._to, b"", status)
        await self._close()

    def on_message(self, message: ClientCall) -> None:
        self._unacked_chunks = max(0, self._unacked_chunks - 1)
        self._acked.set()

    def _check_targets(self, consumers: dict[str, ArchivedConsumer]) -> None:
        """Refuse a user who would see waiting outputs for a stream that it may not read."""
        rules, find = self._call.permissions, partial(self._api.leaders.claim_of, self._account)
        for name, consumer in consumers.items():
            if rules and (keyed := consumer.state.jetray_keyed):
                effects = Effects(reads=[each for each, count in keyed.outputs.items() if count])
                for found in call_violations(rules, effects, find):
                    raise SNAPSHOT_FAILED(f"consumer {name}'s outputs: {violation_text(*found)}")

    async def _close(self) -> None:
        close, timeout_s = self._query(BackupHandler.close_snapshot), limits.SUBSCRIBER_TIMEOUT_S
        closed = self._api.replicas.request(self._raft_group, close, timeout_s)
        await self._groups.close()
        await response_or_none(closed)

    async def _consumers(self) -> dict[str, ArchivedConsumer]:
        leaders, account = self._api.leaders, self._account

        async def page_at(offset: int) -> Fields:
            body = json.encode(ConsumerPageRequest(offset))
            query = Query(RegistryRequests.names, account, [self._stream], body)
            return await leaders.raft_group(self._raft_group, query, Fields)

        def state_of(name: str) -> Awaitable[ArchivedConsumer]:
            query = Query(ConsumerCalls.backup, account, [self._stream, name])
            return leaders.consumer(query, ArchivedConsumer)

        return await from_each_consumer(state_of, await all_names(page_at, "consumers"))

    async def _wait_for_subscriber(self) -> bool:
        """Wait for a literal subscription, which clients make only once they have the response.

        A wildcard may be another client's, so it counts only when the time is up.
        """
        end_s, pause_s = time.monotonic() + limits.SUBSCRIBER_TIMEOUT_S, _FIRST_POLL_S
        while not self._api.has_subscriber(self._account, self._to):
            if time.monotonic() > end_s:
                return self._api.has_subscriber(self._account, self._to, wildcards=True)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_S)
        return True

    async def _send_all(self) -> None:
        await self._send_messages()
        async for blocks in self._groups.blocks():
            await self._send(blocks)
        await self._send(archive.END_MARK)
        if self._buffer:
            self._api.publish(self._account, self._to, bytes(self._buffer))

    async def _send_messages(self) -> None:
        """Relay the messages. Reads are answered in order, and a failed one ends the snapshot."""
        flag, query = backup_api.MORE_AND_BUSY, self._query(BackupHandler.read_snapshot)
        replicas, reads = self._api.replicas, deque[Sent]()
        try:
            while flag != backup_api.NO_MORE:
                start_s = time.monotonic()
                while len(reads) < (limits.READS_IN_FLIGHT if flag == backup_api.MORE else 1):
                    reads.append(replicas.request(self._raft_group, query, limits.CLIENT_TIMEOUT_S))
                if (body := await response_or_none(reads.popleft())) is None:
                    raise SNAPSHOT_FAILED("the stream's leader has changed")
                raise_if_error(body)
                flag = body[:1]
                if flag == backup_api.MORE_AND_BUSY:
                    pause_s = limits.BUSY_PAUSE_FACTOR * (time.monotonic() - start_s)
                    await asyncio.sleep(min(pause_s, RETRY_S))
                await self._send(memoryview(body)[1:])
        finally:
            for read in reads:
                if not read.cancel() and not read.cancelled():
                    read.exception()  # or it would be logged

    async def _send(self, data: bytes | memoryview) -> None:
        """Add to the archive, and send the chunks that are then full."""
        self._buffer += data
        await self._groups.renew_if_due()
        while len(self._buffer) >= self._chunk_bytes:
            await self._send_chunk()
            await self._groups.renew_if_due()

    async def _send_chunk(self) -> None:
        while self._unacked_chunks >= self._window_chunks:
            self._acked.clear()
            await asyncio.wait_for(self._acked.wait(), limits.CLIENT_TIMEOUT_S)
        self._sent_chunks += 1
        self._unacked_chunks += 1
        size = self._chunk_bytes
        reply = f"$JS.SNAPSHOT.ACK.{self._stream}.{self._id}.{size}.{self._sent_chunks}".encode()
        chunk = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._api.publish(self._account, self._to, chunk, reply=reply)

    def _query(self, step: ApiCall) -> Query:
        return Query(step, self._account, [self._id])


def _clamp(size_bytes: int, default_bytes: int, most_bytes: int) -> int:
    return min(max(size_bytes or default_bytes, limits.SMALLEST_BYTES), most_bytes)
