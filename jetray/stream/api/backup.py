"""A stream leader's part in backups and restores. The gateway drives both.

A backup reads from a pinned view of the store, so it shows one point in time and delays no write.
"""

from msgspec import Struct, msgpack
from msgspec.structs import replace

from jetray.backup.format.archive import encode_batch, encode_record
from jetray.backup.format.limits import (
    GATEWAY_TIMEOUT_S,
    LONG_RUN_MESSAGES,
    MAX_TRANSFERS,
    RUN_BYTES,
    RUN_MESSAGES,
)
from jetray.protocol.api import backup_api, errors
from jetray.protocol.api.backup_api import RESTORE_FAILED, SNAPSHOT_FAILED
from jetray.protocol.api.stream_api import Predecessor
from jetray.store.errors import Damaged
from jetray.store.format.run import encode_as_run
from jetray.store.messages.live import LiveMessages
from jetray.stream.api.calls import once_committed
from jetray.stream.api.info import stream_info
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.consumers.requests import check_consumer_count
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Sliced, Wait
from jetray.stream.state.entries import PutConsumer
from jetray.stream.write.writer import StreamWriter
from jetray.wire.api_call import ApiCall, Deferred, Fields, Permission, Retry
from jetray.wire.batch import StoredBatch
from jetray.wire.bitmaps import below
from jetray.wire.gateway import ApiRequest
from jetray.wire.restore import RestoreEnd


class _OpenBackup(Struct):
    messages: LiveMessages
    next_seq: int
    stream_seq: int  # the stream's last, when this was last read
    used_s: float

    def read(self) -> bytes:
        """Return about `RUN_BYTES` of the next messages as the archive has them, or none."""
        return self._read_long_runs() or self._read_batch()

    def _read_long_runs(self) -> bytes:
        """Take whole runs from the store, for as long as they are long and all live."""
        messages, parts, size_bytes = self.messages, list[bytes](), 0
        while size_bytes < RUN_BYTES:
            seq = next(messages.live.iter_equal_or_larger(self.next_seq), 0)
            if not seq or (record := messages.read_run(seq, LONG_RUN_MESSAGES)) is None:
                break
            part, last_seq = encode_record(record, seq)
            parts.append(part)
            self.next_seq, size_bytes = last_seq + 1, size_bytes + len(record)
        return b"".join(parts)

    def _read_batch(self) -> bytes:
        batch = self.messages.read(range(self.next_seq, self.messages.last_seq + 1), RUN_BYTES)
        if batch.seqs:
            self.next_seq = batch.seqs[-1] + 1
        return encode_batch(batch)


class BackupHandler:
    """Handles the `BACKUP.*` requests, and closes the backups that a gateway has abandoned."""

    def __init__(
        self, stream: StreamContext, writer: StreamWriter, proposer: RegistryProposer
    ) -> None:
        self._stream, self._replica, self._contents = stream, stream.replica, stream.contents
        self._writer, self._proposer = writer, proposer
        self._snapshots: dict[str, _OpenBackup] = {}

    def tick(self) -> None:
        for name, snapshot in list(self._snapshots.items()):
            if snapshot.used_s + GATEWAY_TIMEOUT_S <= self._replica.now.mono_s:
                self._close(name)
            else:
                self._replica.schedule_tick(snapshot.used_s + GATEWAY_TIMEOUT_S)

    @property
    def any_open(self) -> bool:
        return bool(self._snapshots)

    def resign(self) -> None:
        for name in list(self._snapshots):
            self._close(name)

    @ApiCall("BACKUP.OPEN", Permission.INTERNAL, Retry.NEVER)
    def open_snapshot(self, request: ApiRequest) -> Sliced[Fields]:
        """Pin the messages under the id in `names`. The body is the last sequence to leave out.

        Further `names` are the groups whose output positions are wanted.
        """
        name, after_seq = request.names[0], int(request.body)
        yield Wait.APPLIED
        stream, contents = self._stream, self._contents
        if len(self._snapshots) >= MAX_TRANSFERS:
            raise errors.TOO_MANY_REQUESTS()
        info = yield from stream_info(stream, b"")
        self._close(name)
        pinned, now_s = contents.messages.pin(), self._replica.now.mono_s
        self._snapshots[name] = _OpenBackup(pinned, after_seq + 1, contents.last_seq, now_s)
        self.tick()
        omitted = below(pinned.live, after_seq + 1)
        omitted.run_optimize()
        spec = contents.spec
        itself = Predecessor(spec.created_ns, contents.last_seq, stream.registry.epoch)
        positions = stream.state.output_positions
        senders = [sender for sender in request.names[1:] if sender in positions]
        extra = {
            "jetray_omitted": omitted.serialize() if after_seq else None,
            "jetray_places": stream.state.cursors,
            "jetray_predecessors": [*spec.predecessors, itself],
            "jetray_output_positions": {sender: positions[sender] for sender in senders},
        }
        return {"config": info["config"], "state": info["state"] | extra}

    @ApiCall("BACKUP.READ", Permission.INTERNAL, Retry.NEVER)
    def read_snapshot(self, request: ApiRequest) -> bytes:
        """Return a byte that says whether more follows, and then the snapshot's next messages."""
        snapshot = self._snapshots.get(request.names[0])
        if snapshot is None:
            raise SNAPSHOT_FAILED("the stream's leader has changed")
        try:
            data = snapshot.read()
        except Damaged as damage:
            raise SNAPSHOT_FAILED(f"{damage}; try again once they are repaired") from None
        if not data:
            return backup_api.NO_MORE
        busy = snapshot.stream_seq != self._contents.last_seq
        snapshot.stream_seq, snapshot.used_s = self._contents.last_seq, self._replica.now.mono_s
        return (backup_api.MORE_AND_BUSY if busy else backup_api.MORE) + data

    @ApiCall("BACKUP.CLOSE", Permission.INTERNAL, Retry.NEVER)
    def close_snapshot(self, request: ApiRequest) -> Fields:
        self._close(request.names[0])
        return {}

    def _close(self, name: str) -> None:
        if snapshot := self._snapshots.pop(name, None):
            snapshot.messages.close()

    @staticmethod
    def encode_messages(batch: StoredBatch) -> bytes:
        """Encode the body of `BACKUP.ADD`, which the leader can propose as it is."""
        return encode_as_run(batch)

    @ApiCall("BACKUP.ADD", Permission.INTERNAL, Retry.NEVER)
    def add_messages(self, request: ApiRequest) -> Deferred | None:
        """Propose a run of restored messages. `names` holds the last sequence of the run before.

        If that run was lost with its leader, the gateway is told to send this one again later.
        """
        self._require_staged()
        after_seq, last_seq = int(request.names[0]), self._writer.pending.last_seq
        if after_seq > last_seq:
            return None
        if after_seq == last_seq:
            if self._replica.refuses_messages:
                in_memory = self._contents.config.storage == "memory"
                raise errors.MEMORY_EXCEEDED() if in_memory else errors.STORAGE_EXCEEDED()
            self._writer.propose_restored(request.body)
        return once_committed(self._replica, {})

    def _require_staged(self) -> None:
        if not self._contents.spec.staged:
            raise RESTORE_FAILED("the stream is not being restored")

    @ApiCall("BACKUP.END", Permission.INTERNAL, Retry.NEVER)
    def end_restore(self, request: ApiRequest) -> Sliced[Fields]:
        """Restore the consumers and source cursors. `names` holds the last restored sequence.

        It comes once before, with only the groups with state, if there are records for them. The
        response names the Raft group of each of those.
        """
        self._require_staged()
        end, quota = msgpack.decode(request.body, type=RestoreEnd), request.quota.max_consumers
        writer, proposer = self._writer, self._proposer
        if writer.pending.last_seq < int(request.names[0]):
            raise RESTORE_FAILED("the stream has lost its messages")
        default = self._stream.limits.default_max_consumers
        check_consumer_count(len(end.consumers), end.max_consumers, quota, default)
        if end.last_seq > writer.pending.last_seq:
            writer.propose_skip(end.last_seq)
        for key, cursor in end.cursors.items():
            # A revision orders streams within one cluster, and this may be another.
            writer.set_cursor(key, replace(cursor, created_revision=0))
        yield from writer.propose_draft()
        for count, (config, resume) in enumerate(end.consumers, 1):
            if config.name not in proposer.proposed:
                raft_group, now_ns = proposer.next_raft_group(), self._replica.now.wall_ns
                proposer.propose_put(PutConsumer(raft_group, config, now_ns, "", resume))
            if count % RUN_MESSAGES == 0:
                yield Wait.NEXT_TURN
        yield Wait.APPLIED
        puts = proposer.proposed.items()
        return {"groups": {name: put.raft_group for name, put in puts if put.config.has_state}}
