"""A node's other actors: who they are, how many more to start, and who takes the next job."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable
from math import inf
from time import monotonic

from msgspec.structs import replace

from jetray.actors import control
from jetray.actors.limits import CRASH_LOOP, CRASH_PAUSE_MAX_S, LAUNCH_S, YOUNG_S
from jetray.actors.machines import shared_tally
from jetray.actors.spec import ActorSpec, Launcher, NodeSpec
from jetray.link.directory import ActorKind, ActorRecord
from jetray.link.post import LinkPost
from jetray.meta.letters import Trouble
from jetray.protocol.letters import Address

_log = logging.getLogger(__name__)


class Member:
    def __init__(self, address: Address, record: ActorRecord, row: int | None) -> None:
        self.address = address
        self.record = record
        self.row = row
        self.groups: dict[str, None] = {}
        self.troubles: dict[str, Trouble] = {}
        self.since_s = monotonic()  # when it took its present kind
        self.attached = True  # if not, its link has broken and it may be dead
        self.leaving = False

    @property
    def kind(self) -> ActorKind:
        return self.record.kind


class Staff:
    def __init__(
        self,
        spec: NodeSpec,
        post: LinkPost,
        launcher: Launcher,
        publish: Callable[[str, ActorRecord | None], None],
    ) -> None:
        self.members: dict[str, Member] = {}
        self._spec = spec
        self._limits = spec.config.actors
        self._post = post
        self._launcher = launcher
        self._publish = publish
        self._launched_s: dict[str, float] = {}
        self._was_warm = False
        self._lacking_s: float | None = None  # since when
        self._crashes: Counter[ActorKind] = Counter()
        self._paused_until_s: dict[ActorKind, float] = {}

    def of(self, kind: ActorKind) -> list[Member]:
        return [each for each in self.members.values() if each.kind == kind and not each.leaving]

    def budget(self, kind: ActorKind) -> int:
        return self._limits.budget(kind)

    def vacancies(self, kind: ActorKind) -> int:
        return max(0, self.budget(kind) - len(self.of(kind)))

    @property
    def warm(self) -> bool:
        return not self.vacancies("spare")

    @property
    def spent(self) -> bool:
        limits = self._limits
        shares: dict[ActorKind, int] = {
            "stream": limits.streams_per_actor,
            "consumer": limits.consumers_per_actor,
        }
        return any(
            sum(len(each.groups) for each in self.of(kind)) >= share * self.budget(kind)
            for kind, share in shares.items()
        )

    def attach(self, address: Address, here: control.Here) -> Member:
        self._launched_s.pop(address.box, None)
        member = self.members.setdefault(address.box, Member(address, here.record, here.row))
        member.record, member.row, member.attached = here.record, here.row, True
        self._publish(address.box, member.record)
        return member

    def bury(self, member: Member) -> None:
        del self.members[member.address.box]
        self._publish(member.address.box, None)
        self._spec.actor_socket(member.address.box).unlink(missing_ok=True)
        if member.row is not None:
            shared_tally(self._spec, member.row)
        if member.leaving:
            return
        kind, now_s = member.kind, monotonic()
        _log.warning("the %s actor with pid %d has died", kind, member.record.pid)
        self._crashes[kind] = self._crashes[kind] + 1 if now_s - member.since_s < YOUNG_S else 0
        if (excess := self._crashes[kind] - CRASH_LOOP) >= 0:
            pause_s = min(0.25 * 2 ** min(excess, 8), CRASH_PAUSE_MAX_S)
            self._paused_until_s[kind] = now_s + pause_s

    def hire(self, kind: ActorKind) -> Member | None:
        """Give a spare this kind, if there is one and the budget allows."""
        spare = next((each for each in self.of("spare") if each.attached), None)
        if spare is None or not self.vacancies(kind) or self._paused(kind):
            return None
        if kind == "stream":
            taken = {each.row for each in self.members.values()}
            spare.row = next(row for row in range(len(taken) + 1) if row not in taken)
        self.change(spare, kind=kind)
        spare.since_s = monotonic()
        return spare

    def least_loaded(self, kind: ActorKind) -> Member | None:
        """None during a crash loop, so that a bad replica does not take the others along."""
        if self._paused(kind):
            return None
        members = (each for each in self.of(kind) if each.attached)
        return min(members, key=lambda each: len(each.groups), default=None)

    def release_if_idle(self, member: Member) -> None:
        if not member.groups and member.kind not in ("gateway", "spare"):
            member.row, member.since_s = None, monotonic()
            self.change(member, kind="spare")

    def change(self, member: Member, **changes: str) -> None:
        member.record = replace(member.record, **changes)
        self._publish(member.address.box, member.record)

    def recruit(self, needed: int) -> None:
        """Start actors for jobs that wait, or for spares once none does: starting one is costly."""
        now_s = monotonic()
        for actor in [each for each, at_s in self._launched_s.items() if now_s - at_s > LAUNCH_S]:
            _log.warning("an actor has not started in %d s", LAUNCH_S)
            del self._launched_s[actor]
        spares = self.of("spare")
        wanted = needed or self.budget("spare")
        lacking = wanted - len(spares) - len(self._launched_s)
        if lacking <= 0:
            self._lacking_s = None
            self._was_warm |= self.warm
        elif not self._paused("spare") and (needed or self._may_start_spares(now_s)):
            for _ in range(lacking):
                spec = ActorSpec("A" + secrets.token_hex(5), self._post.actor.node, self._spec)
                self._launched_s[spec.id] = now_s
                self._launcher.launch(spec)
        for spare in sorted(spares, key=lambda each: each.since_s)[wanted:]:
            if not needed and now_s - spare.since_s > self._limits.spare_idle_s:
                self.dismiss(spare, gently=False)

    def dismiss(self, member: Member, gently: bool) -> None:
        member.leaving = True
        control.tell(self._post, control.Stop(gently), member.address)

    def _may_start_spares(self, now_s: float) -> bool:
        """A spare has just been taken for new work, which its successor should not slow down."""
        if self._lacking_s is None:
            self._lacking_s = now_s
        overdue = now_s - self._lacking_s >= self._limits.spare_wait_s
        return not self._was_warm or overdue or self._launcher.has_idle_core()

    def _paused(self, kind: ActorKind) -> bool:
        return monotonic() < self._paused_until_s.get(kind, -inf)
