"""Groups with state: each message takes effect once, and each output is stored once."""

from functools import partial
from unittest.mock import patch

from msgspec import msgpack

from jetray.consumer import limits
from jetray.consumer.machine import Consumer
from jetray.protocol.api.state_api import BLOCKED_EVENT
from jetray.raft.entry import EntryKind
from jetray.wire.consumer_feed import StoreOutputs
from jetray.wire.envelope import Channel
from jetray.wire.gateway import ForwardToStream
from tests.sim.checks import convergence
from tests.sim.checks.commits import CommitHistory
from tests.sim.checks.history import History
from tests.sim.checks.transcript import Transcript
from tests.sim.fakes.cluster import Actor
from tests.sim.fakes.network import kind_of
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.placement import Placement
from tests.sim.scenarios.replication import StreamUnderTest
from tests.sim.workload.state_clients import KEYS, Member, StateReader

_WINDOW_S = 0.1  # the targets' `duplicate_window`
_PURGE_S = 0.3
_DRAIN_S = 30
_SMALL_LIMITS = {"SENT_OUTPUTS": 3, "TURN_VALUE_READS": 1, "DRAFT_RECORDS": 6}
_BLOCKED = BLOCKED_EVENT.encode()
_FORWARD_TAG = ForwardToStream.__struct_config__.tag


class Target(StreamUnderTest):
    """A stream that takes outputs."""

    def __init__(self, cluster, name):
        super().__init__(None, name, History(cluster.world))
        self.prefix = f"{name.lower()}."
        self.stored_s = {}  # payload: when it was first stored
        self.transcript = Transcript(cluster, self)
        self.transcript.on_shown.append(partial(self._shown, cluster.world))

    def _shown(self, world, payloads):
        for payload in payloads:
            self.stored_s.setdefault(payload, world.now_s)


class State(Placement):
    """Members keep running totals, and commit outputs for one or two streams.

    It runs the real meta, since gateways bind outputs by the catalog. No fault loses data, so no
    commit's outcome may be unknown, and no target may be blocked.
    """

    sizes = (1, 2, 3, 3, 3, 3, 3, 5)
    faults_s = (7, 14)
    memory_share = dead_letter_share = 0
    moving_share = 0.3
    retentions = ("limits", "limits", "workqueue", "interest")

    @property
    def away_share(self):
        return 0.3 if self.moving else 0  # or no node is left to replace it

    def machines(self):
        for name, value in _SMALL_LIMITS.items():
            if self.world.chance(0.3):
                patcher = patch.object(limits, name, value)
                patcher.start()
                self.world.on_end.append(patcher.stop)
        chosen = limits.Limits(
            value_cache_bytes=self.random.choice([0, 0, 2000, 1 << 20]),
            outbox_bytes=self.random.choice([500, 3000, 1 << 20]),
        )
        return super().machines() | {"consumer": partial(Consumer, limits=chosen)}

    def start_clients(self):
        self.histories, self._readers = {}, {}  # by consumer
        self._leaving = None  # a target that goes away once it has stored more outputs
        self._purging = True
        self.pause_s = self.world.spread(0.05, 0.15 if self.world.brief else 0.4)
        self.targets = [Target(self.cluster, n) for n in self.random.choice(["P", "P", "PQ"])]
        for target in self.targets:
            self._create_target(target)
        self.cluster.network.taps += [self._count_late_repeat, self._check_not_blocked]
        self.cluster.invariants.after_apply.append(self._take_target_away)
        super().start_clients()

    def _create_target(self, target):
        fields = {"duplicate_window": round(_WINDOW_S * 1e9)}
        if not self.faulty and self.world.chance(0.4):
            fields["num_replicas"] = 1
        if self.world.chance(0.25):  # it takes part of a request, and refuses the rest
            fields |= {"max_msgs": 12, "discard": "new"}
            self.world.after(_PURGE_S, self._purge, target)
        elif self.world.chance(0.3):
            fields["max_msgs_per_subject"] = 2
        self.create_stream(target, [f"{target.prefix}>"], fields)

    def _purge(self, target):
        if self._purging:
            gateway = self.random.choice(self.gateways)
            gateway.request(target.group, "STREAM.PURGE", [target.name], None, lambda answer: None)
            self.world.after(_PURGE_S, self._purge, target)

    def pick_consumers(self):
        both = {"A": {"filter_subject": "s.a.>"}, "B": {"filter_subject": "s.b.>"}}
        return both if self.world.chance(0.15) else {"A": {}}

    def workers_for(self, consumer):
        options = {"key": "subject", "state": "true", "on_dead": "continue"}
        consumer.config["metadata"] = {f"jetray.group.{k}": v for k, v in options.items()}
        history = self.histories[consumer] = CommitHistory(consumer.name)
        prefixes = [target.prefix for target in self.targets]
        members = [
            Member(self.random.choice(self.gateways), self.stream, consumer, history, prefixes)
            for _ in range(3)
        ]
        for number, member in enumerate(members):
            member.others = members
            run = self.random.choice([1, 4])
            member.extras = {"jetray_member": f"m{number}", "jetray_run": run}
        return members

    def make_writer(self, gateway):
        writer = super().make_writer(gateway)
        writer.stopped = True  # no time is spent on load before the faults begin
        return writer

    def make_nemesis(self):
        nemesis = super().make_nemesis()
        self.clients.append(super().make_writer(self.gateways[0]))
        for consumer, history in self.histories.items():
            readers = [StateReader(each, self.stream, consumer, history) for each in self.gateways]
            self._readers[consumer] = readers
            self.clients += readers
            history.on_sent.append(partial(self._read_beside, readers))
        return nemesis

    def _read_beside(self, readers, commit):
        """Perhaps get a key while a commit of it is under way, and then list the values."""
        if self.nemesis.active and self.world.chance(0.7 if commit.body.state is None else 0.1):
            get, second = self.random.choice(readers).get, self.random.choice(readers).list_values
            delay_s = self.world.spread(1e-5, 0.01)
            self.world.after(delay_s, get, commit.lease.key, second)

    # Faults.

    def extra_faults(self):
        faults = {self.update: 1, self.crash_member: 2, self.lose_target: 4}
        faults |= {self.step_down: 2, self.depose_leader: 3}
        if self.faulty:
            faults[self.damage_leader] = 12
        if self.moving:
            faults |= {self.move: 5, self.move_target: 2}
        if self.retention == "limits" and self.world.chance(0.5):
            faults[self.reset] = 6
        return faults

    def crash_member(self):
        member = self.random.choice(self.workers)
        self.world.reach("member crashed", member.extras["jetray_member"])
        member.crash()
        if self.world.chance(0.5):
            self._ask(member.consumer, "GROUP.EVICT", {"member": member.extras["jetray_member"]})

    def step_down(self):
        group = self.random.choice(self.consumers).group
        if node := self.cluster.leader(group):
            self.cluster.call(node, group, lambda driver: driver.context.step_down())

    def depose_leader(self):
        """Part a group's leader from its peers alone, so that it serves on beside the next."""
        group, network = self.random.choice(self.consumers).group, self.cluster.network
        if (node := self.cluster.leader(group)) and len(self.cluster.replicas(group)) > 2:
            self.world.reach("leader deposed", node.id)
            actor = network.shunned = node.actor_of(group)
            for link in network.links_of(actor):
                if all(isinstance(end, Actor) for end in link.ends):
                    network.break_link(link)
            self.world.after(self.world.spread(0.5, 3), network.restore)

    def damage_leader(self):
        """Have the faulty node lead a group, and then damage the files that hold its records."""
        group, faulty = self.random.choice(self.consumers).group, self.faulty[0]
        if (node := self.cluster.leader(group)) is faulty:
            self.nemesis.damage(group)
        elif node:
            self.cluster.call(node, group, lambda driver: driver.context.step_down(faulty.id))

    def move_target(self):
        self.move(self.random.choice(self.targets))

    def reset(self):
        """The group goes back a few messages, and its consumer sequences start again."""
        consumer = self.random.choice(self.consumers)
        seq = max(self.histories[consumer].first_uncommitted() - self.random.choice([0, 3, 30]), 1)

        def answered(answer):
            if "reset_seq" in answer:
                self.world.reach("group reset", answer["reset_seq"])

        self._ask(consumer, "CONSUMER.RESET", {"seq": seq}, answered)

    def lose_target(self):
        self._leaving = self.random.choice(self.targets)

    def _take_target_away(self, machine, replica, entry):
        """Stop a target's replicas just as it has stored outputs, and lose its answer."""
        target = self._leaving
        if not target or replica.address.mailbox != target.group or not self.nemesis.active:
            return
        if entry.kind == EntryKind.MESSAGES and replica.is_leader:
            self._leaving = None
            self.world.after(0, self._stop_replicas, target, self.world.spread(2 * _WINDOW_S, 3))

    def _stop_replicas(self, target, away_s):
        self.world.reach("target away", f"{target.name} for {away_s:.2f} s")
        network, kills = self.cluster.network, self.world.chance(0.5)
        for node in self.cluster.replicas(target.group):
            actor = node.actor_of(target.group)
            for link in network.links_of(actor):
                network.break_link(link)
            if kills:
                node.kill(actor)
                self.world.after(away_s, self.nemesis.if_active, node.revive)
            else:
                actor.paused_until_s = self.world.now_s + away_s

    def _count_late_repeat(self, process, envelope):
        if envelope.channel != Channel.CLIENT or kind_of(envelope) != _FORWARD_TAG:
            return
        forward = msgpack.decode(envelope.data, type=ForwardToStream)
        for target in [each for each in self.targets if each.name == forward.stream]:
            first = msgpack.decode(forward.data, type=StoreOutputs).payloads[0]
            if self.world.now_s - target.stored_s.get(first, self.world.now_s) > _WINDOW_S:
                self.world.reach("output repeated after the duplicate window")

    # The end.

    def drain(self):
        super().drain()
        self.world.require("every commit is decided", self._undecided, _DRAIN_S)
        for consumer in self.consumers:
            waiting = partial(self._outputs_waiting, consumer, [])
            self.world.require("the outbox drains", waiting, _DRAIN_S)
        self._purging = False
        for consumer in self.consumers:
            unread = partial(self._unread, consumer, self.world.now_s)
            self.world.require("every value is read", unread, _DRAIN_S)

    def _undecided(self):
        """Ask again about the commits that got no answer. No lease is left, so that is harmless."""
        commits = []
        for consumer, history in self.histories.items():
            member = next(each for each in self.workers if each.consumer is consumer)
            for commit in history.undecided():
                member.ask_outcome(commit)
                commits.append(commit)
        return commits and f"{commits[0]} is not"

    def _outputs_waiting(self, consumer, answers):
        self._ask(consumer, "GROUP.OUTBOX.INFO", None, answers.append)
        targets = answers[-1].get("targets") if answers else None
        if targets is None or any(
            each["outputs"] or each["state"] != "flowing" for each in targets
        ):
            return f"{consumer.name} has {answers[-1:]}"
        return None

    def _unread(self, consumer, since_s):
        read = {each.key for each in self.histories[consumer].reads if each.sent_s >= since_s}
        keys = [key for key in KEYS if key not in read]
        for key in keys:
            self._readers[consumer][0].get(key)
        return keys and f"{keys} are not"

    def state_of(self, machine):
        if not isinstance(machine, Consumer):
            return super().state_of(machine)
        store = machine.record_store
        index = [store.seq_of(key.encode()) for key in KEYS]
        return machine.state, index, store.value_count, store.next_removal_s

    def check(self):
        shown, clocks_are_true = self.shown(), not self.world.reached["clock jump"]
        for consumer, history in self.histories.items():
            messages = zip(shown.seqs, shown.subjects, strict=True)
            history.check([seq for seq, s in messages if self.wants(consumer, s)], clocks_are_true)
            for target in self.targets:
                stored = target.transcript.messages(0)
                rows = list(zip(stored.subjects, stored.headers, stored.payloads, strict=True))
                history.check_outputs(target.prefix, rows)
            self._check_records(consumer)
        self.world.reached["output stored"] += sum(len(each.stored_s) for each in self.targets)
        super().check()

    def _check_records(self, consumer):
        """With an empty outbox, the group's store has one record for each value, and no other."""
        replica = self.cluster.leader(consumer.group).replica(consumer.group)
        store = self.cluster.machine(consumer.group).record_store
        indexed = sorted(filter(None, (store.seq_of(key.encode()) for key in KEYS)))
        if (seqs := convergence.stored(replica).seqs) != indexed:
            raise Violation(f"{consumer.name} keeps the records {seqs} for the values {indexed}")

    def _check_not_blocked(self, process, envelope):
        if envelope.channel == Channel.CLIENT and _BLOCKED in envelope.data:
            alert = msgpack.decode(envelope.data)
            raise Violation(f"a target is reported as blocked, though nothing was lost: {alert}")

    def _ask(self, consumer, action, body, answered=lambda answer: None):
        names = [self.stream.name, consumer.name]
        self.random.choice(self.gateways).request(consumer.group, action, names, body, answered)
