"""A stream leader's part in backups and restores. The gateway drives both.

A backup reads from a pinned view of the store, so it shows one point in time and delays no write.
"""

from itertools import compress

from msgspec import Struct, msgpack
from msgspec.structs import replace

from jetray.backup.format.archive import encode_batch
from jetray.backup.format.limits import GATEWAY_TIMEOUT_S, MAX_TRANSFERS, RUN_BYTES, RUN_MESSAGES
from jetray.protocol import publish_headers
from jetray.protocol.api import backup_api, errors
from jetray.protocol.api.backup_api import RESTORE_FAILED, SNAPSHOT_FAILED
from jetray.protocol.api.stream_api import Predecessor
from jetray.raft.entry import EntryKind
from jetray.replica.machine import ReplicaContext
from jetray.store.errors import Damaged
from jetray.store.format.run import RunHead, decode_head, decode_run, encode_run
from jetray.store.messages.live import LiveMessages
from jetray.stream.api.calls import once_committed
from jetray.stream.api.info import stream_info
from jetray.stream.consumers.registry import PutConsumer
from jetray.stream.consumers.requests import check_consumer_count
from jetray.stream.consumers.stream_consumers import StreamConsumers
from jetray.stream.jobs import Sliced, Wait
from jetray.stream.limits import Limits
from jetray.stream.state import entries
from jetray.stream.state.entries import SkipSequences, WriteMeta
from jetray.stream.state.state import StreamState
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.write_meta import add_id_and_timers, add_source_cursor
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


class BackupHandler:
    """Handles the `BACKUP.*` requests, and closes the backups that a gateway has abandoned."""

    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        feed: StreamConsumers,
        pending: PendingWrites,
        writer: StreamWriter,
        limits: Limits,
    ) -> None:
        self._replica = replica
        self._state = state
        self._contents = state.contents
        self._feed = feed
        self._pending = pending
        self._writer = writer
        self._limits = limits
        self._snapshots: dict[str, _OpenBackup] = {}

    def tick(self) -> None:
        for name, snapshot in list(self._snapshots.items()):
            if snapshot.used_s + GATEWAY_TIMEOUT_S <= self._replica.now.mono_s:
                self._close(name)
            else:
                self._replica.schedule_tick(snapshot.used_s + GATEWAY_TIMEOUT_S)

    def resign(self) -> None:
        for name in list(self._snapshots):
            self._close(name)

    @ApiCall("BACKUP.OPEN", Permission.INTERNAL, Retry.NEVER)
    def open_snapshot(self, request: ApiRequest) -> Sliced[Fields]:
        """Pin the messages under the id in `names`. The body is the last sequence to leave out."""
        name, after_seq = request.names[0], int(request.body)
        yield Wait.APPLIED
        replica, contents = self._replica, self._contents
        if len(self._snapshots) >= MAX_TRANSFERS:
            raise errors.TOO_MANY_REQUESTS()
        info = yield from stream_info(replica, contents, self._feed.consumer_count, b"")
        self._close(name)
        pinned = contents.messages.pin()
        self._snapshots[name] = _OpenBackup(
            pinned, after_seq + 1, contents.last_seq, replica.now.mono_s
        )
        self.tick()
        omitted = below(pinned.live, after_seq + 1)
        omitted.run_optimize()
        spec = contents.spec
        itself = Predecessor(spec.created_ns, contents.last_seq, self._feed.registry.epoch)
        extra = {
            "jetray_omitted": omitted.serialize() if after_seq else None,
            "jetray_places": self._state.cursors,
            "jetray_predecessors": [*spec.predecessors, itself],
        }
        return {"config": info["config"], "state": info["state"] | extra}

    @ApiCall("BACKUP.READ", Permission.INTERNAL, Retry.NEVER)
    def read_snapshot(self, request: ApiRequest) -> bytes:
        """Return a byte that says whether more follows, and then the snapshot's next messages."""
        snapshot = self._snapshots.get(request.names[0])
        if snapshot is None:
            raise SNAPSHOT_FAILED("the stream's leader has changed")
        messages = snapshot.messages
        try:
            batch = messages.read(range(snapshot.next_seq, messages.last_seq + 1), RUN_BYTES)
        except Damaged as damage:
            raise SNAPSHOT_FAILED(f"{damage}; try again once they are repaired") from None
        if not batch.seqs:
            return backup_api.NO_MORE
        busy = snapshot.stream_seq != self._contents.last_seq
        snapshot.next_seq, snapshot.stream_seq = batch.seqs[-1] + 1, self._contents.last_seq
        snapshot.used_s = self._replica.now.mono_s
        return (backup_api.MORE_AND_BUSY if busy else backup_api.MORE) + encode_batch(batch)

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
        return encode_run(batch.as_run())

    @ApiCall("BACKUP.ADD", Permission.INTERNAL, Retry.NEVER)
    def add_messages(self, request: ApiRequest) -> Deferred | None:
        """Propose a run of restored messages. `names` holds the last sequence of the run before.

        If that run was lost with its leader, the gateway is told to send this one again later.
        """
        self._require_staged()
        after_seq, data, pending = int(request.names[0]), request.body, self._pending
        if after_seq != pending.last_seq:
            return once_committed(self._replica, {}) if after_seq < pending.last_seq else None
        if self._replica.disk_full:
            raise errors.STORAGE_EXCEEDED()
        head = decode_head(data)
        if 1 in head.has_headers:
            run = decode_run(data)
            run.metadata = entries.encode(self._meta_for(head, run.headers))
            data = encode_run(run)
        self._replica.propose(data, EntryKind.MESSAGES)
        pending.last_seq = head.seqs[-1]
        pending.last_time_ns = max(pending.last_time_ns, head.times[-1])
        return once_committed(self._replica, {})

    def _require_staged(self) -> None:
        if not self._contents.spec.staged:
            raise RESTORE_FAILED("the stream is not being restored")

    def _meta_for(self, head: RunHead, headers: list[bytes]) -> WriteMeta:
        """Return the metadata that the stream would have logged when these messages were published."""
        meta, config, wall_ns = WriteMeta(), self._contents.config, self._replica.now.wall_ns
        rows = zip(head.seqs, head.times, headers, strict=True)
        for seq, time_ns, header in compress(rows, headers):
            found = publish_headers.parse_nats_headers(header)
            add_id_and_timers(meta, config, found, seq, time_ns, wall_ns)
            add_source_cursor(meta, found)
            if seq == head.seqs[-1]:
                meta.last_id = found.get(publish_headers.MESSAGE_ID, b"")
        return meta

    @ApiCall("BACKUP.END", Permission.INTERNAL, Retry.NEVER)
    def end_restore(self, request: ApiRequest) -> Sliced[Fields]:
        """Restore the consumers and source cursors. `names` holds the last restored sequence."""
        self._require_staged()
        ending, quota = msgpack.decode(request.body, type=RestoreEnd), request.quota.max_consumers
        replica, consumers = self._replica, self._feed.proposer
        if self._pending.last_seq < int(request.names[0]):
            raise RESTORE_FAILED("the stream has lost its messages")
        default = self._limits.default_max_consumers
        check_consumer_count(len(ending.consumers), ending.max_consumers, quota, default)
        if ending.last_seq > self._pending.last_seq:
            self._writer.propose_command(SkipSequences(ending.last_seq))
            self._pending.last_seq = ending.last_seq
        if ending.cursors:
            # `born` orders streams within one cluster, and this may be another.
            cursors = {
                key: replace(cursor, created_revision=0) for key, cursor in ending.cursors.items()
            }
            self._writer.meta.cursors = cursors
            yield from self._writer.propose_draft(None)
        for count, (config, resume) in enumerate(ending.consumers, 1):
            if config.name not in consumers.proposed:
                consumers.propose_put(
                    PutConsumer(
                        consumers.next_raft_group(), config, replica.now.wall_ns, "", resume
                    )
                )
            if count % RUN_MESSAGES == 0:
                yield Wait.NEXT_TURN
        yield Wait.APPLIED
        return {}
