"""What the replicas in one actor share."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from random import Random

from msgspec import Struct, msgpack

from jetray.protocol.histogram import Histogram
from jetray.protocol.letters import META_GROUP, Address, Channel, Letter, Post
from jetray.replica.assignment import Assignment, Broken, GroupKind, Report
from jetray.replica.claims import Claims
from jetray.replica.limits import Limits
from jetray.replica.machine import MachineFactory, Now
from jetray.replica.pulses import Pulses
from jetray.replica.steady_clock import SteadyClock
from jetray.replica.watches import Watches

_encode = msgpack.Encoder().encode


@dataclass
class Site:
    node: str
    post: Post
    machines: Mapping[GroupKind, MachineFactory]
    random: Random
    limits: Limits
    clock: SteadyClock
    now: Now  # by that clock
    pulses: Pulses
    claims: Claims
    watches: Watches
    spawn: Callable[[Assignment], None]
    despawn: Callable[[str], None]
    title_of: Callable[[Assignment], str]  # a group's name in logs
    syncs: Histogram = field(default_factory=Histogram)
    commits: Histogram = field(default_factory=Histogram)  # from proposal to application, sampled
    due: dict[str, None] = field(default_factory=dict)  # groups to flush, in order
    unlocated: dict[str, None] = field(default_factory=dict)  # groups that miss a peer's actor
    deferred: deque[Callable[[], None]] = field(default_factory=deque)  # run before each flush

    def send(
        self, sender: Address, to: Address, channel: Channel, message: Struct, urgent: bool = False
    ) -> None:
        self.post.send(Letter(to, sender, channel, _encode(message)), urgent)

    def push(self) -> None:
        """Send now, unless other replicas are about to add to the same frames."""
        if not self.due:
            self.post.push()

    def report(self, sender: Address, report: Report | Broken) -> None:
        for node in self.post.nodes_of(META_GROUP):
            self.send(sender, Address(node, META_GROUP), Channel.REPORT, report)
