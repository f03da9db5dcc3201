"""One stream of many subjects, under the default limits, through all that could take long.

The invariants bound the work of each loop turn, and this stream is large enough to break the bound
wherever work is not split up. A run takes seconds, so it is not among the `SCENARIOS`.
"""

from msgspec import json

from jetray.consumer.machine import Consumer
from jetray.protocol.api.stream_api import decode_create
from jetray.replica.limits import Limits
from jetray.stream.machine import Stream
from jetray.wire.stream_spec import StreamSpec, encode_spec
from tests.sim.checks import convergence
from tests.sim.fakes.cluster import Cluster
from tests.sim.fakes.gateway import ACCOUNT, GatewayActor
from tests.sim.fakes.meta import FakeMeta
from tests.sim.fakes.process import START_NS
from tests.sim.fakes.world import Violation
from tests.sim.workload.connection import Connection

GROUP = "S1"
_BURST = 10_000
_WAIT_S = 60


class LargeStream:
    """Fills, searches, restarts, copies, trims, purges and expires a stream like a KV bucket."""

    keys = 140_000

    def __init__(self, world):
        self.world = world
        self.cluster = Cluster(world, 2, {"stream": Stream, "consumer": Consumer}, Limits())
        self.gateway = GatewayActor(self.cluster.storage[0])
        self.meta = FakeMeta(self.cluster)
        self.client = Connection(self.gateway)
        self.config = {"name": "S", "subjects": ["s.>"], "max_msgs_per_subject": 2}

    def run(self):
        keys, half = self.keys, self.keys // 2
        self.meta.create_group(GROUP, "stream", self.spec(), ["a"])
        self.settle()
        self.put(range(keys))
        self.put(range(0, keys, 2))
        self.search(keys + half)
        self.restart()
        self.meta.move(GROUP, ["a", "b"])
        self.settle()
        self.require_state(keys + half, keys)
        self.configure(max_msgs_per_subject=1)
        self.require_state(keys, keys)
        self.expect(self.api("STREAM.PURGE", filter="s.*.odd")["purged"], half)
        self.require_state(half, half)
        self.restart()
        self.expect(self.api("STREAM.PURGE", keep=half - 100)["purged"], 100)
        self.configure(max_age=30 * 10**9, duplicate_window=10**9)
        self.world.advance(31)
        self.require_state(0, 0)

    def search(self, messages):
        half, watcher = self.keys // 2, {"ack_policy": "none"}
        self.expect(self.pending(filter_subject="s.>"), messages)
        self.expect(self.pending(filter_subjects=["s.*.odd", "s.0.even"]), half + 2)
        for text, count in (("s.>", self.keys), ("s.*.even", half)):
            config = watcher | {"deliver_policy": "last_per_subject", "filter_subject": text}
            self.expect(self.pending(**config), count)
        self.expect(self.api("STREAM.INFO", subjects_filter="s.*.odd")["total"], half)
        self.expect(self.api("STREAM.MSG.GET", last_by_subj="s.*.none")["error"]["code"], 404)

    def spec(self):
        config = decode_create("S", json.encode(self.config))
        return encode_spec(StreamSpec(ACCOUNT, config, START_NS))

    def configure(self, **changes):
        self.config |= changes
        self.meta.configure(GROUP, self.spec())
        self.settle()

    def settle(self):
        self.world.advance(3)
        convergence.require_convergence(self.cluster, self.meta.assignments)

    def restart(self):
        self.settle()
        for node in self.cluster.storage:
            for actor in list(node.actors.values()):
                node.kill(actor)
            node.revive()
        self.settle()

    def put(self, keys):
        for start in range(0, len(keys), _BURST):
            *quiet, last = (
                b"s.%d.%b" % (key, b"odd" if key % 2 else b"even")
                for key in keys[start : start + _BURST]
            )
            self.client.socket.send(b"".join(b"PUB %b 0\r\n\r\n" % subject for subject in quiet))
            self.request(last, b"")

    def request(self, subject, body):
        answers = []
        self.client.request(subject, body, lambda *message: answers.append(message[-1]))
        self.world.require("an answer", lambda: None if answers else subject, _WAIT_S)
        return json.decode(answers[0])

    def api(self, action, **fields):
        return self.request(b"$JS.API.%b.S" % action.encode(), json.encode(fields))

    def pending(self, **config):
        return self.api("CONSUMER.CREATE", stream_name="S", config=config)["num_pending"]

    def require_state(self, messages, subjects):
        state = self.api("STREAM.INFO")["state"]
        self.expect((state["messages"], state.get("num_subjects", 0)), (messages, subjects))
        self.settle()
        convergence.check_equal(
            self.cluster, GROUP, lambda stream: list(stream.contents.table.lasts())
        )

    @staticmethod
    def expect(found, wanted):
        if found != wanted:
            raise Violation(f"the answer is {found}, not {wanted}")
