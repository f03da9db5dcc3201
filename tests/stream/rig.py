"""One stream on a deterministic cluster, and a client's view of it."""

import json
from functools import partial
from itertools import count

from jetray.protocol import headers as header_blocks
from jetray.protocol.api.stream_api import decode_create, decode_update, validated_update
from jetray.stream.limits import Limits
from jetray.stream.machine import Stream
from jetray.wire.envelope import Channel, Envelope
from jetray.wire.gateway import ApiRequest, ApiResponse, ForwardToStream, Publishes, Replies
from jetray.wire.stream_spec import StreamSpec, encode_spec
from tests.replica.harness import World, assignment

SECOND = 10**9
ID = "Nats-Msg-Id"
LAST = "Nats-Expected-Last-Sequence"
LAST_ID = "Nats-Expected-Last-Msg-Id"
LAST_SUBJECT_SEQ = "Nats-Expected-Last-Subject-Sequence"
LAST_SUBJECT = "Nats-Expected-Last-Subject-Sequence-Subject"
ROLLUP = "Nats-Rollup"


def message(subject="s.a", payload=b"", headers=None, reply=None):
    return subject, payload, headers or {}, reply


def batch(*messages, batch_id="b", commit="1"):
    """Only the last message asks for a reply."""
    parts = []
    for seq, (subject, payload, headers, _) in enumerate(messages, 1):
        hdrs = {"Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": seq, **headers}
        last = seq == len(messages)
        if last and commit:
            hdrs["Nats-Batch-Commit"] = commit
        parts.append(message(subject, payload, hdrs, None if last else ""))
    return parts


def block(headers):
    fields = [(name.encode(), str(value).encode()) for name, value in headers.items()]
    return header_blocks.build(fields) if fields else b""


def code(answer):
    return answer["error"]["err_code"] if "error" in answer else None


class StreamRig:
    def __init__(
        self,
        replicas=3,
        limits=None,
        usage=None,
        driver_limits=None,
        seed=0,
        beside=None,
        group=None,
        revision=0,
        **config,
    ):
        """With `beside`, it is one more stream in that rig's world."""
        stream = partial(Stream, limits=limits or Limits(), usage=usage)
        self.world = beside.world if beside else World({"stream": stream}, seed, driver_limits)
        self.name = config.get("name", "S")
        self.group = group or (self.name if beside else "S")
        self.created_ns = self.world.now.wall_ns
        self.world.mailboxes[self.world.gateway.address] = self._on_gateway_envelope
        self.gateway = self.world.gateway
        self.replicas = replicas
        self.fields = {"name": "S", "subjects": ["s.>"], **config}
        self.config = decode_create(self.fields["name"], json.dumps(self.fields).encode())
        self.revision = revision
        self.events = []
        self._numbers = count(1)
        self.assign()
        self.wait_for_leader()

    def _on_gateway_envelope(self, envelope):
        self.gateway.deliver(envelope)
        for forward in self.gateway.pop_received(ForwardToStream):
            rivals = [
                (route.revision, address)
                for address, route in self.gateway.claims.values()
                if route.kind == "stream" and route.stream == forward.stream
            ]
            if rivals:
                _, address = max(rivals, key=lambda rival: rival[0])
                self.world.send(Envelope(address, envelope.sender, Channel.MACHINE, forward.data))

    def assign(self):
        self.revision += 1
        spec = encode_spec(StreamSpec("$G", self.config, self.created_ns))
        in_memory = self.config.storage == "memory"
        self.world.start(
            assignment(
                self.group,
                "stream",
                spec,
                self.replicas,
                revision=self.revision,
                in_memory=in_memory,
            )
        )

    def update(self, wait=True, **changes):
        self.fields |= changes
        self.config = validated_update(
            self.config, decode_update(self.name, json.dumps(self.fields).encode())
        )
        self.assign()
        if wait:
            self.wait_for_leader()

    def wait_for_leader(self):
        """Wait for a leader that has announced the newest config."""

        def announced():
            address, route = self.gateway.claims.get(self.group, (None, None))
            current = route and route.revision == self.revision
            return (
                current and address.node == self.world.leader(self.group) not in self.world.isolated
            )

        self.world.until(announced)

    def fail_over(self):
        old = self.world.leader(self.group)
        self.world.crash(old)
        self.wait_for_leader()
        self.world.restart(old)
        self.world.run()

    def restart_all(self):
        for node in list(self.world.hosts):
            self.world.crash(node)
        for node in list(self.world.actors):
            self.world.restart(node)
        self.wait_for_leader()

    @property
    def machine(self):
        return self.world.machine(self.group)

    def machines(self):
        return [self.world.machine(self.group, node) for node in self.world.hosts]

    def send(self, *messages, node=None):
        """One frame. Nothing runs until the world does."""
        frame = Publishes([], [], [], [])
        for subject, payload, headers, reply in messages:
            frame.subjects.append(subject.encode())
            frame.replies.append((f"r.{next(self._numbers)}" if reply is None else reply).encode())
            frame.headers.append(headers if isinstance(headers, bytes) else block(headers))
            frame.payloads.append(payload)
        self.gateway.send(self.group, frame, node)

    def answers(self):
        """Each as JSON, or as a status code, or None if it is empty."""
        self.world.run()
        answers = []
        for replies in self.gateway.pop_received(Replies):
            headers = replies.headers or [b""] * len(replies.subjects)
            for to, header, payload in zip(
                replies.subjects, headers, replies.payloads, strict=True
            ):
                if to.startswith(b"$JS.EVENT."):
                    self.events.append(json.loads(payload))
                elif header:
                    answers.append(header_blocks.status_of(header)[0])
                else:
                    answers.append(json.loads(payload) if payload else None)
        return answers

    def publish_all(self, *messages):
        self.send(*messages)
        return self.answers()

    def publish(self, *args, **fields):
        (answer,) = self.publish_all(message(*args, **fields))
        return answer

    def commit(self, *messages, **fields):
        (answer,) = self.publish_all(*batch(*messages, **fields))
        return answer

    def send_request(self, action, node=None, **fields):
        body = json.dumps(fields).encode() if fields else b""
        request = ApiRequest(next(self._numbers), f"STREAM.{action}", "$G", [self.name], body)
        self.gateway.send(self.group, request, node)

    def send_direct_get(self, **fields):
        names, body = [self.name, "inbox"], json.dumps(fields).encode()
        self.gateway.send(
            self.group, ApiRequest(next(self._numbers), "DIRECT.GET", "$G", names, body)
        )

    def direct_answers(self):
        """A payload for each message, and a code for each status."""
        self.world.run()
        return [
            (header_blocks.status_of(header) or [payload])[0]
            for replies in self.gateway.pop_received(Replies)
            if replies.subjects[0] == b"inbox"
            for header, payload in zip(replies.headers, replies.payloads, strict=True)
        ]

    def responses(self):
        self.world.run()
        return [
            each.body and json.loads(each.body) for each in self.gateway.pop_received(ApiResponse)
        ]

    def api(self, action, **fields):
        self.send_request(action, **fields)
        if action == "MSG.DELETE":  # an erasure takes time
            self.world.until(
                lambda: any(isinstance(m, ApiResponse) for _, m in self.gateway.received)
            )
        (response,) = self.responses()
        return response

    def state(self, **fields):
        return self.api("INFO", **fields)["state"]

    def live(self):
        """The live sequences, on which every running replica must agree."""
        self.world.advance(0.2)
        first, *others = (list(machine.contents.live) for machine in self.machines())
        assert all(other == first for other in others)
        return first

    def abandoned(self):
        self.answers()
        kind = "io.nats.jetstream.advisory.v1.stream_batch_abandoned"
        return [(event["batch"], event["reason"]) for event in self.events if event["type"] == kind]
