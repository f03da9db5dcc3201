"""Where simulated clients meet the cluster: it keeps claims, and speaks `wire/gateway.py`."""

from itertools import count

from msgspec import json, msgpack

from jetray.protocol.subjects import matches
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import (
    Acks,
    ApiRequest,
    ApiResponse,
    Deliveries,
    ForwardToStream,
    LeaderClaims,
    MultiDeliveries,
    Publishes,
    PushInterestUpdate,
    Replies,
    ToGateway,
    WatchPushInterest,
)
from tests.sim.fakes.process import GATEWAY_MAILBOX, Process

ACCOUNT = "$G"

_decode = msgpack.Decoder(ToGateway).decode


class Gateway(Process):
    """It shares its node's partitions and none of its deaths, so clients remember what they saw."""

    def __init__(self, node):
        super().__init__(node, GATEWAY_MAILBOX)
        node.permanent[GATEWAY_MAILBOX] = self
        node.publish()
        self._claims = {}  # actor: {group: claim}
        self._inboxes = {}
        self._requests = {}
        self._ids = count(1)

    def leader(self, group):
        claims = [
            (each[group].term, actor) for actor, each in self._claims.items() if group in each
        ]
        return Address(max(claims)[1].node, group) if claims else None

    def inbox(self, handler):
        """A new reply subject. `handler` gets (subject, reply, header, payload)."""
        subject = b"_INBOX.%s.%d" % (self.node.id.encode(), next(self._ids))
        self._inboxes[subject] = handler
        return subject

    def forward(self, group, message):
        """Returns where it was sent, or None if the group has no known leader."""
        to = self.leader(group)
        if to is not None:
            self.send_struct(to, Channel.CLIENT, message)
        return to

    def publish(self, subject, reply, header, payload):
        """Route a message by its subject: to an inbox, a consumer or a stream."""
        if subject in self._inboxes:
            self._inboxes[subject](subject, reply, header, payload)
            return
        for claim in self._all_claims():
            if subject.startswith(f"$JS.ACK.{claim.stream}.{claim.consumer}.".encode()):
                self.forward(claim.raft_group, Acks([subject], [reply], [payload]))
                return
            if any(matches(each, subject) for each in claim.subjects):
                self.forward(claim.raft_group, Publishes([subject], [reply], [header], [payload]))
                return

    def request(self, group, action, names, body, answered):
        """`answered` gets the decoded answer, if a leader ever gives one."""
        if to := self.leader(group):
            self.request_at(to, action, names, b"" if body is None else json.encode(body), answered)
        return to

    def request_at(self, to, action, names, body, answered):
        id_ = next(self._ids)
        self._requests[id_] = answered
        self.send_struct(to, Channel.CLIENT, ApiRequest(id_, action, ACCOUNT, names, body))

    def _all_claims(self):
        return [claim for claims in self._claims.values() for claim in claims.values()]

    def on_link_changed(self, actor, up):
        if not up:
            self._claims.pop(actor, None)

    def deliver(self, envelope):
        message = _decode(envelope.data)
        if isinstance(message, LeaderClaims):
            claims = {} if message.complete else self._claims.get(envelope.sender, {})
            claims.update({claim.raft_group: claim for claim in message.claimed})
            for group in message.withdrawn:
                claims.pop(group, None)
            self._claims[envelope.sender] = claims
        elif isinstance(message, ApiResponse):
            answered = self._requests.pop(message.id)
            if message.body is not None:
                answered(json.decode(message.body))
        elif isinstance(message, WatchPushInterest):
            if message.on:
                interest = PushInterestUpdate(message.subject, message.subject in self._inboxes, [])
                self.send_struct(envelope.sender, Channel.CLIENT, interest)
        elif isinstance(message, ForwardToStream):
            claims = [each for each in self._all_claims() if each.kind == "stream"]
            for claim in [each for each in claims if each.stream == message.stream][:1]:
                to = self.leader(claim.raft_group)
                self.send(Envelope(to, envelope.sender, Channel.MACHINE, message.data))
        elif isinstance(message, Replies):
            blanks = [b""] * len(message.subjects)
            replies, headers = message.replies or blanks, message.headers or blanks
            for each in zip(message.subjects, replies, headers, message.payloads, strict=True):
                self.publish(*each)
        elif isinstance(message, Deliveries | MultiDeliveries):
            count = len(message.subjects)
            inboxes = message.to if isinstance(message, MultiDeliveries) else [message.to] * count
            columns = message.subjects, message.replies, message.headers, message.payloads
            for inbox, *each in zip(inboxes, *columns, strict=True):
                self._inboxes[inbox](*each)
