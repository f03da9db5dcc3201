"""Keeps a node's replicas as its catalog says: each running in some actor, or deleted on order."""

import asyncio
import errno
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from math import ceil
from pathlib import Path
from time import monotonic

from jetray.actors import control
from jetray.actors.files import Locked, lock_directory, sync_directory
from jetray.actors.life import Life
from jetray.actors.limits import LOCK_RETRY_S, OPEN_RETRY_S, SPREAD_S
from jetray.actors.records import OffLoop, Records
from jetray.actors.spec import NodeSpec
from jetray.actors.staff import Member, Staff
from jetray.link.post import LinkPost
from jetray.meta.catalog import Order
from jetray.replica.assignment import Assignment, GroupKind

_log = logging.getLogger(__name__)
_KINDS: tuple[GroupKind, ...] = ("meta", "stream", "consumer")


class _Placed:
    def __init__(self, member: Member, peer: int, assignment: Assignment | None) -> None:
        self.member = member
        self.peer = peer
        self.assignment = assignment  # the last one sent
        self.opened = False
        self.closing = False


class Keeper:
    def __init__(
        self,
        spec: NodeSpec,
        post: LinkPost,
        life: Life,
        records: Records,
        staff: Staff,
        off_loop: OffLoop,
        publish: Callable[[str, str | None], None],
        cleared: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._node = post.actor.node
        self._post = post
        self._life = life
        self._records = records
        self._catalog = records.catalog
        self._staff = staff
        self._off_loop = off_loop
        self._publish = publish
        self._on_cleared = cleared
        self._placed: dict[str, _Placed] = {}
        self._unchecked: dict[str, None] = dict.fromkeys(self._held)
        self._housing: set[str] = set()  # their directories are being made
        self._waiting: dict[GroupKind, dict[str, float]] = {kind: {} for kind in _KINDS}
        self._orders: dict[Order, bool] = {}  # begun, and whether done
        self._orders_changed = True

    @property
    def cleared(self) -> int:
        """The revision up to which every order has been carried out."""
        orders = self._catalog.orders(self._node)
        undone = (order.revision - 1 for order in orders if not self._orders.get(order))
        return min(undone, default=self._catalog.revision)

    @property
    def settled(self) -> bool:
        return all(group in self._placed and self._placed[group].opened for group in self._held)

    @property
    def _held(self) -> dict[str, int]:
        return self._catalog.held_by(self._node)

    def changed(self, groups: Iterable[str]) -> None:
        self._unchecked.update(dict.fromkeys(groups))
        self._orders_changed = True

    def adopt(self, member: Member, holdings: dict[str, control.Holding]) -> None:
        """Take an actor's word for what it holds, whatever it was asked to."""
        self.vacate(member)
        for group, holding in holdings.items():
            if group in self._placed:  # it was thought dead, and its replicas were given out again
                _log.warning("stopping the actor with pid %d, a twin", member.record.pid)
                self.vacate(member)
                self._staff.dismiss(member, gently=False)
                return
            self._place(group, member, holding.peer, None)
            if holding.opened:
                self.opened(member, group)
            if holding.ready:
                self._records.mark_started(group, holding.peer)
        self.changed(holdings)

    def vacate(self, member: Member) -> None:
        for group in list(member.groups):
            self._unplace(group)

    def opened(self, member: Member, group: str) -> None:
        if group in member.groups:
            self._placed[group].opened = True
            self._publish(group, member.address.box)

    def closed(self, member: Member, group: str) -> None:
        if group in member.groups and self._placed[group].closing:
            self._unplace(group)
            self._staff.release_if_idle(member)

    def step(self) -> int:
        """Do what can be done now. Returns how many more actors it could use."""
        if self._orders_changed:
            self._orders_changed = False
            self._carry_out_orders()
        unchecked, self._unchecked = self._unchecked, {}
        homeless = {group: self._held[group] for group in unchecked if self._check(group)}
        if homeless:
            self._housing.update(homeless)
            self._life.spawn(self._house(homeless))
        return sum(self._hand_out(kind) for kind in _KINDS if self._waiting[kind])

    def _check(self, group: str) -> bool:
        """Pass on a running replica's assignment. True if it should run, and nothing is begun."""
        assignment, placed = self._catalog.assignment(group), self._placed.get(group)
        if assignment is None or group not in self._held:
            return False
        if placed is None:
            return group not in self._housing and group not in self._waiting[assignment.kind]
        if placed.peer == self._held[group] and placed.assignment != assignment:
            placed.assignment = assignment
            control.tell(self._post, control.Assign(assignment), placed.member.address)
        return False

    async def _house(self, peers: dict[str, int]) -> None:
        paths = [self._spec.replica_directory(*each) for each in peers.items()]
        try:
            await self._off_loop(_make_directories, paths)
        except OSError as error:
            _log.error("cannot make a directory for a replica: %s", error)
            await asyncio.sleep(OPEN_RETRY_S)
            self.changed(peers)
        else:
            for group, peer in peers.items():
                assignment = self._catalog.assignment(group)
                if assignment is not None and self._held.get(group) == peer:
                    self._waiting[assignment.kind][group] = monotonic()
                else:
                    self.changed([group])
        self._housing.difference_update(peers)
        self._post.wake()

    def _hand_out(self, kind: GroupKind) -> int:
        staff, waiting = self._staff, self._waiting[kind]
        loads = Counter({each: len(each.groups) for each in staff.of(kind)})
        share = ceil((loads.total() + len(waiting)) / staff.budget(kind))
        for group, since_s in list(waiting.items()):
            assignment, peer = self._catalog.assignment(group), self._held.get(group)
            if assignment is None or peer is None or group in self._placed:
                del waiting[group]
                continue
            fresh = not self._records.has_started(group, peer)
            member = staff.hire(kind) or staff.least_loaded(kind)
            if member is None:
                break
            # After a restart, replicas would all end up in whichever actor came first.
            crowded = len(member.groups) >= share and staff.vacancies(kind)
            if crowded and not fresh and monotonic() - since_s < SPREAD_S:
                continue
            del waiting[group]
            self._place(group, member, peer, assignment)
            order = control.Open(assignment, peer, fresh, member.row or 0)
            control.tell(self._post, order, member.address)
        return min(len(waiting), staff.vacancies(kind))

    def _place(self, group: str, member: Member, peer: int, assignment: Assignment | None) -> None:
        self._placed[group] = _Placed(member, peer, assignment)
        member.groups[group] = None

    def _unplace(self, group: str) -> None:
        del self._placed.pop(group).member.groups[group]
        self._publish(group, None)
        self.changed([group])

    def _carry_out_orders(self) -> None:
        orders = self._catalog.orders(self._node)
        self._orders = {order: self._orders[order] for order in orders if order in self._orders}
        free = []
        for order in orders:
            placed = self._placed.get(order.group)
            if placed is not None and placed.peer == order.peer:  # perhaps adopted since it began
                if not placed.closing:
                    placed.closing = True
                    control.tell(self._post, control.Close(order.group), placed.member.address)
            elif order not in self._orders:
                self._orders[order] = False
                free.append(order)
                for waiting in self._waiting.values():
                    if waiting.pop(order.group, None):
                        self._unchecked[order.group] = None
        if free:
            self._life.spawn(self._delete(free))

    async def _delete(self, orders: list[Order]) -> None:
        paths = [self._spec.replica_directory(order.group, order.peer) for order in orders]
        while True:
            try:
                await self._off_loop(_remove_directories, paths)
                break
            except Locked:
                await asyncio.sleep(LOCK_RETRY_S)
            except OSError as error:
                _log.error("cannot delete a replica: %s", error)
                await asyncio.sleep(OPEN_RETRY_S)
        self._orders.update(dict.fromkeys(orders, True))
        self._on_cleared()


def _make_directories(paths: list[Path]) -> None:
    for path in paths:
        path.mkdir(0o700, exist_ok=True)
    sync_directory(paths[0].parent)


def _remove_directories(paths: list[Path]) -> None:
    for path in paths:
        try:
            lock = lock_directory(path)
        except OSError as error:
            if error.errno == errno.ENOENT:
                continue
            raise
        try:
            shutil.rmtree(path)
        finally:
            os.close(lock)
    sync_directory(paths[0].parent)
