"""What a restore sends to the server: a backup, with the changes that its user asked for.

The changes are applied as the archive is sent. The backup's files are only read.
"""

import time
from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from jetray.backup.format import archive
from jetray.backup.format.archive import ArchivedConsumer, ArchiveHead
from jetray.backup.format.compression import BadBackup
from jetray.backup.format.group_records import GroupRecords, encode_records
from jetray.backup.format.limits import FILE_CHUNK_BYTES
from jetray.backup.restore import renaming
from jetray.backup.restore.consumers import is_source_consumer, with_replicas
from jetray.backup.restore.outline import StreamOutline
from jetray.backup.storage.directory import BackupChain, OnProgress
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.stream_api import Predecessor


class RestoreOptions(Struct, frozen=True):
    """The changes that a user asks for in a restore. None or empty keeps what the backup has."""

    name: str | None = None
    subjects: tuple[str, ...] = ()
    replicas: int | None = None
    retention: str | None = None
    max_age_ns: int | None = None
    skipped_consumers: tuple[str, ...] = ()
    active: bool = False  # under a new name, it still acts on other streams and on subscribers


class RestoreSource(Struct):
    """A backup with the user's changes applied: the config and the archive to send."""

    backup: BackupChain
    config: dict[str, Any]
    head: ArchiveHead
    bucket: renaming.BucketRename | None
    notes: list[str]  # what was changed unasked, for the user

    @classmethod
    def of(cls, backup: BackupChain, changes: RestoreOptions) -> "RestoreSource":
        old = StreamOutline.of(backup.config)
        config = backup.config | _changed_fields(old, changes)
        new, bucket, notes = StreamOutline.of(config), None, list[str]()
        consumers = {
            name: replace(each, config=with_replicas(each.config, new.num_replicas, new.retention))
            for name, each in backup.head.consumers.items()
            if name not in changes.skipped_consumers
        }
        if new.name != old.name:
            if not changes.active:
                config, consumers, notes = renaming.isolated(config, consumers)
            consumers = {
                name: renaming.with_target_renamed(each, old.name, new.name)
                for name, each in consumers.items()
            }
            if bucket := renaming.BucketRename.between(old.name, new.name):
                config = bucket.config(config)
                consumers = {name: bucket.consumer(each) for name, each in consumers.items()}
        return cls(backup, config, _head(backup, consumers), bucket, notes)

    @property
    def outline(self) -> StreamOutline:
        return StreamOutline.of(self.config)

    @property
    def required_consumers(self) -> int:
        """How many consumers the restored stream must have. Others may expire, or be left out."""
        configs = [each.config for each in self.head.consumers.values()]
        return sum(
            not each.get("inactive_threshold") and not is_source_consumer(each)
            for each in configs
            if each.get("durable_name")
        )

    @property
    def skipped_consumers(self) -> tuple[str, ...]:
        return tuple(self.backup.head.consumers.keys() - self.head.consumers.keys())

    def check_messages_stay(self) -> None:
        """Raise `BadBackup` if an interest stream with no consumers would delete its messages."""
        head = self.head
        if self.outline.retention == "interest" and head.state.messages and not head.consumers:
            raise BadBackup(
                "an interest stream with no consumers would delete all its messages: restore it by"
                " itself with --retention limits, and change that back once the consumers exist"
            )

    async def chunks(self, progress: OnProgress) -> AsyncIterator[bytes]:
        """Yield the archive of one full backup, with any increments and changes merged in."""
        backup = self.backup
        if len(backup.directories) == 1 and self.head == backup.head and not self.bucket:
            async for chunk in backup.directories[0].chunks(progress):
                yield chunk
            return
        pending = bytearray(archive.encode_head(self.head, time.time_ns()))
        async for part in backup.parts(progress, self.skipped_consumers):
            if isinstance(part, GroupRecords):
                pending += encode_records(self._changed_records(part))
            else:
                pending += archive.encode_batch(self.bucket.messages(part) if self.bucket else part)
            if len(pending) >= FILE_CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
        yield bytes(pending + archive.END_MARK)

    def _changed_records(self, records: GroupRecords) -> GroupRecords:
        """Bring a group's records in line with the head: its outputs may be left out or renamed."""
        old, new = self.backup.config["name"], self.config["name"]
        keyed = self.head.consumers[records.group].state.jetray_keyed
        outputs = [
            replace(each, stream=new) if each.stream == old else each
            for each in (records.outputs if keyed and keyed.outputs else [])
        ]
        records = replace(records, outputs=outputs)
        return self.bucket.records(records) if self.bucket else records


def _changed_fields(old: StreamOutline, changes: RestoreOptions) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": changes.name,
        "subjects": list(changes.subjects) or None,
        "num_replicas": changes.replicas,
        "retention": changes.retention,
        "max_age": changes.max_age_ns,
    }
    if changes.max_age_ns:
        fields["duplicate_window"] = min(old.duplicate_window, changes.max_age_ns)
    return {key: value for key, value in fields.items() if value is not None}


def _head(backup: BackupChain, consumers: dict[str, ArchivedConsumer]) -> ArchiveHead:
    """Build the head to send, adding which stream was backed up if the archive does not say.

    An older jetray, or nats-server, does not record that within the archive.
    """
    state, created = replace(backup.head.state), backup.summary.created
    if created and not state.jetray_predecessors:
        state.jetray_predecessors = (Predecessor(parse_time(created), state.last_seq, 0),)
    return ArchiveHead(state, consumers)
