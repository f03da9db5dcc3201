"""A replica's life: opening its files, and what follows when they fail it.

| What happens | What the replica does |
|---|---|
| entries are lost, or were only in memory | goes on with a log that is not whole |
| a read or write fails | opens its files again, a few times |
| a sync fails, or its ballot is lost | stops for good, and asks meta to replace it |
"""

import errno
import logging
from collections.abc import Callable
from functools import partial
from math import inf

from msgspec import Struct, msgpack
from msgspec.structs import replace

from jetray.protocol.letters import Address, Letter
from jetray.raft.ballot import Ballot
from jetray.replica.assignment import Assignment, Broken, GroupKind
from jetray.replica.driver import Driver, founding
from jetray.replica.limits import REOPEN_ATTEMPTS
from jetray.replica.site import Site
from jetray.store.damage import Damaged, UnknownFormat
from jetray.store.disk import Disk
from jetray.store.memory_disk import MemoryDisk
from jetray.store.store import Limits as StoreLimits
from jetray.store.store import SnapshotSink, Store
from jetray.store.votes import VoteFile

log = logging.getLogger(__name__)

_FAULTS = (Damaged, OSError, UnknownFormat)


class ReplicaStatus(Struct, frozen=True):
    group: str
    kind: GroupKind
    peer: int
    leading: bool = False
    leader: str | None = None  # its node
    term: int = 0
    last_index: int = 0
    applied: int = 0
    whole: bool = False
    problem: str | None = None
    last_term: int = 0  # of the last stored entry


class Replica:
    def __init__(
        self,
        site: Site,
        assignment: Assignment,
        peer: int,
        disk: Disk,
        fresh: bool,
        ready: Callable[[], None],
    ) -> None:
        self.assignment = assignment
        self.driver: Driver | None = None
        self.store: Store | None = None
        self._site = site
        self._peer = peer
        self._disk = disk
        self._memory: MemoryDisk | None = None  # a memory group's log, which outlasts a reopening
        self._fresh = fresh
        self._ready: Callable[[], None] | None = ready
        self._votes: VoteFile | None = None
        self._ballot: Ballot | None = None  # the newest
        self._saving: Ballot | None = None
        self._saved: Ballot | None = None
        self._start_when_saved = False
        self._salvaged = False
        self._resave_s = inf
        self._retry_s = inf
        self._failures = 0
        self._failed_s = -inf
        self._stopped = False
        self._problem: str | None = None
        self._guard(self._open)

    @property
    def deadline_s(self) -> float:
        return min(self._resave_s, self.driver.deadline_s if self.driver else self._retry_s)

    def call(self, event: Callable[[Driver], None]) -> None:
        """Pass an event to the driver, if there is one, and see that a flush follows."""
        self._touch()
        if self.driver is not None:
            self._guard(partial(event, self.driver))

    def deliver(self, letter: Letter) -> None:
        if self.driver is not None:
            try:
                self.driver.deliver(letter)
            except _FAULTS as error:
                self._recover(error)

    def assign(self, assignment: Assignment) -> None:
        before = self.assignment
        if assignment.revision < before.revision or assignment == before:
            return
        self.assignment = assignment
        self.call(lambda driver: driver.assign(assignment))
        if self.driver is not None and self._must_seize(self.driver.raft.ballot):
            self._restart(self._site.now.mono_s)

    def flush(self) -> None:
        now_s = self._site.now.mono_s
        if now_s >= self._resave_s:
            self._resave_s, self._saving = inf, None
            if self._ballot is not None and not self._stopped:
                self._guard(partial(self.secure, self._ballot))
        if self.driver is None:
            if now_s >= self._retry_s:
                self._guard(self._report_broken if self._stopped else self._open)
        elif self.driver.raft.outlived:
            self._restart(now_s)
        else:
            self._guard(self.driver.flush)

    def scrub(self) -> None:
        if self.driver and self.store and not self.assignment.volatile:
            self._guard(partial(self.store.scrub, self._site.limits.scrub_bytes))
            self._touch()

    def close(self, removed: bool) -> None:
        if self.driver is not None:
            self.driver.port.removed = removed
        self._ready = None
        self._close_store()
        self._memory = None
        if self._votes is not None:
            self._votes.close()

    def status(self) -> ReplicaStatus:
        status = ReplicaStatus(self.assignment.group, self.assignment.kind, self._peer)
        if self.driver is None or self.store is None:
            return replace(status, problem=self._problem)
        raft, port, damaged = self.driver.raft, self.driver.port, self.store.damaged
        problem = self.driver.memory_loss.problem
        if self.store.loss is not None:
            problem = f"waiting for a peer or a forced recovery: {self.store.loss}"
        elif damaged:
            problem = (
                f"{len(damaged)} damaged messages, from sequence {damaged.min()} to"
                f" {damaged.max()}, are waiting for a peer or a forced recovery"
            )
        return replace(
            status,
            leading=port.leading,
            leader=port.leader,
            term=raft.term,
            last_index=raft.last_index,
            applied=port.applied,
            whole=port.whole,
            problem=problem,
            last_term=self.store.term_at(self.store.last_index),
        )

    # For the driver.

    def is_secure(self, ballot: Ballot) -> bool:
        return ballot is self._saved

    def secure(self, ballot: Ballot) -> bool:
        if ballot is self._saved:
            return True
        if ballot is not self._saving:
            assert self._votes is not None
            self._ballot = self._saving = ballot
            self._votes.save(msgpack.encode(ballot), partial(self._ballot_saved, ballot))
        return False

    def install(self, sink: SnapshotSink) -> None:
        self._close_driver()
        sink.finish(partial(self._guard, self._start))

    # Opening and closing.

    @property
    def _title(self) -> str:
        return self._site.title_of(self.assignment)

    def _touch(self) -> None:
        self._site.due[self.assignment.group] = None

    def _open(self) -> None:
        self._retry_s = inf
        ballot = self._ballot or self._first_ballot()
        if ballot is None:
            return
        volatile, limits = self.assignment.volatile, self._site.limits
        if not volatile:
            store = self._open_store(self._disk, limits.store)
            lost = store.loss is not None or (ballot.logged and store.last_index == 0)
        else:
            lost = self._memory is None and not self._fresh
            self._memory = self._memory or MemoryDisk(self._site.deferred.append)
            store = self._open_store(self._memory, limits.memory_store)
            lost |= store.loss is not None
        if lost:
            ballot = replace(ballot, whole=False, life=ballot.life + 1)
            if not volatile:
                log.error("%s has lost entries: %s", self._title, store.loss or "all")
        self._ballot = ballot
        salvaged, self._salvaged = self._salvaged, False
        if self._must_seize(ballot) and not volatile and not salvaged:
            loss = store.salvage(self._open_salvaged)
            log.error("%s is forced to go on alone; lost: %s", self._title, loss)
        elif lost and not volatile:
            # New entries must not reach the disk before the news that old ones are gone.
            self._start_when_saved = True
            self.secure(ballot)
        else:
            self._start()

    def _open_salvaged(self) -> None:
        self._salvaged = True
        self._restart(self._site.now.mono_s)

    def _open_store(self, disk: Disk, limits: StoreLimits) -> Store:
        self.store = Store(disk, self._store_failed, limits)
        return self.store

    def _first_ballot(self) -> Ballot | None:
        """Without its ballot a peer could vote twice in a term, so it may never run again."""
        try:
            self._votes = VoteFile(self._disk)
            data = self._votes.data
        except Damaged as error:
            self._stop(f"its ballot is damaged: {error}")
            return None
        if data is None:
            if self._fresh:
                return Ballot(self._peer, founding(self.assignment))
            self._stop("its ballot is missing")
            return None
        self._fresh = False
        ballot = msgpack.decode(data, type=Ballot)
        if ballot.peer != self._peer:
            self._stop(f"its directory belongs to peer {ballot.peer}")
            return None
        return ballot

    def _start(self) -> None:
        assert self._ballot is not None and self.store is not None
        site, assignment, now_s = self._site, self.assignment, self._site.now.mono_s
        self.driver = Driver(site, self, assignment, self._ballot, self.store)
        raft = self.driver.raft
        if self._must_seize(raft.ballot):
            assert assignment.recovery is not None
            raft.seize(site.node, assignment.recovery.revision, now_s)
        elif self._fresh and next(iter(assignment.founders.values())) == self._peer:
            raft.hurry(now_s)
        self._fresh, self._problem = False, None
        self._touch()

    def _must_seize(self, ballot: Ballot) -> bool:
        recovery = self.assignment.recovery
        if recovery is None or recovery.survivor != self._peer:
            return False
        members = ballot.membership.members
        return members.revision < recovery.revision

    def _ballot_saved(self, ballot: Ballot, error: OSError | None) -> None:
        if error is not None:
            if error.errno == errno.ENOSPC:  # the replica is silent until there is room
                self._resave_s = self._site.now.mono_s + self._site.limits.retry_s
                self._touch()
            else:
                self._store_failed(error)
            return
        self._saved = ballot
        self._touch()
        if self._ready is not None:
            ready, self._ready = self._ready, None
            ready()
        if self._start_when_saved and ballot is self._ballot:
            self._start_when_saved = False
            self._guard(self._start)
        store = self.store
        if ballot.whole and ballot is self._ballot and store and store.loss is not None:
            self._guard(store.clear_loss)

    def _close_driver(self) -> None:
        driver, self.driver = self.driver, None
        if driver is not None:
            self._ballot = driver.raft.ballot
            if driver.raft.outlived:
                driver.memory_loss.log_outlived(len(driver.port.messages.live))
                self._memory = None
            driver.close()

    def _close_store(self) -> None:
        self._close_driver()
        self._start_when_saved = False
        store, self.store = self.store, None
        if store is not None:
            store.close()

    # Faults.

    def _guard(self, action: Callable[[], object]) -> None:
        try:
            action()
        except _FAULTS as error:
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        if isinstance(error, UnknownFormat):
            self._stop(f"its files are from a newer jetray: {error}")
            return
        full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        now_s, limits = self._site.now.mono_s, self._site.limits
        if now_s - self._failed_s > limits.abandon_s:
            self._failures = 0
        self._failed_s = now_s
        self._failures += isinstance(error, OSError) and not full
        if self._failures >= REOPEN_ATTEMPTS:
            self._stop(f"its disk keeps failing: {error}")
            return
        log.error("%s opens its files again after: %s", self._title, error)
        self._problem, self._saving = str(error), None
        self._restart(now_s + limits.retry_s)

    def _restart(self, at_s: float) -> None:
        self._close_store()
        self._retry_s = at_s
        self._touch()

    def _store_failed(self, error: OSError) -> None:
        if error.errno == errno.ENOSPC:
            self._recover(error)
        else:
            self._stop(f"its disk failed: {error}")

    def _stop(self, reason: str) -> None:
        log.error("%s has stopped, as %s", self._title, reason)
        self._stopped, self._problem, self._memory = True, reason, None
        self._restart(self._site.now.mono_s)

    def _report_broken(self) -> None:
        site, group = self._site, self.assignment.group
        site.report(Address(site.node, group), Broken(group, self._peer, self._problem or ""))
        self._retry_s = site.now.mono_s + site.limits.report_s
