"""Message groups: one key's messages in order, under one lease at a time."""

from collections import defaultdict
from itertools import groupby, pairwise
from operator import attrgetter

from tests.sim.scenarios.queues import Queues
from tests.sim.workers import ACK, Worker
from tests.sim.world import Violation

_ACK_WAIT_S = 1


class Groups(Queues):
    """The subject is the key. Members ack, refuse, stall and leave, and some take runs."""

    retentions = ("limits", "limits", "workqueue", "interest")

    def workers_for(self, consumer):
        config = consumer.config
        config["ack_wait"] = _ACK_WAIT_S * 10**9
        config["metadata"] = config.get("metadata", {}) | {"jetray.group.key": "subject"}
        consumer.keyed = True
        consumer.on_delivered.append(self._check_turn)
        workers = [
            Worker(self.random.choice(self.gateways), self.stream, 0.1, consumer) for _ in range(3)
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

    def check_confirmed(self, consumer, seq, payload, answer):
        """A late termination is ignored, and a late ack leaves its key shut for a while."""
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

    def _check_apart(self, earlier, later):
        self.world.reach("run leased" if len(earlier) > 1 else "key leased")
        ended_s = min(earlier[0].pulled_s + _ACK_WAIT_S, *(each.answered_s for each in earlier))
        if later.arrived_s < ended_s:
            raise Violation(f"a key has two live leases: {earlier[0]} and {later}")

    def _check_turn(self, consumer, delivery):
        if delivery.lease != delivery.number or not self.trusted():
            return
        for seq in range(1, delivery.seq):
            subject, _, payload = self.transcript.message(0, seq)
            waiting = subject == delivery.subject and payload not in consumer.finished
            if waiting and not self.dead_letters(consumer)[payload]:
                raise Violation(f"{delivery} overtakes sequence {seq} of its key")
