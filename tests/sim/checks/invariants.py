"""What must hold of every group at every moment, and a count of the rare paths that it takes."""

import zlib
from collections import defaultdict

from msgspec import msgpack

from jetray.raft.entry import EntryKind
from jetray.raft.members import Members
from jetray.raft.messages import RequestVoteResponse
from jetray.replica.assignment import FailureReport, MembershipReport
from jetray.wire.envelope import Channel
from tests.sim.fakes.network import kind_of
from tests.sim.fakes.world import Violation

_decode_report = msgpack.Decoder(MembershipReport | FailureReport).decode
_decode_vote = msgpack.Decoder(RequestVoteResponse).decode

# The most that one replica may do in one loop turn. At a microsecond or two each, about 50 ms.
TURN_WORK = 32_768
_WATCHED = (Channel.RAFT, Channel.TRANSFER)
_RARE_TAGS = {
    "Defer": "candidacy yielded",
    "Chunk": "snapshot chunk",
    "Copies": "repair copies",
    "TakeOver": "leadership transfer",
}


class GroupRecord:
    def __init__(self):
        self.leaders = {}  # term: peer
        self.votes = {}  # (voter, term): candidate
        self.committed = {}  # (epoch, index): (term, checksum)
        self.started = set()  # peers
        self.learners = set()  # those that have ever been
        self.epochs = {0: 0.0}  # epoch: when it began

    @property
    def epoch_began_s(self):
        return max(self.epochs.values())


class CheckedMachine:
    """Passes every call on to `inner`, and each entry through `apply`.

    It is a wrapper because the methods of a compiled class cannot be replaced.
    """

    def __init__(self, inner, apply):
        self.inner, self.apply = inner, apply

    def __getattr__(self, name):
        value = getattr(self.inner, name)
        if callable(value):
            setattr(self, name, value)
        return value


class Invariants:
    def __init__(self, world, network):
        self.groups = defaultdict(GroupRecord)
        self.memory_may_be_lost = False  # a majority of a memory group may die in this run
        self.forced = False  # recovery has been, and a survivor may reuse the others' terms
        self.after_apply = []  # called with (machine, port, entry)
        self.after_turn = []  # called with (node, replica)
        self._world = world
        self._seen = {}  # (node, group): what `inspect` last saw
        self._worked = {}  # work counter: its units after the last turn
        network.taps.append(self._tap)

    def checked_factory(self, make_machine):
        """A factory of the same machines, with every entry checked on its way in."""

        def make(replica, assignment):
            machine = make_machine(replica, assignment)
            apply = machine.apply
            # A group inside another's actor ends with it, so each of its lives is a new group.
            record = (
                GroupRecord()
                if "/" in assignment.raft_group
                else self.groups[assignment.raft_group]
            )

            def checked_apply(entry):
                self._check_entry(record, replica, entry)
                apply(entry)
                for check in self.after_apply:
                    check(machine, replica, entry)

            return CheckedMachine(machine, checked_apply)

        return make

    def inspect(self, actor):
        for group, replica in actor.host.replicas.items():
            self._check_work(replica)
            driver = replica.driver
            if driver is None or "/" in group:
                continue
            raft, store = driver.raft, replica.store
            if raft.leader is not None:
                self._check_leader(replica, actor.node, raft)
            checkpoint = store.checkpoint
            seen = (
                driver,
                store,
                checkpoint.index if checkpoint else 0,
                raft.hard_state.log_intact,
            )
            before = self._seen.get((actor.node, group))
            if seen != before:
                self._seen[actor.node, group] = seen
                self.groups[group].started.add(raft.id)
                self._count(f"{group} on {actor.node.id}", before or (None,) * 4, seen)
            for check in self.after_turn:
                check(actor.node, replica)

    def _check_work(self, replica):
        work = replica.work
        units, self._worked[work] = work.units - self._worked.get(work, 0), work.units
        if units > TURN_WORK:
            raise Violation(f"a long turn: {replica.assignment.raft_group} did {units} of work")

    def _check_leader(self, replica, node, raft):
        assignment, group = replica.assignment, replica.assignment.raft_group
        record, term, epoch = self.groups[group], raft.term, raft.hard_state.epoch
        key = (term, epoch if self.forced else 0)
        # A lone voter wins before its hard state is saved, but sends and applies nothing yet.
        tentative = len(raft.members.voters) == 1 and not replica.is_persisted(raft.hard_state)
        if key not in record.leaders and not tentative:
            record.leaders[key] = raft.id
            self._world.reach("election won", f"{group} on {node.id}, term {term}")
        elif record.leaders.get(key, raft.id) != raft.id:
            raise Violation(f"two leaders of {group} in term {term}")
        if epoch not in record.epochs:
            if not (self.forced or (assignment.in_memory and self.memory_may_be_lost)):
                raise Violation(f"{group} gave up committed entries that a majority still had")
            record.epochs[epoch] = self._world.now_s
            self._world.reach("new epoch", f"{group}, {epoch}")

    def _check_entry(self, record, replica, entry):
        content = (entry.term, zlib.crc32(entry.data))
        first = record.committed.setdefault((replica.epoch, entry.index), content)
        if first != content:
            raise Violation(
                f"a committed entry changed: {replica.address} applies index {entry.index}"
                f" of term {entry.term}, where another applied one of term {first[0]}"
            )
        if first is content and entry.kind == EntryKind.MEMBERS:
            self._world.reach(
                "members changed", f"{replica.address.mailbox} {msgpack.decode(entry.data)}"
            )
            members = msgpack.decode(entry.data, type=Members)
            record.learners.update(members.learners)
            if absent := (record.learners & members.voters.keys()) - record.started:
                raise Violation(f"{replica.address.mailbox} promotes {absent}, which never started")

    @staticmethod
    def _check_report(actor, report):
        replica = isinstance(report, MembershipReport) and actor.host.replicas[report.raft_group]
        if replica and not replica.is_persisted(replica.driver.raft.hard_state):
            raise Violation(f"{actor.address} reports members that it has not saved")

    def _tap(self, process, envelope):
        if envelope.channel == Channel.REPORT:
            self._check_report(process, _decode_report(envelope.data))
        if envelope.channel not in _WATCHED:
            return
        kind = kind_of(envelope)
        if kind in _RARE_TAGS:
            self._world.reach(_RARE_TAGS[kind])
        elif kind == "Vote" and (vote := _decode_vote(envelope.data)).grant and not vote.pre_vote:
            self._world.reach(f"vote {vote.grant.name.lower()}")
            votes = self.groups[envelope.to.mailbox].votes
            if votes.setdefault((vote.source, vote.term), vote.target) != vote.target:
                raise Violation(f"{envelope.sender} voted twice in term {vote.term}")

    def _count(self, who, before, after):
        driver, store, checkpoint, intact = after
        reach = self._world.reach
        if driver is before[0]:
            if checkpoint != before[2]:
                reach("checkpoint")
            if intact and not before[3]:
                reach("log intact again", who)
        elif store is before[1]:
            reach("snapshot installed", f"{who}, at {checkpoint}")
        elif not intact:
            reach("log lost", f"{who}: {store.loss}")
        elif checkpoint:
            reach("restart from checkpoint", f"{who}, {checkpoint} of {store.last_index}")
