"""The part that a group with state has in its stream's backups. The gateway drives it.

A group's *cut* is its committed delivery state, and a pinned view of its records at that entry.
A gateway sends `PREPARE`, pins the stream's messages, sends `OPEN`, and at last reads the records.

- On a limits stream the cut is taken at `PREPARE`, so the group is not ahead of the messages.
- A WorkQueue or interest stream removes what is acked, so there it is taken at `OPEN`. Otherwise a
  message that is acked in between would be in the backup neither as a message nor as an effect.
  Until then, commits of messages that came after `PREPARE` are told to try again. Such a message
  may be missing from the pinned ones, and a restored source would then copy it a second time.
- Outputs for the group's own stream stay in the outbox from `PREPARE` to `OPEN`. A request in
  flight may still store some, so `OPEN` says how many the pinned messages have.
"""

from itertools import islice

from msgspec import Struct, json
from msgspec.structs import replace

from jetray.backup.format import limits
from jetray.backup.format.archive import ArchivedConsumer
from jetray.backup.format.group_records import (
    AckedMeanwhile,
    ArchivedKeyedState,
    ArchivedOutput,
    ArchivedValue,
    GroupRecords,
    encode_records,
)
from jetray.consumer.api.backup import backup_state
from jetray.consumer.api.calls import Continuation
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.state import records
from jetray.consumer.state.keyed_state import Target
from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.backup_api import SNAPSHOT_FAILED
from jetray.roaring import BitMap64
from jetray.store.errors import Damaged
from jetray.store.messages.live import LiveMessages
from jetray.wire.api_call import ApiCall, Fields, Permission, Result, Retry
from jetray.wire.bitmaps import oldest
from jetray.wire.consumer_feed import OutputPosition
from jetray.wire.gateway import ApiRequest
from jetray.wire.restore import RecordsPage


class _Cut(Struct):
    consumer: ArchivedConsumer
    view: LiveMessages
    output_seqs: BitMap64
    clock_offset_ns: int
    own_target: Target | None  # the queue for the group's own stream


class _OpenBackup(Struct):
    cursor: int  # at `PREPARE`
    unfinished: BitMap64  # likewise
    known_seq: int  # the stream had reached it by then
    expiry_s: float
    cut: _Cut | None = None
    is_open: bool = False


class StateBackups:
    """Handles the `GROUP.BACKUP.*` requests, whose third name is the backup's id."""

    def __init__(
        self, context: LeaderContext, session: StreamSession, commits: CommitHandler
    ) -> None:
        self._context, self._session, self._commits = context, session, commits
        self._backups: dict[str, _OpenBackup] = {}

    @property
    def any_open(self) -> bool:
        return bool(self._backups)

    def flush(self) -> None:
        """Close the backups that their gateways have abandoned."""
        for name, backup in list(self._backups.items()):
            if self._context.now_s >= backup.expiry_s:
                self._close(name)
            else:
                self._context.replica.schedule_tick(backup.expiry_s)

    def resign(self) -> None:
        for name in list(self._backups):
            self._close(name)

    @ApiCall("GROUP.BACKUP.PREPARE", Permission.INTERNAL, Retry.READ_ONLY)
    def prepare(self, request: ApiRequest) -> Result | Continuation:
        """Return the name under which the group's outputs are counted by their streams."""
        return self._prepare(request.names[2])

    @ApiCall("GROUP.BACKUP.OPEN", Permission.INTERNAL, Retry.READ_ONLY)
    def open(self, request: ApiRequest) -> ArchivedConsumer:
        """Return the group as the archive's head has it.

        The body is the stream's `OutputPosition` for this group as of the pinned messages, or null.
        """
        backup = self._renewed(request.names[2])
        if backup.cut is None:
            backup.cut = self._cut(self._acked_since(backup))
        elif not (backup.is_open or self._keeps_acked):
            self._close(request.names[2])
            raise SNAPSHOT_FAILED("the stream's retention has changed")
        position = json.decode(request.body, type=OutputPosition | None)
        if position is not None and not backup.is_open:
            self._leave_out_stored(backup.cut, position)
        backup.is_open = True
        self._update_hold()
        return backup.cut.consumer

    @ApiCall("GROUP.BACKUP.RENEW", Permission.INTERNAL, Retry.READ_ONLY)
    def renew(self, request: ApiRequest) -> Fields:
        self._renewed(request.names[2])
        return {}

    @ApiCall("GROUP.BACKUP.READ", Permission.INTERNAL, Retry.READ_ONLY)
    def read(self, request: ApiRequest) -> bytes:
        """Return a `RecordsPage`. The body is the sequence of the record to start at."""
        cut, messages = self._renewed(request.names[2]).cut, self._context.replica.messages
        if cut is None:
            raise SNAPSHOT_FAILED("its backup was never opened")
        live = cut.view.live
        seqs = list(islice(live.iter_equal_or_larger(int(request.body)), limits.RUN_RECORDS))
        try:
            batch = cut.view.read(seqs, limits.RUN_BYTES)
        except Damaged as damage:
            raise SNAPSHOT_FAILED(f"{damage}; try again once they are repaired") from None
        found, offset_ns = GroupRecords(self._context.spec.name, [], []), cut.clock_offset_ns
        for seq, subject, header, payload in zip(
            batch.seqs, batch.subjects, batch.headers, batch.payloads, strict=True
        ):
            if subject[0] == records.VALUE_MARK:
                key, value = records.decode_value(header, payload)
                expiry_ns = value.expiry_ns and max(value.expiry_ns - offset_ns, 1)
                updated_ns = max(value.updated_ns - offset_ns, 0)
                found.values.append(ArchivedValue(key, payload, updated_ns, expiry_ns))
            elif seq in cut.output_seqs:  # a forced recovery may have left one in no queue
                subject_and_block = records.decode_output(header)
                found.outputs.append(ArchivedOutput(subject.decode(), *subject_and_block, payload))
        next_seq = batch.seqs[-1] + 1 if batch.seqs and batch.seqs[-1] < live.max() else 0
        blocks = encode_records(found) if found.values or found.outputs else b""
        return RecordsPage(blocks, next_seq, messages.last_seq).encode()

    @ApiCall("GROUP.BACKUP.CLOSE", Permission.INTERNAL, Retry.READ_ONLY)
    def close(self, request: ApiRequest) -> Fields:
        self._close(request.names[2])
        return {}

    @property
    def _keeps_acked(self) -> bool:
        return self._context.definition.retention == "limits"

    def _prepare(self, name: str) -> Result | Continuation:
        context, committed = self._context, self._context.committed
        if not committed.start_count or committed.stream_position[0] != context.definition.epoch:
            context.propose_position()  # where it starts may be waiting for an entry
            return lambda: self._prepare(name)
        self._close(name)
        if len(self._backups) >= limits.MAX_TRANSFERS:
            raise errors.TOO_MANY_REQUESTS()
        unfinished = committed.unfinished | committed.unremoved
        backlog, expiry_s = self._session.backlog.seqs, context.now_s + limits.PREPARED_S
        known_seq = max(context.state.cursor, backlog.max() if backlog else 0)
        backup = _OpenBackup(committed.cursor, unfinished, known_seq, expiry_s)
        self._backups[name] = backup
        if self._keeps_acked:
            backup.cut = self._cut(None)
        self._update_hold()
        return {"sender": context.replica.address.mailbox}

    def _acked_since(self, backup: _OpenBackup) -> AckedMeanwhile | None:
        """Say what the pinned messages of a WorkQueue may include, though it is finished."""
        if self._context.definition.retention != "workqueue":
            return None
        finished = backup.unfinished - self._context.committed.unfinished
        return AckedMeanwhile(backup.cursor, list(finished))

    def _cut(self, acked: AckedMeanwhile | None) -> _Cut:
        context, committed = self._context, self._context.committed
        view, output_seqs, counts = context.replica.messages.pin(), BitMap64(), dict[str, int]()
        for stream, target in committed.keyed.targets.items():
            seqs = target.seqs & view.live
            counts[stream] = len(seqs)
            output_seqs |= seqs
        state = backup_state(committed, context.config.max_deliver)
        state.jetray_keyed = ArchivedKeyedState(context.record_store.value_count, counts, acked)
        consumer = ArchivedConsumer(consumer_api.config_json(context.config), state)
        own = committed.keyed.targets.get(context.spec.stream)
        if own is not None:
            own = replace(own, seqs=own.seqs.copy())
        return _Cut(consumer, view, output_seqs, committed.clock_offset_ns, own)

    def _leave_out_stored(self, cut: _Cut, position: OutputPosition) -> None:
        """Take out of a cut the outputs that are among the pinned messages of its own stream."""
        own, keyed = cut.own_target, cut.consumer.state.jetray_keyed
        if own is not None and own.series == position.series and position.count > own.dequeued:
            assert keyed is not None
            cut.output_seqs -= oldest(own.seqs, position.count - own.dequeued)
            keyed.outputs[self._context.spec.stream] = len(own.seqs & cut.output_seqs)

    def _renewed(self, name: str) -> _OpenBackup:
        backup = self._backups.get(name)
        if backup is None:
            raise SNAPSHOT_FAILED("its leader has changed, or has waited too long for the backup")
        backup.expiry_s = self._context.now_s + limits.GATEWAY_TIMEOUT_S
        return backup

    def _close(self, name: str) -> None:
        backup = self._backups.pop(name, None)
        if backup is not None and backup.cut is not None:
            backup.cut.view.close()
        self._update_hold()

    def _update_hold(self) -> None:
        prepared = [backup for backup in self._backups.values() if not backup.is_open]
        self._commits.sender.held_stream = self._context.spec.stream if prepared else ""
        known_seqs = [backup.known_seq for backup in prepared if backup.cut is None]
        self._commits.held_after_seq = min(known_seqs) if known_seqs else None
