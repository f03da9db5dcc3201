"""Runs the replicas of a meta, stream or consumer actor on real disks and a real clock.

The replica host reads no clock, so every call into it is preceded by one that gives it the time.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from itertools import islice
from math import inf
from pathlib import Path
from random import Random
from time import monotonic, time_ns
from typing import Any

from jetray.actors import control, limits
from jetray.actors.replica.disk import DiskPool, RealDisk
from jetray.actors.replica.state_machines import StateMachineFactories, display_name
from jetray.actors.replica.syncer import FollowerSyncer, Syncer
from jetray.actors.spec import NodeSpec
from jetray.actors.task_scope import TaskScope
from jetray.files import DirectoryLocked
from jetray.link.transport import LinkTransport
from jetray.meta.wire import UnhealthyReplica, unhealthy_replicas
from jetray.replica.assignment import Assignment
from jetray.replica.host import ReplicaHost
from jetray.replica.machine import Now
from jetray.wire.envelope import Address, Envelope

_log = logging.getLogger(__name__)


class ReplicaRunner:
    """Opens and closes an actor's replicas, and drives their host from the event loop."""

    def __init__(
        self,
        spec: NodeSpec,
        transport: LinkTransport,
        scope: TaskScope,
        syncer: Syncer,
        report: Callable[[control.Control], None],
    ) -> None:
        self.state_machines = StateMachineFactories(spec)
        self.hosted: dict[str, control.HostedReplica] = {}
        self._ahead_s, self._ahead_ns = 0.0, 0  # of the real clocks; only a test's broker is
        now = self._now()
        factories, config = self.state_machines.factories, spec.config.replica
        actor = transport.actor
        self.host = ReplicaHost(actor, transport, factories, Random(), now, config, display_name)
        self._spec = spec
        self._transport = transport
        self._scope = scope
        self._report = report
        syncer, reserve_bytes = FollowerSyncer(syncer, self.host), config.store.reserve_file_bytes
        self._disks = DiskPool(Path(spec.data_dir), syncer, self._on_disk_done, reserve_bytes)
        self._open_requests: dict[str, control.OpenReplica] = {}  # each with its latest assignment
        self._open_disks: dict[str, RealDisk] = {}
        self._unopened: dict[str, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = inf

    def open(self, request: control.OpenReplica) -> None:
        """Queue a replica, to be opened at the end of this loop turn or of a later one."""
        group = request.assignment.raft_group
        if group not in self.hosted:
            self.state_machines.set_usage_row(request.usage_row)
            self._open_requests[group] = request
            self.hosted[group] = control.HostedReplica(request.peer, request.assignment.kind)
            self._unopened[group] = None

    def assign(self, assignment: Assignment) -> None:
        if assignment.raft_group in self._open_requests:
            self._open_requests[assignment.raft_group].assignment = assignment
        if assignment.raft_group in self._open_disks:
            self.update_time()
            self.host.assign(assignment)

    def remove(self, group: str, for_good: bool = True) -> None:
        """Close a replica, and report `ReplicaClosed` once its directory is unlocked."""
        self._unopened.pop(group, None)
        self._open_requests.pop(group, None)
        self.hosted.pop(group, None)
        disk = self._open_disks.pop(group, None)
        if disk is None:
            self._report(control.ReplicaClosed(group))
        else:
            self.update_time()
            self.host.close(group, removed=for_good)
            self._transport.schedule_flush()
            disk.close(partial(self._report, control.ReplicaClosed(group)))
        if not self.hosted:
            self.state_machines.set_usage_row(None)

    def health(self) -> dict[str, UnhealthyReplica]:
        """Return each replica that lacks a leader or has a problem."""
        return unhealthy_replicas(
            [replica.status() for replica in self.host.assigned() if not replica.is_healthy]
        )

    def check_descriptors(self) -> None:
        """Log it if the process has no descriptor left, and close files to free some."""
        self._disks.check_descriptors()

    def step_down(self, group: str) -> bool:
        """Begin to transfer a running replica's leadership. False if no voter can take it."""
        replica = self.host.replicas[group]
        self.update_time()
        replica.call(lambda driver: driver.context.step_down())
        self._transport.schedule_flush()
        return replica.driver is not None and replica.driver.context.is_stepping_down

    async def transfer_leaderships(self) -> None:
        """Move leaderships to other nodes, until none that can move is left or time runs out."""
        deadline_s = monotonic() + limits.LEADER_TRANSFER_TIMEOUT_S
        while monotonic() < deadline_s and any(
            status.is_leader and len(self._open_requests[status.raft_group].assignment.peers) > 1
            for status in self.host.status()
            if status.raft_group in self._open_requests
        ):
            self.update_time()
            self.host.transfer_leaderships()
            self._transport.schedule_flush()
            await asyncio.sleep(self._spec.config.replica.raft.retry_interval_s)

    def shut_down(self) -> None:
        """Close every replica in good order, and keep its data."""
        self.update_time()
        self._unopened.clear()
        for group in self._open_disks:
            self.host.close(group, removed=False)
        for disk in self._open_disks.values():
            disk.close(lambda: None)
        self._open_disks.clear()

    def close(self) -> None:
        """Stop the timer and abandon the disks at once."""
        if self._timer is not None:
            self._timer.cancel()
        self._disks.close()
        self.state_machines.close()

    def deliver(self, envelope: Envelope) -> None:
        host = self.host
        host.set_time(self._now())
        host.deliver(envelope)
        self._flush_if_due()

    def on_link_changed(self, actor: Address, up: bool) -> None:
        self.update_time()
        self.host.on_link_changed(actor, up)

    def on_directory_changed(self) -> None:
        self.update_time()
        self.host.on_directory_changed()

    def flush(self) -> None:
        """End a loop turn: open queued replicas, flush the host, and set the timer."""
        host, now = self.host, self._now()
        now_s = now.mono_s
        host.set_time(now)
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
            self._timer = self._scope.call_later(delay_s, self._on_timer)

    def set_clock_ahead(self, ahead_ns: int) -> None:
        """Run the replicas this far ahead of the real clocks, and do what has come due."""
        self._ahead_s, self._ahead_ns = ahead_ns / 1e9, ahead_ns
        if self._timer is not None:
            self._timer.cancel()
        self._on_timer()

    def update_time(self) -> None:
        """Give the host the time. Any call into it must follow this."""
        self.host.set_time(self._now())

    def _now(self) -> Now:
        return Now(monotonic() + self._ahead_s, time_ns() + self._ahead_ns)

    def _on_timer(self) -> None:
        self._timer, self._timer_s = None, inf
        self._transport.schedule_flush()

    def _on_disk_done(self, done: Callable[[Any], None], outcome: Any) -> None:
        self.update_time()
        self._scope.call(done, outcome)
        self._flush_if_due()

    def _flush_if_due(self) -> None:
        """Have this loop turn end in a flush, if the host has work or an earlier timer."""
        if self.host.has_work or self.host.deadline_s < self._timer_s:
            self._transport.schedule_flush()

    def _open_some(self) -> None:
        for group in list(islice(self._unopened, limits.OPENS_PER_TURN)):
            del self._unopened[group]
            request = self._open_requests[group]
            try:
                disk = self._disks.open(self._spec.replica_directory(group, request.peer))
            except DirectoryLocked:  # by a process that is still dying
                self._scope.call_later(limits.LOCK_RETRY_S, self._retry_open, group)
                continue
            except OSError as error:
                _log.error("cannot open the replica %s: %s", group, error)
                self._scope.call_later(limits.OPEN_RETRY_S, self._retry_open, group)
                continue
            self._open_disks[group] = disk
            self.hosted[group].opened = True
            ready = partial(self._on_ready, group)
            self.host.open(request.assignment, request.peer, disk, request.fresh, ready)
            self._report(control.ReplicaOpened(group))

    def _retry_open(self, group: str) -> None:
        if group in self._open_requests and group not in self._open_disks:
            self._unopened[group] = None
            self._transport.schedule_flush()

    def _on_ready(self, group: str) -> None:
        self.hosted[group].ready = True
        self._report(control.ReplicaPersisted(group, self.hosted[group].peer))
