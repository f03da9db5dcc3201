"""What a restore sends to the server: a backup, with the changes that its user asked for."""

import time
from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from jetray.backup import renaming
from jetray.backup.archive import END, BadBackup, Consumer, Head, encode_batch, encode_head
from jetray.backup.consumers import serves_a_copy, with_replicas
from jetray.backup.directory import Backup, Progress
from jetray.backup.limits import FILE_CHUNK_BYTES
from jetray.backup.outline import Outline
from jetray.protocol.api_json import parse_time
from jetray.protocol.stream_api import Predecessor


class Changes(Struct, frozen=True):
    """None, or nothing, keeps what the backup has."""

    name: str | None = None
    subjects: tuple[str, ...] = ()
    replicas: int | None = None
    retention: str | None = None
    max_age_ns: int | None = None
    skipped_consumers: tuple[str, ...] = ()
    active: bool = False  # under a new name, it still acts on other streams and on subscribers


class Restoration(Struct):
    backup: Backup
    config: dict[str, Any]
    head: Head
    bucket: renaming.BucketRename | None
    notes: list[str]  # what was changed unasked, for the user

    @classmethod
    def of(cls, backup: Backup, changes: Changes) -> "Restoration":
        old = Outline.of(backup.config)
        config = backup.config | _changed_fields(old, changes)
        new, bucket, notes = Outline.of(config), None, list[str]()
        consumers = {
            name: replace(each, config=with_replicas(each.config, new.num_replicas, new.retention))
            for name, each in backup.head.consumers.items()
            if name not in changes.skipped_consumers
        }
        if new.name != old.name:
            if not changes.active:
                config, consumers, notes = renaming.isolated(config, consumers)
            if bucket := renaming.BucketRename.between(old.name, new.name):
                config = bucket.config(config)
                consumers = {name: bucket.consumer(each) for name, each in consumers.items()}
        return cls(backup, config, _head(backup, consumers), bucket, notes)

    @property
    def outline(self) -> Outline:
        return Outline.of(self.config)

    @property
    def lasting_consumers(self) -> int:
        """How many the stream must have once it is restored. Others may expire, or be left out."""
        configs = [each.config for each in self.head.consumers.values()]
        return sum(
            not each.get("inactive_threshold") and not serves_a_copy(each)
            for each in configs
            if each.get("durable_name")
        )

    def check_messages_stay(self) -> None:
        """Raises `BadBackup` if the stream would delete them for want of consumers."""
        head = self.head
        if self.outline.retention == "interest" and head.state.messages and not head.consumers:
            raise BadBackup(
                "an interest stream with no consumers would delete all its messages: restore it by"
                " itself with --retention limits, and change that back once the consumers exist"
            )

    async def file(self, progress: Progress) -> AsyncIterator[bytes]:
        """The one full backup that the server gets, in chunks."""
        backup = self.backup
        if len(backup.layers) == 1 and self.head == backup.head and not self.bucket:
            async for chunk in backup.layers[0].chunks(progress):
                yield chunk
            return
        pending = bytearray(encode_head(self.head, time.time_ns()))
        async for batch in backup.batches(progress):
            pending += encode_batch(self.bucket.messages(batch) if self.bucket else batch)
            if len(pending) >= FILE_CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
        yield bytes(pending + END)


def _changed_fields(old: Outline, changes: Changes) -> dict[str, Any]:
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


def _head(backup: Backup, consumers: dict[str, Consumer]) -> Head:
    """An older jetray, or nats-server, did not say within the data which stream it was."""
    state, created = replace(backup.head.state), backup.layers[-1].summary.created
    if created and not state.jetray_predecessors:
        state.jetray_predecessors = (Predecessor(parse_time(created), state.last_seq, 0),)
    return Head(state, consumers)
