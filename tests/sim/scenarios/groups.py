"""Message groups: one key's messages in order, under one lease at a time."""

from collections import Counter, defaultdict
from itertools import groupby, pairwise
from math import inf
from operator import attrgetter

from tests.sim.fakes.world import Violation
from tests.sim.scenarios.queues import Queues
from tests.sim.workload.consumer_clients import ACK, Worker

_ACK_WAIT_S = 1


class Operator:
    """Looks for parked keys, and releases or skips them."""

    def __init__(self, scenario, consumer):
        self.parkings = set()  # a sequence, and how often it had been delivered
        self.releases = Counter()  # sent, by sequence
        self.eager = self.stopped = False
        self._scenario = scenario
        self._consumer = consumer
        self._look()

    def _look(self):
        if not self.stopped:
            self._request("KEYS", None, self._shown)
            self._scenario.world.after(0.05 if self.eager else 0.5, self._look)

    def _request(self, action, body, answered=lambda answer: None):
        scenario, consumer = self._scenario, self._consumer
        gateway, names = (
            scenario.random.choice(scenario.gateways),
            [scenario.stream.name, consumer.name],
        )
        gateway.request(consumer.group, f"GROUP.{action}", names, body, answered)

    def _shown(self, page):
        scenario = self._scenario
        for each in [each for each in page.get("keys", ()) if each["state"] == "parked"]:
            seq = each["sequence"]
            self.parkings.add((seq, each["deliveries"]))
            body = {"key": each["key"], "sequence": seq}
            if self.eager or scenario.world.chance(0.2):
                scenario.world.reach("parked key released")
                self.releases[seq] += 1
                self._request("RELEASE", body)
            elif scenario.trusted() and scenario.world.chance(0.3):
                scenario.world.reach("parked key skipped")
                self._consumer.finished.add(scenario.transcript.message(0, seq)[2])
                self._request("SKIP", body)


class Groups(Queues):
    """The subject is the key. Members ack, refuse, stall and leave, and some take runs.

    Some groups park their keys, which then move only by an operator's request or a late ack.
    """

    retentions = ("limits", "limits", "workqueue", "interest")
    worker_class = Worker

    def begin(self):
        self._operators = {}
        super().begin()

    def workers_for(self, consumer):
        config = consumer.config
        config["ack_wait"] = _ACK_WAIT_S * 10**9
        config["metadata"] = config.get("metadata", {}) | {"jetray.group.key": "subject"}
        consumer.keyed, consumer.parks = True, self.world.chance(0.4)
        if consumer.parks:
            config["max_deliver"] = 2
            self._operators[consumer] = Operator(self, consumer)
        if consumer.parks == bool(self.dead_letter_stream):  # else the default is right
            config["metadata"]["jetray.group.on_dead"] = "hold" if consumer.parks else "continue"
        consumer.on_delivered.append(self._check_turn)
        workers = [
            self.worker_class(self.random.choice(self.gateways), self.stream, 0.1, consumer)
            for _ in range(3)
        ]
        for number, worker in enumerate(workers):
            worker.extras = {
                "jetray_member": f"m{number}",
                "jetray_run": self.random.choice([1, 3]),
            }
        return workers

    def update(self):
        consumer = self.random.choice(self.consumers)
        consumer.config["description"] = f"as of {self.world.now_s}"
        self.create_consumer(consumer.name, consumer.config, lambda answer: None)

    def drain(self):
        for operator in self._operators.values():
            operator.eager = True
        super().drain()
        for operator in self._operators.values():
            operator.stopped = True

    def check_confirmed(self, consumer, seq, payload, answer):
        """A late termination is ignored, and a late ack leaves its key blocked for a while."""
        if answer == ACK and self.retention == "workqueue":
            super().check_confirmed(consumer, seq, payload, answer)

    def check(self):
        super().check()
        for consumer in self.consumers if self.trusted() else ():
            by_key = defaultdict(list)
            for delivery in sorted(consumer.deliveries, key=attrgetter("number")):
                by_key[delivery.subject].append(delivery)
            for deliveries in by_key.values():
                leases = [list(run) for _, run in groupby(deliveries, attrgetter("lease"))]
                for earlier, later in pairwise(leases):
                    self._check_apart(earlier, later[0])
            if consumer.parks:
                self._check_parked(consumer, self._operators[consumer])

    def _check_parked(self, consumer, operator):
        made = {(delivery.seq, delivery.attempt) for delivery in consumer.deliveries}
        left = Counter(seq for seq, attempt in operator.parkings if (seq, attempt + 1) in made)
        for seq in left - operator.releases:
            raise Violation(f"sequence {seq} is delivered while it is parked")

    def _check_apart(self, earlier, later):
        self.world.reach("run leased" if len(earlier) > 1 else "key leased")
        ended_s = min(earlier[0].pulled_s + _ACK_WAIT_S, *(each.answered_s for each in earlier))
        if later.arrived_s < ended_s:
            raise Violation(f"a key has two live leases: {earlier[0]} and {later}")

    def _check_turn(self, consumer, delivery):
        if delivery.lease != delivery.number or not self.trusted():
            return
        for later in consumer.deliveries:
            ahead = later.subject == delivery.subject and later.seq > delivery.seq
            if ahead and consumer.confirmed_s.get(later.payload, inf) < delivery.pulled_s:
                raise Violation(f"{later} is complete before {delivery}")
        for seq in range(1, delivery.seq):
            subject, _, payload = self.transcript.message(0, seq)
            waiting = subject == delivery.subject and payload not in consumer.finished
            if waiting and not self.dead_letters(consumer)[payload]:
                raise Violation(f"{delivery} overtakes sequence {seq} of its key")
