"""What a leader logs unasked: new configs, and the removal of what has grown too old or too many.

Only the leader reads a clock for this, so replicas never differ.
"""

from math import inf

from pyroaring import BitMap64

from jetray.protocol.traffic import Route
from jetray.replica.assignment import Assignment
from jetray.replica.machine import Port
from jetray.stream import retention
from jetray.stream.entries import Configure, Forget, Trimmed, removal
from jetray.stream.filters import Filter
from jetray.stream.jobs import Intake, Job, Wait
from jetray.stream.limits import CLOCK_CHECK_S, EXPIRY_GAP_S
from jetray.stream.pending import Pending
from jetray.stream.publishing import Publishing
from jetray.stream.state import State
from jetray.stream.writer import Writer


class Upkeep:
    def __init__(
        self,
        port: Port,
        state: State,
        pending: Pending,
        writer: Writer,
        intake: Intake,
        publishing: Publishing,
    ) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._writer = writer
        self._intake = intake
        self._publishing = publishing
        self._due_s = inf
        self._rest_until_s = 0.0
        self._sweeping = False

    def adopt(self, assignment: Assignment) -> Job:
        """Traffic waits for this, so it is always judged by the config that it applies under."""
        state, contents = self._state, self._contents
        if assignment.revision > state.revision:
            now_ns = self._port.now.wall_ns
            self._writer.command(Configure(assignment.revision, assignment.spec, now_ns))
            yield Wait.SETTLE
            self._pending.last_seq, self._due_s = contents.last_seq, inf
            if not contents.config.allow_atomic:
                self._publishing.atomic.abandon_all()
            if not contents.config.allow_batched:
                self._publishing.fast.drop_all()
        subjects = tuple(subject.encode() for subject in contents.config.subjects)
        account, name = contents.spec.account, contents.config.name
        self._port.announce(
            Route(self._port.address.box, "stream", account, name, "", subjects, state.revision)
        )
        if state.trim_due:
            yield from self._trim()
        if contents.config.max_age:
            yield from self._writer.remove(retention.too_old(contents, self._port.now.wall_ns))

    def flush(self) -> None:
        if self._sweeping:
            return
        if self._due_s == inf:
            self._due_s = self._next_due_s()
        due_s = min(self._due_s, self._publishing.fast.check_s)
        if due_s != inf:
            self._port.wake(due_s)

    def tick(self) -> None:
        due_s = min(self._due_s, self._publishing.fast.check_s)
        if due_s <= self._port.now.mono_s and not self._sweeping:
            self._sweeping = True
            self._intake.submit(self._sweep())

    def _next_due_s(self) -> float:
        contents, config = self._contents, self._contents.config
        due_ns = self._state.ids.oldest_bucket_ns
        if due_ns is not None:
            due_ns += config.duplicate_window
        if config.max_age and contents.count:
            expiry_ns = contents.messages.time_of(contents.first_seq) + config.max_age
            due_ns = expiry_ns if due_ns is None else min(due_ns, expiry_ns)
        if due_ns is None:
            return inf
        now = self._port.now
        wait_s = min((due_ns - now.wall_ns) / 1e9 + 0.001, CLOCK_CHECK_S)
        return max(now.mono_s + wait_s, self._rest_until_s)

    def _sweep(self) -> Job:
        """One slice of each kind of expiry. Traffic does not wait for it to apply."""
        contents, now = self._contents, self._port.now
        self._rest_until_s = now.mono_s + EXPIRY_GAP_S
        proposed = False
        if contents.config.max_age and (old := retention.too_old(contents, now.wall_ns)):
            part = next(contents.slices(old))
            self._pending.cut_seq = max(self._pending.cut_seq, part.max() + 1)
            self._writer.command(removal(part))
            proposed = True
            if len(part) < len(old):
                self._rest_until_s = now.mono_s
        upto_ns = now.wall_ns - contents.config.duplicate_window
        bucket_ns = self._state.ids.oldest_bucket_ns
        if bucket_ns is not None and bucket_ns <= upto_ns:
            self._writer.command(Forget(upto_ns))
            proposed, self._rest_until_s = True, now.mono_s
        self._publishing.fast.expire()
        yield from self._writer.send(None)
        if proposed:
            self._port.read(self._swept)
        else:
            self._swept()

    def _swept(self) -> None:
        self._sweeping, self._due_s = False, inf

    def _trim(self) -> Job:
        contents = self._contents
        limit = contents.config.max_msgs_per_subject
        if limit > 0:
            excess = BitMap64()
            for found, _ in contents.table.scan(Filter(b">"), contents.slice_size):
                excess |= retention.over_subject_limit((seqs for _, seqs in found), limit)
                yield Wait.TURN
            yield from self._writer.remove(excess)
        for seqs in retention.over_stream_limits(contents):
            yield from self._writer.remove(seqs)
        self._writer.command(Trimmed())
        yield Wait.SETTLE
