"""A node actor's pool of other actors: which there are, and when to start and stop them.

The actors of each kind stay within the node's budget, and a kind that keeps crashing is restarted
with a backoff. Only the pool changes an `ActorHandle`.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable
from math import inf
from time import monotonic

from msgspec.structs import replace

from jetray.actors import control
from jetray.actors.limits import (
    CRASH_BACKOFF_MAX_S,
    CRASH_LOOP_COUNT,
    CRASH_LOOP_UPTIME_S,
    LAUNCH_TIMEOUT_S,
)
from jetray.actors.replica.state_machines import map_batch_usage
from jetray.actors.spec import ActorSpec, Launcher, NodeSpec
from jetray.link.directory import ActorKind, ActorRecord
from jetray.link.transport import LinkTransport
from jetray.meta.wire import UnhealthyReplica
from jetray.wire.envelope import Address

_log = logging.getLogger(__name__)


class ActorHandle:
    """What a node actor knows of one of its other actors."""

    def __init__(self, address: Address, record: ActorRecord, row: int | None) -> None:
        self.address = address
        self.record = record
        self.usage_row = row
        self.groups: dict[str, None] = {}
        self.health: dict[str, UnhealthyReplica] = {}
        self.since_s = monotonic()  # when it took its present kind
        self.linked = True  # if not, its link has broken and it may be dead
        self.stopping = False

    @property
    def kind(self) -> ActorKind:
        return self.record.kind


class ActorPool:
    """Keeps spare actors started, gives them roles, and stops those that are not needed."""

    def __init__(
        self,
        spec: NodeSpec,
        transport: LinkTransport,
        launcher: Launcher,
        publish: Callable[[str, ActorRecord | None], None],
    ) -> None:
        self.actors: dict[str, ActorHandle] = {}
        self._spec = spec
        self._limits = spec.config.actors
        self._transport = transport
        self._launcher = launcher
        self._publish = publish
        self._launched_s: dict[str, float] = {}
        self._spares_were_ready = False
        self._short_since_s: float | None = None  # since when
        self._crashes: Counter[ActorKind] = Counter()
        self._backoff_until_s: dict[ActorKind, float] = {}

    def of_kind(self, kind: ActorKind) -> list[ActorHandle]:
        """Return the actors of one kind that are not stopping."""
        return [each for each in self.actors.values() if each.kind == kind and not each.stopping]

    def budget(self, kind: ActorKind) -> int:
        return self._limits.budget(kind)

    def vacancies(self, kind: ActorKind) -> int:
        """Return how many more actors of a kind the budget allows."""
        return max(0, self.budget(kind) - len(self.of_kind(kind)))

    @property
    def spares_ready(self) -> bool:
        return not self.vacancies("spare")

    @property
    def at_capacity(self) -> bool:
        """Whether the stream or the consumer actors hold as many replicas as they should."""
        limits = self._limits
        shares: dict[ActorKind, int] = {
            "stream": limits.streams_per_actor,
            "consumer": limits.consumers_per_actor,
        }
        return any(
            sum(len(each.groups) for each in self.of_kind(kind)) >= share * self.budget(kind)
            for kind, share in shares.items()
        )

    def register(self, address: Address, here: control.Register) -> ActorHandle:
        """Record an actor that has linked to the node actor, for the first time or again."""
        self._launched_s.pop(address.mailbox, None)
        actor = self.actors.setdefault(
            address.mailbox, ActorHandle(address, here.record, here.usage_row)
        )
        actor.record, actor.usage_row, actor.linked = here.record, here.usage_row, True
        self._publish(address.mailbox, actor.record)
        return actor

    def reap(self, actor: ActorHandle) -> None:
        """Forget a dead actor and free what it held. Repeated early deaths start a backoff."""
        del self.actors[actor.address.mailbox]
        self._publish(actor.address.mailbox, None)
        self._spec.actor_socket(actor.address.mailbox).unlink(missing_ok=True)
        if actor.usage_row is not None:
            map_batch_usage(self._spec, actor.usage_row)
        if actor.stopping:
            return
        kind, now_s = actor.kind, monotonic()
        _log.warning("the %s actor with pid %d has died", kind, actor.record.pid)
        self._crashes[kind] = (
            self._crashes[kind] + 1 if now_s - actor.since_s < CRASH_LOOP_UPTIME_S else 0
        )
        if (excess := self._crashes[kind] - CRASH_LOOP_COUNT) >= 0:
            pause_s = min(0.25 * 2 ** min(excess, 8), CRASH_BACKOFF_MAX_S)
            self._backoff_until_s[kind] = now_s + pause_s

    def assign_spare(self, kind: ActorKind) -> ActorHandle | None:
        """Turn a spare into an actor of this kind, if there is a spare and the budget allows."""
        spare = next((each for each in self.of_kind("spare") if each.linked), None)
        if spare is None or not self.vacancies(kind) or self._in_backoff(kind):
            return None
        if kind == "stream":
            taken = {each.usage_row for each in self.actors.values()}
            spare.usage_row = next(row for row in range(len(taken) + 1) if row not in taken)
        self.update_record(spare, kind=kind)
        spare.since_s = monotonic()
        return spare

    def least_loaded(self, kind: ActorKind) -> ActorHandle | None:
        """Return the actor of this kind that hosts the fewest replicas.

        Returns None during a crash loop, so that a bad replica does not take the others down.
        """
        if self._in_backoff(kind):
            return None
        members = (each for each in self.of_kind(kind) if each.linked)
        return min(members, key=lambda each: len(each.groups), default=None)

    def release_if_idle(self, actor: ActorHandle) -> None:
        """Make an actor a spare again if its last replica has gone."""
        if not actor.groups and actor.kind not in ("gateway", "spare"):
            actor.usage_row, actor.since_s = None, monotonic()
            self.update_record(actor, kind="spare")

    def update_record(self, actor: ActorHandle, **changes: str) -> None:
        actor.record = replace(actor.record, **changes)
        self._publish(actor.address.mailbox, actor.record)

    def scale(self, needed: int) -> None:
        """Start `needed` actors for waiting work, or else bring the spares to their budget.

        Spares come second because starting a process is costly.
        """
        now_s = monotonic()
        for actor in [
            each for each, at_s in self._launched_s.items() if now_s - at_s > LAUNCH_TIMEOUT_S
        ]:
            _log.warning("an actor has not started in %d s", LAUNCH_TIMEOUT_S)
            del self._launched_s[actor]
        spares = self.of_kind("spare")
        wanted = needed or self.budget("spare")
        lacking = wanted - len(spares) - len(self._launched_s)
        if lacking <= 0:
            self._short_since_s = None
            self._spares_were_ready |= self.spares_ready
        elif not self._in_backoff("spare") and (needed or self._may_start_spares(now_s)):
            for _ in range(lacking):
                spec = ActorSpec("A" + secrets.token_hex(5), self._transport.actor.node, self._spec)
                self._launched_s[spec.id] = now_s
                self._launcher.launch(spec)
        for spare in sorted(spares, key=lambda each: each.since_s)[wanted:]:
            if not needed and now_s - spare.since_s > self._limits.spare_idle_s:
                self.stop(spare, graceful=False)

    def stop(self, actor: ActorHandle, graceful: bool) -> None:
        actor.stopping = True
        control.send(self._transport, control.Stop(graceful), actor.address)

    def _may_start_spares(self, now_s: float) -> bool:
        """Whether to replace used spares now. Starting one would slow the work that took the last."""
        if self._short_since_s is None:
            self._short_since_s = now_s
        overdue = now_s - self._short_since_s >= self._limits.spare_wait_s
        return not self._spares_were_ready or overdue or self._launcher.has_idle_core()

    def _in_backoff(self, kind: ActorKind) -> bool:
        return monotonic() < self._backoff_until_s.get(kind, -inf)
