"""The smallest state machine that stores messages, for testing the driver."""

from msgspec import msgpack

from jetray.protocol.traffic import Route
from jetray.raft.entry import Kind
from jetray.replica.limits import Limits
from jetray.replica.machine import Image
from jetray.store.run import Run, decode_head, encode_run
from jetray.store.store import Limits as StoreLimits
from tests.replica.harness import World, assignment

TINY = StoreLimits(segment_bytes=4096, checkpoint_bytes=4096, keep_log_bytes=0)


class Journal:
    def __init__(self, port, assignment):
        self.port = port
        self.last_seq = self.proposed_seq = 0
        self.restored = False
        self.links = []

    def write(self, payload):
        self.proposed_seq += 1
        run = Run(self.proposed_seq, self.proposed_seq, [b"s"], [b""], [payload])
        self.port.propose(encode_run(run), Kind.MESSAGES)

    def remove_below(self, seq):
        self.port.propose(msgpack.encode(seq))

    def payloads(self):
        return self.port.messages.read(self.port.messages.live, 1 << 30).payloads

    def restore(self, state, parts):
        self.last_seq, self.restored = msgpack.decode(state), True

    def image(self):
        return Image(self.port.applied, msgpack.encode(self.last_seq))

    def apply(self, entry):
        messages = self.port.messages
        if entry.kind == Kind.MESSAGES:
            head = decode_head(entry.data)
            messages.add(entry.index, head)
            self.last_seq = head.first_seq
        elif entry.kind == Kind.COMMAND:
            for seq in [seq for seq in messages.live if seq < msgpack.decode(entry.data)]:
                messages.remove(seq)

    def expires(self):
        return False

    def lead(self):
        self.proposed_seq = self.last_seq
        self.port.announce(Route(self.port.address.box, "stream"))

    def link_changed(self, address, up):
        self.links.append(up)

    def _ignore(self, *args):
        pass

    assign = follow = serve = receive = report = tick = flush = _ignore


def journal_world(replicas=3, **fields):
    limits = Limits(store=TINY, memory_store=TINY, chunk_bytes=2048)
    world = World({"stream": Journal}, limits=limits)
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
        act(world, lambda journal, payload=payload: journal.write(payload))
    return payloads
