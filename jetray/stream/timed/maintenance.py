"""Decides when a leader logs a new config, and when it runs the work that comes due with time.

Only the leader reads a clock for these decisions, so replicas never differ.
"""

from math import inf

from pyroaring import BitMap64

from jetray.protocol.api.backup_api import staging_account
from jetray.replica.assignment import Assignment
from jetray.replica.machine import ReplicaContext
from jetray.stream.jobs import Job, JobQueue, Wait
from jetray.stream.limits import CLOCK_CHECK_S, EXPIRY_GAP_S
from jetray.stream.publish.handler import PublishHandler
from jetray.stream.state import retention
from jetray.stream.state.entries import Configure, Trimmed
from jetray.stream.state.expiry import Expiry
from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.state import StreamState
from jetray.stream.timed.clock_watch import ClockWatch
from jetray.stream.timed.due_work import DueWork
from jetray.stream.timed.imported_subjects import with_imported_subjects
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.writer import StreamWriter
from jetray.wire.gateway import LeaderClaim


class Maintenance:
    """Applies new assignments, and schedules rounds of `DueWork`, one at a time."""

    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        expiry: Expiry,
        pending: PendingWrites,
        writer: StreamWriter,
        jobs: JobQueue,
        publishing: PublishHandler,
    ) -> None:
        self._replica = replica
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._writer = writer
        self._jobs = jobs
        self._publishing = publishing
        self._due_work = DueWork(replica, state, expiry, pending, publishing.admission, writer)
        self._clock_watch = ClockWatch(replica, state, pending, writer)
        self._next_round_s = 0.0
        self._in_round = False

    def apply_assignment(self, assignment: Assignment) -> Job:
        """Log the assignment's config, announce the leader, and remove what the config rules out.

        Client traffic waits for this job, so it is always judged by the config that it applies
        under.
        """
        state, contents = self._state, self._contents
        if assignment.revision > state.revision:
            now_ns = self._replica.now.wall_ns
            self._writer.propose_command(Configure(assignment.revision, assignment.spec, now_ns))
            yield Wait.APPLIED
            self._pending.reload(state)
        self._publishing.on_configured()
        spec, name = contents.spec, contents.config.name
        subjects = tuple(subject.encode() for subject in contents.config.subjects)
        account = staging_account(spec.account) if spec.staged else spec.account
        route = LeaderClaim(
            self._replica.address.mailbox, "stream", account, name, "", subjects, state.revision
        )
        self._replica.announce_claim(with_imported_subjects(route, contents.config))
        if state.trim_due:
            yield from self._trim()
        if contents.config.max_age and not contents.config.subject_delete_marker_ttl:
            yield from self._writer.propose_removal(contents.expired())

    def flush(self) -> None:
        if not self._in_round and (due_s := self._due_s()) != inf:
            self._replica.schedule_tick(min(due_s, self._replica.now.mono_s + CLOCK_CHECK_S))

    def tick(self) -> None:
        if not self._in_round and self._due_s() <= self._replica.now.mono_s:
            self._in_round = True
            self._jobs.submit(self._run_round())

    def _due_s(self) -> float:
        if self._contents.spec.staged:
            return inf
        due_ns = self._due_work.due_ns()
        others_s = min(self._publishing.fast_ingest.check_s, self._clock_watch.due_s())
        if due_ns == inf:
            return others_s
        now = self._replica.now
        wait_s = 0 if due_ns <= now.wall_ns else (due_ns - now.wall_ns) / 1e9 + 0.001
        return min(max(now.mono_s + wait_s, self._next_round_s), others_s)

    def _run_round(self) -> Job:
        """Propose one round of due work. Client traffic does not wait for it to apply."""
        if self._clock_watch.due_s() <= self._replica.now.mono_s:
            went_back = yield from self._clock_watch.run()
            if went_back:
                yield from self._due_work.retime_schedules()
        began_ns = self._replica.now.wall_ns
        self._publishing.fast_ingest.expire()
        yield from self._due_work.run()
        self._replica.read_index(lambda: self._on_round_applied(began_ns))

    def _on_round_applied(self, began_ns: int) -> None:
        self._in_round = False
        behind = self._due_work.is_behind(began_ns)
        self._next_round_s = self._replica.now.mono_s + (0 if behind else EXPIRY_GAP_S)

    def _trim(self) -> Job:
        """Remove the messages that exceed a tightened config's limits."""
        contents = self._contents
        limit = contents.config.max_msgs_per_subject
        if limit > 0:
            excess = BitMap64()
            for found, _ in contents.table.scan(SubjectFilter(b">"), contents.slice_size):
                excess |= retention.over_subject_limit((seqs for _, seqs in found), limit)
                yield Wait.NEXT_TURN
            yield from self._writer.propose_removal(excess)
        if contents.config.discard == "old":
            for seqs in retention.over_stream_limits(contents):
                yield from self._writer.propose_removal(seqs)
        self._writer.propose_command(Trimmed())
        yield Wait.APPLIED
