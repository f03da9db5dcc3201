"""A logged-in client: its identity, options and subscriptions, and the messages sent to it.

A session checks publishes and subscriptions against the user's permissions before they take
effect. It knows no socket, and keeps no unfinished operation: its `Connection` does.
"""

from functools import partial
from itertools import compress

from jetray.gateway.auth.api_permissions import SUBSCRIBE
from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.authorizer import Authorizer, violation_text
from jetray.gateway.auth.permissions import allows_publish
from jetray.gateway.client.context import ClientContext
from jetray.gateway.client.read_gate import ReadGate
from jetray.gateway.client.stalls import PublisherStalls, SubscriberStalls
from jetray.gateway.client.subscriptions import Subscription, Subscriptions
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.limits import API_CALLS_PER_CONNECTION, CHECK_COST
from jetray.gateway.routing.sinks import CLIENT, RoutedBatch, Sink, Stallable
from jetray.gateway.routing.spans import in_message_order
from jetray.protocol import framing, headers
from jetray.protocol.framing import (
    Codec,
    MessageBatch,
    Span,
    Subscribe,
    Unsubscribe,
    size_of_columns,
)
from jetray.protocol.handshake import ConnectOptions
from jetray.protocol.mappings import Mappings
from jetray.protocol.subjects import is_valid_filter


class Session(Sink):
    """One logged-in client. To routing it is a `Sink`, and the `Origin` of its publishes."""

    def __init__(
        self,
        context: ClientContext,
        id_: int,
        codec: Codec,
        writer: ClientWriter,
        reading: ReadGate,
        identity: Identity,
    ) -> None:
        super().__init__(CLIENT)
        self.id, self.writer, self.reading = id_, writer, reading
        self.options = ConnectOptions()
        self.identity = identity
        self.checks_publishes = False  # `prepare` has work to do for each message
        self.stalls = PublisherStalls(reading, context.runtime.scheduler)
        self.in_msgs = self.in_bytes = self.out_msgs = self.out_bytes = 0
        self.calls_due_s = 0.0  # when its API calls so far would have been made, at the steady rate
        self._calls = 0  # API calls and gets under way
        self._context, self._totals, self._limits = context, context.totals, context.limits
        self._codec = codec
        self._domain = context.resolver.domain
        self._imposed_stalls = SubscriberStalls(id_, writer, context.runtime.scheduler)
        self._authorizer: Authorizer | None = None  # None if the user may do anything
        self._interest_changed = self._configured = False
        self.subscriptions = Subscriptions(self, identity.account, context)
        self.set_identity(identity)

    def configure(self, options: ConnectOptions) -> None:
        """Apply an accepted `CONNECT`. Any but the first ends the client's subscriptions."""
        if self._configured:
            self.subscriptions.remove_all()
        self.options, self._configured = options, True
        self._codec.with_headers = options.headers
        self._send_ok()

    def set_identity(self, identity: Identity) -> None:
        """Apply the user's current permissions, and end the subscriptions that they forbid."""
        changed = identity.user.permissions != self.identity.user.permissions
        self.identity, before, self._authorizer = identity, self._authorizer, None
        context = self._context
        self._domain = context.resolver.domain
        self.checks_publishes = identity.permissions is not None or identity.mappings is not None
        if identity.permissions is not None:
            self._authorizer = Authorizer(
                identity.permissions,
                self.subscriptions.sublist,
                partial(context.leaders.leader_table.stream, identity.account),
                context.effects_of,
                self.writer.send_error,
                context.runtime.scheduler.time,
            )
            if before is not None:
                self._authorizer.inherit_responses(before)
        for subscription in list(self.subscriptions.by_sid.values()) if changed else ():
            if self._may_subscribe(subscription.subject, subscription.queue):
                self._apply_denies(subscription)
            else:
                self.subscriptions.remove(subscription)

    def prepare(self, batch: MessageBatch) -> RoutedBatch:
        """Count the client's publishes, apply permissions and mappings, and return what is left."""
        identity, totals, count = self.identity, self._totals, len(batch.subjects)
        size_bytes = size_of_columns(batch.headers, batch.payloads, 0, count)
        self.in_msgs += count
        self.in_bytes += size_bytes
        totals.in_msgs += count
        totals.in_bytes += size_bytes
        if self._domain is not None:
            # Before the permissions, or the domain's prefix would be a way round them.
            subjects = self._domain.resolve_all(batch.subjects)
            batch = MessageBatch(subjects, batch.replies, batch.headers, batch.payloads)
        if self._authorizer is not None:
            batch = self._authorizer.filter_publishes(batch)
        if identity.mappings is not None:
            batch = _mapped(batch, identity.mappings)
        routed = RoutedBatch(identity.account, batch, batch.subjects, self)
        if self.checks_publishes:
            routed.cost = count * CHECK_COST
        return routed

    @property
    def has_storage_limit(self) -> bool:
        account = self._context.resolver.find(self.identity.account)
        if account is None:
            return True
        quota = account.jetstream
        return quota.max_storage >= 0 or quota.storage_max_stream_bytes >= 0

    def may_publish(self, subject: bytes) -> bool:
        rules = self.identity.permissions
        return rules is None or allows_publish(rules.match_run([subject], 0, 1)[0])

    def mapped(self, subject: bytes) -> bytes | None:
        mappings = self.identity.mappings
        return subject if mappings is None else mappings.apply(subject)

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
        batch, origin, totals = routed.batch, routed.origin, self._totals
        if origin is not None and origin.subscriptions.has_unadvertised:
            origin.subscriptions.advertise()
        if len(spans) > 1:
            spans = in_message_order(spans)
        if self._authorizer is not None:
            spans = self._authorizer.filter_deliveries(routed, spans)
        # Traffic is counted as nats-server counts it: headers and payloads, without framing.
        count = size_bytes = 0
        for start, stop, _ in spans:
            count += stop - start
            if self._codec.with_headers:
                size_bytes += size_of_columns(batch.headers, batch.payloads, start, stop)
            else:
                size_bytes += sum(map(len, batch.payloads[start:stop]))
        self.out_msgs += count
        self.out_bytes += size_bytes
        totals.out_msgs += count
        totals.out_bytes += size_bytes
        data = self._encode_shared(routed, spans) if count > 1 else self._codec.encode(batch, spans)
        if origin is None and routed.remote_origins is None:
            self.writer.jetstream_bytes += len(data)
        if self.writer.write(data):
            self._stall_publishers(routed, spans, len(data))

    def send_no_responders(self, subject: bytes, reply: bytes) -> None:
        """Answer a request that reached nobody with status 503, if the client asked for that."""
        if not reply or not self.options.no_responders:
            return
        subscription = self.subscriptions.find(reply)
        if subscription is not None and not subscription.queue:
            status = MessageBatch([reply], [b""], [headers.no_responders(subject)], [b""])
            self.writer.write(self._codec.encode(status, [(0, 1, subscription.sid)]))

    def begin_call(self) -> None:
        """Count an API call or a get as under way. With too many, the client is not read."""
        self._calls += 1
        if self._calls == API_CALLS_PER_CONNECTION:
            self.reading.pause()

    def end_call(self) -> None:
        if self._calls == API_CALLS_PER_CONNECTION:
            self.reading.resume()
        self._calls -= 1

    def _encode_shared(self, routed: RoutedBatch, spans: list[Span]) -> bytes | bytearray:
        """Encode messages, unless the last client to get the batch was sent the same bytes.

        The copies of one service have the same sids, so a fan-out to them is encoded once.
        """
        codec = self._codec
        if routed.encoded is not None:
            last_spans, last_codec, data = routed.encoded
            alike = (
                type(last_codec) is type(codec) and last_codec.with_headers == codec.with_headers
            )
            if alike and last_spans == spans:
                return data
        data = codec.encode(routed.batch, spans)
        routed.encoded = spans, codec, data
        return data

    def _stall_publishers(self, routed: RoutedBatch, spans: list[Span], size_bytes: int) -> None:
        """Stall the clients that published these messages, since this one is behind."""
        publishers: list[Stallable] = []
        if routed.origin is not None:
            publishers = [routed.origin.stalls]
        elif (remote := routed.remote_origins) is not None:
            found = dict.fromkeys(remote.publisher_of(span[0]) for span in spans)
            publishers = [each for each in found if each is not None]
        for publisher in publishers:
            self._imposed_stalls.on_write(size_bytes // len(publishers), publisher)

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
