"""The gateway's fixed bounds, and its configurable limits.

Where nats-server has the same limit, the name and the default are nats-server's.
"""

from typing import Annotated, Final

from msgspec import Meta, Struct

TICK_S: Final = 0.25  # between checks of the deadlines that need not be exact

# The most work of each kind in one loop turn, so that no client delays the others for long.
TURN_DELIVERIES: Final = 16_384  # copies of messages for plain subscribers, or equal work
TURN_SUBSCRIPTIONS: Final = 1_000  # ended, or advertised to another gateway
TURN_INBOXES = 256  # opened or closed around one batch of publishes
TURN_CONNECTIONS: Final = 250  # sent a new INFO, or checked against a new config
TURN_CHECKS: Final = 512  # messages checked against a user's permissions, or mapped

# What other work costs, in copies of a message for a plain subscriber.
RUN_COST: Final = 8  # matching one run of subjects
QUEUE_COST: Final = 8  # a message for a queue group
CHECK_COST: Final = 8  # a message that is checked against permissions, or mapped
PULL_COST: Final = 16
OPERATION_COST: Final = 32  # anything that a client sends, as a batch of publishes or a SUB
GET_COST: Final = 64
CALL_COST: Final = 512  # an API call, or a CONNECT
READ_BYTES_PER_COST: Final = 16

MANY_NEW_INBOXES: Final = 128  # a client with this many has only its lasting inboxes advertised
INBOX_ADVERTISE_DELAY_S = 3.0  # how long those, and a pull's, must last; it may take twice as long
CACHED_SUBJECTS: Final = 8_192  # matches cached per account
LISTEN_BACKLOG: Final = 4_096
SPARE_DESCRIPTORS: Final = 256  # kept from clients, for links; at most a quarter of `ulimit -n`
REFUSAL_LOG_S: Final = 60.0  # between the records that clients are refused for want of descriptors
WRITE_BYTES: Final = 64 << 10  # gathered for one client; past it, they are written at once
LINGER_S: Final = 2.0  # for a closing connection's last bytes to be read

STALL_BYTES_PER_S = 4 << 20  # the lowest rate to which a subscriber slows its publishers
STALL_POLL_S: Final = 0.005  # between checks of whether that subscriber has caught up

PASSWORD_CHECKS: Final = 32  # bcrypt checks under way; past it, a login is refused
OPEN_RESPONSES: Final = 65_536  # replies that one connection may owe; the oldest expire

API_CALLS_PER_CONNECTION: Final = 1_024  # under way; past it, the connection is not read
API_CALLS_PER_S: Final = 1_000  # of one connection, except those that carry messages
API_BURST: Final = 4_096  # calls that it may make at once before that rate applies
SHORTEST_WAIT_S: Final = 0.001  # uvloop treats a shorter wait as none
REQUEST_TIMEOUT_S: Final = 10.0  # for a replica's answer to an API request

SPARE_INBOXES = 1_024  # listed for a consumer before it is asked which are still in use
HOLD_MAX_S = 30.0  # for a moving leader's successor, while its traffic is held
REPROBE_TICKS: Final = 4  # between probes of a leader whose window is full

HELLO_TICKS: Final = 4  # between attempts to reach another gateway
PEER_STALL_TICKS: Final = 8  # publishers wait this long for another gateway, which is then cut off
PEER_CLAIM_WAIT_S: Final = 1.0  # for another gateway to learn of a leader's claim that this one has

# What a message adds to a window beside its bytes, since the cost of small ones is their number.
MESSAGE_WEIGHT_BYTES: Final = 128
PROBES_PER_WINDOW: Final = 4


class Limits(Struct, frozen=True, kw_only=True):
    """The limits under `gateway` in the configuration file."""

    max_payload: int = 1 << 20
    """The largest message that a client may publish, in bytes, headers included."""
    max_control_line: int = 4_096
    """The longest protocol line that a client may send, in bytes."""
    max_connections: int = 65_536
    """The most clients that one gateway accepts."""
    max_subscriptions: int = 1_000_000
    """The most subscriptions that one connection may have."""
    max_subscription_tokens: int = 64
    """The most tokens that a subscription's subject may have."""
    max_pending: int = 64 << 20
    """The most bytes that may wait for one client to read them. Past it, the client is disconnected
    as a slow consumer.
    """
    max_jetstream_pending: int = 256 << 20
    """How many bytes of JetStream's replies and deliveries may wait for one client on top of
    `max_pending`. Nothing slows those, and the reply to a single request can be larger than that.
    """
    max_total_pending: int = 1 << 30
    """The most bytes that may wait for all of a gateway's clients together. Past it, the clients
    that are furthest behind are disconnected.
    """
    write_deadline_s: float = 10.0
    """How long a client with bytes waiting may read nothing before it is disconnected as a slow
    consumer.
    """
    max_stall_s: Annotated[float, Meta(ge=0)] = 2.0
    """The longest that publishers are paused for a subscriber that reads nothing. With 0,
    publishers never wait for subscribers.
    """
    ping_interval_s: float = 120.0
    """How often the gateway sends a PING to a client that has been silent."""
    ping_max: int = 2
    """How many PINGs may go unanswered before the connection is closed as stale."""
    auth_timeout_s: float = 2.0
    """How long a new client has to log in."""
    pong_wait_s: float = 0.5
    """The longest that a client's PING waits for the other gateways to learn of its subscriptions.
    """
    envelope_bytes: Annotated[int, Meta(ge=1, le=8 << 20)] = 1 << 20
    """How many bytes of messages a gateway gathers for one leader, or one other gateway, before it
    sends them without waiting for the end of the event loop's turn.
    """
    window_bytes: int = 8 << 20
    """The most bytes that may be on their way to one leader, or one other gateway, before their
    publishers are paused.
    """
