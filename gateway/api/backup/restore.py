"""Receives one backup from a client, into a stream that nobody sees until all of it is there.

A restore is committed only after the stream's leader has confirmed every message. Each step may
safely be acted on twice, so one whose outcome is unknown is sent again.

Groups with state are created once the messages are in, and must confirm all their records too.
"""

import asyncio
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from math import inf
from operator import add

from msgspec import json, msgpack
from msgspec.structs import astuple, replace

from jetray.backup.format import limits
from jetray.backup.format.archive import ArchiveHead, ArchiveReader
from jetray.backup.format.compression import BadBackup
from jetray.backup.format.group_records import GroupRecords
from jetray.backup.restore.acked import AckedMessages
from jetray.backup.restore.consumers import restored_consumers
from jetray.consumer.api.state_restore import StateRestore
from jetray.consumer.state.records import output_header, value_header_bytes
from jetray.gateway.api.backup.transfer import BackupTransfer
from jetray.gateway.api.calls.streams import without_paging
from jetray.gateway.api.context import ApiContext, ClientCall
from jetray.gateway.api.leader_client import map_concurrently
from jetray.gateway.api.limits import LEADER_WAIT_S, QUERY_S
from jetray.gateway.api.outcomes import has_type
from jetray.gateway.api.replica_client import Query, Sent, raise_if_error, response_or_none
from jetray.gateway.auth.api_permissions import publish_violations
from jetray.gateway.auth.authorizer import violation_text
from jetray.meta.api.restores import RestoreApi
from jetray.meta.api.streams import StreamApi
from jetray.protocol import headers
from jetray.protocol.api import errors, stream_api
from jetray.protocol.api.api_json import decode_request, format_time
from jetray.protocol.api.backup_api import (
    DRY_RUN,
    RESTORE_FAILED,
    SERVING_REVISION,
    RestoreRequest,
)
from jetray.protocol.api.commit_api import SUBJECT_BYTES
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.errors import ApiError
from jetray.protocol.subjects import matches
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.calls import StreamCalls
from jetray.stream.consumers.requests import RegistryRequests
from jetray.wire.api_bodies import AssetLocation, ConsumerLocation, RestoreCommit
from jetray.wire.api_call import ApiCall, Fields, Result
from jetray.wire.api_effects import consumer_config_effects
from jetray.wire.batch import StoredBatch
from jetray.wire.envelope import META_GROUP
from jetray.wire.restore import RestoreEnd

_TRIES = 3  # each waits for a leader


class RestoreTransfer(BackupTransfer):
    """Stages a stream with meta, sends it the archive's messages, and commits or aborts."""

    kind = "restore"

    def __init__(self, api: ApiContext, call: ClientCall, id_: str) -> None:
        super().__init__(api, call, id_)
        self._chunks: asyncio.Queue[ClientCall] = asyncio.Queue()
        self._overrun = False  # a chunk was dropped, since too many were waiting
        self._config = b""  # as JSON, which meta validates
        self._dry_run = headers.lookup(call.header, DRY_RUN.encode())
        self._reader = ArchiveReader()
        self._end = RestoreEnd(0, [])
        self._last_seq = 0
        self._room_bytes = inf
        self._record_room_bytes = inf  # for groups' values and outputs, beside the messages
        self._unconfirmed: deque[tuple[Query, Sent]] = deque()
        self._renewed_s = time.monotonic()
        self._acked: AckedMessages | None = None  # in a WorkQueue
        self._state_groups: dict[str, str] = {}  # their Raft groups by name, once they are created
        self._record_counts = Counter[str]()  # of what each has confirmed

    async def begin(self) -> Fields:
        if not self._call.body.strip():
            raise errors.BAD_REQUEST()
        config = decode_request(self._call.body, RestoreRequest).config
        self._config = json.encode(config | {"name": config.get("name") or self._stream})
        to = {"deliver_subject": f"$JS.SNAPSHOT.RESTORE.{self._stream}.{self._id}"}
        if self._dry_run:
            names = [self._stream, self._dry_run.decode(errors="replace")]
            check = Query(RestoreApi.check, self._account, names, self._config)
            return to | await self._request_with_retries(META_GROUP, check)
        staged = await self._api.leaders.meta(self._to_meta(RestoreApi.begin), AssetLocation)
        self._raft_group = staged.raft_group
        stream = stream_api.decode_update(self._stream, self._config)
        quota = self._api.quota(self._account)
        if (quota.max_memory if stream.storage == "memory" else quota.max_storage) >= 0:
            self._room_bytes = stream.max_bytes
        self._send_advisory("create")
        return to

    def on_message(self, message: ClientCall) -> None:
        if self._chunks.qsize() < limits.CHUNKS_WAITING:
            self._chunks.put_nowait(message)
        else:
            self._overrun = True

    async def run(self) -> None:
        if self._dry_run:
            return
        start, size_bytes = format_time(time.time_ns()), 0
        try:
            while True:
                chunk = await asyncio.wait_for(self._chunks.get(), limits.CLIENT_TIMEOUT_S)
                if self._overrun:
                    raise RESTORE_FAILED("chunks were sent without waiting for their answers")
                if not chunk.body:
                    break
                size_bytes += len(chunk.body)
                await self._store_chunk(chunk.body)
                self._api.respond(chunk, b"")
            result: Result = await self._finish()
            end = format_time(time.time_ns())
            self._send_advisory("complete", start=start, end=end, bytes=size_bytes)
        except (TimeoutError, BadBackup, ApiError) as error:
            await self._abort()
            if isinstance(error, TimeoutError):
                return
            result = error if isinstance(error, ApiError) else RESTORE_FAILED(error)
        self._api.respond(chunk, StreamApi.create.encode(result))

    async def _store_chunk(self, chunk: bytes) -> None:
        for part in self._reader.parts(chunk):
            if isinstance(part, GroupRecords):
                await self._store_records(part)
            elif part.seqs:
                await self._store_messages(part)
            elif self._reader.head is not None:
                self._end = self._checked_end(self._reader.head)
                self._record_room_bytes = self._record_allowance(
                    len(self._reader.head.keyed_states)
                )
            await asyncio.sleep(0)
            await self._renew_if_due()
        await self._renew_if_due()

    async def _renew_if_due(self) -> None:
        if time.monotonic() > self._renewed_s + limits.RENEW_S:
            self._renewed_s = time.monotonic()
            renew = self._to_meta(RestoreApi.renew)
            raise_if_error(await self._api.replicas.try_request(META_GROUP, renew, QUERY_S) or b"")

    async def _store_messages(self, batch: StoredBatch) -> None:
        if self._acked is not None:
            batch = self._acked.left_out_of(batch)
        for part in _split(batch):
            if self._room_bytes < inf:
                self._reserve_bytes(part)
            body = BackupHandler.encode_messages(part)
            query = self._to_stream(BackupHandler.add_messages, body)
            self._last_seq = part.seqs[-1]
            self._unconfirmed.append((query, self._api.replicas.request(self._raft_group, query)))
            large = len(body) > limits.WINDOW_BYTES // 2
            await self._wait_for_confirmations(0 if large else limits.RUNS_IN_FLIGHT)

    async def _store_records(self, records: GroupRecords) -> None:
        name = records.group
        self._check_output_sizes(records)
        self._check_output_permissions(records)
        if self._record_room_bytes < inf:
            self._reserve_record_bytes(records)
        if not self._state_groups:
            groups = [each for each in self._end.consumers if each[0].has_state]
            created = await self._send_end(replace(self._end, consumers=groups))
            self._state_groups = created["groups"]
        if name not in self._state_groups:
            raise RESTORE_FAILED(f"consumer {name!r} has values, and is not a group with state")
        before, body = [str(self._record_counts[name])], msgpack.encode(records)
        query = Query(StateRestore.add_records, self._account, before, body)
        await self._request_with_retries(self._state_groups[name], query)
        self._record_counts[name] += len(records.values) + len(records.outputs)

    def _check_output_sizes(self, records: GroupRecords) -> None:
        """Refuse outputs that are too large for any commit."""
        max_payload = self._api.info.server.max_payload
        for each in records.outputs:
            if len(each.subject) > SUBJECT_BYTES:
                raise RESTORE_FAILED(
                    f"an output of group {records.group!r} has a subject of over"
                    f" {SUBJECT_BYTES} bytes"
                )
            if (size_bytes := len(each.headers) + len(each.payload)) > max_payload:
                raise RESTORE_FAILED(
                    f"an output of group {records.group!r} has {size_bytes} bytes, and"
                    f" gateway.max_payload is {max_payload}"
                )

    def _check_output_permissions(self, records: GroupRecords) -> None:
        """Refuse outputs that a user with limited permissions could not have committed."""
        if (permissions := self._call.permissions) is None:
            return
        own = stream_api.decode_update(self._stream, self._config)
        configs = {own.name: own}
        for stream, subject in {(each.stream, each.subject) for each in records.outputs}:
            for found in publish_violations(permissions, [subject]):
                raise RESTORE_FAILED(f"group {records.group!r}: {violation_text(*found)}")
            if stream not in configs and (asset := self._api.catalog.stream(self._account, stream)):
                configs[stream] = asset.spec.config
            filters = configs[stream].subjects if stream in configs else ()
            if not any(matches(each.encode(), subject) for each in filters):
                raise RESTORE_FAILED(
                    f"group {records.group!r} has outputs for stream {stream}, which must exist"
                    " and listen to their subjects, since the user's permissions are limited"
                )

    async def _send_end(self, end: RestoreEnd) -> Fields:
        await self._wait_for_confirmations(0)
        query = self._to_stream(BackupHandler.end_restore, msgpack.encode(end))
        return await self._request_with_retries(self._raft_group, query)

    def _checked_end(self, head: ArchiveHead) -> RestoreEnd:
        """Read what follows the messages, and check the consumers against the user's rules."""
        if head.state.jetray_omitted is not None:
            raise RESTORE_FAILED("it leaves out older messages, and needs the backup that has them")
        stream, state = stream_api.decode_update(self._stream, self._config), head.state
        consumers = restored_consumers(head, stream)
        if stream.retention == "workqueue" and head.keyed_states:
            self._acked = AckedMessages(head, consumers)
        if permissions := self._call.permissions:
            for config, _ in consumers:
                effects = consumer_config_effects(config)
                for found in publish_violations(
                    permissions, effects.publishes, effects.delivers_to
                ):
                    raise RESTORE_FAILED(f"consumer {config.name!r}: {violation_text(*found)}")
        return RestoreEnd(
            state.last_seq, consumers, stream.max_consumers, state.jetray_source_cursors
        )

    def _reserve_bytes(self, batch: StoredBatch) -> None:
        """Count messages against the account's quota. A staged stream has no limits of its own."""
        for column in (batch.subjects, batch.headers, batch.payloads):
            self._room_bytes -= sum(map(len, column)) + len(column)
        if self._room_bytes < 0:
            raise RESTORE_FAILED("it holds more than max_bytes, its share of the account's quota")

    def _record_allowance(self, groups: int) -> float:
        """Return the most bytes that commits could have given so many groups, in this account.

        The nth group has always shared `max_bytes` with n - 1 others, but the first may have filled
        it alone. Each can pass its share by one commit, and by one more into an empty outbox.
        """
        quota = self._api.quota(self._account)
        max_bytes = stream_api.decode_update(self._stream, self._config).max_bytes
        if max_bytes <= 0 or max(quota.max_storage, quota.storage_max_stream_bytes) < 0:
            return inf
        if quota.max_storage < 0:  # then `max_bytes` may have been lowered since
            max_bytes = quota.storage_max_stream_bytes
        excess_bytes = 2 * self._api.info.server.max_payload + limits.UNCOUNTED_RECORD_BYTES
        return sum(max_bytes // nth + excess_bytes for nth in range(1, groups + 1))

    def _reserve_record_bytes(self, records: GroupRecords) -> None:
        """Count values and outputs against the account's quota, as their group's store does."""
        for value in records.values:
            self._record_room_bytes -= value_header_bytes(value.key) + len(value.data)
        for output in records.outputs:
            header = output_header(output.subject, output.headers)
            self._record_room_bytes -= len(header) + len(output.payload)
        if self._record_room_bytes < 0:
            raise RESTORE_FAILED(
                "its groups' values and outputs take more than max_bytes, their share of the"
                " account's quota"
            )

    async def _wait_for_confirmations(self, most: int) -> None:
        """Take the answers that have come, and wait until at most so many runs are unconfirmed."""
        unconfirmed = self._unconfirmed
        while unconfirmed and (len(unconfirmed) > most or unconfirmed[0][1].done()):
            query, sent = unconfirmed.popleft()
            if body := await response_or_none(sent):
                raise_if_error(body)
            else:
                await self._request_with_retries(self._raft_group, query)
                await self._resend_unconfirmed()

    async def _resend_unconfirmed(self) -> None:
        """Send again, all at once, the runs that followed one that met no leader.

        A leader refuses a run while an earlier one is missing. If these went again one by one, so
        would every later run, to the end of the restore.
        """
        unconfirmed, replicas = self._unconfirmed, self._api.replicas
        await asyncio.gather(*(sent for _, sent in unconfirmed), return_exceptions=True)
        for _ in range(len(unconfirmed)):
            query = unconfirmed.popleft()[0]
            unconfirmed.append((query, replicas.request(self._raft_group, query)))

    async def _request_with_retries(self, raft_group: str, query: Query) -> Fields:
        """Send a step of the restore, again if need be. Each step may safely be acted on twice."""
        for _ in range(_TRIES - 1):
            try:
                return await self._api.leaders.raft_group(raft_group, query, Fields)
            except ApiError as error:
                if not has_type(error, errors.CLUSTER_UNAVAILABLE, errors.OUTCOME_UNKNOWN):
                    raise
        return await self._api.leaders.raft_group(raft_group, query, Fields)

    async def _finish(self) -> Fields:
        """Commit the restore, wait for the stream and its consumers, and return its info."""
        api, account, stream = self._api, self._account, self._stream
        self._reader.finish()
        await self._send_end(self._end)
        assert self._reader.head is not None
        state = self._reader.head.state
        predecessors = state.jetray_predecessors[-limits.MAX_PREDECESSORS :]
        body = msgpack.encode(RestoreCommit(self._config, state.fingerprint, predecessors))
        location = await self._request_with_retries(
            META_GROUP, self._to_meta(RestoreApi.commit, body)
        )
        await api.wait_for_claim(self._raft_group, location["revision"], LEADER_WAIT_S)

        async def wait_for_consumer(config: ConsumerConfig) -> None:
            with suppress(ApiError):
                query = Query(RegistryRequests.find, account, [stream, config.name])
                found = await api.leaders.stream(query, ConsumerLocation)
                revision = SERVING_REVISION if config.has_state else 0
                await api.wait_for_claim(found.raft_group, revision, LEADER_WAIT_S)

        await map_concurrently(wait_for_consumer, [config for config, _ in self._end.consumers])
        info = Query(StreamCalls.info, account, [stream])
        return without_paging(await self._request_with_retries(self._raft_group, info))

    async def _abort(self) -> None:
        abort = self._to_meta(RestoreApi.abort)
        await self._api.replicas.try_request(META_GROUP, abort, LEADER_WAIT_S)
        await asyncio.gather(*(sent for _, sent in self._unconfirmed), return_exceptions=True)

    def _to_meta(self, step: ApiCall, body: bytes = b"") -> Query:
        return Query(step, self._account, [self._stream, self._raft_group], body or self._config)

    def _to_stream(self, step: ApiCall, body: bytes) -> Query:
        return Query(step, self._account, [str(self._last_seq)], body)


def _split(batch: StoredBatch) -> Iterator[StoredBatch]:
    """Cut a batch into parts of about `RUN_BYTES`, each of which becomes one Raft entry."""
    size_bytes = sum(map(len, filter(None, batch.headers))) + sum(map(len, batch.payloads))
    if batch.seqs and size_bytes <= limits.RUN_BYTES:
        yield batch
        return
    ends, start = list(accumulate(map(add, map(len, batch.headers), map(len, batch.payloads)))), 0
    while start < len(ends):
        stop = bisect_left(ends, (ends[start] // limits.RUN_BYTES + 1) * limits.RUN_BYTES)
        yield StoredBatch(*(column[start:stop] for column in astuple(batch)))
        start = stop
