"""The smallest state machine that stores messages, for testing the driver."""

from msgspec import msgpack

from jetray.raft.entry import EntryKind
from jetray.replica.limits import Limits
from jetray.replica.machine import Snapshot
from jetray.store.format.run import MessageRun, decode_head, encode_run
from jetray.store.limits import Limits as StoreLimits
from jetray.wire.gateway import LeaderClaim
from tests.replica.harness import World, assignment

TINY = StoreLimits(segment_bytes=4096, checkpoint_bytes=4096, keep_log_bytes=0)


class ToyMachine:
    def __init__(self, replica, assignment):
        self.replica = replica
        self.last_seq = self.proposed_seq = 0
        self.restored = False
        self.links = []

    def write(self, payload):
        self.proposed_seq += 1
        run = MessageRun(self.proposed_seq, self.proposed_seq, [b"s"], [b""], [payload])
        self.replica.propose(encode_run(run), EntryKind.MESSAGES)

    def remove_below(self, seq):
        self.replica.propose(msgpack.encode(seq))

    def payloads(self):
        return self.replica.messages.read(self.replica.messages.live, 1 << 30).payloads

    def restore(self, state, parts):
        self.last_seq, self.restored = msgpack.decode(state), True

    def snapshot(self):
        return Snapshot(self.replica.applied_index, msgpack.encode(self.last_seq))

    def apply(self, entry):
        messages = self.replica.messages
        if entry.kind == EntryKind.MESSAGES:
            head = decode_head(entry.data)
            messages.add(entry.index, head)
            self.last_seq = head.first_seq
        elif entry.kind == EntryKind.COMMAND:
            for seq in [seq for seq in messages.live if seq < msgpack.decode(entry.data)]:
                messages.remove(seq)

    def has_expiring_data(self):
        return False

    def on_leader_start(self):
        self.proposed_seq = self.last_seq
        self.replica.announce_claim(LeaderClaim(self.replica.address.mailbox, "stream"))

    def on_link_changed(self, address, up):
        self.links.append(up)

    def _ignore(self, *args):
        pass

    on_assignment = on_leader_stop = tick = flush = _ignore
    on_gateway_message = on_machine_message = on_report = _ignore


def toy_world(replicas=3, **fields):
    limits = Limits(store=TINY, memory_store=TINY, chunk_bytes=2048)
    world = World({"stream": ToyMachine}, limits=limits)
    world.start(assignment("J", "stream", replicas=replicas, **fields))
    world.elect("J")
    return world


def act(world, action, node=None):
    """Do something to the leader's machine, as an event would."""
    replica = world.replica("J", node or world.leader("J"))
    replica.call(lambda driver: action(driver.machine))
    world.run()


def write(world, numbers):
    payloads = [b"%100d" % number for number in numbers]
    for payload in payloads:
        act(world, lambda machine, payload=payload: machine.write(payload))
    return payloads
