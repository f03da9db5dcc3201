"""Backs up and restores over JetStream's API, so with nats-server as well as jetray.

Every chunk of a backup is decoded and checked as it arrives.
"""

import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from msgspec import json
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.subscription import Subscription

from jetray.backup.client.keepalive import without_pauses
from jetray.backup.client.paging import all_names
from jetray.backup.format import archive, limits
from jetray.backup.format.archive import ArchivedStreamState, ArchiveReader
from jetray.backup.format.compression import BadBackup
from jetray.backup.format.group_records import GroupRecords, encode_records
from jetray.backup.format.limits import FILE_CHUNK_BYTES, RESTORE_FINISH_TIMEOUT_S, WINDOW_BYTES
from jetray.backup.restore.source import RestoreSource
from jetray.backup.storage.directory import BackupDirectory, BackupSummary, OnProgress, select
from jetray.backup.storage.replacing import has_started_over
from jetray.backup.storage.writing import BackupDraft
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.backup_api import AFTER_SEQUENCE, DRY_RUN, LIST_ACCOUNTS, LIST_TARGETS
from jetray.roaring import BitMap64

Fields = dict[str, Any]
Headers = dict[str, str] | None


class ServerRefused(Exception):
    """The server answered with an error."""

    def __init__(self, description: str, code: int = 0) -> None:
        super().__init__(description)
        self.code = code


class BadBase(BadBackup):
    """No increment can build on the earlier backup."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}: make a full backup")
        self.reason = reason


class BackupClient:
    """Makes the JetStream API calls of a backup or a restore, over one account's connection."""

    def __init__(self, client: Client, timeout_s: float, account: str = "") -> None:
        self.account = account  # empty if it is not known
        self._client = client
        self._timeout_s = timeout_s

    async def stream_names(self, subject: str = "") -> list[str]:
        """All the account's streams, or those whose subjects overlap with this one."""
        search = {"subject": subject} if subject else {}
        return await all_names(
            lambda offset: self._call("STREAM.NAMES", search | {"offset": offset}), "streams"
        )

    async def accounts(self) -> tuple[str, dict[str, int] | None]:
        """The login's account and, for an operator, how many streams each account has.

        nats-server tells neither, and the name is then empty.
        """
        page = await self._call("STREAM.NAMES", {}, {LIST_ACCOUNTS: "true"})
        return page.get("jetray_account", ""), page.get("jetray_accounts")

    async def is_jetray(self) -> bool:
        return bool((await self.accounts())[0])

    async def output_targets(self) -> dict[str, list[str]]:
        """The streams to which the groups of each stream have sent outputs, if jetray knows any."""
        page = await self._call("STREAM.NAMES", {}, {LIST_TARGETS: "true"})
        targets: dict[str, list[str]] = page.get("jetray_targets", {})
        return targets

    async def info(self, stream: str) -> Fields:
        return await self._call(f"STREAM.INFO.{stream}", {})

    async def usage(self) -> Fields:
        return await self._call("INFO", {})

    async def back_up(
        self,
        stream: str,
        draft: BackupDraft,
        base: BackupDirectory | None,
        consumers: bool,
        progress: Callable[[int, int], None],
    ) -> BackupSummary:
        """Write a stream's archive into `draft`, whole or as an increment, and return its summary.

        `progress` is given the counts of messages received and expected.
        """
        created = (await self.info(stream))["created"]
        then = await _state_of_base(base, stream, created) if base else ArchivedStreamState()
        inbox = self._client.new_inbox()
        subscription = await self._client.subscribe(inbox, pending_bytes_limit=4 * WINDOW_BYTES)
        try:
            request = {"deliver_subject": inbox, "no_consumers": not consumers}
            headers = {AFTER_SEQUENCE: str(then.last_seq)} if base else None
            opened = await self._call(f"STREAM.SNAPSHOT.{stream}", request, headers)
            if (await self.info(stream))["created"] != created:
                raise ServerRefused(f"{stream} was created again just now")
            config, state = opened["config"], opened["state"]
            draft.file.expect(state["bytes"])
            kept = await self._receive(
                subscription,
                draft,
                base,
                then,
                lambda n, left: progress(n, state["messages"] - left),
            )
        finally:
            if self._client.is_connected:
                await subscription.unsubscribe()
        increment = base.increment_after(kept, then.last_seq) if base else None
        bases = base.lineage if base else []
        return BackupSummary(config, state, increment, created, self.account, bases)

    async def dry_run(self, wanted: RestoreSource) -> bool:
        """Whether jetray has restored this already. Raises `ServerRefused` if it would not."""
        answer = await self._begin_restore(wanted, {DRY_RUN: wanted.head.state.fingerprint})
        return bool(answer["jetray_restored"])

    async def restore(self, wanted: RestoreSource, progress: OnProgress) -> Fields:
        """Send a backup to the server, and return the new stream's info."""
        size_bytes = min(FILE_CHUNK_BYTES, self._client.max_payload)
        to = ""
        async with aclosing(without_pauses(wanted.chunks(progress))) as chunks:
            async for data in chunks:
                # The server's timeout starts only once there is something to send.
                to = to or (await self._begin_restore(wanted))["deliver_subject"]
                for start in range(0, len(data), size_bytes):
                    await self._request(to, data[start : start + size_bytes], self._timeout_s)
        return await self._request(to, b"", RESTORE_FINISH_TIMEOUT_S)

    async def _receive(
        self,
        subscription: Subscription,
        draft: BackupDraft,
        base: BackupDirectory | None,
        then: ArchivedStreamState,
        progress: Callable[[int, int], None],
    ) -> BitMap64:
        """Write the snapshot's chunks, and return the sequences that an increment leaves to `base`.

        `progress` is given the counts of messages received, and left out by the server.
        """
        reader, kept, after_seq, omitted = ArchiveReader(), BitMap64(), then.last_seq, 0
        while (chunk := await subscription.next_msg(self._timeout_s)).data:
            for part in reader.parts(chunk.data):
                assert reader.head is not None
                if isinstance(part, GroupRecords):
                    if base:
                        await draft.file.write(encode_records(part))
                elif base and not part.seqs:
                    head, state = reader.head, reader.head.state
                    if has_started_over(then, state):
                        raise BadBase(f"the stream has started over since {base.path}")
                    if state.jetray_omitted is not None:
                        kept = BitMap64.deserialize(state.jetray_omitted)
                        omitted = len(kept)
                    head = replace(head, state=replace(state, jetray_omitted=None))
                    await draft.file.write(archive.encode_head(head, time.time_ns()))
                elif base:
                    kept.update(seq for seq in part.seqs if seq <= after_seq)
                    newer = select(part, [seq > after_seq for seq in part.seqs])
                    await draft.file.write(archive.encode_batch(newer))
            if not base:
                await draft.file.write(chunk.data)
            await draft.file.drain(limits.KEEPALIVE_S)
            if chunk.reply:
                await chunk.respond(b"")
            progress(reader.messages, omitted)
        status = chunk.headers or {}
        if status.get("Status", "204") != "204":
            raise ServerRefused(status.get("Description") or f"status {status['Status']}")
        reader.finish(omitted)
        if base:
            await draft.file.write(archive.END_MARK)
        return kept

    async def _begin_restore(self, wanted: RestoreSource, headers: Headers = None) -> Fields:
        request = {"config": wanted.config, "state": wanted.backup.summary.state}
        return await self._call(f"STREAM.RESTORE.{wanted.outline.name}", request, headers)

    async def _call(self, action: str, body: Fields, headers: Headers = None) -> Fields:
        return await self._request(f"$JS.API.{action}", json.encode(body), self._timeout_s, headers)

    async def _request(
        self, subject: str, data: bytes, timeout_s: float, headers: Headers = None
    ) -> Fields:
        earlier = self._client.last_error
        try:
            reply = await self._client.request(subject, data, timeout_s, headers=headers)
        except TimeoutError:
            # A server reports a permissions violation to the connection, and answers nothing.
            if (error := self._client.last_error) not in (None, earlier):
                raise ServerRefused(str(error)) from None
            raise ServerRefused(f"no answer to {subject} in {timeout_s:g} s") from None
        if reply.data and not reply.data.startswith(b"{"):
            raise ServerRefused(reply.data.decode(errors="replace"))
        fields: Fields = json.decode(reply.data or b"{}")
        if "error" in fields:
            raise ServerRefused(fields["error"]["description"], fields["error"].get("err_code", 0))
        return fields


async def _state_of_base(base: BackupDirectory, stream: str, created: str) -> ArchivedStreamState:
    """Check that an increment can build on `base`, and return the stream's state in that backup.

    The base must be intact, and each older sequence must still mean the same message.
    """
    if base.summary.config.get("name") != stream:
        raise BadBase(f"{base.path} is not a backup of {stream}")
    if not base.summary.created:
        raise BadBase(f"{base.path} was edited, or made by another tool")
    if parse_time(base.summary.created) != parse_time(created):
        raise BadBase(f"{stream} has been created or restored since {base.path}")
    try:
        async for _ in base.batches(lambda size_bytes: None, ArchiveReader()):
            pass
        return (await base.head()).state
    except (BadBackup, FileNotFoundError) as error:
        raise BadBase(str(error)) from None
