"""Takes one backup from a client, into a stream that nobody sees until all of it is there."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, groupby
from math import inf
from operator import add

from msgspec import json, msgpack
from msgspec.structs import asdict, replace

from jetray.backup.format import limits
from jetray.backup.format.archive import ArchiveHead, ArchiveReader
from jetray.backup.format.compression import BadBackup
from jetray.backup.restore.consumers import restored_consumers
from jetray.gateway.api.backup.transfer import BackupTransfer
from jetray.gateway.api.context import ClientCall, Query, Unanswered
from jetray.gateway.api.leader_client import (
    Fields,
    LeaderClient,
    map_concurrently,
    response_fields,
    without_paging,
)
from jetray.gateway.api.limits import LEADER_WAIT_S
from jetray.gateway.auth import api_permissions
from jetray.gateway.auth.authorizer import violation_text
from jetray.gateway.auth.permissions import PermissionSet
from jetray.protocol import headers
from jetray.protocol.api import errors, stream_api
from jetray.protocol.api.api_json import decode_request, encode_response, format_time
from jetray.protocol.api.backup_api import DRY_RUN, RESTORE_FAILED, RestoreRequest
from jetray.protocol.api.consumer_api import config_json
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig
from jetray.store.format.run import encode_run
from jetray.wire.api_bodies import RestoreCommit
from jetray.wire.batch import StoredBatch
from jetray.wire.envelope import META_GROUP
from jetray.wire.restore import RestoreEnd

_TRIES = 3  # each waits for a leader


class RestoreTransfer(BackupTransfer):
    kind = "restore"

    def __init__(self, leaders: LeaderClient, call: ClientCall, stream: str, id_: str) -> None:
        super().__init__(leaders, call, stream, id_)
        self.chunks: asyncio.Queue[ClientCall] = asyncio.Queue()
        self.overrun = False
        self._config = b""
        self._dry_run = headers.lookup(call.header, DRY_RUN.encode())
        self._reader = ArchiveReader()
        self._ending = RestoreEnd(0, [])
        self._last_seq = 0
        self._room_bytes = inf
        self._unconfirmed: deque[tuple[Query, asyncio.Future[bytes | None]]] = deque()
        self._renewed_s = time.monotonic()

    async def begin(self) -> Fields:
        if not self._call.body.strip():
            raise errors.BAD_REQUEST()
        config = decode_request(self._call.body, RestoreRequest).config
        self._config = json.encode(config | {"name": config.get("name") or self._stream})
        to = {"deliver_subject": f"$JS.SNAPSHOT.RESTORE.{self._stream}.{self._id}"}
        if self._dry_run:
            names = [self._stream, self._dry_run.decode(errors="replace")]
            check = Query("RESTORE.CHECK", self._call.account, names, self._config)
            return to | await self._request_with_retries(META_GROUP, check)
        self._group = (await self._leaders.meta(self._to_meta("RESTORE.BEGIN")))["group"]
        stream, quota = self._stream_config(), self._context.quota(self._call.account)
        if (quota.max_memory if stream.storage == "memory" else quota.max_storage) >= 0:
            self._room_bytes = stream.max_bytes
        self._publish_advisory("CREATE", {})
        return to

    async def run(self) -> None:
        if self._dry_run:
            return
        account, start, size_bytes = self._call.account, format_time(time.time_ns()), 0
        reply = b""
        try:
            while True:
                chunk = await asyncio.wait_for(self.chunks.get(), limits.CLIENT_TIMEOUT_S)
                reply = chunk.reply
                if self.overrun:
                    raise RESTORE_FAILED("chunks were sent without waiting for their answers")
                if not chunk.body:
                    break
                size_bytes += len(chunk.body)
                await self._store_chunk(chunk.body)
                self._context.publish(account, reply, b"")
            answer = await self._finish()
            self._publish_advisory(
                "COMPLETE",
                {"start": start, "end": format_time(time.time_ns()), "bytes": size_bytes},
            )
        except (TimeoutError, BadBackup, ApiError) as error:
            await self._abort()
            if isinstance(error, TimeoutError):
                return
            answer = {
                "error": (error if isinstance(error, ApiError) else RESTORE_FAILED(error)).body
            }
        self._context.publish(account, reply, encode_response("stream_create_response", answer))

    async def _store_chunk(self, chunk: bytes) -> None:
        for batch in self._reader.feed(chunk):
            if not batch.seqs and self._reader.head is not None:
                self._ending = _ending(self._reader.head, self._stream_config(), self._call.permit)
            for part in _runs(batch):
                if self._room_bytes < inf:
                    self._reserve_bytes(part)
                run = encode_run(part.as_run())
                query = Query("BACKUP.ADD", self._call.account, [str(self._last_seq)], run)
                self._last_seq = part.seqs[-1]
                self._unconfirmed.append((query, self._context.request(self._group, query)))
                large = len(run) > limits.WINDOW_BYTES // 2
                await self._wait_for_confirmations(0 if large else limits.RUNS_IN_FLIGHT)
            await asyncio.sleep(0)
        if time.monotonic() > self._renewed_s + limits.GATEWAY_TIMEOUT_S / 6:
            self._renewed_s = time.monotonic()
            if body := await self._context.try_request(
                META_GROUP, self._to_meta("RESTORE.RENEW"), 1.0
            ):
                response_fields(body)

    def _reserve_bytes(self, batch: StoredBatch) -> None:
        """A staged stream has no limits of its own."""
        for column in (batch.subjects, batch.headers, batch.payloads):
            self._room_bytes -= sum(map(len, column)) + len(column)
        if self._room_bytes < 0:
            raise RESTORE_FAILED("it holds more than max_bytes, which is all the account gives it")

    async def _wait_for_confirmations(self, most: int) -> None:
        """Wait until at most so many runs are unconfirmed. One that met no leader goes again."""
        while len(self._unconfirmed) > most:
            query, sent = self._unconfirmed.popleft()
            body = None
            with suppress(Unanswered):
                body = await sent
            if body:
                response_fields(body)
            else:
                await self._request_with_retries(self._group, query)

    async def _request_with_retries(self, group: str, query: Query) -> Fields:
        """For requests that may safely be acted on twice."""
        for _ in range(_TRIES - 1):
            try:
                return response_fields(await self._leaders.group(group, query))
            except ApiError as error:
                if error.body.err_code != errors.CLUSTER_UNAVAILABLE.err_code:
                    raise
        return response_fields(await self._leaders.group(group, query))

    async def _finish(self) -> Fields:
        account, leaders, stream = self._call.account, self._leaders, self._stream
        self._reader.finish()
        await self._wait_for_confirmations(0)
        end = Query("BACKUP.END", account, [str(self._last_seq)], msgpack.encode(self._ending))
        await self._request_with_retries(self._group, end)
        assert self._reader.head is not None
        state = self._reader.head.state
        predecessors = state.jetray_predecessors[-limits.MAX_PREDECESSORS :]
        body = msgpack.encode(RestoreCommit(self._config, state.fingerprint, predecessors))
        placed = await self._request_with_retries(
            META_GROUP, replace(self._to_meta("RESTORE.COMMIT"), body=body)
        )
        await self._context.wait_on_all_gateways(self._group, placed["revision"], LEADER_WAIT_S)

        async def started(name: str) -> None:
            with suppress(ApiError):
                found = await leaders.stream(Query("CONSUMER.FIND", account, [stream, name]))
                await self._context.wait_on_all_gateways(
                    response_fields(found)["group"], 0, LEADER_WAIT_S
                )

        await map_concurrently(started, [config.name for config, _ in self._ending.consumers])
        return without_paging(
            await self._request_with_retries(self._group, Query("STREAM.INFO", account, [stream]))
        )

    async def _abort(self) -> None:
        await self._context.try_request(META_GROUP, self._to_meta("RESTORE.ABORT"), LEADER_WAIT_S)
        await asyncio.gather(*(sent for _, sent in self._unconfirmed), return_exceptions=True)

    def _stream_config(self) -> StreamConfig:
        return stream_api.decode_update(self._stream, self._config)

    def _to_meta(self, action: str) -> Query:
        return Query(action, self._call.account, [self._stream, self._group], self._config)


def _runs(batch: StoredBatch) -> Iterator[StoredBatch]:
    ends = list(accumulate(map(add, map(len, batch.headers), map(len, batch.payloads))))
    if ends and ends[-1] <= limits.RUN_BYTES:
        yield batch
        return
    for _, group in groupby(range(len(ends)), lambda place: ends[place] // limits.RUN_BYTES):
        places = list(group)
        yield StoredBatch(
            *(column[places[0] : places[-1] + 1] for column in asdict(batch).values())
        )


def _ending(head: ArchiveHead, stream: StreamConfig, permit: PermissionSet | None) -> RestoreEnd:
    if head.state.jetray_omitted is not None:
        raise RESTORE_FAILED("it leaves out older messages, and needs the backup that has them")
    consumers = restored_consumers(head, stream)
    for config, _ in consumers:
        for found in (
            api_permissions.consumer_violations(permit, config_json(config)) if permit else ()
        ):
            raise RESTORE_FAILED(f"consumer {config.name!r}: {violation_text(*found)}")
    return RestoreEnd(
        head.state.last_seq, consumers, stream.max_consumers, head.state.jetray_source_cursors
    )
