"""The replicas in a meta, stream or consumer actor: a `Host`, with real disks and a real clock."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from math import inf
from random import Random
from time import monotonic, time_ns
from typing import Any

from jetray.actors.control import Closed, Control, Holding, Open, Opened, Ready
from jetray.actors.disk import Disks, RealDisk
from jetray.actors.files import Locked
from jetray.actors.life import Life
from jetray.actors.limits import HAND_OVER_S, LOCK_RETRY_S, OPEN_RETRY_S, OPENS_PER_TURN
from jetray.actors.machines import Machines, title_of
from jetray.actors.spec import NodeSpec
from jetray.actors.syncer import Syncer
from jetray.link.directory import ActorKind
from jetray.link.post import LinkPost
from jetray.meta.letters import Trouble, troubles_of
from jetray.protocol.letters import Address, Letter
from jetray.replica.assignment import Assignment
from jetray.replica.host import Host
from jetray.replica.machine import Now

_log = logging.getLogger(__name__)


class Replicas:
    def __init__(
        self,
        spec: NodeSpec,
        post: LinkPost,
        life: Life,
        syncer: Syncer,
        report: Callable[[Control], None],
    ) -> None:
        self.machines = Machines(spec)
        self.holdings: dict[str, Holding] = {}
        now = Now(monotonic(), time_ns())
        factories, limits = self.machines.factories, spec.config.replica
        self.host = Host(post.actor, post, factories, Random(), now, limits, title_of)
        self._spec = spec
        self._post = post
        self._life = life
        self._report = report
        self._disks = Disks(syncer, self._disk_done)
        self._orders: dict[str, Open] = {}  # with the newest assignment
        self._open_disks: dict[str, RealDisk] = {}
        self._unopened: dict[str, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = inf

    @property
    def kind(self) -> ActorKind:
        return next((order.assignment.kind for order in self._orders.values()), "spare")

    def open(self, order: Open) -> None:
        group = order.assignment.group
        if group not in self.holdings:
            self.machines.use_row(order.row if order.assignment.kind == "stream" else None)
            self._orders[group] = order
            self.holdings[group] = Holding(order.peer)
            self._unopened[group] = None

    def assign(self, assignment: Assignment) -> None:
        if assignment.group in self._orders:
            self._orders[assignment.group].assignment = assignment
        if assignment.group in self._open_disks:
            self._advance()
            self.host.assign(assignment)

    def remove(self, group: str) -> None:
        self._unopened.pop(group, None)
        self._orders.pop(group, None)
        self.holdings.pop(group, None)
        disk = self._open_disks.pop(group, None)
        if disk is None:
            self._report(Closed(group))
        else:
            self._advance()
            self.host.close(group)
            disk.close(partial(self._report, Closed(group)))
        if not self.holdings:
            self.machines.use_row(None)

    def troubles(self) -> dict[str, Trouble]:
        return troubles_of(self.host.status())

    async def hand_over(self) -> None:
        """Returns once this actor leads nothing that another could, or has tried long enough."""
        deadline_s = monotonic() + HAND_OVER_S
        while monotonic() < deadline_s and any(
            status.leading and len(self._orders[status.group].assignment.peers) > 1
            for status in self.host.status()
            if status.group in self._orders
        ):
            self._advance()
            self.host.hand_over()
            self._post.wake()
            await asyncio.sleep(self._spec.config.replica.raft.heartbeat_s)

    def shut_down(self) -> None:
        self._advance()
        self._unopened.clear()
        for group in self._open_disks:
            self.host.close(group, removed=False)
        for disk in self._open_disks.values():
            disk.close(lambda: None)
        self._open_disks.clear()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._disks.close()

    def deliver(self, letter: Letter) -> None:
        host = self.host
        host.advance(Now(monotonic(), time_ns()))
        host.deliver(letter)

    def link_changed(self, actor: Address, up: bool) -> None:
        self._advance()
        self.host.link_changed(actor, up)

    def directory_changed(self) -> None:
        self._advance()
        self.host.directory_changed()

    def flush(self) -> None:
        host, now_s = self.host, monotonic()
        host.advance(Now(now_s, time_ns()))
        if self._unopened:
            self._open_some()
        host.flush()
        deadline_s = now_s if self._unopened else host.deadline_s
        if deadline_s < self._timer_s:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_s = deadline_s
            # The loop's timers count whole milliseconds, and one that came early would spin.
            delay_s = 0 if deadline_s <= now_s else deadline_s - now_s + 0.001
            self._timer = self._life.later(delay_s, self._ring)

    def _ring(self) -> None:
        self._timer, self._timer_s = None, inf
        self._post.wake()

    def _advance(self) -> None:
        self.host.advance(Now(monotonic(), time_ns()))

    def _disk_done(self, done: Callable[[Any], None], outcome: Any) -> None:
        self.host.advance(Now(monotonic(), time_ns()))
        self._post.wake()
        self._life.call(done, outcome)

    def _open_some(self) -> None:
        for group in list(self._unopened)[:OPENS_PER_TURN]:
            del self._unopened[group]
            order = self._orders[group]
            try:
                disk = self._disks.open(self._spec.replica_directory(group, order.peer))
            except Locked:  # by a process that is still dying
                self._life.later(LOCK_RETRY_S, self._try_again, group)
                continue
            except OSError as error:
                _log.error("cannot open the replica %s: %s", group, error)
                self._life.later(OPEN_RETRY_S, self._try_again, group)
                continue
            self._open_disks[group] = disk
            self.holdings[group].opened = True
            ready = partial(self._ready, group)
            self.host.open(order.assignment, order.peer, disk, order.fresh, ready)
            self._report(Opened(group))

    def _try_again(self, group: str) -> None:
        if group in self._orders and group not in self._open_disks:
            self._unopened[group] = None
            self._post.wake()

    def _ready(self, group: str) -> None:
        self.holdings[group].ready = True
        self._report(Ready(group, self.holdings[group].peer))
