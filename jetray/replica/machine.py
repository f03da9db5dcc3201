"""The contract between the driver and a state machine.

A machine's replicated state changes only in `apply`, and only as the entry says, so that replicas
never differ. All else that a leader keeps is dropped in `follow`. The driver never calls a machine
from within one of the machine's own calls to its port.
"""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Protocol

from msgspec import Struct

from jetray.protocol.letters import Address
from jetray.protocol.traffic import Route, ToGateway, ToMachine
from jetray.raft.entry import Entry, Kind
from jetray.replica.assignment import Assignment, Broken, Report, Step
from jetray.store.messages import Messages


class Now(Struct, frozen=True, gc=False):
    mono_s: float  # for timers; means nothing on another node
    wall_ns: int  # a machine gets its group's time, which a majority's clocks have reached
    doubt_ns: int = 0  # how much later it may be, while no majority's clocks agree


class ClockStep(Struct, frozen=True):
    """A jump of a group's time, after its clocks were corrected."""

    mono_s: float  # when it happened
    since_ns: int  # from about this time on, the correction was seen and not yet followed
    from_ns: int
    to_ns: int


class Image(Struct, frozen=True):
    """A machine's state after the entry at `index`.

    `parts` are named, immutable blobs that many checkpoints share: each is written only once. They
    are given as functions, which the store calls, at once, for the names that it lacks.
    """

    index: int
    state: bytes
    parts: Mapping[str, Callable[[], bytes]] = {}


class PeerView(Struct, frozen=True):
    node: str
    name: str
    voter: bool
    current: bool
    offline: bool
    silent_s: float
    lag: int


class GroupView(Struct, frozen=True):
    """A group as its leader sees it."""

    group: str
    leader: str  # its node's name
    leader_since_ns: int
    others: list[PeerView]
    wanted: list[str]  # the names of the assignment's nodes
    step: Step | None


class Port(Protocol):
    """What the driver does for its machine."""

    @property
    def address(self) -> Address: ...

    @property
    def now(self) -> Now: ...

    @property
    def time_known(self) -> bool:
        """Whether `now` is the group's time yet, and not just this actor's. True while leading."""

    @property
    def clock_step(self) -> ClockStep | None:
        """The last that this replica has seen. `Machine.flush` is called after each."""

    @property
    def clock_hold_s(self) -> float:
        """How long a jump of the wall clock must last to be followed."""

    @property
    def random(self) -> Random: ...

    @property
    def messages(self) -> Messages: ...

    @property
    def leading(self) -> bool:
        """True between `lead` and `follow`."""

    @property
    def leader(self) -> str | None:
        """The leader's node, if one is known."""

    @property
    def applied(self) -> int:
        """The index of the last entry applied, or being applied."""

    @property
    def epoch(self) -> int:
        """Changes only when the group has gone on after losing committed entries."""

    @property
    def whole(self) -> bool:
        """False while the log lacks entries that this replica once had."""

    @property
    def full(self) -> bool:
        """True while the disk has room only for entries that free space."""

    @property
    def removed(self) -> bool:
        """True in the last `follow`, if the replica is being deleted."""

    def propose(self, data: bytes, kind: Kind = Kind.COMMAND) -> int:
        """Append an entry and return its index. Only while leading.

        Unless `follow` is called first, it is applied at that index. Entries proposed within one
        call to the machine are consecutive.
        """

    def read(self, done: Callable[[], None], lost: Callable[[], None] | None = None) -> None:
        """Call `done` once all proposed so far has applied and the leadership is confirmed.

        Reads finish in order. If the leadership ends first, `lost` is called instead.
        """

    def await_erasure(self, seq: int, done: Callable[[list[str]], None]) -> None:
        """Call `done` once an erased message has left the files of every reachable replica.

        If that takes too long or the leadership ends, it gets the names of the nodes that remain.
        Only while leading. `done` may only answer.
        """

    def hold_receipts(self, on: bool) -> None:
        """While on, no `Probe` is answered: the machine has queued traffic that came before it."""

    def tell(self, to: Address, message: Struct) -> None:
        """Send on `Channel.MACHINE`, to another machine's `receive`. It may be lost."""

    def answer(self, gateway: Address, message: ToGateway) -> None: ...

    def push(self) -> None:
        """Let what has been answered leave now, if it would wait only for this replica's work."""

    def nodes_of(self, group: str) -> Sequence[str]: ...

    def gateways(self) -> Sequence[Address]:
        """The gateways that can be reached, this node's first."""

    def watch(self, address: Address) -> None:
        """Have `Machine.link_changed` called when letters to or from there may have been lost."""

    def watch_gateways(self) -> None:
        """Like `watch`, for every gateway that there is or will be."""

    def unwatch(self, address: Address) -> None: ...

    def set_prompt(self, prompt: bool) -> None:
        """Have followers told of each commit at once, for readers beside them.

        Otherwise they hear with the next entry, or within a heartbeat.
        """

    def wake(self, at_s: float) -> None:
        """Have `Machine.tick` called by `at_s`. Only the earliest request is kept."""

    def announce(self, route: Route) -> None:
        """Claim the group's traffic at every gateway, until `withdraw` or `follow`."""

    def withdraw(self) -> None: ...

    def view(self) -> GroupView: ...

    def step_down(self, node: str | None = None) -> bool:
        """Hand the leadership over, to `node` if given. False if no such voter can take it."""

    def set_eligible(self, eligible: bool) -> None:
        """Say whether this replica may stand for election. It votes either way."""

    def spawn(self, assignment: Assignment) -> None:
        """Start or reassign a group of one, in memory, in this actor. It ends with this replica.

        Its id must be this group's id, a slash and a name.
        """

    def despawn(self, group: str) -> None: ...


class Machine(Protocol):
    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        """Load an image into a new machine. `port.messages` already matches it."""

    def image(self) -> Image:
        """The present state. Its index is lower than `port.applied` only while a batch is open.

        An index of 0 means that no checkpoint can be taken just now.
        """

    def apply(self, entry: Entry) -> None:
        """Every committed entry, of every kind, in order."""

    def assign(self, assignment: Assignment) -> None:
        """A newer assignment than the one the machine was made with. On followers too."""

    def expires(self) -> bool:
        """Whether a step forward of the group's time could remove or release data early."""

    def lead(self) -> None:
        """This replica leads, and has applied every entry of earlier leaders."""

    def follow(self) -> None:
        """It leads no longer. What it proposed may or may not be applied later."""

    def serve(self, gateway: Address, message: ToMachine) -> None:
        """Client traffic. Followers get it too when a gateway is out of date."""

    def receive(self, sender: Address, data: bytes) -> None:
        """What another machine sent with `tell`, as MessagePack."""

    def report(self, sender: Address, report: Report | Broken) -> None:
        """Only meta is sent these."""

    def link_changed(self, address: Address, up: bool) -> None: ...

    def tick(self) -> None: ...

    def flush(self) -> None:
        """The end of a loop turn in which any call above, or a read, ran: propose and send."""


MachineFactory = Callable[[Port, Assignment], Machine]
