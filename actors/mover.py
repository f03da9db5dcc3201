"""Closes a replica so that another actor of its node can open it, with no effect on clients.

A group's only replica closes once the gateways hold its traffic, and it has answered all that came
before. A follower closes once its leader has agreed. A leader with peers first steps down, while
the gateways hold its traffic.

A replica stays if it has sessions, is slow to open, or does not get that far in `MOVE_TIMEOUT_S`.
"""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

from jetray.actors import control, limits
from jetray.actors.replica.runner import ReplicaRunner
from jetray.actors.rpc import RequestFactory, RpcClient
from jetray.link.transport import LinkTransport
from jetray.replica.driver import Driver
from jetray.wire.envelope import Address


@dataclass
class _Absence:
    """A follower that its leader has let move."""

    actor: Address  # the one that it leaves
    until_s: float
    reopened_s: float = inf  # when the directory first had it in another actor


class ReplicaMover:
    """Follows `MoveReplica`, and answers the `AbsenceRequest`s for the groups that it leads."""

    def __init__(self, transport: LinkTransport, replicas: ReplicaRunner) -> None:
        self.rpc = RpcClient(transport)
        self._transport = transport
        self._replicas = replicas
        self._absent: dict[str, _Absence] = {}  # by Raft group

    async def close(self, request: control.MoveReplica, is_wanted: Callable[[], bool]) -> bool:
        """Close a replica and keep its files. False if it must stay, or no longer `is_wanted`."""
        group, deadline_s = request.group, monotonic() + limits.MOVE_TIMEOUT_S
        driver = self._movable(group)
        if driver is None:
            return False
        if len(driver.raft.members.peers) == 1:
            return await self._while_held(group, deadline_s, partial(self._close, group, is_wanted))
        if driver.context.is_leader:
            if not (request.may_step_down and self._can_do_without(group, self._transport.actor)):
                return False
            if not await self._while_held(
                group, deadline_s, partial(self._replicas.step_down, group)
            ):
                return False
            await _until(lambda: driver.context.is_current, deadline_s)
        node, term = driver.context.leader_node, driver.raft.term
        if node is None or driver.context.is_leader:
            return False
        leader = self._transport.locate(Address(node, group))
        if not await self._ask(leader, partial(control.AbsenceRequest, group=group), deadline_s):
            return False
        is_unchanged = self._movable(group) is driver and driver.raft.term == term
        return is_unchanged and self._close(group, is_wanted)

    def grant_absence(self, group: str, actor: Address) -> bool:
        """Let an actor's follower move, unless its Raft group needs it."""
        if granted := self._can_do_without(group, actor):
            self._absent[group] = _Absence(actor, monotonic() + limits.ABSENCE_S)
        return granted

    def on_mailboxes_changed(self, groups: Collection[str]) -> None:
        """Follow the replicas of these Raft groups, which may be in other actors now."""
        self._replicas.host.on_mailboxes_changed(groups)
        for group in self._absent.keys() & groups:
            absence = self._absent[group]
            if self._transport.locate(Address(absence.actor.node, group)) not in (
                None,
                absence.actor,
            ):
                absence.reopened_s = min(absence.reopened_s, monotonic())

    def _can_do_without(self, group: str, actor: Address) -> bool:
        """Whether this actor leads a Raft group that keeps its quorum while one replica moves."""
        now_s, driver = monotonic(), self._driver(group)
        self._absent = {name: each for name, each in self._absent.items() if each.until_s > now_s}
        if driver is None or not driver.context.is_leader or driver.context.is_stepping_down:
            return False
        view = driver.context.raft_group_view()
        all_current = all(each.voter and each.current for each in view.followers)
        if view.pending_step or len(view.followers) < 2 or not all_current:
            return False
        last = self._absent.get(group)
        return last is None or last.actor == actor or _has_returned(last, driver)

    def _driver(self, group: str) -> Driver | None:
        replica = self._replicas.host.replicas.get(group)
        return None if replica is None else replica.driver

    def _movable(self, group: str) -> Driver | None:
        """Return a replica's driver, unless a move would lose something or take long."""
        replica = self._replicas.host.replicas.get(group)
        if replica is None or (driver := replica.driver) is None or replica.assignment.in_memory:
            return None
        is_steady = driver.context.is_current and replica.assignment.converged
        if not is_steady or replica.status().problem or driver.machine.has_sessions():
            return None
        return driver if len(driver.context.messages.live) <= limits.MOVE_MAX_MESSAGES else None

    def _close(self, group: str, is_wanted: Callable[[], bool]) -> bool:
        if not is_wanted():
            return False
        self._replicas.remove(group, for_good=False)
        return True

    async def _while_held(self, group: str, deadline_s: float, leave: Callable[[], bool]) -> bool:
        """Have the gateways hold a leader's traffic, and call `leave` once it has answered all.

        Returns whether its leadership has ended. If not, the gateways send it what they held.
        """
        driver, held = self._driver(group), self._linked_gateways()
        assert driver is not None
        context, request = driver.context, partial(control.HoldRequest, group=group)

        def is_drained() -> bool:
            is_applied = context.applied_index == driver.raft.last_index and context.draft is None
            return is_applied and not context.reads.waiting and self._movable(group) is driver

        if (
            all(await asyncio.gather(*(self._ask(each, request, deadline_s) for each in held)))
            and await _until(is_drained, deadline_s)
            and self._linked_gateways() <= held
            and leave()
        ):
            await _until(lambda: not context.is_stepping_down, deadline_s + limits.MOVE_TIMEOUT_S)
            if not context.is_leader:
                return True
        control.send(self._transport, control.ResumeTraffic(group), *held)
        return False

    def _linked_gateways(self) -> set[Address]:
        return set(filter(self._transport.is_up, self._transport.gateways()))

    async def _ask(self, actor: Address | None, build: RequestFactory, deadline_s: float) -> bool:
        timeout_s = max(0, deadline_s - monotonic())
        return await self.rpc.request(actor, build, str, timeout_s) == control.GRANTED


def _has_returned(absence: _Absence, driver: Driver) -> bool:
    """Whether a follower has answered its leader since it opened in another actor."""
    raft = driver.raft
    assert raft.leader is not None
    return any(
        raft.members.peers[peer] == absence.actor.node and each.last_response_s > absence.reopened_s
        for peer, each in raft.leader.progress.items()
    )


async def _until(condition: Callable[[], bool], deadline_s: float) -> bool:
    while not condition():
        if monotonic() >= deadline_s:
            return False
        await asyncio.sleep(limits.MOVE_POLL_S)
    return True
