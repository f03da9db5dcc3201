"""A node actor's pool of other actors: which there are, and when to start and stop them.

The actors of each kind stay within the node's budget, and a kind that keeps crashing is restarted
with a backoff. Only the pool changes an `ActorHandle`.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from jetray.actors import control, limits
from jetray.actors.node.context import NodeContext
from jetray.actors.node.discovery import Discovery
from jetray.actors.replica.state_machines import BATCH_USAGE_FILE, map_batch_usage
from jetray.actors.spec import ActorSpec, Launcher
from jetray.cgroups import usable_cores
from jetray.link.directory import ActorKind, ActorRecord, Endpoint
from jetray.meta.wire import UnhealthyReplica
from jetray.replica.assignment import RaftGroupKind
from jetray.wire.envelope import Address

_log = logging.getLogger(__name__)

SHARED_KINDS: tuple[RaftGroupKind, ...] = ("stream", "consumer")  # a node may have many of each


@dataclass(eq=False)
class ActorHandle:
    """What a node actor knows of one of its other actors."""

    address: Address
    record: ActorRecord
    usage_row: int | None = None  # in the node's table of open batches, once it hosts replicas
    groups: dict[str, RaftGroupKind] = field(default_factory=dict)  # the Raft groups placed in it
    load: Counter[RaftGroupKind] = field(default_factory=Counter)  # how many there are of each kind
    health: dict[str, UnhealthyReplica] = field(default_factory=dict)
    since_s: float = field(default_factory=monotonic)  # when it took its present kind
    linked: bool = True  # if not, its link has broken and it may be dead
    stopping: bool = False

    @property
    def kind(self) -> ActorKind:
        return self.record.kind


class ActorPool:
    """Keeps spare actors started, gives them roles, and stops those that are not needed."""

    def __init__(self, context: NodeContext, launcher: Launcher, discovery: Discovery) -> None:
        self.actors: dict[str, ActorHandle] = {}  # by id
        self.last_registered_s = -inf  # when the last actor that this pool launched registered
        self._context = context
        self._spec = context.spec
        self._config = context.spec.config.actors
        own_cores = usable_cores() // self._spec.nodes_on_machine
        self._spare_budget = self._config.budget("spare", own_cores)
        self._launcher = launcher
        self._discovery = discovery
        self._changed = asyncio.Event()  # set when an actor registers or is reaped
        self._launched_s: dict[str, float] = {}  # the actors that have yet to register
        self._spares_were_ready = False
        self._short_since_s: float | None = None  # since when there have been too few spares
        self._crashes: Counter[ActorKind] = Counter()
        self._backoff_until_s: dict[ActorKind, float] = {}

    def of_kind(self, kind: ActorKind) -> list[ActorHandle]:
        """Return the actors of one kind that are not stopping."""
        return [each for each in self.actors.values() if each.kind == kind and not each.stopping]

    def budget(self, kind: ActorKind) -> int:
        return self._spare_budget if kind == "spare" else self._config.budget(kind)

    def vacancies(self, kind: ActorKind) -> int:
        """Return how many more actors of a kind the budget allows."""
        return max(0, self.budget(kind) - len(self.of_kind(kind)))

    @property
    def spares_ready(self) -> bool:
        return not self.vacancies("spare")

    @property
    def at_capacity(self) -> bool:
        """Whether the stream or the consumer actors hold as many replicas as they should."""
        streams = self._config.streams_per_actor * self.budget("stream")
        consumers = self._config.consumers_per_actor * self.budget("consumer")
        return self.load("stream") >= streams or self.load("consumer") >= consumers

    def load(self, kind: RaftGroupKind) -> int:
        """Return how many replicas of one kind the actors host in all."""
        return sum(actor.load[kind] for actor in self.actors.values() if not actor.stopping)

    def unhealthy_replicas(self) -> dict[str, UnhealthyReplica]:
        return {name: each for actor in self.actors.values() for name, each in actor.health.items()}

    def register(self, address: Address, message: control.Register) -> ActorHandle:
        """Record an actor that has linked to the node actor, for the first time or again."""
        if self._launched_s.pop(address.mailbox, None) is not None:
            self.last_registered_s = monotonic()
        actor = self.actors.setdefault(address.mailbox, ActorHandle(address, message.record))
        actor.record, actor.usage_row, actor.linked = message.record, message.usage_row, True
        self._discovery.set_actor(address.mailbox, actor.record)
        self._changed.set()
        return actor

    def on_health_report(self, actor: ActorHandle, report: control.HealthReport) -> None:
        actor.health = report.groups

    def on_link_down(self, address: Address) -> ActorHandle | None:
        """Mark an actor of this pool as unlinked, and return it unless it was so already."""
        actor = self.actors.get(address.mailbox)
        if actor is None or not actor.linked:
            return None
        actor.linked = False
        return actor

    async def wait_for_survivors(self) -> None:
        """Wait for the actors that outlived the last node actor to register what they host."""

        async def wait_for(socket: Path) -> None:
            if await self._is_alive(socket):
                await self._wait_until(lambda: socket.stem in self.actors)

        sockets = set(Path(self._spec.run_dir).glob("*.sock")) - {self._spec.node_socket}
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.REGISTER_WAIT_S):
                await asyncio.gather(*map(wait_for, sockets))
        if not self.actors:
            Path(self._spec.run_dir, BATCH_USAGE_FILE).unlink(missing_ok=True)

    async def has_died(self, actor: ActorHandle) -> bool:
        """Probe an unlinked actor until it registers again, or is found to need reaping."""
        while not actor.linked:
            if not await self._is_alive(self._spec.actor_socket(actor.record.id)):
                return self.actors.get(actor.record.id) is actor
            await asyncio.sleep(limits.LOCK_RETRY_S)
        return False

    def reap(self, actor: ActorHandle) -> None:
        """Forget a dead actor and free what it held.

        Repeated early deaths start a backoff, for its own kind and for those of its replicas.
        """
        del self.actors[actor.record.id]
        self._discovery.set_actor(actor.record.id, None)
        self._changed.set()
        self._spec.actor_socket(actor.record.id).unlink(missing_ok=True)
        if actor.usage_row is not None:
            map_batch_usage(self._spec, actor.usage_row)  # which zeroes the row
        if actor.stopping:
            return
        _log.warning("the %s actor with pid %d has died", actor.kind, actor.record.pid)
        now_s = monotonic()
        died_early = now_s - actor.since_s < limits.CRASH_LOOP_UPTIME_S
        kinds: set[ActorKind] = {actor.kind, *actor.groups.values()}
        for kind in kinds:
            self._crashes[kind] = self._crashes[kind] + 1 if died_early else 0
            if (excess := self._crashes[kind] - limits.CRASH_LOOP_COUNT) >= 0:
                pause_s = min(0.25 * 2 ** min(excess, 8), limits.CRASH_BACKOFF_MAX_S)
                self._backoff_until_s[kind] = now_s + pause_s

    def can_assign_spare(self, kind: ActorKind) -> bool:
        """Whether there is a spare, and the budget allows another actor of this kind.

        Gateways come first, since replicas can share an actor and no client is served without one.
        """
        kept = 0 if kind == "gateway" or self._in_backoff("gateway") else self.vacancies("gateway")
        has_spare = sum(each.linked for each in self.of_kind("spare")) > kept
        return has_spare and self.vacancies(kind) > 0 and not self._in_backoff(kind)

    def assign_spare(self, kind: ActorKind) -> ActorHandle | None:
        """Turn a spare into an actor of this kind, if that can be done."""
        if not self.can_assign_spare(kind):
            return None
        spare = next(each for each in self.of_kind("spare") if each.linked)
        self.update_record(spare, kind=kind)
        spare.since_s = monotonic()
        return spare

    def least_loaded(self, kind: RaftGroupKind, among: Iterable[ActorKind]) -> ActorHandle | None:
        """Return the actor with the fewest replicas, of the first kind in `among` that has any.

        Returns None while replicas of `kind` are in a crash loop, so that a bad one does not take
        the others down.
        """
        if self._in_backoff(kind):
            return None
        for actor_kind in among:
            if linked := [each for each in self.of_kind(actor_kind) if each.linked]:
                return min(linked, key=lambda each: len(each.groups))
        return None

    def add_replica(self, actor: ActorHandle, group: str, kind: RaftGroupKind) -> None:
        actor.groups[group] = kind
        actor.load[kind] += 1
        if actor.usage_row is None:
            taken = {each.usage_row for each in self.actors.values()}
            actor.usage_row = next(row for row in range(len(taken)) if row not in taken)

    def remove_replica(self, actor: ActorHandle, group: str) -> None:
        actor.load[actor.groups.pop(group)] -= 1

    def release_if_idle(self, actor: ActorHandle) -> None:
        """Make an actor a spare again if its last replica has gone."""
        if not actor.groups and actor.kind not in ("gateway", "spare"):
            actor.usage_row, actor.since_s = None, monotonic()
            self.update_record(actor, kind="spare")

    def update_record(self, actor: ActorHandle, **changes: str) -> None:
        actor.record = replace(actor.record, **changes)
        self._discovery.set_actor(actor.record.id, actor.record)

    def scale(self, needed: int) -> None:
        """Start `needed` actors for waiting work, or else bring the spares to their budget.

        Spares come second because starting a process is costly. A node whose budget is none still
        starts one while its replicas could spread to it.
        """
        now_s = monotonic()
        for actor, launched_s in list(self._launched_s.items()):
            if now_s - launched_s > limits.LAUNCH_TIMEOUT_S:
                _log.warning("an actor has not started in %d s", limits.LAUNCH_TIMEOUT_S)
                del self._launched_s[actor]
        spares = self.of_kind("spare")
        wanted = needed or self.budget("spare") or int(any(map(self._lacks_actor, SHARED_KINDS)))
        lacking = wanted - len(spares) - len(self._launched_s)
        if lacking <= 0:
            self._short_since_s = None
            self._spares_were_ready |= self.spares_ready
        elif not self._in_backoff("spare") and (needed or self._may_start_spares(now_s)):
            for _ in range(lacking):
                spec = ActorSpec("A" + secrets.token_hex(5), self._context.id, self._spec)
                self._launched_s[spec.id] = now_s
                self._launcher.launch(spec)
        for spare in sorted(spares, key=lambda each: each.since_s)[wanted:]:
            if not needed and now_s - spare.since_s > self._config.spare_idle_s:
                self.stop(spare, graceful=False)

    def stop(self, actor: ActorHandle, graceful: bool) -> None:
        actor.stopping = True
        self._context.send(control.Stop(graceful), actor.address)

    async def stop_all(self, graceful: bool) -> None:
        """Stop every actor: gateways first, while the replicas can still answer their clients."""
        for kinds in [{"gateway"}, {"consumer"}, {"stream", "meta", "spare"}]:
            await self._stop_kinds(kinds, graceful)

    async def _stop_kinds(self, kinds: set[str], graceful: bool) -> None:
        actors = self.actors.values()
        for actor in actors:
            if actor.kind in kinds:
                self.stop(actor, graceful)
        lame_duck_s = self._config.lame_duck_grace_s + self._config.lame_duck_spread_s
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.STOP_TIMEOUT_S + (lame_duck_s if graceful else 0)):
                await self._wait_until(lambda: all(actor.kind not in kinds for actor in actors))

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _is_alive(self, socket: Path) -> bool:
        """Whether an actor of this node listens at a socket. A dead actor's socket is removed."""
        try:
            actor = await self._context.transport.connect(Endpoint(path=str(socket)))
        except TimeoutError:
            return True  # paused or busy, and still holding its locks
        except OSError:
            socket.unlink(missing_ok=True)
            return False
        return actor.node == self._context.id

    def _lacks_actor(self, kind: RaftGroupKind) -> bool:
        """Whether replicas of a kind share actors, though the budget allows another."""
        return self.vacancies(kind) > 0 and self.load(kind) > len(self.of_kind(kind))

    def _may_start_spares(self, now_s: float) -> bool:
        """Whether to replace used spares now, which would slow the work that they were used for."""
        if self._short_since_s is None:
            self._short_since_s = now_s
        overdue = now_s - self._short_since_s >= self._config.spare_wait_s
        return not self._spares_were_ready or overdue or self._launcher.has_idle_core()

    def _in_backoff(self, kind: ActorKind) -> bool:
        return monotonic() < self._backoff_until_s.get(kind, -inf)
