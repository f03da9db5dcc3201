"""A consumer's leader: joins its parts, and runs them in order at the end of each loop turn."""

from collections.abc import Callable
from math import inf
from typing import Any

from pyroaring import BitMap64

from jetray.consumer import limits, statuses
from jetray.consumer.backlog import Backlog
from jetray.consumer.errands import Errands
from jetray.consumer.groups.grants import Grants
from jetray.consumer.groups.lines import Lines
from jetray.consumer.groups.requests import GroupRequests
from jetray.consumer.groups.verdicts import Verdicts
from jetray.consumer.info import consumer_info
from jetray.consumer.lifetime import Lifetime
from jetray.consumer.limits import Limits
from jetray.consumer.outcomes import Outcomes
from jetray.consumer.pulls import PullOutlet
from jetray.consumer.push import PushOutlet
from jetray.consumer.releases import Releases
from jetray.consumer.replay_requests import queue_replays
from jetray.consumer.requests import Requests
from jetray.consumer.source import Source
from jetray.consumer.steps import Start
from jetray.consumer.supply import Supply
from jetray.consumer.syncs import Syncs
from jetray.consumer.tenure import Tenure
from jetray.protocol.consumer_api import ConsumerConfig
from jetray.protocol.dead_letters import QUEUE
from jetray.protocol.letters import Address
from jetray.protocol.traffic import (
    Acks,
    Departed,
    InboxesInUse,
    Interest,
    ListInboxes,
    Pulls,
    Request,
    Route,
    ToMachine,
    Undelivered,
)
from jetray.stream.feed_letters import (
    Changed,
    DeadLettersDone,
    Done,
    Fetched,
    News,
    Opened,
    Position,
    Sync,
    Terms,
)


class Leader:
    def __init__(
        self, tenure: Tenure, beside: Address, given: Limits, give_way: Callable[[], None]
    ) -> None:
        self.tenure = tenure
        self.give_way = give_way
        self._port = port = tenure.port
        self._beside = beside
        self._errands = Errands(port, beside)
        self._source = Source(tenure, beside, self, given)
        self._syncs = Syncs(port, self._errands, self._source, given.sync_s)
        self._outcomes = Outcomes(tenure, self._take_other)
        self._supply: Supply | Grants = Supply(tenure, self._source, self._outcomes)
        self._releases = Releases(tenure, self._errands)
        self._lifetime = Lifetime(tenure, self._errands)
        self._requests = Requests(tenure, self._syncs, self, 2 * given.sync_s)
        self._requests.actions[QUEUE] = self._queue_replays
        self._outlet: PullOutlet | PushOutlet = PullOutlet(tenure, self._supply, self._syncs)
        self._acks: dict[Address, Acks] = {}  # of this loop turn, which are taken together
        self._doubting = False
        self._source.begin()

    def serve(self, gateway: Address, message: ToMachine) -> None:
        outlet = self._outlet
        if isinstance(message, Acks):
            self._lifetime.used()
            earlier = self._acks.setdefault(gateway, message)
            if earlier is not message:
                earlier.subjects += message.subjects
                earlier.replies += message.replies
                earlier.payloads += message.payloads
        elif isinstance(message, Request):
            self._requests.take(gateway, message)
        elif isinstance(message, Undelivered):
            if isinstance(outlet, PullOutlet):
                outlet.depart(gateway, message.inboxes)
            self._outcomes.take_back(message.replies)
        elif isinstance(message, ListInboxes):
            inboxes = outlet.inboxes(gateway) if isinstance(outlet, PullOutlet) else []
            self._port.answer(gateway, InboxesInUse(message.number, inboxes))
        elif isinstance(outlet, PushOutlet):
            if isinstance(message, Interest):
                outlet.interest(gateway, message)
            for reply in message.replies if isinstance(message, Pulls) else ():
                self.tenure.outbox.status(gateway, reply, statuses.PUSH_BASED)
        elif isinstance(message, Pulls):
            self._lifetime.used()
            outlet.take(gateway, message)
        elif isinstance(message, Departed):
            outlet.depart(gateway, message.inboxes)

    def receive(
        self, sender: Address, letter: Opened | News | Fetched | Changed | Done | DeadLettersDone
    ) -> None:
        if isinstance(letter, Done):
            self._errands.finish(sender, letter)
        elif isinstance(letter, DeadLettersDone):
            self._outcomes.replay_source.receive(letter)
        elif isinstance(letter, Changed):
            self._source.begin()
        else:
            self._source.receive(letter)

    def link_changed(self, address: Address, up: bool) -> None:
        if address == self._beside:
            self._source.begin()
        else:
            self._outlet.link_changed(address, up)

    def flush(self) -> None:
        tenure, source, outcomes = self.tenure, self._source, self._outcomes
        if self._acks:
            self._take_acks()
        self._syncs.flush()
        if tenure.settled:
            self._lifetime.tick()
            self._outlet.tick()
            source.drop_expired()
            outcomes.expire()
            outcomes.dead_letters.flush()
            unsent, replay_source = outcomes.dead_letters.unsent, outcomes.replay_source
            source.fetch(unsent.originals, limits.DEAD_LETTERS_IN_FLIGHT)
            replay_source.fetch(unsent.replays, limits.DEAD_LETTERS_IN_FLIGHT)
            self._dispatch()
            replay_source.flush()
            outcomes.leases.set_alarm()
            if tenure.config.inactive_threshold:
                self._lifetime.check_use(self._outlet.in_use, self._kept_until_s())
        source.flush(0 if self._lifetime.held else self._outlet.demand)
        congested = tenure.congested
        tenure.flush()
        if congested and not tenure.congested:
            self._port.wake(self._port.now.mono_s)
        self._releases.flush()
        self._errands.flush()

    def resign(self) -> list[tuple[Address, bytes]]:
        """Returns the inboxes of the pulls that are cut off."""
        self._requests.resign()
        self._source.end()
        return self._outlet.close()

    # For the source.

    def backlog_for(self, config: ConsumerConfig) -> Backlog | Lines:
        if not config.group_key and isinstance(self._supply, Supply):
            return self._supply.new_backlog()
        if isinstance(self._outcomes, Verdicts):
            return self._outcomes.new_lines()
        tenure, source = self.tenure, self._source
        self._outcomes = verdicts = Verdicts(tenure, self._take_other)
        self._supply = Grants(tenure, source, verdicts)
        self._outlet = PullOutlet(tenure, self._supply, self._syncs)
        self._requests.actions |= GroupRequests(tenure, source, verdicts, self._outlet).actions
        return verdicts.lines

    def adopt(self, terms: Terms) -> None:
        tenure, state = self.tenure, self.tenure.state
        old, first, new = tenure.config, not tenure.settled, not state.starts
        old_retention = tenure.terms.retention
        tenure.terms, tenure.config = terms, terms.config
        if new:
            backlog = self._source.backlog.seqs
            looked_back = terms.config.looks_back and backlog and backlog.min() < terms.start_seq
            start = Start((backlog.min() if looked_back else terms.start_seq) - 1)
            # Until an interest stream hears where such a consumer starts, it keeps every match.
            awaited = terms.config.looks_back and terms.retention == "interest"
            tenure.record(start, lazy=not awaited)
        if first:
            self._open(new)
        elif (terms.config, terms.retention) != (old, old_retention):
            tenure.record_position()
        self._outlet.configured()
        self._lifetime.configured(news=new or not first)
        self._releases.start_over()
        self._outcomes.rebuild()
        matching = state.replays.seqs & self._source.backlog.seqs
        self._outcomes.cancel_replays(matching, "A new filter matches its original")
        if not first and terms.config.deliver_subject != old.deliver_subject:
            self._outcomes.expire_all()

    def forget(self, gone: BitMap64) -> None:
        self._outcomes.forget(gone)

    def doubt(self) -> None:
        """If the consumer is deleted, the stream's leader will say so."""
        if not self._doubting:
            self._doubting = True
            self._errands.send(Sync(), self._reassured)

    # For requests.

    def info(self) -> dict[str, Any]:
        self._lifetime.shown()
        self._outcomes.expire()
        backlog = len(self._source.backlog.seqs)
        return consumer_info(self.tenure, self._outlet, backlog, self._outcomes)

    def reset(self, seq: int) -> None:
        self.tenure.record(Start(seq - 1))
        self._outcomes.rebuild()
        self._lifetime.hold_until_shown()
        self._source.begin()

    def unpin(self) -> None:
        if isinstance(self._outlet, PullOutlet):
            self._outlet.priority.unpin("admin")

    def _open(self, new: bool) -> None:
        tenure, spec = self.tenure, self.tenure.spec
        group = self._port.address.box
        self._port.announce(Route(group, "consumer", spec.account, spec.stream, spec.name))
        if new:
            self._lifetime.keep_until_shown()
        if tenure.config.deliver_subject:
            self._outlet = PushOutlet(tenure)
            if new:
                self._lifetime.hold_until_shown()

    def _kept_until_s(self) -> float:
        """Until when the consumer does not count as unused, though it knows of no client.

        A client that pulls is silent while it works on a message. One that is pushed to is not.
        """
        if self.tenure.state.dying:
            return inf
        if isinstance(self._outlet, PushOutlet):
            return self._outlet.unsure_until_s
        return self._outcomes.leases.end_s

    def _reassured(self, position: Position) -> None:
        self._doubting = False

    def _queue_replays(self, body: bytes) -> dict[str, Any]:
        return queue_replays(self.tenure, self._source, self._outcomes, body)

    def _take_other(self, subject: bytes, payload: bytes) -> None:
        if isinstance(self._outlet, PushOutlet):
            self._outlet.flow(subject)

    def _take_acks(self) -> None:
        acks, self._acks = self._acks, {}
        for gateway, letter in acks.items():
            self._outcomes.take(gateway, letter)

    def _dispatch(self) -> None:
        outlet, supply = self._outlet, self._supply
        if self._lifetime.held:
            outlet.rest(drained=False)
        elif self._source.current:
            supply.dispatch(outlet)
