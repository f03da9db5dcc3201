"""The contract between the driver and a state machine.

A machine's replicated state changes only in `apply`, and only as the entry says, so that replicas
never differ. All else that a leader keeps is dropped in `follow`. The driver never calls a machine
from within one of the machine's own calls to its port.
"""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Protocol

from msgspec import Struct

from jetray.raft.entry import Entry, EntryKind
from jetray.replica.assignment import Assignment, FailureReport, MembershipReport, PendingStep
from jetray.store.messages.live import LiveMessages
from jetray.wire.envelope import Address
from jetray.wire.gateway import LeaderClaim, ToGateway, ToMachine


class Now(Struct, frozen=True, gc=False):
    mono_s: float  # for timers; means nothing on another node
    wall_ns: int  # a machine gets its group's time, which a majority's clocks have reached
    uncertainty_ns: int = 0  # how much later it may be, while no majority's clocks agree


class ClockStep(Struct, frozen=True):
    """A jump of a group's time, after its clocks were corrected."""

    mono_s: float  # when it happened
    since_ns: int  # from about this time on, the correction was seen and not yet followed
    from_ns: int
    to_ns: int


class Snapshot(Struct, frozen=True):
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
    last_contact_ago_s: float
    lag: int


class RaftGroupView(Struct, frozen=True):
    """A group as its leader sees it."""

    raft_group: str
    leader: str  # its node's name
    leader_since_ns: int
    followers: list[PeerView]
    desired_nodes: list[str]  # the names of the assignment's nodes
    pending_step: PendingStep | None


class ReplicaContext(Protocol):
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
        """The last that this replica has seen. `StateMachine.flush` is called after each."""

    @property
    def clock_hold_s(self) -> float:
        """How long a jump of the wall clock must last to be followed."""

    @property
    def random(self) -> Random: ...

    @property
    def messages(self) -> LiveMessages: ...

    @property
    def is_leader(self) -> bool:
        """True between `lead` and `follow`."""

    @property
    def leader_node(self) -> str | None:
        """The leader's node, if one is known."""

    @property
    def applied_index(self) -> int:
        """The index of the last entry applied, or being applied."""

    @property
    def epoch(self) -> int:
        """Changes only when the group has gone on after losing committed entries."""

    @property
    def log_intact(self) -> bool:
        """False while the log lacks entries that this replica once had."""

    @property
    def disk_full(self) -> bool:
        """True while the disk has room only for entries that free space."""

    @property
    def is_removed(self) -> bool:
        """True in the last `follow`, if the replica is being deleted."""

    def propose(self, data: bytes, kind: EntryKind = EntryKind.COMMAND) -> int:
        """Append an entry and return its index. Only while leading.

        Unless `follow` is called first, it is applied at that index. Entries proposed within one
        call to the machine are consecutive.
        """

    def read_index(self, done: Callable[[], None], lost: Callable[[], None] | None = None) -> None:
        """Call `done` once all proposed so far has applied and the leadership is confirmed.

        Reads finish in order. If the leadership ends first, `lost` is called instead.
        """

    def after_erasure(self, seq: int, done: Callable[[list[str]], None]) -> None:
        """Call `done` once an erased message has left the files of every reachable replica.

        If that takes too long or the leadership ends, it gets the names of the nodes that remain.
        Only while leading. `done` may only answer.
        """

    def hold_flow_acks(self, on: bool) -> None:
        """While on, no `FlowProbe` is answered: the machine has queued traffic that came before it."""

    def send_to_machine(self, to: Address, message: Struct) -> None:
        """Send on `Channel.MACHINE`, to another machine's `receive`. It may be lost."""

    def send_to_gateway(self, gateway: Address, message: ToGateway) -> None: ...

    def send_queued(self) -> None:
        """Let what has been answered leave now, if it would wait only for this replica's work."""

    def nodes_of(self, group: str) -> Sequence[str]: ...

    def gateways(self) -> Sequence[Address]:
        """The gateways that can be reached, this node's first."""

    def watch_link(self, address: Address) -> None:
        """Have `StateMachine.on_link_changed` called when letters to or from there may have been lost."""

    def watch_gateway_links(self) -> None:
        """Like `watch`, for every gateway that there is or will be."""

    def unwatch_link(self, address: Address) -> None: ...

    def set_eager_commit(self, eager_commit: bool) -> None:
        """Have followers told of each commit at once, for readers beside them.

        Otherwise they hear with the next entry, or within a heartbeat.
        """

    def schedule_tick(self, at_s: float) -> None:
        """Have `StateMachine.tick` called by `at_s`. Only the earliest request is kept."""

    def announce_claim(self, claim: LeaderClaim) -> None:
        """Claim the group's traffic at every gateway, until `withdraw` or `follow`."""

    def withdraw_claim(self) -> None: ...

    def raft_group_view(self) -> RaftGroupView: ...

    def step_down(self, node: str | None = None) -> bool:
        """Hand the leadership over, to `node` if given. False if no such voter can take it."""

    def set_electable(self, electable: bool) -> None:
        """Say whether this replica may stand for election. It votes either way."""

    def open_child(self, assignment: Assignment) -> None:
        """Start or reassign a group of one, in memory, in this actor. It ends with this replica.

        Its id must be this group's id, a slash and a name.
        """

    def close_child(self, group: str) -> None: ...


class StateMachine(Protocol):
    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        """Load an image into a new machine. `port.messages` already matches it."""

    def snapshot(self) -> Snapshot:
        """The present state. Its index is lower than `port.applied` only while a batch is open.

        An index of 0 means that no checkpoint can be taken just now.
        """

    def apply(self, entry: Entry) -> None:
        """Every committed entry, of every kind, in order."""

    def on_assignment(self, assignment: Assignment) -> None:
        """A newer assignment than the one the machine was made with. On followers too."""

    def has_expiring_data(self) -> bool:
        """Whether a step forward of the group's time could remove or release data early."""

    def on_leader_start(self) -> None:
        """This replica leads, and has applied every entry of earlier leaders."""

    def on_leader_stop(self) -> None:
        """It leads no longer. What it proposed may or may not be applied later."""

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        """Client traffic. Followers get it too when a gateway is out of date."""

    def on_machine_message(self, sender: Address, data: bytes) -> None:
        """What another machine sent with `tell`, as MessagePack."""

    def on_report(self, sender: Address, report: MembershipReport | FailureReport) -> None:
        """Only meta is sent these."""

    def on_link_changed(self, address: Address, up: bool) -> None: ...

    def tick(self) -> None: ...

    def flush(self) -> None:
        """The end of a loop turn in which any call above, or a read, ran: propose and send."""


StateMachineFactory = Callable[[ReplicaContext, Assignment], StateMachine]
