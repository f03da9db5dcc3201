"""A logged-in client: its identity, options and subscriptions, and the messages sent to it.

A session checks publishes and subscriptions against the user's permissions before they take
effect. It keeps no unfinished operation: its `Connection` does.
"""

from functools import lru_cache, partial
from itertools import compress

from jetray.gateway.auth.api_permissions import SUBSCRIBE, EffectsOf
from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.authorizer import Authorizer, violation_text
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.client.read_gate import ReadGate
from jetray.gateway.client.stalls import PublisherStalls, SubscriberStalls
from jetray.gateway.client.subscriptions import Subscription, Subscriptions
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.sinks import CLIENT, RoutedBatch
from jetray.gateway.routing.spans import in_message_order
from jetray.gateway.settings import TrafficTotals
from jetray.protocol import framing, headers
from jetray.protocol.framing import MessageBatch, Span, Subscribe, Unsubscribe
from jetray.protocol.handshake import ConnectOptions
from jetray.protocol.mappings import Mappings
from jetray.protocol.subjects import is_valid_filter


class Session:
    """One logged-in client. To routing it is a `Sink`, and the `Origin` of its publishes."""

    kind, window = CLIENT, None

    def __init__(
        self,
        auth: LiveAuth,
        accounts: Accounts,
        leaders: LeaderSinks,
        totals: TrafficTotals,
        effects_of: EffectsOf,
        id_: int,
        writer: ClientWriter,
        reading: ReadGate,
        identity: Identity,
    ) -> None:
        self.id, self.writer, self.reading = id_, writer, reading
        self.options = ConnectOptions()
        self.subscriptions = Subscriptions(self, identity.account, accounts, leaders.pull_inboxes)
        self.stalls = PublisherStalls(reading)
        self.in_msgs = self.in_bytes = self.out_msgs = self.out_bytes = 0
        self.api_calls = 0  # under way
        self._auth, self._totals, self._limits = auth, totals, writer.limits
        self._find_stream = partial(leaders.leader_table.stream, identity.account)
        self._effects_of = effects_of
        self._imposed_stalls = SubscriberStalls(id_, writer)
        self._authorizer: Authorizer | None = None  # None if the user may do anything
        self._interest_changed = self._configured = False
        self.identity = identity
        self.set_identity(identity)

    def configure(self, options: ConnectOptions) -> None:
        """Apply an accepted `CONNECT`. Any but the first ends the client's subscriptions."""
        if self._configured:
            self.subscriptions.remove_all()
        self.options, self._configured = options, True
        self._send_ok()

    def set_identity(self, identity: Identity) -> None:
        """Apply the user's current permissions, and end the subscriptions that they forbid."""
        changed = identity.user.permissions != self.identity.user.permissions
        self.identity, before, self._authorizer = identity, self._authorizer, None
        if identity.permissions is not None:
            sublist, on_violation = self.subscriptions.sublist, self.writer.send_error
            self._authorizer = Authorizer(
                identity.permissions, sublist, self._find_stream, self._effects_of, on_violation
            )
            if before is not None:
                self._authorizer.inherit_responses(before)
        for subscription in list(self.subscriptions.by_sid.values()) if changed else ():
            if self._may_subscribe(subscription.subject, subscription.queue):
                self._apply_denies(subscription)
            else:
                self.subscriptions.remove(subscription)

    def checks_publishes(self) -> bool:
        """Whether `prepare` has work to do for each message."""
        return self._authorizer is not None or self.identity.mappings is not None

    def prepare(self, batch: MessageBatch) -> RoutedBatch | None:
        """Count the client's publishes, apply permissions and mappings, and return what is left."""
        identity, totals = self.identity, self._totals
        count, size_bytes = len(batch.subjects), _size_of(batch.headers, batch.payloads)
        self.in_msgs += count
        self.in_bytes += size_bytes
        totals.in_msgs += count
        totals.in_bytes += size_bytes
        if (domain := self._auth.authenticator.domain) is not None:
            # Before the permissions, or the domain's prefix would be a way round them.
            subjects = domain.resolve_all(batch.subjects)
            batch = MessageBatch(subjects, batch.replies, batch.headers, batch.payloads)
        if self._authorizer is not None:
            batch = self._authorizer.filter_publishes(batch)
        if identity.mappings is not None:
            batch = _mapped(batch, identity.mappings)
        return (
            RoutedBatch(identity.account, batch, batch.subjects, self) if batch.subjects else None
        )

    def subscribe(self, request: Subscribe) -> None:
        if not self._may_subscribe(request.subject, request.queue):
            return
        if request.sid not in self.subscriptions.by_sid:
            if len(self.subscriptions.by_sid) >= self._limits.max_subscriptions:
                return self.writer.send_error("maximum subscriptions exceeded")
            if not is_valid_filter(request.subject):
                return self.writer.send_error("Invalid Subject")
            if request.subject.count(b".") >= self._limits.max_subscription_tokens:
                violation = violation_text(SUBSCRIBE, request.subject)
                return self.writer.send_error(f"{violation}, too many tokens")
            subscription = self.subscriptions.add(request)
            if self._authorizer is not None:
                self._apply_denies(subscription)
            self._interest_changed = True
        self._send_ok()

    def unsubscribe(self, request: Unsubscribe) -> None:
        subscription = self.subscriptions.by_sid.get(request.sid)
        if subscription is not None and request.max_messages > subscription.delivered:
            subscription.max_messages = request.max_messages
        elif subscription is not None:
            self.subscriptions.remove(subscription)
            self._interest_changed = True
        self._send_ok()

    def flush_interest(self) -> bool:
        """Advertise all subscriptions. Returns whether they have changed since the last call."""
        self.subscriptions.advertise()
        changed, self._interest_changed = self._interest_changed, False
        return changed

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        """Write the messages to the client, and stall their publisher if the client is behind."""
        batch, totals = routed.batch, self._totals
        if routed.origin is not None:
            routed.origin.subscriptions.advertise()
        if len(spans) > 1:
            spans = in_message_order(spans)
        if self._authorizer is not None:
            spans = self._authorizer.filter_deliveries(routed, spans)
        blocks = batch.headers if self.options.headers else _no_headers(len(batch.headers))
        count = size_bytes = 0
        for start, stop, _ in spans:
            count += stop - start
            if stop - start == 1:
                size_bytes += len(blocks[start]) + len(batch.payloads[start])
            else:
                size_bytes += _size_of(blocks[start:stop], batch.payloads[start:stop])
        self.out_msgs += count
        self.out_bytes += size_bytes
        totals.out_msgs += count
        totals.out_bytes += size_bytes
        data = framing.format_messages(batch.subjects, batch.replies, blocks, batch.payloads, spans)
        if self.writer.write(data):
            publisher = routed.origin.stalls if routed.origin else routed.remote_origin
            if publisher is not None:
                self._imposed_stalls.on_write(len(data), publisher)

    def send_no_responders(self, subject: bytes, reply: bytes) -> None:
        """Answer a request that reached nobody with status 503, if the client asked for that."""
        if not reply or not self.options.no_responders:
            return
        subscription = self.subscriptions.find(reply)
        if subscription is not None and not subscription.queue:
            status, spans = headers.no_responders(subject), [(0, 1, subscription.sid)]
            self.writer.write(framing.format_messages([reply], [b""], [status], [b""], spans))

    def _may_subscribe(self, subject: bytes, queue: bytes) -> bool:
        """Whether the user may subscribe. If not, the client is sent the violation."""
        if self._authorizer is None or self._authorizer.permissions.may_subscribe(subject, queue):
            return True
        self.writer.send_error(violation_text(SUBSCRIBE, subject, queue))
        return False

    def _apply_denies(self, subscription: Subscription) -> None:
        rules = self.identity.permissions
        denied = rules.denied_within(subscription.subject, subscription.queue) if rules else []
        self.subscriptions.set_denied(subscription, denied)

    def _send_ok(self) -> None:
        if self.options.verbose:
            self.writer.write(framing.OK)


def _mapped(batch: MessageBatch, mappings: Mappings) -> MessageBatch:
    """Return the batch with its subjects mapped, and without the messages that mappings drop."""
    subjects = list(map(mappings.apply, batch.subjects))
    rest = (
        list(compress(each, subjects)) for each in (batch.replies, batch.headers, batch.payloads)
    )
    return MessageBatch(list(filter(None, subjects)), *rest)


@lru_cache(maxsize=1)
def _no_headers(count: int) -> list[bytes]:
    return [b""] * count


def _size_of(blocks: list[bytes], payloads: list[bytes]) -> int:
    """Return the size as nats-server counts traffic: headers and payloads, without framing."""
    return sum(map(len, payloads)) + (sum(map(len, blocks)) if any(blocks) else 0)
