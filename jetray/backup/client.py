"""Backing up and restoring over JetStream's API, so against nats-server as well as jetray."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import json
from nats.aio.client import Client
from pyroaring import BitMap64

from jetray.backup.archive import (
    END,
    ArchiveReader,
    BadBackup,
    StreamState,
    encode_batch,
    encode_head,
)
from jetray.backup.directory import Backup, Draft, Layer, Progress, Summary, select
from jetray.backup.limits import FILE_CHUNK_BYTES, LAST_ANSWER_S, WINDOW_BYTES
from jetray.protocol.api_json import parse_time
from jetray.protocol.backup_api import AFTER_SEQUENCE

Fields = dict[str, Any]


class Refused(Exception):
    """The server answered with an error."""


class Server:
    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client = client
        self._timeout_s = timeout_s

    async def stream_names(self) -> list[str]:
        names: list[str] = []
        while page := (await self._call("STREAM.NAMES", {"offset": len(names)}))["streams"]:
            names += page
        return list(dict.fromkeys(names))

    async def back_up(
        self,
        stream: str,
        draft: Draft,
        base: Layer | None,
        consumers: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        """`progress` is given the messages received and expected."""
        created = await self._created(stream)
        then = await _state_of_base(base, stream, created) if base else StreamState()
        after_seq = then.last_seq
        inbox, reader, kept = self._client.new_inbox(), ArchiveReader(), BitMap64()
        subscription = await self._client.subscribe(inbox, pending_bytes_limit=4 * WINDOW_BYTES)
        request = {"deliver_subject": inbox, "no_consumers": not consumers}
        headers = {AFTER_SEQUENCE: str(after_seq)} if base else None
        opened = await self._call(f"STREAM.SNAPSHOT.{stream}", request, headers)
        if await self._created(stream) != created:
            raise Refused(f"{stream} was created again just now")
        omitted = 0
        while (chunk := await subscription.next_msg(self._timeout_s)).data:
            for batch in reader.feed(chunk.data):
                assert reader.head is not None
                if base and not batch.seqs:
                    state = reader.head.state
                    _check_follows(state, then, base)
                    if state.jetray_omitted is not None:
                        kept = BitMap64.deserialize(state.jetray_omitted)
                        omitted, state.jetray_omitted = len(kept), None
                    await draft.file.write(encode_head(reader.head, time.time_ns()))
                elif base:
                    kept.update(seq for seq in batch.seqs if seq <= after_seq)
                    newer = select(batch, [seq > after_seq for seq in batch.seqs])
                    await draft.file.write(encode_batch(newer))
            if not base:
                await draft.file.write(chunk.data)
            if chunk.reply:
                await chunk.respond(b"")
            progress(reader.messages, opened["state"]["messages"] - omitted)
        await subscription.unsubscribe()
        status = chunk.headers or {}
        if status.get("Status", "204") != "204":
            raise Refused(status.get("Description") or f"status {status['Status']}")
        reader.finish(omitted)
        draft.summary = Summary(opened["config"], opened["state"], created=created)
        if base:
            await draft.file.write(END)
            draft.summary.increment = base.increment_after(kept, after_seq)

    async def restore(self, backup: Backup, config: Fields, progress: Progress) -> Fields:
        """Returns the new stream's info."""
        request = {"config": config, "state": backup.layers[-1].summary.state}
        to = (await self._call(f"STREAM.RESTORE.{config.get('name')}", request))["deliver_subject"]
        size_bytes = min(FILE_CHUNK_BYTES, self._client.max_payload)
        async for data in _file_of(backup, progress):
            for start in range(0, len(data), size_bytes):
                chunk = data[start : start + size_bytes]
                _answer((await self._client.request(to, chunk, self._timeout_s)).data)
        return _answer((await self._client.request(to, b"", LAST_ANSWER_S)).data)

    async def _created(self, stream: str) -> str:
        return str((await self._call(f"STREAM.INFO.{stream}", {}))["created"])

    async def _call(
        self, action: str, body: Fields, headers: dict[str, str] | None = None
    ) -> Fields:
        subject, data = f"$JS.API.{action}", json.encode(body)
        return _answer(
            (await self._client.request(subject, data, self._timeout_s, headers=headers)).data
        )


async def _state_of_base(base: Layer, stream: str, created: str) -> StreamState:
    """An increment is sound only if each older sequence still means the same message."""
    if base.summary.config.get("name") != stream:
        raise BadBackup(f"{base.path} is not a backup of {stream}")
    if not base.summary.created:
        raise BadBackup(f"{base.path} was edited, or made by another tool: make a full backup")
    if parse_time(base.summary.created) != parse_time(created):
        raise BadBackup(
            f"{stream} has been created or restored since {base.path}: make a full backup"
        )
    return (await base.head()).state


def _check_follows(now: StreamState, then: StreamState, base: Layer) -> None:
    """A memory stream that has restarted uses its sequences again."""
    overlaps = now.messages and now.first_seq <= then.last_seq
    newer = overlaps and parse_time(now.first_ts) > parse_time(then.last_ts)
    if newer or now.last_seq < then.last_seq:
        raise BadBackup(f"the stream has started over since {base.path}: make a full backup")


def _answer(data: bytes) -> Fields:
    if data and not data.startswith(b"{"):
        raise Refused(data.decode(errors="replace"))
    fields: Fields = json.decode(data or b"{}")
    if "error" in fields:
        raise Refused(fields["error"]["description"])
    return fields


async def _file_of(backup: Backup, progress: Progress) -> AsyncIterator[bytes]:
    if len(backup.layers) == 1:
        async for chunk in backup.layers[0].chunks(progress):
            yield chunk
        return
    pending = bytearray(encode_head(backup.head, time.time_ns()))
    async for batch in backup.batches(progress):
        pending += encode_batch(batch)
        if len(pending) >= FILE_CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending + END)
