"""The node actor's sum of what its actors' streams use, against the node's limits."""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from heapq import nlargest
from operator import itemgetter

from jetray.actors import control
from jetray.actors.limits import BUDGET_STEPS, REPORTED_STREAMS
from jetray.actors.resources.system_memory import SystemMemory
from jetray.actors.spec import NodeSpec
from jetray.replica.resources import UNLIMITED, Full, Resources
from jetray.wire.envelope import Address


class NodeBudget:
    """Works out a node's limits, and tells each actor how much of them the others use."""

    def __init__(
        self,
        spec: NodeSpec,
        send: Callable[[control.Control, Address], None],
        linked_actors: Callable[[], Collection[Address]],
    ) -> None:
        self.limits = UNLIMITED
        self._spec = spec
        self._send = send
        self._linked_actors = linked_actors
        self._system = SystemMemory()
        self._reports: dict[Address, control.UsageReport] = {}
        self._read_limits()
        self._announced = self.limits, self.used

    @property
    def used(self) -> Resources:
        return sum((report.used for report in self._reports.values()), Resources())

    @property
    def full(self) -> Full:
        """Which kinds of stream any of the node's actors has no room for."""
        found = [report.full for report in self._reports.values()]
        return Full(any(each.memory for each in found), any(each.storage for each in found))

    @property
    def stream_bytes(self) -> dict[str, int]:
        """What the node's largest streams use, by Raft group."""
        sizes = [each for report in self._reports.values() for each in report.stream_bytes.items()]
        return dict(nlargest(REPORTED_STREAMS, sizes, key=itemgetter(1)))

    def tell(self, actor: Address) -> None:
        """Send an actor the limits, and what the other actors use."""
        own = self._reports[actor].used if actor in self._reports else Resources()
        self._send(control.Budget(self.limits, self.used - own), actor)

    def on_report(self, actor: Address, report: control.UsageReport) -> None:
        """Record an actor's usage. A large change is passed on now, and others at the next tick."""
        self._reports[actor] = report
        change, limits = self.used - self._announced[1], self.limits
        if any(abs(change.of(kind)) * BUDGET_STEPS > limits.of(kind) for kind in (True, False)):
            self._announce()

    def tick(self) -> None:
        """Forget the actors that have gone, and follow any change of the disk or the cgroup."""
        linked = self._linked_actors()
        self._reports = {actor: each for actor, each in self._reports.items() if actor in linked}
        self._read_limits()
        if (self.limits, self.used) != self._announced:
            self._announce()

    def _announce(self) -> None:
        self._announced = self.limits, self.used
        for actor in self._linked_actors():
            self.tell(actor)

    def _read_limits(self) -> None:
        settings, nodes = self._spec.config.resources, self._spec.nodes_on_machine
        with suppress(OSError):  # a failed disk leaves the limits as they were
            self.limits = Resources(
                settings.memory_bytes(self._system.read().total_bytes, nodes),
                settings.storage_bytes(shutil.disk_usage(self._spec.data_dir).total, nodes),
            )
