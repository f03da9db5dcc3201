"""Makes a new backup out of part of another.

The last sequence is kept whatever is left out, so that no sequence is ever used twice. A
group's values and outputs are not messages, so no selection leaves them out.
"""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from jetray.backup.edit.obfuscation import Obfuscator
from jetray.backup.format import archive
from jetray.backup.format.archive import ArchivedConsumer, ArchivedStreamState, ParkedKey
from jetray.backup.format.compression import BadBackup, padding
from jetray.backup.format.group_records import ArchivedOutput, GroupRecords, encode_records
from jetray.backup.storage import directory
from jetray.backup.storage.directory import BackupChain, BackupSummary, OnProgress
from jetray.backup.storage.writing import BackupDraft
from jetray.protocol import headers
from jetray.protocol.api import group_api
from jetray.protocol.api.api_json import format_time
from jetray.protocol.publish_headers import MAX_HEADER_BYTES
from jetray.protocol.subjects import matches
from jetray.wire.batch import StoredBatch

_NO_END = 1 << 64
_HEAD_ROOM_BYTES = 4096  # the state grows once the messages have been counted
_KEY_ROOM_BYTES = 2 * group_api.KEY_BYTES  # and a parked key may grow with its message
# What nats-server counts for a message beside its own bytes, and for having headers.
_OVERHEAD_BYTES = {"file": (30, 4), "memory": (16, 0)}

_ParkedBySeq = dict[int, list[tuple[str, ParkedKey]]]  # each with its message group's key setting


class Edit(Struct, frozen=True):
    """Which messages an edit keeps, and which headers it sets or drops.

    Ranges include both ends. Header names match in any letter case.
    """

    subjects: tuple[bytes, ...] = ()
    first_seq: int = 0
    last_seq: int = _NO_END
    first_ns: int = 0
    last_ns: int = _NO_END
    set_headers: tuple[tuple[bytes, bytes], ...] = ()
    drop_headers: tuple[bytes, ...] = ()

    def select(self, batch: StoredBatch) -> StoredBatch:
        passes = {
            subject: not self.subjects or any(matches(each, subject) for each in self.subjects)
            for subject in set(batch.subjects)
        }
        wanted = [
            passes[subject]
            and self.first_seq <= seq <= self.last_seq
            and self.first_ns <= time_ns <= self.last_ns
            for seq, time_ns, subject in zip(batch.seqs, batch.times, batch.subjects, strict=True)
        ]
        return directory.select(batch, wanted)

    def with_headers(self, batch: StoredBatch) -> StoredBatch:
        if self.set_headers or self.drop_headers:
            edited = {block: self._edited(block) for block in set(batch.headers)}
            return replace(batch, headers=list(map(edited.__getitem__, batch.headers)))
        return batch

    def without_dropped_headers(self, records: GroupRecords) -> GroupRecords:
        """Drop headers from a group's outputs too, which will become messages."""
        if not self.drop_headers:
            return records
        dropping = Edit(drop_headers=self.drop_headers)
        outputs = [replace(one, headers=dropping._edited(one.headers)) for one in records.outputs]
        return replace(records, outputs=outputs)

    def _edited(self, block: bytes) -> bytes:
        names = {name.lower() for name in (*self.drop_headers, *dict(self.set_headers))}
        if block:
            block = headers.without(block, lambda name: name.strip().lower() in names)
        return headers.extend(block, self.set_headers) if self.set_headers else block


class EditResult(Struct):
    """How many messages an edit wrote, and which of the headers to drop it never found."""

    messages: int
    absent_headers: list[bytes]  # of those to drop, the ones that no message had


async def edit(
    source: BackupChain, draft: BackupDraft, wanted: Edit, obfuscate: bool, progress: OnProgress
) -> EditResult:
    """Write the selected messages of `source` into `draft`, edited and perhaps obfuscated.

    The archive's head comes first, but counts the messages. So a file that cannot be rewound takes
    two passes over the source, and `progress` is given half of each.
    """
    old, config, consumers = source.head.state, source.config, source.head.consumers
    mask = Obfuscator() if obfuscate else None
    if mask is not None:
        config = mask.config(config)
        consumers = {
            _masked_name(name, mask): _masked_consumer(each, mask)
            for name, each in consumers.items()
        }
    first_seq = old.last_seq + 1 if old.first_seq else 0
    state = ArchivedStreamState(first_seq=first_seq, last_seq=old.last_seq)
    state = replace(state, consumer_count=len(consumers), jetray_exact=True)
    parked = _parked_by_seq(consumers)
    is_whole = wanted == Edit() and not obfuscate
    if is_whole:
        state.last_ts = old.last_ts
    if not obfuscate:
        state.jetray_predecessors = old.jetray_predecessors
        state.jetray_source_cursors = old.jetray_source_cursors
    head, now_ns = archive.ArchiveHead(state, consumers), time.time_ns()
    unseen, absent = _unfinished_seqs(consumers), list(wanted.drop_headers)
    room_bytes = len(archive.encode_head(head, now_ns)) * 5 // 4 + _HEAD_ROOM_BYTES
    room_bytes += _KEY_ROOM_BYTES * sum(map(len, parked.values()))

    async def edited_parts(progress: OnProgress) -> AsyncIterator[StoredBatch | GroupRecords]:
        async for part in source.parts(progress):
            if isinstance(part, GroupRecords):
                records, group = (
                    wanted.without_dropped_headers(part),
                    source.head.consumers[part.group],
                )
                yield records if mask is None else _masked_records(records, group, mask)
                continue
            batch = wanted.select(part)
            if absent:
                joined = b"".join(batch.headers).lower()
                absent[:] = [name for name in absent if b"\n%b:" % name.lower() not in joined]
            if batch.seqs:
                batch = wanted.with_headers(batch)
                yield batch if mask is None else _masked(batch, mask)

    def half_progress(size_bytes: int) -> None:
        progress(size_bytes // 2)

    file = draft.file
    if file.can_rewind:
        await file.write(bytes(room_bytes))
    async for part in edited_parts(progress if file.can_rewind else half_progress):
        if isinstance(part, StoredBatch):
            if parked:
                _find_keys(part, parked)
            if max(map(len, part.headers)) > MAX_HEADER_BYTES:
                raise BadBackup(f"a message would have over {MAX_HEADER_BYTES} bytes of headers")
            unseen.difference_update(part.seqs)
            if not is_whole:
                state.last_ts = format_time(part.times[-1])
            _count(state, part, "memory" if config.get("storage") == "memory" else "file")
        if file.can_rewind:
            await file.write(_encoded(part))
    if wanted != Edit():
        _forget(consumers, unseen)
    encoded = archive.encode_head(head, now_ns)
    if file.can_rewind:
        await file.write(archive.END_MARK)
        await file.rewind()
        await file.write(encoded + padding(room_bytes - len(encoded)))
    else:
        file.expect(max(state.size_bytes, source.size_bytes))
        await file.write(encoded)
        async for part in edited_parts(half_progress):
            await file.write(_encoded(part))
        await file.write(archive.END_MARK)
        for each in source.directories:
            await each.require_unchanged()
    account = "" if obfuscate else source.summary.account
    created = source.summary.created if is_whole else ""
    draft.finish(BackupSummary(config, directory.state_json(state), None, created, account))
    return EditResult(state.messages, absent)


def _encoded(part: StoredBatch | GroupRecords) -> bytes:
    return encode_records(part) if isinstance(part, GroupRecords) else archive.encode_batch(part)


def _unfinished_seqs(consumers: dict[str, ArchivedConsumer]) -> set[int]:
    return {seq for each in consumers.values() for table in _tables(each) for seq in table}


def _forget(consumers: dict[str, ArchivedConsumer], seqs: set[int]) -> None:
    """Remove what consumers know of messages that are left out, such as a parked key."""
    for consumer in consumers.values():
        for table in _tables(consumer):
            for seq in table.keys() & seqs:
                del table[seq]


def _tables(consumer: ArchivedConsumer) -> list[dict[int, Any]]:
    """Return each map of a consumer's state that is keyed by stream sequence."""
    state = consumer.state
    return [state.pending or {}, state.redelivered or {}, state.jetray_parked or {}]


def _key_setting(consumer: ArchivedConsumer) -> str:
    """Return a message group's key setting, or "" for any other consumer."""
    metadata = consumer.config.get("metadata")
    setting = str(metadata.get(group_api.KEY, "")) if isinstance(metadata, dict) else ""
    if setting:
        group_api.check_settings({group_api.KEY: setting})
    return setting


def _parked_by_seq(consumers: dict[str, ArchivedConsumer]) -> _ParkedBySeq:
    found: _ParkedBySeq = {}
    for consumer in consumers.values():
        for seq, parked in (consumer.state.jetray_parked or {}).items():
            if setting := _key_setting(consumer):
                found.setdefault(seq, []).append((setting, parked))
    return found


def _find_keys(batch: StoredBatch, parked: _ParkedBySeq) -> None:
    """Rename each parked key to the key that its edited message now has."""
    for seq in parked.keys() & batch.seqs:
        place = batch.seqs.index(seq)
        for setting, each in parked[seq]:
            column = batch.headers if group_api.is_in_header(setting) else batch.subjects
            (each.key,) = group_api.key_reader(setting)([column[place]])


def _key_mask(consumer: ArchivedConsumer, mask: Obfuscator) -> Callable[[bytes], bytes]:
    return mask.text if group_api.is_in_header(_key_setting(consumer)) else mask.subject


def _masked_consumer(consumer: ArchivedConsumer, mask: Obfuscator) -> ArchivedConsumer:
    masked_key = _key_mask(consumer, mask)
    parked = {
        seq: ParkedKey(masked_key(each.key), mask.text(each.reason), _masked_error(each, mask))
        for seq, each in (consumer.state.jetray_parked or {}).items()
    }
    state = replace(consumer.state, jetray_parked=parked or None)
    if (keyed := state.jetray_keyed) is not None:
        outputs = {_masked_name(stream, mask): count for stream, count in keyed.outputs.items()}
        state.jetray_keyed = replace(keyed, outputs=outputs)
    return ArchivedConsumer(mask.config(consumer.config), state)


def _masked_error(parked: ParkedKey, mask: Obfuscator) -> str:
    return parked.error and mask.text(parked.error.encode()).decode()[: group_api.ERROR_BYTES]


def _masked_name(name: str, mask: Obfuscator) -> str:
    return mask.name(name.encode()).decode()


def _masked_records(
    records: GroupRecords, group: ArchivedConsumer, mask: Obfuscator
) -> GroupRecords:
    masked_key = _key_mask(group, mask)
    values = [
        replace(each, key=masked_key(each.key), data=mask.payload(each.data))
        for each in records.values
    ]
    outputs = [
        ArchivedOutput(
            _masked_name(each.stream, mask),
            mask.subject(each.subject),
            each.headers and mask.headers(each.headers),
            mask.payload(each.payload),
        )
        for each in records.outputs
    ]
    return GroupRecords(_masked_name(records.group, mask), values, outputs)


def _masked(batch: StoredBatch, mask: Obfuscator) -> StoredBatch:
    subjects = {subject: mask.subject(subject) for subject in set(batch.subjects)}
    return replace(
        batch,
        subjects=list(map(subjects.__getitem__, batch.subjects)),
        headers=[block and mask.headers(block) for block in batch.headers],
        payloads=list(map(mask.payload, batch.payloads)),
    )


def _count(state: ArchivedStreamState, batch: StoredBatch, storage: str) -> None:
    per_message, per_header = _OVERHEAD_BYTES[storage]
    if not state.messages:
        state.first_seq, state.first_ts = batch.seqs[0], format_time(batch.times[0])
    count = len(batch.seqs)
    state.messages += count
    state.size_bytes += per_message * count + per_header * (count - batch.headers.count(b""))
    for column in (batch.subjects, batch.headers, batch.payloads):
        state.size_bytes += sum(map(len, column))
