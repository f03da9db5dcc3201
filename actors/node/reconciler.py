"""Makes a node's running replicas and their directories match its catalog.

A replica runs in at most one actor. Its directory is deleted only for a tombstone that names it,
and only once no actor has it locked.
"""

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
from jetray.actors.data_dir.catalog_store import CatalogStore, RunInThread
from jetray.actors.files import DirectoryLocked, lock_directory, sync_directory
from jetray.actors.limits import LOCK_RETRY_S, OPEN_RETRY_S, SPREAD_WAIT_S
from jetray.actors.node.actor_pool import ActorHandle, ActorPool
from jetray.actors.spec import NodeSpec
from jetray.actors.task_scope import TaskScope
from jetray.link.transport import LinkTransport
from jetray.meta.catalog.catalog import Tombstone
from jetray.replica.assignment import Assignment, RaftGroupKind

_log = logging.getLogger(__name__)
_KINDS: tuple[RaftGroupKind, ...] = ("meta", "stream", "consumer")


class _Placement:
    """The actor that a replica has been given to, and what it has been told."""

    def __init__(self, actor: ActorHandle, peer: int, assignment: Assignment | None) -> None:
        self.actor = actor
        self.peer = peer
        self.assignment = assignment  # the last one sent
        self.opened = False
        self.closing = False


class ReplicaReconciler:
    """Places each replica of the node in an actor, and deletes those that have tombstones."""

    def __init__(
        self,
        spec: NodeSpec,
        transport: LinkTransport,
        scope: TaskScope,
        store: CatalogStore,
        pool: ActorPool,
        in_thread: RunInThread,
        publish: Callable[[str, str | None], None],
        cleared: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._node = transport.actor.node
        self._transport = transport
        self._scope = scope
        self._store = store
        self._catalog = store.catalog
        self._pool = pool
        self._in_thread = in_thread
        self._publish = publish
        self._on_cleared = cleared
        self._placements: dict[str, _Placement] = {}
        self._dirty: dict[str, None] = dict.fromkeys(self._desired)
        self._creating: set[str] = set()  # their directories are being made
        self._awaiting_actor: dict[RaftGroupKind, dict[str, float]] = {kind: {} for kind in _KINDS}
        self._tombstones: dict[Tombstone, bool] = {}  # begun, and whether done
        self._tombstones_changed = True

    @property
    def cleared_revision(self) -> int:
        """The catalog revision up to which every tombstone's replica has been deleted."""
        orders = self._catalog.tombstones(self._node)
        undone = (order.revision - 1 for order in orders if not self._tombstones.get(order))
        return min(undone, default=self._catalog.revision)

    @property
    def all_open(self) -> bool:
        """Whether every replica that the catalog puts on this node is running."""
        return all(
            group in self._placements and self._placements[group].opened for group in self._desired
        )

    @property
    def _desired(self) -> dict[str, int]:
        """The replicas that the catalog puts on this node, as a peer id for each Raft group."""
        return self._catalog.replicas_on(self._node)

    def mark_dirty(self, groups: Iterable[str]) -> None:
        """Have the next `reconcile` look at these Raft groups, and at the tombstones."""
        self._dirty.update(dict.fromkeys(groups))
        self._tombstones_changed = True

    def on_register(self, actor: ActorHandle, replicas: dict[str, control.HostedReplica]) -> None:
        """Record the replicas that an actor says it hosts, whatever it was asked to host."""
        self.unplace_all(actor)
        for group, replica in replicas.items():
            if (
                group in self._placements
            ):  # it was thought dead, and its replicas were given out again
                _log.warning("stopping the actor with pid %d, a twin", actor.record.pid)
                self.unplace_all(actor)
                self._pool.stop(actor, graceful=False)
                return
            self._place(group, actor, replica.peer, None)
            if replica.opened:
                self.on_replica_opened(actor, group)
            if replica.ready:
                self._store.mark_started(group, replica.peer)
        self.mark_dirty(replicas)

    def unplace_all(self, actor: ActorHandle) -> None:
        """Forget which replicas an actor hosts, so that they are placed again."""
        for group in list(actor.groups):
            self._unplace(group)

    def on_replica_opened(self, actor: ActorHandle, group: str) -> None:
        if group in actor.groups:
            self._placements[group].opened = True
            self._publish(group, actor.address.mailbox)

    def on_replica_closed(self, actor: ActorHandle, group: str) -> None:
        if group in actor.groups and self._placements[group].closing:
            self._unplace(group)
            self._pool.release_if_idle(actor)

    def reconcile(self) -> int:
        """Start whatever can be started now. Returns how many more actors could be used."""
        if self._tombstones_changed:
            self._tombstones_changed = False
            self._apply_tombstones()
        unchecked, self._dirty = self._dirty, {}
        homeless = {group: self._desired[group] for group in unchecked if self._check(group)}
        if homeless:
            self._creating.update(homeless)
            self._scope.spawn(self._create_directories(homeless))
        return sum(self._place_waiting(kind) for kind in _KINDS if self._awaiting_actor[kind])

    def _check(self, group: str) -> bool:
        """Send a placed replica any new assignment. Returns True if a replica must be started."""
        assignment, placed = self._catalog.assignment(group), self._placements.get(group)
        if assignment is None or group not in self._desired:
            return False
        if placed is None:
            return (
                group not in self._creating and group not in self._awaiting_actor[assignment.kind]
            )
        if placed.peer == self._desired[group] and placed.assignment != assignment:
            placed.assignment = assignment
            control.send(
                self._transport, control.UpdateAssignment(assignment), placed.actor.address
            )
        return False

    async def _create_directories(self, peers: dict[str, int]) -> None:
        """Create replicas' directories off the loop, then queue the replicas for an actor."""
        paths = [self._spec.replica_directory(*each) for each in peers.items()]
        try:
            await self._in_thread(_make_directories, paths)
        except OSError as error:
            _log.error("cannot make a directory for a replica: %s", error)
            await asyncio.sleep(OPEN_RETRY_S)
            self.mark_dirty(peers)
        else:
            for group, peer in peers.items():
                assignment = self._catalog.assignment(group)
                if assignment is not None and self._desired.get(group) == peer:
                    self._awaiting_actor[assignment.kind][group] = monotonic()
                else:
                    self.mark_dirty([group])
        self._creating.difference_update(peers)
        self._transport.schedule_flush()

    def _place_waiting(self, kind: RaftGroupKind) -> int:
        """Give waiting replicas of one kind to actors. Returns how many more could be used."""
        pool, waiting = self._pool, self._awaiting_actor[kind]
        loads = Counter({each: len(each.groups) for each in pool.of_kind(kind)})
        share = ceil((loads.total() + len(waiting)) / pool.budget(kind))
        for group, since_s in list(waiting.items()):
            assignment, peer = self._catalog.assignment(group), self._desired.get(group)
            if assignment is None or peer is None or group in self._placements:
                del waiting[group]
                continue
            fresh = not self._store.has_started(group, peer)
            actor = pool.assign_spare(kind) or pool.least_loaded(kind)
            if actor is None:
                break
            # After a restart, replicas would all end up in whichever actor came first.
            crowded = len(actor.groups) >= share and pool.vacancies(kind)
            if crowded and not fresh and monotonic() - since_s < SPREAD_WAIT_S:
                continue
            del waiting[group]
            self._place(group, actor, peer, assignment)
            order = control.OpenReplica(assignment, peer, fresh, actor.usage_row or 0)
            control.send(self._transport, order, actor.address)
        return min(len(waiting), pool.vacancies(kind))

    def _place(
        self, group: str, actor: ActorHandle, peer: int, assignment: Assignment | None
    ) -> None:
        self._placements[group] = _Placement(actor, peer, assignment)
        actor.groups[group] = None

    def _unplace(self, group: str) -> None:
        del self._placements.pop(group).actor.groups[group]
        self._publish(group, None)
        self.mark_dirty([group])

    def _apply_tombstones(self) -> None:
        """Close each running replica that has a tombstone, and delete each that is closed."""
        orders = self._catalog.tombstones(self._node)
        self._tombstones = {
            order: self._tombstones[order] for order in orders if order in self._tombstones
        }
        free = []
        for order in orders:
            placed = self._placements.get(order.raft_group)
            if placed is not None and placed.peer == order.peer:  # perhaps adopted since it began
                if not placed.closing:
                    placed.closing = True
                    control.send(
                        self._transport,
                        control.CloseReplica(order.raft_group),
                        placed.actor.address,
                    )
            elif order not in self._tombstones:
                self._tombstones[order] = False
                free.append(order)
                for waiting in self._awaiting_actor.values():
                    if waiting.pop(order.raft_group, None):
                        self._dirty[order.raft_group] = None
        if free:
            self._scope.spawn(self._delete(free))

    async def _delete(self, orders: list[Tombstone]) -> None:
        paths = [self._spec.replica_directory(order.raft_group, order.peer) for order in orders]
        while True:
            try:
                await self._in_thread(_remove_directories, paths)
                break
            except DirectoryLocked:
                await asyncio.sleep(LOCK_RETRY_S)
            except OSError as error:
                _log.error("cannot delete a replica: %s", error)
                await asyncio.sleep(OPEN_RETRY_S)
        self._tombstones.update(dict.fromkeys(orders, True))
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
