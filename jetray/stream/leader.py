"""All that a stream's replica keeps only while it leads."""

from jetray.protocol import errors
from jetray.protocol.dead_letters import REPUBLISH
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Publishes, Replies, Request
from jetray.replica.assignment import Assignment
from jetray.replica.machine import Port
from jetray.stream.copier import Copier
from jetray.stream.copy_letters import CopyAsk, CopyEnd, CopyLetter
from jetray.stream.copying import Copying
from jetray.stream.expiry import Expiry
from jetray.stream.feed import Feed
from jetray.stream.jobs import Intake, Job, Traffic
from jetray.stream.limits import Limits
from jetray.stream.origin import Origin
from jetray.stream.pending import Pending
from jetray.stream.publishing import Publishing
from jetray.stream.replays import republish
from jetray.stream.requests import Requests
from jetray.stream.state import State
from jetray.stream.tally import Tally
from jetray.stream.upkeep import Upkeep
from jetray.stream.writer import Writer


class Leader:
    def __init__(
        self, port: Port, state: State, expiry: Expiry, feed: Feed, limits: Limits, tally: Tally
    ) -> None:
        self._port = port
        self._contents = state.contents
        pending = Pending(state)
        self.writer = writer = Writer(port, state.contents, feed.registry, pending, limits)
        self._intake = Intake(port, limits)
        self._publishing = Publishing(port, state, feed.registry, pending, writer, limits, tally)
        copying = Copying(port, state, pending, self._publishing.admission, writer)
        self._copier = Copier(port, state, copying, writer, self._intake)
        self._origin = Origin(port, state, feed)
        self._requests = Requests(port, state, feed, self._copier, pending, writer, limits)
        self._upkeep = Upkeep(port, state, expiry, pending, writer, self._intake, self._publishing)

    def adopt(self, assignment: Assignment) -> None:
        self._intake.submit(self._adopt(assignment))

    def receive(self, sender: Address, letter: CopyLetter) -> None:
        if isinstance(letter, CopyAsk | CopyEnd):
            self._origin.receive(sender, letter)
        else:
            self._copier.receive(letter)

    def flush(self) -> None:
        self._upkeep.flush()
        self._copier.flush()
        self._origin.flush()

    def serve(self, gateway: Address, message: Publishes | Request) -> None:
        if self._intake.overloaded:
            self._shed(gateway, message)
        elif isinstance(message, Publishes):
            self._intake.submit(self._publishing.take(gateway, message), (gateway, message))
        elif message.action == REPUBLISH:
            parts = self._port, self._contents, self._publishing.admission, self.writer
            self._intake.submit(republish(*parts, gateway, message), (gateway, message))
        else:
            self._intake.submit(self._requests.take(gateway, message), (gateway, message))

    def tick(self) -> None:
        self._intake.tick()
        self._requests.background.tick()
        self._requests.backups.tick()
        self._publishing.atomic.tick()
        self._upkeep.tick()

    def resign(self) -> list[Traffic]:
        """Returns the traffic that has had no effect, so may be sent to the next leader."""
        self._publishing.atomic.abandon_all()
        self._publishing.fast.drop_all()
        self._origin.resign()
        self._requests.backups.resign()
        return self._intake.untouched() + self._requests.resign()

    def _adopt(self, assignment: Assignment) -> Job:
        yield from self._upkeep.adopt(assignment)
        self._copier.configured()

    def _shed(self, gateway: Address, message: Publishes | Request) -> None:
        error = errors.TOO_MANY_REQUESTS()
        if isinstance(message, Request):
            self._requests.refuse(gateway, message, error)
        elif not self._contents.config.no_ack:
            to = list(filter(None, message.replies))
            refusals = [self.writer.refusal(error)] * len(to)
            self._port.answer(gateway, Replies(self._contents.spec.account, to, refusals))
