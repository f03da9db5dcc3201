"""A group with state on the stream S, and the stream OUT for its outputs."""

import json
from base64 import b64decode
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from jetray.consumer.limits import Limits
from jetray.consumer.machine import Consumer
from jetray.replica.assignment import ForcedRecovery
from jetray.wire.gateway import Acks, BoundCommit, BoundOutputs, Replies
from tests.consumer.groups.test_groups import Group
from tests.stream.rig import StreamRig

STATE = {"jetray.group.state": "true"}
KEEP = object()


class StatefulGroup(Group):
    """Its commits come as a gateway has bound them."""

    def __init__(self, keys="", more=None, target=None, limits=None, **config):
        self._limits = Limits(**limits or {})
        super().__init__(keys, "tokens:2", STATE | (more or {}), **config)
        self.out = self.new_target(**target or {})

    def create(self, *args, **config):
        self.world.machines["consumer"] = partial(Consumer, limits=self._limits)
        return super().create(*args, **config)

    def _on_placements(self, envelope):
        if envelope.sender.mailbox == self.group:
            super()._on_placements(envelope)

    def new_target(self, name="OUT", **fields):
        return StreamRig(beside=self, name=name, subjects=[f"{name.lower()}.>"], **fields)

    def recreate_target(self):
        self.world.delete(self.out.group)
        self.out = self.new_target(group=f"{self.out.group}2", revision=self.out.revision)

    def send_commit(self, got, value=KEEP, outputs=(), to=None, count=1, ttl_ns=0, **fields):
        to, empty = to or self.out, [b""] * len(outputs)
        subjects = [f"{to.name.lower()}.x".encode()] * len(outputs)
        targets = [BoundOutputs(to.name, to.group, subjects, empty, list(outputs))]
        writes = value is not KEEP
        bound = BoundCommit(
            count, 0, writes, value if writes else None, ttl_ns, targets * bool(outputs), **fields
        )
        acks = Acks([got.reply.encode()], [b"outcome"], [b"+COMMIT" + msgpack.encode(bound)])
        self.gateway.send(self.groups["C"], acks)

    def outcomes(self):
        """The replies to commits. Events are kept in `events`."""
        self.world.run()
        outcomes = []
        for replies in self.gateway.pop_received(Replies):
            for subject, payload in zip(replies.subjects, replies.payloads, strict=True):
                if subject == b"outcome":
                    outcomes.append(json.loads(payload))
                elif b".EVENT." in subject:
                    self.events.append(json.loads(payload))
        return outcomes

    def commit(self, got, *args, **fields):
        """The outcome, and after a colon any reason."""
        self.send_commit(got, *args, **fields)
        (reply,) = self.outcomes()
        return ": ".join(reply.values())

    def handle(self, key, value=KEEP, outputs=(), **fields):
        """Publish a message and commit it. Returns the value that it came with."""
        self.outcomes()
        self.add(key)
        (got,) = self.fetch()
        assert self.commit(got, value, outputs, **fields) == "committed"
        return state_of(got)

    def value(self, key):
        answer = self.control("STATE.GET", key=key)
        return None if "error" in answer else b64decode(answer["value"])

    def targets(self):
        return {each.pop("stream"): each for each in self.control("OUTBOX.INFO")["targets"]}

    def stored(self, target=None):
        """The payloads in a target, once the group has had time to try again."""
        self.world.advance(3)
        contents = (target or self.out).machine.contents
        return contents.messages.read(contents.live, 1 << 30).payloads

    def records(self):
        """How many records each replica of the group has."""
        self.world.advance(1)
        replicas = [self.world.replica(self.groups["C"], node) for node in self.world.hosts]
        return [len(each.driver.context.messages.live) for each in replicas]

    def cut_off(self, group):
        """Lose all that is sent to a Raft group from outside it, or with None nothing."""
        self.world.drop = lambda sent: sent.to.mailbox == group != sent.sender.mailbox

    def recover_by_force(self, group, node):
        old = self.world.assignments[group]
        peer = old.peers[node]
        forced = replace(old, revision=9, peers={node: peer}, recovery=ForcedRecovery(9, peer, 4))
        self.world.delete(group, [other for other in old.peers if other != node])
        self.world.assignments[group] = forced
        self.world.hosts[node].assign(forced)
        self.world.advance(5)


def state_of(got):
    text = got.headers.get("Jetray-State")
    return None if text is None else b64decode(text)
