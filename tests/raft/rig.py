"""A few Raft peers, with every message and sync under the test's control."""

from random import Random

from msgspec.structs import replace

from jetray.raft.entry import EntryKind
from jetray.raft.hard_state import HardState
from jetray.raft.limits import Limits
from jetray.raft.members import Members, Membership, MembershipHistory
from jetray.raft.peer import RaftPeer

LIMITS = Limits(linger_s=0, append_bytes=100, in_flight_bytes=400)


class ListLog:
    def __init__(self):
        self.all = []
        self.base_index = 0
        self.synced_index = 0
        self.full = False

    @property
    def last_index(self):
        return len(self.all)

    def term_at(self, index):
        assert self.base_index <= index <= self.last_index
        return self.all[index - 1].term if index else 0

    def entries(self, start, stop, max_bytes):
        assert self.base_index < start < stop
        taken = []
        for entry in self.all[start - 1 : stop - 1]:
            max_bytes -= len(entry.data)
            if taken and max_bytes < 0:
                break
            taken.append(entry)
        return taken

    def append(self, entries):
        assert entries[0].index == self.last_index + 1
        self.all += entries

    def truncate(self, from_index):
        del self.all[from_index - 1 :]
        self.synced_index = min(self.synced_index, self.last_index)


class RaftGroup:
    def __init__(self, voters, others=(), in_memory=False, limits=LIMITS):
        self.limits = limits
        self.initial = Membership(0, 0, Members({peer: f"n{peer}" for peer in voters}))
        self.in_memory = in_memory
        self.now_s = 0.0
        self.cut = set()  # peers that neither send nor receive
        self.slow = set()  # peers whose syncs do not finish
        self.logs = {peer: ListLog() for peer in (*voters, *others)}
        self.peers = {}
        for peer in self.logs:
            self._boot(HardState(peer, self.initial))

    def __getitem__(self, peer):
        return self.peers[peer]

    def run(self):
        """Deliver and sync until nothing moves. Returns what was delivered."""
        delivered = []
        while True:
            for number, peer in self.peers.items():
                peer.flush(self.now_s)
                if number not in self.slow:
                    self.logs[number].synced_index = self.logs[number].last_index
                peer.on_synced()
                peer.flush(self.now_s)
            sent = [message for peer in self.peers.values() for message in peer.outbox]
            if not sent:
                return delivered
            for peer in self.peers.values():
                peer.outbox.clear()
            for message in sent:
                if not {message.source, message.target} & self.cut:
                    delivered.append(message)
                    self.peers[message.target].step(message, self.now_s)

    def campaign(self, peer):
        """Let the election timeout pass, and have only this peer notice."""
        self.now_s += 3 * LIMITS.election_timeout_s
        self.peers[peer].tick(self.now_s)
        self.run()
        return self.peers[peer].leader is not None

    def heartbeat(self, leader):
        self.now_s += LIMITS.election_timeout_s / 3
        self.peers[leader].tick(self.now_s)
        return self.run()

    def write(self, leader, *values):
        for value in values:
            self.peers[leader].propose(EntryKind.COMMAND, value.encode())
        return self.run()

    def change(self, leader, voters, learners=()):
        members = Members(*({peer: f"n{peer}" for peer in each} for each in (voters, learners)))
        self.peers[leader].change_members(members)
        self.run()

    def committed(self, peer):
        entries = self.logs[peer].all[: self.peers[peer].commit_index]
        return [entry.data.decode() for entry in entries if entry.kind == EntryKind.COMMAND]

    def restart(self, peer):
        self._boot(self.peers[peer].hard_state)

    def lose_log(self, peer):
        hard_state = self.peers[peer].hard_state
        self.logs[peer] = ListLog()
        self._boot(replace(hard_state, log_intact=False, incarnation=hard_state.incarnation + 1))

    def _boot(self, hard_state):
        log, history = self.logs[hard_state.peer], MembershipHistory(self.initial)
        history.extend(log.all)
        self.peers[hard_state.peer] = RaftPeer(
            hard_state,
            log,
            history,
            0,
            self.in_memory,
            Random(hard_state.peer),
            self.limits,
            self.now_s,
        )


def led_by_1(size=3, **options):
    group = RaftGroup(range(1, size + 1), **options)
    assert group.campaign(1)
    return group
