"""One term of leadership: replicating entries, counting them, and confirming reads.

A leader speaks only to peers that it has something to settle with. Its caller tells it who is
reachable, so an idle group sends nothing and sets no timer.

News goes at once to the followers that have been answering first, as many as a quorum needs. The
other voters get it a moment later, in bulk, which saves them most of their syncs.
"""

from collections.abc import Callable
from math import inf
from operator import attrgetter

from jetray.raft.limits import Limits
from jetray.raft.log import Log, last_at_or_below
from jetray.raft.members import Members
from jetray.raft.messages import Ack, Append, Heartbeat, Message
from jetray.raft.progress import Mode, Progress

_DURABLE = attrgetter("durable")


class Leader:
    def __init__(
        self,
        peer: int,
        term: int,
        epoch: int,
        commit: int,
        log: Log,
        send: Callable[[Message], None],
        limits: Limits,
    ) -> None:
        self.peer = peer
        self.term = term
        self.commit = commit
        self.first_index = log.last_index + 1
        self.progress: dict[int, Progress] = {}
        self.deadline_s = inf
        self.linger_s = inf  # when `flush` is next needed, for the voters that it has put off
        self._epoch = epoch
        self._log = log
        self._send = send
        self._limits = limits
        self._voters: list[Progress] = []  # the quickest first
        self._quorum = 1
        self._round = 0
        self._round_wanted = False
        self._short_since_s: float | None = None

    def set_members(self, members: Members, now_s: float) -> None:
        """Call before the entries that bring a new peer in are appended."""
        assert self.peer in members.voters, "a leader hands over before it is removed"
        self.progress = {
            peer: self.progress.get(peer) or Progress(self._log.last_index + 1, now_s)
            for peer in members.peers
            if peer != self.peer
        }
        self._voters = [each for peer, each in self.progress.items() if peer in members.voters]
        self._quorum = members.quorum

    def next_round(self) -> int:
        """A round that starts after now. Once it is confirmed, so is the leadership as of now."""
        self._round_wanted = True
        return self._round + 1

    @property
    def confirmed_round(self) -> int:
        return self._agreed(self._round, [each.round for each in self._voters])

    def active(self, peer: int, now_s: float) -> bool:
        return peer == self.peer or self.progress[peer].active(now_s, self._limits.silence_s)

    def has_sent_all(self, peer: int) -> bool:
        progress = self.progress.get(peer)
        return (
            progress is not None
            and progress.mode is Mode.STREAM
            and (progress.next_index > self._log.last_index or self.linger_s != inf)
            and self.deadline_s != inf
        )

    def set_reachable(self, peer: int, reachable: bool, now_s: float) -> None:
        progress = self.progress[peer]
        if progress.reachable != reachable:
            progress.reachable = reachable
            self._wake(now_s)
            if reachable:
                progress.owing_since_s = None
                self.contact(peer, now_s)

    def hear(self, ack: Ack, now_s: float) -> None:
        progress = self.progress.get(ack.source)
        if progress is None or ack.life < progress.life:
            return
        progress.hear(ack, self._log.last_index, now_s)
        if ack.rejected >= 0:
            self._back_up(ack, progress, now_s)
        elif progress.mode is not Mode.STREAM and ack.matched >= progress.next_index - 1:
            progress.mode = Mode.STREAM
            progress.next_index = ack.matched + 1
        if self._restored(progress):
            self._heartbeat(ack.source, progress, answer=False)
        self._voters.sort(key=_DURABLE, reverse=True)
        self.count()

    def count(self) -> None:
        """Commit what a quorum has on disk. Older terms' entries commit only under a new one."""
        index = self._agreed(self._log.synced_index, [each.durable for each in self._voters])
        if index > self.commit and index >= self.first_index:
            self.commit = index

    def flush(self, now_s: float, prompt: bool) -> None:
        """Send what is new. If `prompt`, a commit is news by itself; else it rides along."""
        self._round += self._round_wanted
        self._round_wanted = False
        last_index = self._log.last_index
        spared = [] if prompt or now_s >= self.linger_s else self._spare_voters()
        if not spared:
            self.linger_s = inf
        for peer, progress in self.progress.items():
            if not progress.reachable:
                continue
            if progress in spared and progress.life >= 0:
                if progress.next_index <= last_index or progress.round_sent < self._round:
                    self.linger_s = min(self.linger_s, now_s + self._limits.linger_s)
            elif not self._replicate(peer, progress, now_s):
                if progress.round_sent < self._round:
                    progress.ask(now_s)
                    self._heartbeat(peer, progress)
                elif prompt and progress.commit_sent < min(self.commit, progress.next_index - 1):
                    self._heartbeat(peer, progress, answer=False)
            if self.deadline_s == inf and not progress.settled(last_index, self.commit):
                self._wake(now_s)

    def tick(self, now_s: float) -> bool:
        """Ask again of those who make no headway. False once a quorum has been gone too long."""
        limits = self._limits
        self.deadline_s = inf
        active = 1 + sum(each.active(now_s, limits.silence_s) for each in self._voters)
        if active >= self._quorum:
            self._short_since_s = None
        elif self._short_since_s is None:
            self._short_since_s = now_s
        elif now_s - self._short_since_s >= limits.silence_s:
            return False
        if self._short_since_s is not None:
            self._wake(now_s)
        for peer, progress in self.progress.items():
            if progress.reachable and not progress.settled(self._log.last_index, self.commit):
                if now_s - progress.gained_s >= limits.heartbeat_s / 2:
                    self.contact(peer, now_s)
                answering = progress.active(now_s, limits.silence_s)
                pause_s = limits.heartbeat_s if answering else limits.silence_s / 3
                self.deadline_s = min(self.deadline_s, now_s + pause_s)
            elif progress.reachable and progress.round < self._round:
                self.contact(peer, now_s)
        return True

    def contact(self, peer: int, now_s: float) -> None:
        """Find out where a peer stands. The probe queues behind any entries still on their way."""
        progress = self.progress[peer]
        progress.ask(now_s)
        self._heartbeat(peer, progress)
        if progress.mode is not Mode.SNAPSHOT:
            self._probe(peer, progress)
        self._wake(now_s)

    def snapshot_ended(self, peer: int, now_s: float) -> None:
        """The driver has finished sending a checkpoint, or has given up."""
        progress = self.progress.get(peer)
        if progress is not None and progress.mode is Mode.SNAPSHOT:
            progress.probe(self._log.last_index + 1)
            self.contact(peer, now_s)

    def _spare_voters(self) -> list[Progress]:
        needed = self._quorum - 1
        for progress in self._voters[:needed]:
            if not progress.reachable or progress.mode is not Mode.STREAM:
                return []
        return self._voters[needed:] if self._limits.linger_s else []

    def _agreed(self, own: int, others: list[int]) -> int:
        others.append(own)
        others.sort()
        return others[-self._quorum]

    def _wake(self, now_s: float) -> None:
        self.deadline_s = min(self.deadline_s, now_s + self._limits.heartbeat_s)

    def _restored(self, progress: Progress) -> bool:
        return progress.whole_at is not None and progress.durable >= progress.whole_at

    def _back_up(self, ack: Ack, progress: Progress, now_s: float) -> None:
        if progress.mode is Mode.SNAPSHOT or ack.rejected <= progress.durable:
            return
        if progress.mode is Mode.PROBE and ack.rejected != progress.next_index - 1:
            return
        log = self._log
        shared = last_at_or_below(log, ack.hint_index, ack.hint_term)
        if ack.hint_index < shared or log.term_at(shared) > ack.hint_term:
            progress.probe(shared + 1)
            progress.mode = Mode.SNAPSHOT
        else:
            progress.probe(max(shared, progress.durable) + 1)
            progress.ask(now_s)
            self._probe(ack.source, progress)

    def _probe(self, peer: int, progress: Progress) -> None:
        if progress.next_index <= self._log.base_index:
            progress.probe(self._log.base_index + 1)
        self._append(peer, progress, with_entries=False)

    def _replicate(self, peer: int, progress: Progress, now_s: float) -> bool:
        sent = False
        while (
            progress.mode is Mode.STREAM
            and progress.next_index <= self._log.last_index
            and progress.in_flight_bytes < self._limits.in_flight_bytes
        ):
            sent = True
            progress.ask(now_s)
            if progress.next_index <= self._log.base_index:
                self._probe(peer, progress)
            else:
                self._append(peer, progress, with_entries=True)
        progress.abreast = progress.next_index > self._log.last_index
        return sent

    def _append(self, peer: int, progress: Progress, with_entries: bool) -> None:
        log, start = self._log, progress.next_index
        entries = []
        if with_entries:
            entries = log.entries(start, log.last_index + 1, self._limits.append_bytes)
            progress.sent(entries[-1].index, sum([len(entry.data) + 32 for entry in entries]))
        progress.told(self.commit, self._round)
        self._send(
            Append(
                self.peer,
                peer,
                self.term,
                self._epoch,
                self.commit,
                self._round,
                start - 1,
                log.term_at(start - 1),
                entries,
            )
        )

    def _heartbeat(self, peer: int, progress: Progress, answer: bool = True) -> None:
        restores = progress.life if self._restored(progress) else -1
        progress.told(self.commit, self._round)
        self._send(
            Heartbeat(
                self.peer, peer, self.term, self._epoch, self.commit, self._round, answer, restores
            )
        )
