"""One client's subscriptions, and when each is advertised to the other gateways.

A subscription is in the local sublist at once. Stock clients open an inbox for every pull, and a
consumer's deliveries to it come through this gateway anyway. So an inbox that a pull names in the
loop turn of its SUB is advertised only if it lasts, and so is every inbox of a client that has many
new ones. All are advertised before the client's PING is answered, and before one of its messages
reaches any client.
"""

from itertools import islice

from jetray.gateway.client.context import ClientContext
from jetray.gateway.limits import INBOX_ADVERTISE_DELAY_S, MANY_NEW_INBOXES, TURN_SUBSCRIPTIONS
from jetray.gateway.routing.sinks import Boundary, Sink, Subscriber
from jetray.protocol.framing import Subscribe, is_inbox
from jetray.wire.pending_requests import Timer


class Subscription(Subscriber):
    """One `SUB` of a client."""

    __slots__ = ("boundaries", "is_inbox", "owner")

    def __init__(self, owner: "Subscriptions", sink: Sink, id_: int, request: Subscribe) -> None:
        super().__init__(sink, request.subject, request.queue, request.sid, id_)
        self.owner = owner
        self.is_inbox = not request.queue and is_inbox(request.subject) is not None
        self.boundaries: tuple[Boundary, ...] = ()  # these keep `denied_nodes` in the sublist

    def on_max_messages(self) -> None:
        self.owner.remove(self)


class Subscriptions:
    """Keeps one client's subscriptions by sid, in the sublist, and in the gateway's interest."""

    def __init__(self, sink: Sink, account: str, context: ClientContext) -> None:
        self.by_sid: dict[bytes, Subscription] = {}
        self.sublist = context.accounts.sublist(account)
        self.has_unadvertised = False  # it may have, so call `advertise`
        self._sink = sink
        self._account = account
        self._accounts = context.accounts
        self._pull_inboxes = context.leaders.pull_inboxes
        self._scheduler = context.runtime.scheduler
        self._unadvertised: dict[bytes, Subscription] = {}  # inboxes by subject, oldest first
        self._check_scheduled = False
        self._timer: Timer | None = None

    def add(self, request: Subscribe) -> Subscription:
        id_ = next(self._accounts.subscription_ids)
        subscription = Subscription(self, self._sink, id_, request)
        self.by_sid[request.sid] = subscription
        self.sublist.add(subscription)
        self._accounts.subscription_count += 1
        if not subscription.is_inbox or request.subject in self._unadvertised:
            self._accounts.change_interest(self._account, subscription, 1)
            return subscription
        self._unadvertised[request.subject] = subscription
        self.has_unadvertised = True
        if not self._check_scheduled:
            self._check_scheduled = True
            self._scheduler.call_soon(self._check_new_inboxes)
        return subscription

    def advertise(self) -> None:
        """Add every inbox that was held back to the gateway's interest."""
        self.has_unadvertised = False
        self._advertise(list(self._unadvertised.values()))

    def set_denied(self, subscription: Subscription, filters: list[bytes]) -> None:
        """Withhold from the subscription the messages that match these filters, and no others."""
        for boundary in subscription.boundaries:
            self.sublist.remove(boundary)
        subscription.boundaries = boundaries = tuple(map(Boundary, filters))
        subscription.denied_nodes = frozenset(map(self.sublist.add, boundaries)) or None

    def remove(self, subscription: Subscription) -> None:
        del self.by_sid[subscription.sid]
        self._unlink(subscription)

    def remove_all(self) -> None:
        """End all subscriptions now. Taking them out of the sublist may need several loop turns."""
        ending, self.by_sid = list(self.by_sid.values()), {}
        for subscription in ending:
            subscription.kind = 0
        self._unlink_some(ending)

    def find(self, subject: bytes) -> Subscriber | None:
        """Return one of these subscriptions that would receive the subject; a plain one if any."""
        if (inbox := self._unadvertised.get(subject)) and inbox.kind:
            return inbox
        nodes, sink = self.sublist.match(subject)[0], self._sink
        for node in nodes:
            for each in node.plain:
                if each.sink is sink and (each.receives(nodes) if each.denied_nodes else each.kind):
                    return each
        members = (each for node in nodes for group in node.queues.values() for each in group)
        return next((each for each in members if each.sink is sink and each.receives(nodes)), None)

    def _advertise(self, inboxes: list[Subscription]) -> None:
        for inbox in inboxes:
            del self._unadvertised[inbox.subject]
            self._accounts.change_interest(self._account, inbox, 1)

    def _check_new_inboxes(self) -> None:
        """Advertise those that no pull has named, unless they are many. The rest wait."""
        self._check_scheduled = False
        inboxes = self._unadvertised
        if len(inboxes) < MANY_NEW_INBOXES:
            self._advertise([each for each in inboxes.values() if not each.pull_consumers])
        if inboxes and self._timer is None:
            self._advertise_up_to(0)

    def _advertise_up_to(self, last_id: int) -> None:
        """Advertise the inboxes with ids up to `last_id`, and set a timer for the newer ones."""
        scheduler, inboxes = self._scheduler, self._unadvertised.values()
        old = [each for each in islice(inboxes, TURN_SUBSCRIPTIONS) if each.id <= last_id]
        self._advertise(old)
        self._timer = None
        if len(old) == TURN_SUBSCRIPTIONS:
            self._timer = scheduler.call_soon(self._advertise_up_to, last_id)
        elif inboxes:
            newest = next(reversed(inboxes)).id
            delay_s = INBOX_ADVERTISE_DELAY_S
            self._timer = scheduler.call_later(delay_s, self._advertise_up_to, newest)

    def _unlink_some(self, ending: list[Subscription]) -> None:
        for _ in range(min(len(ending), TURN_SUBSCRIPTIONS)):
            self._unlink(ending.pop())
        if ending:
            self._scheduler.call_soon(self._unlink_some, ending)

    def _unlink(self, subscription: Subscription) -> None:
        if subscription.boundaries:
            self.set_denied(subscription, [])
        self.sublist.remove(subscription)
        self._accounts.subscription_count -= 1
        if self._unadvertised.get(subscription.subject) is subscription:
            del self._unadvertised[subscription.subject]
        else:
            self._accounts.change_interest(self._account, subscription, -1)
        if subscription.pull_consumers:
            self._pull_inboxes.on_unsubscribed(subscription)
