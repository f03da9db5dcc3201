"""A stream and its consumers on a deterministic cluster, with stand-ins for meta and a gateway."""

import json
from dataclasses import dataclass

from msgspec import msgpack

from jetray.consumer.machine import Consumer
from jetray.protocol import headers as header_blocks
from jetray.wire.envelope import META_GROUP, Address, Channel, Envelope
from jetray.wire.gateway import (
    Acks,
    ApiRequest,
    ApiResponse,
    Deliveries,
    MultiDeliveries,
    Pulls,
    PushInterestUpdate,
    Replies,
    WatchPushInterest,
)
from jetray.wire.placement import PlacementAck, PlacementUpdate
from tests.replica.harness import assignment
from tests.stream import rig as streams
from tests.support import schemas

SECOND = streams.SECOND
META = Address("a", META_GROUP)


@dataclass
class Received:
    """A message or a status, as a client would see it."""

    to: str
    subject: str
    reply: str
    head: bytes
    data: bytes

    @property
    def status(self):
        return self.head.partition(b"\r\n")[0].removeprefix(b"NATS/1.0").strip().decode()

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in header_blocks.parse(self.head)}

    def _number(self, place):
        return int(self.reply.split(".")[place])

    deliveries = property(lambda self: self._number(4))
    seq = property(lambda self: self._number(5))
    consumer_seq = property(lambda self: self._number(6))
    left = property(lambda self: self._number(8))


def summary(received):
    """Each message's sequence, and each status."""
    return [got.status or got.seq for got in received]


class Rig(streams.StreamRig):
    def __init__(self, replicas=3, **config):
        super().__init__(replicas, num_replicas=replicas, **config)
        self.world.machines["consumer"] = Consumer
        self.world.mailboxes[META] = self._on_placements
        self.placed = {}
        self.placement_version = (0, 0)
        self.meta_is_up = True
        self.groups = {}

    def _on_placements(self, envelope):
        if not self.meta_is_up:
            return
        update = msgpack.decode(envelope.data, type=PlacementUpdate)
        if update.version > self.placement_version >= (update.since or (0, 0)):
            self.placement_version = update.version
            wanted = {each.raft_group: each for each in update.desired}
            absent = [group for group in self.placed if group not in wanted]
            for group in absent if update.since is None else update.removed:
                self.placed.pop(group, None)
                self.world.delete(group)
            for group in [group for group in wanted if group not in self.placed]:
                each = self.placed[group] = wanted[group]
                spec, replicas = msgpack.encode(each.spec), each.replicas or self.replicas
                self.world.start(
                    assignment(group, "consumer", spec, replicas, in_memory=each.in_memory)
                )
        held = msgpack.encode(PlacementAck(self.placement_version))
        self.world.send(Envelope(envelope.sender, META, Channel.MACHINE, held))

    # The API.

    def call(self, group, action, names=(), body=None, family="CONSUMER"):
        number = next(self._numbers)
        data = b"" if body is None else json.dumps(body).encode()
        self.gateway.send(
            group, ApiRequest(number, f"{family}.{action}", "$G", ["S", *names], data)
        )

        def answers():
            received = (message for _, message in self.gateway.received)
            return [
                each for each in received if isinstance(each, ApiResponse) and each.id == number
            ]

        self.world.until(answers)
        (response,) = answers()
        self.gateway.pop_received(ApiResponse)
        answer = json.loads(response.body)
        return answer if "error" in answer or family == "GROUP" else schemas.check(answer)

    def create(self, name="C", action="", durable=True, wait=True, **config):
        """The error, or the consumer's info."""
        config = {"ack_policy": "explicit", **({"durable_name": name} if durable else {}), **config}
        body = {"stream_name": "S", "config": config, "action": action}
        found = self.call("S", "CREATE", [name], body)
        if "error" in found:
            return found
        self.groups[name] = found["group"]
        return self.info(name) if wait else found

    def await_leader(self, name="C"):
        group = self.groups[name]

        def announced():
            address, _ = self.gateway.claims.get(group, (None, None))
            return address and address.node == self.world.leader(group) not in self.world.isolated

        self.world.until(announced)
        return group

    def info(self, name="C"):
        return self.call(self.await_leader(name), "INFO", [name])

    def counts(self, name="C"):
        info = self.info(name)
        return info["num_pending"], info["num_ack_pending"], info["num_redelivered"]

    def delete(self, name="C"):
        return self.call("S", "DELETE", [name])

    def names(self):
        return self.call("S", "NAMES")["consumers"]

    def consumer_fails_over(self, name="C"):
        old = self.world.leader(self.groups[name])
        self.world.crash(old)
        self.await_leader(name)
        self.wait_for_leader()
        self.world.restart(old)
        self.world.run()

    # Messages.

    def fill(self, count, subject="s.a", payload=b"x"):
        """`subject` may have a `{}` for the message's number."""
        self.send(*[streams.message(subject.format(n), payload, reply="") for n in range(count)])
        self.world.run()

    def request(self, name="C", to="inbox", client=1, subscription=1, **fields):
        """Send a pull. Nothing runs until the world does."""
        pulls = Pulls([client], [subscription], [to.encode()], [json.dumps(fields).encode()])
        self.gateway.send(self.groups[name], pulls)

    def pull(self, batch=1, name="C", **fields):
        self.request(name, batch=batch, **fields)
        return self.received()

    def received(self, after_s=0):
        self.world.advance(after_s)
        received = []
        for each in self.gateway.pop_received(Deliveries | MultiDeliveries):
            to = each.to if isinstance(each, MultiDeliveries) else [each.to] * len(each.subjects)
            columns = to, each.subjects, each.replies, each.headers, each.payloads
            for inbox, subject, reply, head, data in zip(*columns, strict=True):
                received.append(
                    Received(inbox.decode(), subject.decode(), reply.decode(), head, data)
                )
        return received

    def ack(self, *received, body="+ACK", reply=""):
        """Returns how many confirmations came."""
        self.send_ack(*received, body=body, reply=reply)
        return len(self.answers()) if reply else self.world.run()

    def send_ack(self, *received, body, reply):
        subjects = [got.reply.encode() for got in received]
        count, name = len(subjects), received[0].reply.split(".")[3]
        acks = Acks(subjects, [reply.encode()] * count, [body.encode()] * count)
        self.gateway.send(self.groups[name], acks)

    def subscribe(self, name="C", subject="out", plain=True, queues=()):
        self.world.run()
        assert WatchPushInterest("$G", subject.encode()) in [
            message for _, message in self.gateway.received
        ]
        interest = PushInterestUpdate(subject.encode(), plain, [queue.encode() for queue in queues])
        self.gateway.send(self.groups[name], interest)
        return self.received()

    def advisories(self, kind):
        self.answers()
        return [event for event in self.events if event["type"].endswith(f".{kind}")]

    def published(self):
        """What consumers have published with a reply subject: their dead letters."""
        self.world.run()
        sent = [each for each in self.gateway.pop_received(Replies) if each.replies]
        return [
            Received(subject.decode(), subject.decode(), reply.decode(), head, data)
            for each in sent
            for subject, reply, head, data in zip(
                each.subjects, each.replies, each.headers, each.payloads, strict=True
            )
        ]
