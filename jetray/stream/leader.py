"""The parts of a stream that exist only while its replica leads, wired together.

All that may write to the log runs through one `JobQueue`, in the order in which it arrived.
"""

from jetray.protocol.api import errors
from jetray.replica.assignment import Assignment
from jetray.replica.machine import ReplicaContext
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.calls import StreamCalls
from jetray.stream.api.requests import StreamRequests
from jetray.stream.consumers.stream_consumers import StreamConsumers
from jetray.stream.jobs import ClientTraffic, Job, JobQueue
from jetray.stream.limits import Limits
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.publish.handler import PublishHandler
from jetray.stream.sources.fetcher import SourceFetcher
from jetray.stream.sources.ingest import SourceIngest
from jetray.stream.sources.server import SourceServer
from jetray.stream.state.expiry import Expiry
from jetray.stream.state.state import StreamState
from jetray.stream.timed.maintenance import Maintenance
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.writer import StreamWriter
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, Publishes, Replies
from jetray.wire.sources import EndSource, SourceFetch, SourceWire


class StreamLeader:
    """Hands client traffic, source traffic and timers to the leader's parts, for one term."""

    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        expiry: Expiry,
        consumers: StreamConsumers,
        limits: Limits,
        usage: BatchUsage,
    ) -> None:
        self._replica = replica
        self._contents = state.contents
        pending = PendingWrites(state)
        self.writer = writer = StreamWriter(
            replica, state.contents, consumers.registry, pending, limits
        )
        self._jobs = JobQueue(replica, limits)
        self._publishing = PublishHandler(
            replica, state, consumers.registry, pending, writer, limits, usage
        )
        ingest = SourceIngest(replica, state, pending, self._publishing.admission, writer)
        self._fetcher = SourceFetcher(replica, state, ingest, writer, self._jobs)
        self._source_server = SourceServer(replica, state, consumers)
        self._backups = BackupHandler(replica, state, consumers, pending, writer, limits)
        admission = self._publishing.admission
        calls = StreamCalls(
            replica, state.contents, consumers, self._fetcher, admission, pending, writer
        )
        self._requests = StreamRequests(calls, self._backups, limits)
        self._maintenance = Maintenance(
            replica, state, expiry, pending, writer, self._jobs, self._publishing
        )

    def assign(self, assignment: Assignment) -> None:
        """Queue the application of an assignment's config. Later traffic waits for it."""
        self._jobs.submit(self._apply_assignment(assignment))

    def receive(self, sender: Address, envelope: SourceWire) -> None:
        if isinstance(envelope, SourceFetch | EndSource):
            self._source_server.receive(sender, envelope)
        else:
            self._fetcher.receive(envelope)

    def flush(self) -> None:
        self._maintenance.flush()
        self._fetcher.flush()
        self._source_server.flush()

    def serve(self, gateway: Address, message: Publishes | ApiRequest) -> None:
        if self._jobs.overloaded:
            self._refuse_overload(gateway, message)
        elif isinstance(message, Publishes):
            self._jobs.submit(
                self._publishing.handle_publishes(gateway, message), (gateway, message)
            )
        else:
            self._jobs.submit(self._requests.handle(gateway, message), (gateway, message))

    def tick(self) -> None:
        self._jobs.tick()
        self._requests.background.tick()
        self._backups.tick()
        self._publishing.atomic.tick()
        self._maintenance.tick()

    def resign(self) -> list[ClientTraffic]:
        """Drop all open work, and return the traffic that has had no effect and may be retried."""
        self._publishing.atomic.abandon_all()
        self._publishing.fast_ingest.drop_all()
        self._source_server.resign()
        self._backups.resign()
        return self._jobs.unstarted() + self._requests.resign()

    def _apply_assignment(self, assignment: Assignment) -> Job:
        yield from self._maintenance.apply_assignment(assignment)
        self._fetcher.on_configured()

    def _refuse_overload(self, gateway: Address, message: Publishes | ApiRequest) -> None:
        error = errors.TOO_MANY_REQUESTS()
        if isinstance(message, ApiRequest):
            self._requests.respond(gateway, message, error)
        elif not self._contents.config.no_ack:
            to = list(filter(None, message.replies))
            refusals = [self.writer.refusal(error)] * len(to)
            self._replica.send_to_gateway(
                gateway, Replies(self._contents.spec.account, to, refusals)
            )
