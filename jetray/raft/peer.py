"""One peer of a Raft group: its elections, and its life as a follower.

The caller feeds it messages and the time, and after `flush`:

1. saves `ballot` if it has changed, and until then neither sends nor applies anything;
2. sends `outbox`;
3. syncs the log, and calls `synced` when that is done;
4. applies entries up to `commit`.
"""

import errno
from enum import Enum, auto
from math import inf
from random import Random

from msgspec import msgpack
from msgspec.structs import replace

from jetray.raft.ballot import Ballot, Grant, Outcome, count
from jetray.raft.entry import Entry, Kind
from jetray.raft.leader import Leader
from jetray.raft.limits import Limits
from jetray.raft.log import Log, last_at_or_below
from jetray.raft.members import History, Members, Membership
from jetray.raft.messages import (
    Ack,
    Append,
    AskVote,
    Defer,
    Heartbeat,
    Message,
    Seek,
    TakeOver,
    Vote,
)
from jetray.raft.progress import Mode


class Role(Enum):
    FOLLOWER = auto()
    PRE_CANDIDATE = auto()
    CANDIDATE = auto()
    LEADER = auto()


class Peer:
    def __init__(
        self,
        ballot: Ballot,
        log: Log,
        history: History,
        commit: int,
        volatile: bool,
        random: Random,
        limits: Limits,
        now_s: float,
    ) -> None:
        self.id = ballot.peer
        self.ballot = ballot
        self.history = history
        self.commit = commit
        self.role = Role.FOLLOWER
        self.leader_id: int | None = None
        self.leader: Leader | None = None  # while this peer leads
        self.outbox: list[Message] = []
        self.prompt = False  # tell every follower of each entry, and each commit, at once
        self.outlived = False  # the group has gone on without entries that this peer has applied
        self.given_up: tuple[int, ...] = ()  # peers that a memory group does not wait for
        self.awaited: list[int] = []  # peers that it waits for, having a majority without them
        self._log = log
        self._volatile = volatile
        self._random = random
        self._limits = limits
        self._eligible = True
        self._vouched = False
        self._heard_s = -inf
        self._started_s = now_s
        self._pause_s = limits.campaign_s
        self._election_s = now_s + self._jitter(limits.campaign_s)
        self._grants: dict[int, Grant] = {}
        self._voters_last: dict[int, tuple[int, int]] = {}
        self._proposed: list[Entry] = []
        self._matched = commit
        self._acked = 0
        self._round = 0
        self._full_until_s = -inf
        if log.term_at(log.last_index) > ballot.term:
            self.ballot = replace(ballot, term=log.term_at(log.last_index), voted_for=None)
        self._remember_members()
        self.synced()
        if list(self.members.voters) == [self.id]:
            self._election_s = now_s

    @property
    def term(self) -> int:
        return self.ballot.term

    @property
    def members(self) -> Members:
        return self.ballot.membership.members

    @property
    def last_index(self) -> int:
        """Counts entries that are proposed and not yet flushed."""
        return self._log.last_index + len(self._proposed)

    @property
    def deadline_s(self) -> float:
        """When `tick` is next needed."""
        if self.leader is not None:
            return self.leader.deadline_s
        return inf if self._vouched else self._election_s

    # What the caller knows.

    def hurry(self, now_s: float) -> None:
        """Stand for election at once, and again soon: for the first founder of a new group."""
        self._election_s = now_s
        self._pause_s = self._limits.campaign_s / 16

    def set_eligible(self, eligible: bool, now_s: float) -> None:
        if eligible != self._eligible:
            self._eligible = eligible
            if self.leader_id is None:
                self._election_s = min(self._election_s, now_s + self._jitter(self._pause_s / 8))
            elif self.leader is None:
                self._ack()

    def set_vouched(self, vouched: bool, now_s: float) -> None:
        """Say whether the leader is known, by other means, to be alive and leading this term."""
        if self._vouched and not vouched:
            self.lose_leader(now_s)
        self._vouched = vouched and self.leader_id is not None

    def lose_leader(self, now_s: float) -> None:
        """The leader is probably gone: do not wait out its silence."""
        soon_s = now_s + self._random.uniform(0.1, 1) * self._limits.campaign_s
        self._election_s = soon_s if self._vouched else min(self._election_s, soon_s)
        self._vouched = False
        self._heard_s = -inf

    # Leading.

    def propose(self, kind: Kind, data: bytes) -> int:
        assert self.leader is not None, "only a leader proposes"
        index = self.last_index + 1
        self._proposed.append(Entry(index, self.ballot.term, kind, data))
        return index

    @property
    def may_change_members(self) -> bool:
        """One change at a time, and none before the leader's first entry has committed."""
        return (
            self.leader is not None
            and self.commit >= max(self.leader.first_index, self.history.latest.index)
            and all(entry.kind != Kind.MEMBERS for entry in self._proposed)
        )

    def change_members(self, members: Members) -> None:
        assert self.may_change_members
        assert len(members.voters.keys() ^ self.members.voters.keys()) <= 1
        self.propose(Kind.MEMBERS, msgpack.encode(members))

    def successors(self, now_s: float) -> list[int]:
        """The voters that could take over now, the most up to date first."""
        leader = self.leader
        if leader is None:
            return []
        able = [
            peer
            for peer, progress in leader.progress.items()
            if peer in self.members.voters
            and leader.active(peer, now_s)
            and progress.mode is Mode.STREAM
            and progress.eligible
            and progress.whole_at is None
        ]
        return sorted(able, key=lambda peer: -leader.progress[peer].durable)

    def hand_over(self, peer: int, now_s: float) -> None:
        """Stop leading, and ask `peer` to stand. It wins if it has been sent every entry."""
        assert self.leader is not None
        self.leader.linger_s = now_s
        self.flush(now_s)
        self.outbox.append(TakeOver(self.id, peer, self.term))
        self._follow(None, now_s)
        self._election_s = now_s + self._jitter(3 * self._limits.campaign_s)

    def seize(self, node: str, revision: int, now_s: float) -> None:
        """Go on alone under a new epoch, whatever the others had committed."""
        alone = Membership(
            self.term + 1, self._log.last_index, Members({self.id: node}, {}, revision)
        )
        self._follow(None, now_s)
        self.ballot = replace(self.ballot, term=alone.term, voted_for=self.id, membership=alone)
        self._lead(Outcome.WON_WITH_LOSS, now_s)

    # Events.

    def tick(self, now_s: float) -> None:
        if now_s < self.deadline_s:
            return
        if self.leader is not None:
            if not self.leader.tick(now_s):
                self._follow(None, now_s)
        elif self._may_stand(now_s):
            self.awaited = self._missing_voters(now_s)
            self._campaign(Role.PRE_CANDIDATE, now_s)
        else:
            self._follow(None, now_s)
            self._back_off(now_s)
            for peer in self.members.voters:
                if peer != self.id:
                    self.outbox.append(Seek(self.id, peer, self.term))

    def step(self, message: Message, now_s: float) -> None:
        if isinstance(message, Ack):
            if message.term > self.term:
                self._enter(message.term, now_s)
            elif message.term == self.term and self.leader is not None:
                self.leader.hear(message, now_s)
                self.commit = self.leader.commit
        elif isinstance(message, Append):
            if self.accept_leader(message.source, message.term, message.epoch, now_s):
                self._on_append(message, now_s)
        elif isinstance(message, Heartbeat):
            if self.accept_leader(message.source, message.term, message.epoch, now_s):
                self._on_heartbeat(message)
        elif isinstance(message, AskVote):
            self._on_ask_vote(message, now_s)
        elif isinstance(message, Vote):
            self._on_vote(message, now_s)
        elif isinstance(message, Defer):
            self._on_defer(message, now_s)
        elif isinstance(message, Seek):
            self._on_seek(message.source, now_s)
        elif message.term == self.term and self.leader is None and self._may_stand(now_s):
            self._campaign(Role.CANDIDATE, now_s, handed_over=True)

    def accept_leader(self, source: int, term: int, epoch: int, now_s: float) -> bool:
        """Take note of a word from a leader. False if it is not to be acted on."""
        ballot = self.ballot
        if term < ballot.term:
            self.outbox.append(Ack(self.id, source, ballot.term, 0, 0, 0, 0, -2, False, False))
            return False
        if term > ballot.term:
            self._enter(term, now_s)
        if self.leader_id != source:
            assert self.leader is None, f"two leaders in term {term}"
            self._follow(source, now_s)
            self.awaited = []
        self._heard_s = now_s
        self._pause_s = self._limits.campaign_s
        self._election_s = now_s + self._limits.silence_s + self._random.random() * self._pause_s
        if epoch != ballot.epoch:
            self.outlived = self._volatile and self.commit > 0
            self.ballot = replace(self.ballot, epoch=epoch)
        return not self.outlived

    def flush(self, now_s: float) -> None:
        """Append what was proposed, and send what is new."""
        if self.leader is not None and self._proposed:
            self._append_proposed(self.leader, now_s)
        if self.leader is not None:
            self.leader.flush(now_s, self.prompt)

    def synced(self) -> None:
        """More of the log is on disk."""
        if self.leader is not None:
            self.leader.count()
            self.commit = self.leader.commit
        elif self.leader_id is not None and self._durable > self._acked:
            self._ack()
        if not self.ballot.logged and self._log.synced_index > 0:
            self.ballot = replace(self.ballot, logged=True)

    # Roles.

    def _enter(self, term: int, now_s: float) -> None:
        self.ballot = replace(self.ballot, term=term, voted_for=None)
        self._matched = self.commit
        self._round = 0
        self._follow(None, now_s)

    def _follow(self, leader_id: int | None, now_s: float) -> None:
        if self.leader is not None or self._vouched:
            self._election_s = now_s + self._jitter(self._limits.campaign_s)
        self.role = Role.FOLLOWER
        self.leader_id = leader_id
        self.leader = None
        self._vouched = False
        self._acked = 0
        self._proposed.clear()

    def _lead(self, outcome: Outcome, now_s: float) -> None:
        ballot = self.ballot
        epoch = ballot.term if outcome is Outcome.WON_WITH_LOSS else ballot.epoch
        self.ballot = replace(ballot, epoch=epoch, whole=True)
        self.role = Role.LEADER
        self.leader_id = self.id
        self.awaited = []
        self._pause_s = self._limits.campaign_s
        self.leader = Leader(
            self.id, ballot.term, epoch, self.commit, self._log, self.outbox.append, self._limits
        )
        self.leader.set_members(self.members, now_s)
        self.propose(Kind.LEADER, b"")
        if ballot.membership != self.history.latest:
            self.propose(Kind.MEMBERS, msgpack.encode(self.members))

    def _append_proposed(self, leader: Leader, now_s: float) -> None:
        entries, self._proposed = self._proposed, []
        before = self.history.latest
        self.history.extend(entries)
        if self.history.latest is not before:
            leader.set_members(self.history.latest.members, now_s)
        if not self._append(entries, now_s):
            self.history.truncate(entries[0].index)
            self._follow(None, now_s)
            self._election_s = now_s + self._limits.silence_s
        else:
            self._remember_members()
            if self.history.latest is not before:
                self.synced()  # a smaller quorum may already hold more

    def _append(self, entries: list[Entry], now_s: float) -> bool:
        try:
            self._log.append(entries)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._full_until_s = now_s + self._limits.heartbeat_s
            return False
        return True

    def _remember_members(self) -> None:
        latest, ballot = self.history.latest, self.ballot
        if latest is not ballot.membership and (
            ballot.whole or latest.position > ballot.membership.position
        ):
            self.ballot = replace(ballot, membership=latest)

    # Elections.

    def _jitter(self, pause_s: float) -> float:
        return self._random.uniform(1, 2) * pause_s

    def _back_off(self, now_s: float) -> None:
        self._election_s = now_s + self._jitter(self._pause_s)
        self._pause_s = min(2 * self._pause_s, self._limits.silence_s / 2)

    def _may_stand(self, now_s: float) -> bool:
        voters = self.members.voters
        # Whole peers get a head start: among themselves they may need no new epoch.
        waited = len(voters) == 1 or now_s - self._started_s >= self._limits.silence_s
        return self._eligible and self.id in voters and (self.ballot.whole or waited)

    def _last(self) -> tuple[int, int]:
        return self._log.term_at(self._log.last_index), self._log.last_index

    def _campaign(self, role: Role, now_s: float, handed_over: bool = False) -> None:
        pre = role is Role.PRE_CANDIDATE
        term = self.term + 1
        if pre:
            self._follow(None, now_s)
        else:
            self._enter(term, now_s)
            self.ballot = replace(self.ballot, voted_for=self.id)
            # Votes wait for disks, so a real campaign gets longer than a poll.
            self._pause_s = max(self._pause_s, self._limits.campaign_s)
        self.role = role
        self._back_off(now_s)
        self._grants = {self.id: Grant.INFORMED if self.ballot.whole else Grant.FORGETFUL}
        self._voters_last = {self.id: self._last()}
        position = self.ballot.membership.position
        for peer in self.members.voters:
            if peer != self.id:
                self.outbox.append(
                    AskVote(self.id, peer, term, pre, self._last(), position, handed_over)
                )
        self._count_votes(now_s)

    def _count_votes(self, now_s: float) -> None:
        latest, committed = self.history.latest, None
        if self.ballot.membership == latest:
            # A membership is proposed only once the one before it has committed.
            committed = self.history.at(max(self.commit, latest.index - 1)).members
        outcome = count(self.members, committed, self._grants, self.given_up)
        if outcome is Outcome.OPEN or (outcome is Outcome.WON_WITH_LOSS and not self._volatile):
            return
        newest = max(self._voters_last, key=self._voters_last.__getitem__)
        if outcome is Outcome.WON_WITH_LOSS and newest != self.id:
            self.outbox.append(Defer(self.id, newest, self.term, self.ballot.membership))
        elif self.role is Role.PRE_CANDIDATE:
            self._campaign(Role.CANDIDATE, now_s)
        else:
            self._lead(outcome, now_s)

    def _missing_voters(self, now_s: float) -> list[int]:
        """The voters that did not answer a memory group's last campaign, if a majority did."""
        if (
            not self._volatile
            or self.role is not Role.PRE_CANDIDATE
            or len(self._grants) < self.members.quorum
            or now_s - self._started_s < 2 * self._limits.silence_s  # they may be starting too
        ):
            return []
        heard = {*self._grants, *self.given_up}
        return [voter for voter in self.members.voters if voter not in heard]

    def _on_defer(self, defer: Defer, now_s: float) -> None:
        if (
            defer.term < self.term
            or self._is_led(defer.source, now_s)
            or defer.membership.position <= self.ballot.membership.position
        ):
            return
        if defer.term > self.term:
            self._enter(defer.term, now_s)
        self._follow(None, now_s)
        # Its log lacks the entry of that membership, so it is no longer whole.
        life = self.ballot.life + 1
        self.ballot = replace(self.ballot, membership=defer.membership, whole=False, life=life)
        self._election_s = now_s

    def _is_led(self, candidate: int, now_s: float) -> bool:
        """Whether a leader other than the candidate is known to be at work."""
        return self.leader is not None or (
            self.leader_id not in (None, candidate)
            and (self._vouched or now_s - self._heard_s < self._limits.silence_s)
        )

    def _on_seek(self, source: int, now_s: float) -> None:
        if self.leader is not None:
            if source in self.leader.progress:
                self.leader.contact(source, now_s)
        elif self.leader_id is None and self.ballot.whole and self._eligible:
            soon_s = now_s + self._jitter(self._limits.campaign_s)
            self._election_s = min(self._election_s, soon_s)

    def _on_ask_vote(self, ask: AskVote, now_s: float) -> None:
        if self._is_led(ask.source, now_s) and not ask.handed_over:
            self._on_seek(ask.source, now_s)
            return
        if ask.term > self.term and not ask.pre:
            self._enter(ask.term, now_s)
        free = ask.term > self.term or (
            ask.term == self.term and not ask.pre and self.ballot.voted_for in (None, ask.source)
        )
        grant = self._judge(ask) if free else Grant.REFUSED
        if grant and not ask.pre:
            self.ballot = replace(self.ballot, voted_for=ask.source)
            self._election_s = now_s + self._jitter(3 * self._limits.campaign_s)
        term = ask.term if grant else self.term
        self.outbox.append(Vote(self.id, ask.source, term, ask.pre, grant, self._last()))

    def _judge(self, ask: AskVote) -> Grant:
        membership = self.ballot.membership.position
        if not self.ballot.whole:
            ahead = (ask.membership, ask.last) >= (membership, self._last())
            return Grant.FORGETFUL if ahead else Grant.REFUSED
        if ask.last >= self._last():
            return Grant.INFORMED if membership == ask.membership else Grant.WHOLE
        return Grant.CONSENT if self._volatile and ask.membership > membership else Grant.REFUSED

    def _on_vote(self, vote: Vote, now_s: float) -> None:
        if not vote.grant:
            if vote.term > self.term:
                self._enter(vote.term, now_s)
            return
        role = Role.PRE_CANDIDATE if vote.pre else Role.CANDIDATE
        if self.role is role and vote.term == self.term + vote.pre:
            self._grants[vote.source] = vote.grant
            self._voters_last[vote.source] = vote.last
            self._count_votes(now_s)

    # Following.

    @property
    def _durable(self) -> int:
        return min(self._matched, self._log.synced_index)

    def _ack(self, rejected: int = -1, hint_index: int = 0) -> None:
        assert self.leader_id is not None
        ballot = self.ballot
        self._acked = self._durable
        self.outbox.append(
            Ack(
                self.id,
                self.leader_id,
                ballot.term,
                self._matched,
                self._acked,
                self.commit,
                self._round,
                ballot.life,
                ballot.whole,
                self._eligible,
                rejected,
                hint_index,
                self._log.term_at(hint_index) if rejected >= 0 else 0,
            )
        )

    def _learn(self, commit: int, round_: int) -> None:
        self.commit = max(self.commit, min(commit, self._matched))
        self._round = max(self._round, round_)

    def _on_heartbeat(self, beat: Heartbeat) -> None:
        self._learn(beat.commit, beat.round)
        restored = not self.ballot.whole and beat.restores == self.ballot.life
        if restored:
            self.ballot = replace(self.ballot, whole=True)
            self._remember_members()
        if beat.answer or restored:
            self._ack()

    def _on_append(self, append: Append, now_s: float) -> None:
        log, prev_index = self._log, append.prev_index
        if now_s < self._full_until_s:
            return
        if prev_index > self.commit and (
            prev_index > log.last_index or log.term_at(prev_index) != append.prev_term
        ):
            self._ack(prev_index, last_at_or_below(log, prev_index, append.prev_term))
            return
        entries = append.entries
        if entries and prev_index < log.last_index:
            entries = self._drop_held(entries)
        if entries:
            if not self._append(entries, now_s):
                return
            self.history.extend(entries)
            self._remember_members()
        self._matched = max(self._matched, prev_index + len(append.entries))
        self._learn(append.commit, append.round)
        if not entries:
            self._ack()

    def _drop_held(self, entries: list[Entry]) -> list[Entry]:
        """The entries that the log lacks, once any that conflict with them are cut."""
        log = self._log
        for position, entry in enumerate(entries):
            if entry.index > log.last_index:
                return entries[position:]
            if entry.index > self.commit and log.term_at(entry.index) != entry.term:
                log.truncate(entry.index)
                self.history.truncate(entry.index)
                self._remember_members()
                return entries[position:]
        return []
