"""A stream leader's part in snapshots and restores. The gateway drives both.

A snapshot reads from a pin of the store, so it is one point in time and holds up nothing.
"""

from functools import partial
from itertools import compress

from msgspec import Struct, json, msgpack
from msgspec.structs import replace

from jetray.backup.archive import encode_batch
from jetray.backup.limits import ORPHAN_S, RUN_BYTES, RUN_MESSAGES, TRANSFERS
from jetray.protocol import backup_api, errors
from jetray.protocol.backup_api import RESTORE_FAILED, SNAPSHOT_FAILED, Resume
from jetray.protocol.consumer_api import ConsumerConfig
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import Address
from jetray.protocol.stream_api import Predecessor
from jetray.protocol.traffic import Request, Response
from jetray.raft.entry import Kind
from jetray.replica.machine import Port
from jetray.store.damage import Damaged
from jetray.store.messages import Messages
from jetray.store.run import RunHead, decode_head, decode_run, encode_run
from jetray.stream import entries, marks
from jetray.stream.bitmaps import below
from jetray.stream.entries import Note, Place, Skip
from jetray.stream.feed import Feed
from jetray.stream.feed_registry import Put
from jetray.stream.feed_requests import check_consumers
from jetray.stream.info import stream_info
from jetray.stream.jobs import Job, Sliced, Wait
from jetray.stream.limits import Limits
from jetray.stream.notes import note_place, note_stored
from jetray.stream.pending import Pending
from jetray.stream.state import State
from jetray.stream.writer import Writer


class Ending(Struct):
    """The body of `BACKUP.END`."""

    last_seq: int
    consumers: list[tuple[ConsumerConfig, Resume]]
    max_consumers: int = -1  # the stream's own
    places: dict[str, Place] = {}  # of its sources


class _Snapshot(Struct):
    messages: Messages
    next_seq: int
    stream_seq: int  # the stream's last, when this was last read
    used_s: float


class Backups:
    def __init__(
        self,
        port: Port,
        state: State,
        feed: Feed,
        pending: Pending,
        writer: Writer,
        limits: Limits,
    ) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._feed = feed
        self._pending = pending
        self._writer = writer
        self._limits = limits
        self._snapshots: dict[str, _Snapshot] = {}

    def take(self, gateway: Address, request: Request) -> Job:
        """The first name is a snapshot's id, or the last sequence that was restored before."""
        port, name, action = self._port, request.names[0], request.action
        body: bytes | None = b"{}"
        try:
            if action == "BACKUP.READ":
                body = self._read(name)
            elif action == "BACKUP.OPEN":
                body = yield from self._open(name, int(request.body))
            elif action == "BACKUP.CLOSE":
                self._close(name)
            elif not self._contents.spec.staged:
                raise RESTORE_FAILED("the stream is not being restored")
            elif action == "BACKUP.END":
                ending = msgpack.decode(request.body, type=Ending)
                yield from self._end(int(name), ending, request.quota.max_consumers)
            elif self._add(int(name), request.body):
                lost = partial(port.answer, gateway, Response(request.id, None))
                return port.read(partial(port.answer, gateway, Response(request.id, body)), lost)
            else:
                body = None
        except ApiError as error:
            body = error.response("system_response")
        port.answer(gateway, Response(request.id, body))

    def tick(self) -> None:
        for name, snapshot in list(self._snapshots.items()):
            if snapshot.used_s + ORPHAN_S <= self._port.now.mono_s:
                self._close(name)
            else:
                self._port.wake(snapshot.used_s + ORPHAN_S)

    def resign(self) -> None:
        for name in list(self._snapshots):
            self._close(name)

    def _open(self, name: str, after_seq: int) -> Sliced[bytes]:
        yield Wait.SETTLE
        port, contents = self._port, self._contents
        if len(self._snapshots) >= TRANSFERS:
            raise errors.TOO_MANY_REQUESTS()
        info = yield from stream_info(port, contents, self._feed.consumer_count, b"")
        self._close(name)
        pinned = contents.messages.pin()
        self._snapshots[name] = _Snapshot(pinned, after_seq + 1, contents.last_seq, port.now.mono_s)
        self.tick()
        omitted = below(pinned.live, after_seq + 1)
        omitted.run_optimize()
        spec = contents.spec
        itself = Predecessor(spec.created_ns, contents.last_seq, self._feed.registry.epoch)
        extra = {
            "jetray_omitted": omitted.serialize() if after_seq else None,
            "jetray_places": self._state.places,
            "jetray_predecessors": [*spec.predecessors, itself],
        }
        return json.encode({"config": info["config"], "state": info["state"] | extra})

    def _read(self, name: str) -> bytes:
        snapshot = self._snapshots.get(name)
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
        snapshot.used_s = self._port.now.mono_s
        return (backup_api.MORE_AND_BUSY if busy else backup_api.MORE) + encode_batch(batch)

    def _close(self, name: str) -> None:
        if snapshot := self._snapshots.pop(name, None):
            snapshot.messages.close()

    def _add(self, after_seq: int, data: bytes) -> bool:
        """False if a run before it went to an earlier leader, and was lost."""
        pending = self._pending
        if after_seq != pending.last_seq:
            return after_seq < pending.last_seq
        if self._port.full:
            raise errors.STORAGE_EXCEEDED()
        head = decode_head(data)
        if 1 in head.has_headers:
            run = decode_run(data)
            run.note = entries.encode(self._note_for(head, run.headers))
            data = encode_run(run)
        self._port.propose(data, Kind.MESSAGES)
        pending.last_seq = head.seqs[-1]
        pending.last_time_ns = max(pending.last_time_ns, head.times[-1])
        return True

    def _note_for(self, head: RunHead, headers: list[bytes]) -> Note:
        """What the stream would have noted when these messages were published."""
        note, config, wall_ns = Note(), self._contents.config, self._port.now.wall_ns
        rows = zip(head.seqs, head.times, headers, strict=True)
        for seq, time_ns, header in compress(rows, headers):
            found = marks.read_marks(header)
            note_stored(note, config, found, seq, time_ns, wall_ns)
            note_place(note, found)
            if seq == head.seqs[-1]:
                note.last_id = found.get(marks.MESSAGE_ID, b"")
        return note

    def _end(self, after_seq: int, ending: Ending, quota: int) -> Job:
        port, consumers = self._port, self._feed.writer
        if self._pending.last_seq < after_seq:
            raise RESTORE_FAILED("the stream has lost its messages")
        default = self._limits.default_max_consumers
        check_consumers(len(ending.consumers), ending.max_consumers, quota, default)
        if ending.last_seq > self._pending.last_seq:
            self._writer.command(Skip(ending.last_seq))
            self._pending.last_seq = ending.last_seq
        if ending.places:
            # `born` orders streams within one cluster, and this may be another.
            places = {key: replace(place, born=0) for key, place in ending.places.items()}
            self._writer.note.places = places
            yield from self._writer.send(None)
        for count, (config, resume) in enumerate(ending.consumers, 1):
            if config.name not in consumers.puts:
                consumers.put(Put(consumers.next_group(), config, port.now.wall_ns, "", resume))
            if count % RUN_MESSAGES == 0:
                yield Wait.TURN
        yield Wait.SETTLE
