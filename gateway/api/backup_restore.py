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

from jetray.backup import limits
from jetray.backup.archive import ArchiveReader, BadBackup, Head
from jetray.backup.consumers import restored_consumers
from jetray.gateway import delegation
from jetray.gateway.api.backup_transfer import Transfer
from jetray.gateway.api.groups import Fields, Groups, fields_of, for_each, unpaged
from jetray.gateway.api.limits import LEADER_WAIT_S
from jetray.gateway.desk import Call, Query, Unanswered
from jetray.gateway.guard import violation
from jetray.gateway.permissions import Permit
from jetray.protocol import errors, headers, stream_api
from jetray.protocol.api_json import decode_request, encode_response, format_time
from jetray.protocol.backup_api import DRY_RUN, RESTORE_FAILED, Commit, RestoreRequest
from jetray.protocol.consumer_api import config_json
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import META_GROUP
from jetray.protocol.stream_api import StreamConfig
from jetray.store.messages import Batch
from jetray.store.run import encode_run
from jetray.stream.backup import Ending

_TRIES = 3  # each waits for a leader


class Restore(Transfer):
    kind = "restore"

    def __init__(self, groups: Groups, call: Call, stream: str, id_: str) -> None:
        super().__init__(groups, call, stream, id_)
        self.chunks: asyncio.Queue[Call] = asyncio.Queue()
        self.overrun = False
        self._config = b""
        self._dry_run = headers.lookup(call.header, DRY_RUN.encode())
        self._reader = ArchiveReader()
        self._ending = Ending(0, [])
        self._last_seq = 0
        self._room_bytes = inf
        self._flights: deque[tuple[Query, asyncio.Future[bytes | None]]] = deque()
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
            return to | await self._insist(META_GROUP, check)
        self._group = (await self._groups.meta(self._to_meta("RESTORE.BEGIN")))["group"]
        stream, quota = self._stream_config(), self._desk.quota(self._call.account)
        if (quota.max_memory if stream.storage == "memory" else quota.max_storage) >= 0:
            self._room_bytes = stream.max_bytes
        self._advise("CREATE", {})
        return to

    async def run(self) -> None:
        if self._dry_run:
            return
        account, start, size_bytes = self._call.account, format_time(time.time_ns()), 0
        reply = b""
        try:
            while True:
                chunk = await asyncio.wait_for(self.chunks.get(), limits.SILENCE_S)
                reply = chunk.reply
                if self.overrun:
                    raise RESTORE_FAILED("chunks were sent without waiting for their answers")
                if not chunk.body:
                    break
                size_bytes += len(chunk.body)
                await self._take(chunk.body)
                self._desk.publish(account, reply, b"")
            answer = await self._finish()
            self._advise(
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
        self._desk.publish(account, reply, encode_response("stream_create_response", answer))

    async def _take(self, chunk: bytes) -> None:
        for batch in self._reader.feed(chunk):
            if not batch.seqs and self._reader.head is not None:
                self._ending = _ending(self._reader.head, self._stream_config(), self._call.permit)
            for part in _runs(batch):
                if self._room_bytes < inf:
                    self._take_room(part)
                run = encode_run(part.as_run())
                query = Query("BACKUP.ADD", self._call.account, [str(self._last_seq)], run)
                self._last_seq = part.seqs[-1]
                self._flights.append((query, self._desk.ask(self._group, query)))
                large = len(run) > limits.WINDOW_BYTES // 2
                await self._land(0 if large else limits.RUNS_IN_FLIGHT)
            await asyncio.sleep(0)
        if time.monotonic() > self._renewed_s + limits.ORPHAN_S / 6:
            self._renewed_s = time.monotonic()
            if body := await self._desk.ask_once(META_GROUP, self._to_meta("RESTORE.RENEW"), 1.0):
                fields_of(body)

    def _take_room(self, batch: Batch) -> None:
        """A staged stream has no limits of its own."""
        for column in (batch.subjects, batch.headers, batch.payloads):
            self._room_bytes -= sum(map(len, column)) + len(column)
        if self._room_bytes < 0:
            raise RESTORE_FAILED("it holds more than max_bytes, which is all the account gives it")

    async def _land(self, most: int) -> None:
        """Wait until at most so many runs are unconfirmed. One that met no leader goes again."""
        while len(self._flights) > most:
            query, sent = self._flights.popleft()
            body = None
            with suppress(Unanswered):
                body = await sent
            if body:
                fields_of(body)
            else:
                await self._insist(self._group, query)

    async def _insist(self, group: str, query: Query) -> Fields:
        """For requests that may safely be acted on twice."""
        for _ in range(_TRIES - 1):
            try:
                return fields_of(await self._groups.group(group, query))
            except ApiError as error:
                if error.body.err_code != errors.CLUSTER_UNAVAILABLE.err_code:
                    raise
        return fields_of(await self._groups.group(group, query))

    async def _finish(self) -> Fields:
        account, groups, stream = self._call.account, self._groups, self._stream
        self._reader.finish()
        await self._land(0)
        end = Query("BACKUP.END", account, [str(self._last_seq)], msgpack.encode(self._ending))
        await self._insist(self._group, end)
        assert self._reader.head is not None
        state = self._reader.head.state
        predecessors = state.jetray_predecessors[-limits.PREDECESSORS :]
        body = msgpack.encode(Commit(self._config, state.fingerprint, predecessors))
        placed = await self._insist(META_GROUP, replace(self._to_meta("RESTORE.COMMIT"), body=body))
        await self._desk.everywhere(self._group, placed["revision"], LEADER_WAIT_S)

        async def started(name: str) -> None:
            with suppress(ApiError):
                found = await groups.stream(Query("CONSUMER.FIND", account, [stream, name]))
                await self._desk.everywhere(fields_of(found)["group"], 0, LEADER_WAIT_S)

        await for_each(started, [config.name for config, _ in self._ending.consumers])
        return unpaged(await self._insist(self._group, Query("STREAM.INFO", account, [stream])))

    async def _abort(self) -> None:
        await self._desk.ask_once(META_GROUP, self._to_meta("RESTORE.ABORT"), LEADER_WAIT_S)
        await asyncio.gather(*(sent for _, sent in self._flights), return_exceptions=True)

    def _stream_config(self) -> StreamConfig:
        return stream_api.decode_update(self._stream, self._config)

    def _to_meta(self, action: str) -> Query:
        return Query(action, self._call.account, [self._stream, self._group], self._config)


def _runs(batch: Batch) -> Iterator[Batch]:
    ends = list(accumulate(map(add, map(len, batch.headers), map(len, batch.payloads))))
    if ends and ends[-1] <= limits.RUN_BYTES:
        yield batch
        return
    for _, group in groupby(range(len(ends)), lambda place: ends[place] // limits.RUN_BYTES):
        places = list(group)
        yield Batch(*(column[places[0] : places[-1] + 1] for column in asdict(batch).values()))


def _ending(head: Head, stream: StreamConfig, permit: Permit | None) -> Ending:
    if head.state.jetray_omitted is not None:
        raise RESTORE_FAILED("it leaves out older messages, and needs the backup that has them")
    consumers = restored_consumers(head, stream)
    for config, _ in consumers:
        for found in delegation.of_consumer(permit, config_json(config)) if permit else ():
            raise RESTORE_FAILED(f"consumer {config.name!r}: {violation(*found)}")
    return Ending(head.state.last_seq, consumers, stream.max_consumers, head.state.jetray_places)
