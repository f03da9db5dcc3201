"""Which replica leads each Raft group, as the leaders themselves claim.

Of two claims to one Raft group, the one with the higher term wins. Of two Raft groups with one
name, as when a replica of a deleted stream has yet to learn of the deletion, the one with the
higher revision wins.
"""

from collections.abc import Callable

from jetray.gateway.runtime import Scheduler
from jetray.wire.envelope import Address
from jetray.wire.gateway import LeaderClaim, LeaderClaims
from jetray.wire.pending_requests import Timer

_Name = tuple[str, str, str]  # account, stream, consumer; empty where the kind has none
_OnChanged = Callable[[LeaderClaim | None, LeaderClaim | None], None]


class _Waiter:
    """A condition on the claims, and whom to tell when it comes true or its time is over."""

    def __init__(self, condition: Callable[[], bool], done: Callable[[bool], object]) -> None:
        self.condition = condition
        self.done = done


class LeaderTable:
    """Resolves the leaders' claims, and finds the winner by Raft group or by name."""

    def __init__(self, scheduler: Scheduler, on_changed: _OnChanged) -> None:
        """`on_changed` gets the old and the new claim whenever a name's claim or leader changes."""
        self._scheduler = scheduler
        self._on_changed = on_changed
        self._claims: dict[str, dict[Address, LeaderClaim]] = {}  # by Raft group, then by actor
        self._raft_groups_of: dict[Address, dict[str, None]] = {}
        self._winners: dict[str, tuple[LeaderClaim, Address]] = {}  # each with its actor
        self._candidates: dict[_Name, dict[str, LeaderClaim]] = {}  # winners, by Raft group
        self._by_name: dict[_Name, LeaderClaim] = {}
        self._waiters: dict[str, dict[_Waiter, Timer]] = {}  # by Raft group

    def get(self, raft_group: str) -> LeaderClaim | None:
        winner = self._winners.get(raft_group)
        return winner[0] if winner else None

    def leader(self, raft_group: str) -> Address | None:
        """Return the address of the Raft group's leader."""
        winner = self._winners.get(raft_group)
        return Address(winner[1].node, raft_group) if winner else None

    def actor(self, raft_group: str) -> Address | None:
        """Return the actor that hosts the Raft group's leader."""
        winner = self._winners.get(raft_group)
        return winner[1] if winner else None

    def stream(self, account: str, name: str) -> LeaderClaim | None:
        return self._by_name.get((account, name, "")) if name else None

    def consumer(self, account: str, stream: str, name: str) -> LeaderClaim | None:
        return self._by_name.get((account, stream, name)) if name else None

    def all(self) -> list[LeaderClaim]:
        return list(self._by_name.values())

    def wait_until(
        self,
        raft_group: str,
        condition: Callable[[], bool],
        timeout_s: float,
        done: Callable[[bool], object],
    ) -> None:
        """Call `done`, now or later, with whether the condition comes true before the timeout.

        The condition is tested after each change to the Raft group's claim.
        """
        if condition():
            done(True)
            return
        waiter = _Waiter(condition, done)
        timer = self._scheduler.call_later(timeout_s, self._end_wait, raft_group, waiter, False)
        self._waiters.setdefault(raft_group, {})[waiter] = timer

    def has_revision(self, raft_group: str, revision: int | None) -> bool:
        """Whether the Raft group's claim has reached `revision` or, for None, is gone."""
        claim = self.get(raft_group)
        if revision is None:
            return claim is None
        return claim is not None and claim.revision >= revision

    def update(self, actor: Address, update: LeaderClaims) -> None:
        """Apply an actor's new and withdrawn claims, and wake the waiters that they satisfy."""
        raft_groups = self._raft_groups_of.setdefault(actor, {})
        withdrawn = list(raft_groups) if update.complete else update.withdrawn
        gone = [each for each in dict.fromkeys(withdrawn) if each in raft_groups]
        claimed = [claim.raft_group for claim in update.claimed]
        for raft_group in gone:
            del self._claims[raft_group][actor], raft_groups[raft_group]
        for claim in update.claimed:
            self._claims.setdefault(claim.raft_group, {})[actor] = claim
            raft_groups[claim.raft_group] = None
        if not raft_groups:
            del self._raft_groups_of[actor]
        changed = [each for each in dict.fromkeys(claimed + gone) if self._choose_winner(each)]
        for raft_group in changed:
            for waiter in list(self._waiters.get(raft_group, {})):
                if waiter.condition():
                    self._end_wait(raft_group, waiter, True)

    def drop_actor(self, actor: Address) -> None:
        self.update(actor, LeaderClaims([], [], complete=True))

    def actors(self) -> list[Address]:
        """Return the actors that have claims."""
        return list(self._raft_groups_of)

    def _end_wait(self, raft_group: str, waiter: _Waiter, came_true: bool) -> None:
        waiters = self._waiters[raft_group]
        waiters.pop(waiter).cancel()
        if not waiters:
            del self._waiters[raft_group]
        waiter.done(came_true)

    def _choose_winner(self, raft_group: str) -> bool:
        """Choose the Raft group's winning claim. Returns whether the winner changed."""
        before, claims = self._winners.get(raft_group), self._claims[raft_group]
        if not claims:
            del self._claims[raft_group]
            self._remove_name(self._winners.pop(raft_group)[0])
            return True
        actor = max(reversed(claims), key=lambda each: claims[each].term)
        claim = claims[actor]
        if before == (claim, actor):
            return False
        if before is not None and _name(before[0]) != _name(claim):
            self._remove_name(before[0])  # as when a restored stream leaves its staging account
        self._winners[raft_group] = (claim, actor)
        self._candidates.setdefault(_name(claim), {})[raft_group] = claim
        self._resolve_name(_name(claim), raft_group)
        return True

    def _remove_name(self, claim: LeaderClaim) -> None:
        del self._candidates[_name(claim)][claim.raft_group]
        self._resolve_name(_name(claim), claim.raft_group)

    def _resolve_name(self, name: _Name, changed_group: str) -> None:
        old, candidates = self._by_name.get(name), self._candidates[name]
        new = max(reversed(candidates.values()), key=lambda claim: claim.revision, default=None)
        if new is None:
            del self._by_name[name], self._candidates[name]
        else:
            self._by_name[name] = new
        if old != new or (new is not None and new.raft_group == changed_group):
            self._on_changed(old, new)


def _name(claim: LeaderClaim) -> _Name:
    return claim.account, claim.stream, claim.consumer
