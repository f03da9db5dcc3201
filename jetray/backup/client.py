"""Backing up and restoring over JetStream's API, so against nats-server as well as jetray."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import convert, json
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
        after_seq = await self._after_seq(stream, base) if base else 0
        inbox, reader, kept = self._client.new_inbox(), ArchiveReader(), BitMap64()
        subscription = await self._client.subscribe(inbox, pending_bytes_limit=4 * WINDOW_BYTES)
        request = {"deliver_subject": inbox, "no_consumers": not consumers}
        headers = {AFTER_SEQUENCE: str(after_seq)} if base else None
        opened = await self._call(f"STREAM.SNAPSHOT.{stream}", request, headers)
        omitted = 0
        while (chunk := await subscription.next_msg(self._timeout_s)).data:
            for batch in reader.feed(chunk.data):
                assert reader.head is not None
                if base and not batch.seqs:
                    state = reader.head.state
                    if state.jetray_omitted is not None:
                        kept, state.jetray_omitted = (
                            BitMap64.deserialize(state.jetray_omitted),
                            None,
                        )
                        omitted = len(kept)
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
        reader.finish()
        draft.summary = Summary(opened["config"], opened["state"])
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
                _answer(
                    (
                        await self._client.request(
                            to, data[start : start + size_bytes], self._timeout_s
                        )
                    ).data
                )
        return _answer((await self._client.request(to, b"", LAST_ANSWER_S)).data)

    async def _after_seq(self, stream: str, base: Layer) -> int:
        """An increment is sound only if each older sequence still means the same message."""
        then, info = (
            convert(base.summary.state, StreamState),
            await self._call(f"STREAM.INFO.{stream}", {}),
        )
        if base.summary.config.get("name") != stream:
            raise BadBackup(f"{base.path} is not a backup of {stream}")
        remade = 0 < parse_time(then.last_ts) < parse_time(info["created"])
        if remade or info["state"]["last_seq"] < then.last_seq:
            raise BadBackup(
                f"{stream} has been created or restored since {base.path}: make a full backup"
            )
        return then.last_seq

    async def _call(
        self, action: str, body: Fields, headers: dict[str, str] | None = None
    ) -> Fields:
        subject, data = f"$JS.API.{action}", json.encode(body)
        return _answer(
            (await self._client.request(subject, data, self._timeout_s, headers=headers)).data
        )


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
