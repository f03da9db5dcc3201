"""The parts of a stream that exist only while its replica leads, wired together.

Publishes, and the stream's own commands, run through one `JobQueue` in the order of their arrival.
Consumers' commands do not: `RegistryProposer` logs them at once.
"""

from jetray.protocol.api import errors
from jetray.replica.assignment import Assignment
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.calls import StreamCalls
from jetray.stream.api.direct_gets import DirectGets
from jetray.stream.api.requests import StreamRequests
from jetray.stream.consumers.leader import RegistryLeader
from jetray.stream.context import StreamContext
from jetray.stream.jobs import ClientTraffic, Job, JobQueue
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.publish.handler import PublishHandler
from jetray.stream.sources.fetcher import SourceFetcher
from jetray.stream.sources.outputs import OutputIngest
from jetray.stream.sources.server import SourceServer
from jetray.stream.timed.maintenance import Maintenance
from jetray.stream.write.admission import Admission
from jetray.stream.write.writer import StreamWriter
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, Gets, Publishes
from jetray.wire.sources import EndSource, SourceFetch, SourceWire


class StreamLeader:
    """Hands client traffic, source traffic and timers to the leader's parts, for one term."""

    def __init__(
        self, stream: StreamContext, consumers: RegistryLeader, usage: BatchUsage, gets: DirectGets
    ) -> None:
        self._stream, self._gets = stream, gets
        self._jobs = jobs = JobQueue(stream.replica, stream.limits)
        self.writer = StreamWriter(stream)
        admission = Admission(stream, self.writer)
        self._publishing = PublishHandler(stream, admission, usage)
        self._maintenance = Maintenance(stream, admission, jobs, self._publishing)
        self._fetcher = SourceFetcher(stream, admission, jobs)
        self.outputs = OutputIngest(stream, admission, jobs)
        self._source_server = SourceServer(stream, consumers.source_consumers)
        self._backups = BackupHandler(stream, self.writer, consumers.proposer)
        calls = StreamCalls(stream, admission, self._fetcher)
        self._requests = StreamRequests(stream, calls, self._backups, consumers.requests, gets)

    @property
    def has_open_work(self) -> bool:
        """Whether `resign` would drop a job, a batch or a backup."""
        has_batch = self._publishing.atomic.any_open or self._publishing.fast_ingest.any_open
        return has_batch or self._backups.any_open or not self._jobs.is_idle

    def assign(self, assignment: Assignment) -> None:
        """Queue the application of an assignment's config. Later traffic waits for it."""
        self._jobs.submit(self._apply_assignment(assignment))

    def receive(self, sender: Address, message: SourceWire) -> None:
        if isinstance(message, SourceFetch | EndSource):
            self._source_server.receive(sender, message)
        else:
            self._fetcher.receive(message)

    def flush(self) -> None:
        self._maintenance.flush()
        self._fetcher.flush()
        self._source_server.flush()

    def serve(self, gateway: Address, message: Publishes | Gets | ApiRequest) -> None:
        if self._jobs.overloaded:
            self._refuse_overload(gateway, message)
        elif isinstance(message, Publishes):
            self._jobs.submit(self._publishing.handle(gateway, message), (gateway, message))
        elif isinstance(message, Gets) and self._jobs.is_idle:
            self._gets.serve_as_leader(gateway, message)  # with no job to wait for, it needs none
        else:
            self._jobs.submit(self._requests.handle(gateway, message), (gateway, message))

    def tick(self) -> None:
        self._jobs.tick()
        self._backups.tick()
        self._publishing.atomic.tick()
        self._maintenance.tick()

    def resign(self) -> list[ClientTraffic]:
        """Drop all open work, and return the traffic that has had no effect and may be retried."""
        self._publishing.atomic.abandon_all()
        self._publishing.fast_ingest.drop_all()
        self._source_server.resign()
        self._backups.resign()
        self._stream.replica.discard(self)
        return self._jobs.unstarted()

    def _apply_assignment(self, assignment: Assignment) -> Job:
        yield from self._maintenance.apply_assignment(assignment)
        self._fetcher.on_configured()

    def _refuse_overload(self, gateway: Address, message: Publishes | Gets | ApiRequest) -> None:
        if isinstance(message, Publishes):
            refusal = self.writer.refusal(errors.TOO_MANY_REQUESTS())
            self._stream.answer_publishes(gateway, message.replies, refusal)
        else:
            self._requests.refuse_overload(gateway, message)
