"""Parses acks: what clients send to a delivery's reply subject.

The subject is `$JS.ACK.<stream>.<consumer>.<deliveries>.<stream seq>.<consumer seq>.<time>.<left>`.
It identifies one delivery, so an ack needs nothing else to be matched.

A group with state uses JetStream's longer form, which ends in a token of the server's own:
`$JS.ACK.<stream>.<consumer>.<stream>.<consumer>.<deliveries>. ... .<left>.<fence>`. Clients read
the first two names as a domain and an account, and gateways route by them.
"""

from contextlib import suppress
from typing import Final

from msgspec import Struct

from jetray.consumer.limits import REASON_BYTES
from jetray.protocol.api.api_json import Int64, decode_request
from jetray.protocol.api.consumer_api import LARGEST_SEQ
from jetray.protocol.api.dead_letters import MAX_HOPS
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import ERROR_BYTES, LeaseRenewal
from jetray.protocol.durations import parse_duration
from jetray.protocol.number_columns import ACK_DIGITS, ACK_TOKENS, ack_numbers
from jetray.wire.gateway import ACK_NEXT

ACK: Final = b"+ACK"
_POSITIVE: Final = (ACK, b"", b"+OK")
NAK: Final = b"-NAK"
PROGRESS: Final = b"+WPI"
RENEWAL: Final = b"+WPI {"
TERM: Final = b"+TERM"

COUNT_DIGITS: Final = 18  # of a number in a fenced subject
_FENCED_TOKENS: Final = 12

# Why a message has failed for good. `terminated_reason` gives the third such reason.
MAX_DELIVER: Final = b"max_deliver"
TOO_MANY_HOPS: Final = b"it has been a dead letter %d times, so there is a loop" % MAX_HOPS


class DeliveryId(Struct, gc=False):
    """Identifies one delivery of a message, as its ack subject does."""

    deliveries: int
    seq: int
    consumer_seq: int

    def advisory_fields(self) -> dict[str, int]:
        """Return the fields by which advisories show the delivery."""
        seqs = {"consumer_seq": self.consumer_seq, "stream_seq": self.seq}
        return seqs | {"deliveries": self.deliveries}


class _NakOptions(Struct):
    delay: Int64 = 0
    jetray_spare: bool = False
    jetray_error: str = ""


class Nak(Struct, gc=False):
    """What a nak asks for."""

    delay_ns: int
    uncounted: bool  # its delivery is not to be held against `max_deliver`
    error: bytes  # why the message failed, if the client says


def parse_subject(subject: bytes) -> DeliveryId | None:
    """Return the delivery that an ack subject names, or None if it is not an ack subject."""
    tokens = subject.split(b".")
    numbers = tokens[4:7]
    if len(tokens) != ACK_TOKENS or not all(n.isdigit() and len(n) <= ACK_DIGITS for n in numbers):
        return None
    return DeliveryId(*map(int, numbers))


def parse_fenced_subject(subject: bytes) -> tuple[DeliveryId | None, bytes]:
    """Return the delivery and the fence that the longer form of an ack subject names."""
    tokens = subject.split(b".")
    if len(tokens) != _FENCED_TOKENS:
        return None, b""
    for token in tokens[6:9]:
        if not token.isdigit() or len(token) > ACK_DIGITS:
            return None, b""
    return DeliveryId(int(tokens[6]), int(tokens[7]), int(tokens[8])), tokens[11]


def plain_ack_columns(
    subjects: list[bytes], payloads: list[bytes]
) -> tuple[list[int], list[int]] | None:
    """Return the stream and consumer sequences if all are plain acks, and otherwise None.

    This is the fast path: no Python runs for each ack.
    """
    count, explicit = len(subjects), payloads.count(ACK)
    plain = explicit == count or explicit + payloads.count(b"") == count
    return ack_numbers(subjects) if plain else None


def is_positive(payload: bytes) -> bool:
    """Whether a payload acknowledges its message. `+NXT` does, and is a pull request too."""
    return payload in _POSITIVE or payload.startswith(ACK_NEXT)


def term_reason(payload: bytes) -> bytes:
    return payload.removeprefix(TERM).strip()[:REASON_BYTES]


def terminated_reason(reason: bytes) -> bytes:
    """Return the `Jetray-Reason` for a `+TERM`, which may have given a reason of its own."""
    return b"terminated: %b" % reason if reason else b"terminated"


def parse_renewal(payload: bytes) -> LeaseRenewal:
    return decode_request(payload.removeprefix(PROGRESS), LeaseRenewal)


def error_text(text: str) -> bytes:
    """Return as much of an error as is kept, cut between characters."""
    return text.encode(errors="replace")[:ERROR_BYTES].decode(errors="ignore").encode()


def parse_nak(payload: bytes) -> Nak:
    """Read a nak's options. Those that cannot be read count as none, as on nats-server."""
    text, options = payload.removeprefix(NAK).strip(), _NakOptions()
    if text.startswith(b"{"):
        with suppress(ApiError):
            options = decode_request(text, _NakOptions)
    else:
        options = _NakOptions(parse_duration(text.decode(errors="replace")) or 0)
    delay_ns = min(max(options.delay, 0), LARGEST_SEQ)
    return Nak(delay_ns, options.jetray_spare, error_text(options.jetray_error))
