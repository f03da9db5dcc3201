"""What a leader logs unasked: new configs, and whatever comes with time.

Only the leader decides these, so replicas never differ.
"""

from math import inf

from pyroaring import BitMap64

from jetray.protocol.backup_api import staging_account
from jetray.protocol.traffic import Route
from jetray.replica.assignment import Assignment
from jetray.replica.machine import Port
from jetray.stream import retention
from jetray.stream.clock_watch import ClockWatch
from jetray.stream.clockwork import Clockwork
from jetray.stream.entries import Configure, Trimmed
from jetray.stream.expiry import Expiry
from jetray.stream.filters import Filter
from jetray.stream.jobs import Intake, Job, Wait
from jetray.stream.limits import CLOCK_CHECK_S, EXPIRY_GAP_S
from jetray.stream.pending import Pending
from jetray.stream.provenance import with_intake
from jetray.stream.publishing import Publishing
from jetray.stream.state import State
from jetray.stream.writer import Writer


class Upkeep:
    def __init__(
        self,
        port: Port,
        state: State,
        expiry: Expiry,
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
        self._clockwork = Clockwork(port, state, expiry, pending, publishing.admission, writer)
        self._clock_watch = ClockWatch(port, state, pending, writer)
        self._rest_until_s = 0.0
        self._sweeping = False

    def adopt(self, assignment: Assignment) -> Job:
        """Traffic waits for this, so it is always judged by the config that it applies under."""
        state, contents = self._state, self._contents
        if assignment.revision > state.revision:
            now_ns = self._port.now.wall_ns
            self._writer.command(Configure(assignment.revision, assignment.spec, now_ns))
            yield Wait.SETTLE
            self._pending.settled(state)
        self._publishing.configured()
        spec, name = contents.spec, contents.config.name
        subjects = tuple(subject.encode() for subject in contents.config.subjects)
        account = staging_account(spec.account) if spec.staged else spec.account
        route = Route(self._port.address.box, "stream", account, name, "", subjects, state.revision)
        self._port.announce(with_intake(route, contents.config))
        if state.trim_due:
            yield from self._trim()
        if contents.config.max_age and not contents.config.subject_delete_marker_ttl:
            yield from self._writer.remove(contents.expired())

    def flush(self) -> None:
        if not self._sweeping and (due_s := self._due_s()) != inf:
            self._port.wake(min(due_s, self._port.now.mono_s + CLOCK_CHECK_S))

    def tick(self) -> None:
        if not self._sweeping and self._due_s() <= self._port.now.mono_s:
            self._sweeping = True
            self._intake.submit(self._sweep())

    def _due_s(self) -> float:
        if self._contents.spec.staged:
            return inf
        due_ns = self._clockwork.due_ns()
        others_s = min(self._publishing.fast.check_s, self._clock_watch.due_s())
        if due_ns == inf:
            return others_s
        now = self._port.now
        wait_s = 0 if due_ns <= now.wall_ns else (due_ns - now.wall_ns) / 1e9 + 0.001
        return min(max(now.mono_s + wait_s, self._rest_until_s), others_s)

    def _sweep(self) -> Job:
        """Traffic does not wait for it to apply."""
        if self._clock_watch.due_s() <= self._port.now.mono_s:
            went_back = yield from self._clock_watch.run()
            if went_back:
                yield from self._clockwork.retime_schedules()
        began_ns = self._port.now.wall_ns
        self._publishing.fast.expire()
        yield from self._clockwork.run()
        self._port.read(lambda: self._swept(began_ns))

    def _swept(self, began_ns: int) -> None:
        self._sweeping = False
        behind = self._clockwork.is_behind(began_ns)
        self._rest_until_s = self._port.now.mono_s + (0 if behind else EXPIRY_GAP_S)

    def _trim(self) -> Job:
        contents = self._contents
        limit = contents.config.max_msgs_per_subject
        if limit > 0:
            excess = BitMap64()
            for found, _ in contents.table.scan(Filter(b">"), contents.slice_size):
                excess |= retention.over_subject_limit((seqs for _, seqs in found), limit)
                yield Wait.TURN
            yield from self._writer.remove(excess)
        if contents.config.discard == "old":
            for seqs in retention.over_stream_limits(contents):
                yield from self._writer.remove(seqs)
        self._writer.command(Trimmed())
        yield Wait.SETTLE
