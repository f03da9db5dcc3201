"""The bounds and timing of links."""

from typing import Final

from msgspec import Struct, field

VERSION = 3  # of the handshake, the framing and every struct between actors
GREETING_BYTES: Final = 4096  # the largest frame from a peer that has not proved the secret
FRAME_BYTES: Final = 128 << 20
FRAME_TARGET_BYTES: Final = 4 << 20  # a frame is closed at this size, even within a loop turn
ENVELOPE_BYTES: Final = FRAME_BYTES - 2 * FRAME_TARGET_BYTES
ENVELOPE_OVERHEAD_BYTES: Final = 256  # counted for an envelope's addresses
CACHED_ROUTES: Final = 2048  # in each direction, about 1 MB; a full cache is emptied
MAX_HANDSHAKES = 1024  # connections that have yet to finish the handshake; the oldest makes room
REDIAL_MIN_S: Final = 0.02


class Limits(Struct, frozen=True):
    """Settings under `link`."""

    queue_bytes: int = 256 << 20
    """The most unsent data on one lane of a link between two actors. More breaks the link."""
    hold_bytes: int = 96 << 20
    """The most data that an actor keeps for recipients whose location it does not know yet."""
    hold_s: float = 1.0
    """How long an actor keeps data for a recipient whose location it does not know yet."""
    dial_s: float = 3.0
    """How long a connection between two actors may take to open and finish its handshake."""
    redial_max_s: float = 1.0
    """The longest pause between attempts to reconnect a broken link."""
    tcp_user_timeout_s: float = field(name="silence_s", default=10.0)
    """How long a link may go without a TCP acknowledgement before it counts as broken."""
