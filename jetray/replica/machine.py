"""The contract between the driver and a state machine: `ReplicaContext` and `StateMachine`.

A machine's replicated state changes only in `apply`, and only as the entry says, so that replicas
never differ. All else that a leader keeps is dropped in `on_leader_stop`. The driver never calls a
machine from within one of the machine's own calls to its `ReplicaContext`, except to have a held
draft proposed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Protocol

from msgspec import Struct

from jetray.raft.entry import Entry, EntryKind
from jetray.replica.assignment import Assignment, PendingStep, Report
from jetray.store.messages.live import LiveMessages
from jetray.wire.envelope import Address
from jetray.wire.gateway import LeaderClaim, ToGateway, ToMachine

Callback = Callable[[], None]


class Now:
    """One reading of the monotonic clock and the wall clock. It is never changed."""

    def __init__(self, mono_s: float, wall_ns: int, uncertainty_ns: int = 0) -> None:
        self.mono_s = mono_s  # for timers; means nothing on another node
        self.wall_ns = wall_ns  # a machine gets its group's time, which a majority has reached
        self.uncertainty_ns = uncertainty_ns  # how much later it may be, while no majority agrees


class ClockStep(Struct, frozen=True):
    """A jump of a Raft group's time, after its clocks were corrected."""

    mono_s: float  # when it happened
    since_ns: int  # from about this time on, the correction was seen and not yet followed
    from_ns: int
    to_ns: int


class Snapshot(Struct, frozen=True):
    """A state machine's state after the entry at `index`.

    `parts` are named, immutable blobs that many checkpoints share: each is written only once. They
    are given as functions, which the store calls, at once, for the names that it lacks.
    """

    index: int
    state: bytes
    parts: Mapping[str, Callable[[], bytes]] = {}


class PeerView(Struct, frozen=True):
    """One follower or learner, as its leader sees it."""

    node: str
    name: str
    voter: bool
    current: bool
    offline: bool
    last_contact_ago_s: float
    lag: int


class RaftGroupView(Struct, frozen=True):
    """A Raft group as its leader sees it, for the `cluster` part of API responses."""

    raft_group: str
    leader: str  # its node's name
    leader_since_ns: int
    followers: list[PeerView]
    desired_nodes: list[str]  # the names of the assignment's nodes
    pending_step: PendingStep | None


class ReplicaContext(Protocol):
    """What a replica does for its state machine, which holds this in a variable `replica`."""

    # The machine reads these, and never writes them.
    address: Address
    random: Random
    messages: LiveMessages  # those in this replica's store
    clock_hold_s: float  # how long a jump of the wall clock must last to be followed
    applied_index: int  # of the last entry applied, or being applied
    is_leader: bool  # true between `on_leader_start` and `on_leader_stop`
    is_removed: bool  # true in the last `on_leader_stop`, if the replica is being deleted

    @property
    def now(self) -> Now: ...

    @property
    def time_known(self) -> bool:
        """Whether `now` is the Raft group's time yet, not just this actor's. True on a leader."""

    @property
    def clock_step(self) -> ClockStep | None:
        """The last jump of the group's time. `StateMachine.flush` is called after each."""

    @property
    def is_stepping_down(self) -> bool:
        """True while a leader lets its traffic drain, before it transfers the leadership."""

    @property
    def is_current(self) -> bool:
        """Whether this replica leads, or follows a leader and has caught up with it."""

    @property
    def leader_node(self) -> str | None:
        """The leader's node, if one is known."""

    @property
    def epoch(self) -> int:
        """A number that changes only when the group continues after losing committed entries."""

    @property
    def log_intact(self) -> bool:
        """False while the log lacks entries that this replica once had."""

    @property
    def disk_full(self) -> bool:
        """True while this disk, or one that a commit needs, has room only to free space."""

    @property
    def refuses_messages(self) -> bool:
        """True while the disk is full, or the node of any live replica is at its limit."""

    def propose(self, data: bytes, kind: EntryKind = EntryKind.COMMAND) -> int:
        """Append an entry and return its index. Only on a leader.

        Unless `on_leader_stop` is called first, the entry is applied at that index. Entries
        proposed within one call to the machine are consecutive.
        """

    def hold_draft(self, propose: Callback | None) -> None:
        """Have `propose` called once, when the machine's open draft must become an entry.

        That is at the end of a loop turn in which fewer than `ENTRIES_IN_FLIGHT` entries await
        their commit, and before any other proposal, read, flow probe or leadership transfer. If the
        leadership ends first, or None takes its place, it is not called.
        """

    def defer_flush(self) -> None:
        """Let the `flush` for the message in hand wait until an entry in flight has committed.

        Only on a leader, and only for work that would wait for that commit anyway.
        """

    def release_draft(self) -> None:
        """Have the held draft, if there is one, proposed now."""

    def read_index(self, done: Callback, lost: Callback | None = None) -> None:
        """Call `done` when a linearizable read may be served: Raft's ReadIndex.

        That is once every entry proposed so far has applied, and a quorum has confirmed the
        leadership. Reads finish in order. If the leadership ends first, `lost` is called instead.
        """

    def after_commit(self, done: Callback, lost: Callback | None = None) -> None:
        """Call `done` once every entry proposed so far has committed and applied.

        For a caller that waits for its own writes. It shares the queue, the order and the `lost` of
        `read_index`, so it too waits for a quorum to confirm the leadership.
        """

    def after_erasure(self, seq: int, done: Callable[[list[str]], None]) -> None:
        """Call `done` once an erased message has left the files of every reachable replica.

        If that takes too long or the leadership ends, `done` gets the names of the nodes that
        remain. Only on a leader. `done` may only send a response.
        """

    def checkpoint_when_idle(self) -> None:
        """Have a checkpoint taken once writes pause, unless one is due sooner."""

    def hold_flow_acks(self, on: bool) -> None:
        """Delay or resume `FlowAck`s. A machine delays them while it has traffic queued."""

    def send_to_machine(self, to: Address, message: Struct) -> None:
        """Send a struct to another state machine's `on_machine_message`. It may be lost."""

    def send_to_gateway(self, gateway: Address, message: ToGateway) -> None: ...

    def send_queued(self) -> None:
        """Send what is queued now, if it would wait only for this replica's work."""

    def nodes_of(self, group: str) -> Sequence[str]:
        """Return the nodes that are known to hold a replica of a Raft group."""

    def gateways(self) -> Sequence[Address]:
        """Return the gateways that can be reached, this node's first."""

    def watch_link(self, address: Address) -> None:
        """Have `on_link_changed` called when envelopes to or from there may have been lost."""

    def watch_gateway_links(self) -> None:
        """Like `watch_link`, for every gateway that there is or will be."""

    def unwatch_link(self, address: Address) -> None: ...

    def set_eager_commit(self, eager_commit: bool) -> None:
        """Have this replica sent each entry and each commit at once, since it has readers.

        Otherwise a follower may get entries late, and learns of a commit with the next entry or
        within Raft's retry interval.
        """

    def announce_commit(self) -> None:
        """Have every follower sent the entries and the commit index now, if this replica leads."""

    def schedule_tick(self, at_s: float) -> None:
        """Have `StateMachine.tick` called by `at_s`. Only the earliest request is kept."""

    def announce_claim(self, claim: LeaderClaim) -> None:
        """Claim the group's traffic at every gateway, until withdrawn or the leadership ends."""

    def withdraw_claim(self) -> None: ...

    def raft_group_view(self) -> RaftGroupView: ...

    def step_down(self, node: str | None = None) -> bool:
        """Transfer the leadership, to `node` if given. False if no such voter can take it."""

    def set_electable(self, electable: bool) -> None:
        """Allow or forbid this replica to campaign. It votes either way."""

    def open_child(self, assignment: Assignment) -> None:
        """Start or reassign an in-memory Raft group of one, in this actor.

        Its id must be this group's id, a slash and a name. It ends with this replica.
        """

    def child_machine(self, group: str) -> "StateMachine | None":
        """Return the state machine of a child group, if that is running."""

    def close_child(self, group: str) -> None: ...

    def discard(self, part: object) -> None:
        """Have a part of the machine freed soon, once nothing but its own parts refers to it."""


class StateMachine(Protocol):
    """What a stream, a consumer and meta each implement to be replicated."""

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> Iterator[None] | None:
        """Load a snapshot into a new machine. `replica.messages` already matches it.

        A machine that may have much to load returns steps, which count their work in
        `replica.messages.work`. Until the last is taken it gets no entry, message, tick or flush.
        """

    def snapshot(self) -> Snapshot:
        """Return the present state, at `applied_index` unless an atomic batch is open.

        An index of 0 means that no checkpoint can be taken just now.
        """

    def apply(self, entry: Entry) -> None:
        """Apply a committed entry. Every entry comes here, of every kind, in order."""

    def on_assignment(self, assignment: Assignment) -> None:
        """Handle a newer assignment than the one the machine was made with. On followers too."""

    def has_expiring_data(self) -> bool:
        """Whether a step forward of the group's time could remove or release data early."""

    def has_sessions(self) -> bool:
        """Whether clients depend on something that only this replica's memory has."""

    def on_leader_start(self) -> None:
        """Begin to lead. Every entry of earlier leaders has been applied."""

    def on_leader_stop(self) -> None:
        """Stop leading. Entries already proposed may or may not be applied later."""

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        """Handle client traffic. Followers get it too, when a gateway is out of date."""

    def on_machine_message(self, sender: Address, data: bytes) -> None:
        """Handle what another machine sent with `send_to_machine`, as MessagePack."""

    def on_report(self, sender: Address, report: Report) -> None:
        """Handle a replica's report. Only meta is sent these."""

    def on_link_changed(self, address: Address, up: bool) -> None:
        """Handle a change in the link to an address that was given to `watch_link`."""

    def tick(self) -> None:
        """Run the timers that are due. See `ReplicaContext.schedule_tick`."""

    def flush(self) -> None:
        """Propose and send, at the end of a loop turn in which any call above or a read ran."""


StateMachineFactory = Callable[[ReplicaContext, Assignment], StateMachine]
