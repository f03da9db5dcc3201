"""Parses acks: what clients send to a delivery's reply subject.

The subject is `$JS.ACK.<stream>.<consumer>.<deliveries>.<stream seq>.<consumer seq>.<time>.<left>`.
It identifies one delivery, so an ack needs nothing else to be matched.
"""

from msgspec import Struct
from pyroaring import BitMap64

from jetray.consumer.limits import REASON_BYTES
from jetray.protocol.api.api_json import Int64, decode_request
from jetray.protocol.api.consumer_api import LARGEST_SEQ
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import LeaseRenewal
from jetray.protocol.durations import parse_duration
from jetray.protocol.number_columns import ACK_DIGITS, ACK_TOKENS, ack_numbers

ACK = b"+ACK"
PLAIN_ACKS = (ACK, b"", b"+OK")
NAK = b"-NAK"
PROGRESS = b"+WPI"
RENEWAL = b"+WPI {"
TERM = b"+TERM"


class DeliveryId(Struct, gc=False):
    """Identifies one delivery of a message, as its ack subject does."""

    deliveries: int
    seq: int
    consumer_seq: int

    def advisory_fields(self) -> dict[str, int]:
        """Return the fields by which advisories show the delivery."""
        return {
            "consumer_seq": self.consumer_seq,
            "stream_seq": self.seq,
            "deliveries": self.deliveries,
        }


class _NakOptions(Struct):
    delay: Int64 = 0
    jetray_spare: bool = False


def parse_subject(subject: bytes) -> DeliveryId | None:
    """Return the delivery that an ack subject names, or None if it is not an ack subject."""
    tokens = subject.split(b".")
    numbers = tokens[4:7]
    if len(tokens) != ACK_TOKENS or not all(n.isdigit() and len(n) <= ACK_DIGITS for n in numbers):
        return None
    return DeliveryId(*map(int, numbers))


def plain_ack_seqs(subjects: list[bytes], payloads: list[bytes]) -> BitMap64 | None:
    """Return the stream sequences if all are plain acks. No Python runs for each ack."""
    columns = plain_ack_columns(subjects, payloads)
    return None if columns is None else BitMap64(columns[0])


def plain_ack_columns(
    subjects: list[bytes], payloads: list[bytes]
) -> tuple[list[int], list[int]] | None:
    """Return the stream and consumer sequences if all are plain acks, and otherwise None.

    This is the fast path: no Python runs for each ack.
    """
    count, acks = len(subjects), payloads.count(ACK)
    plain = acks == count or acks + payloads.count(b"") == count
    return ack_numbers(subjects) if plain else None


def term_reason(payload: bytes) -> bytes:
    return payload.removeprefix(TERM).strip()[:REASON_BYTES]


def parse_renewal(payload: bytes) -> LeaseRenewal:
    return decode_request(payload.removeprefix(PROGRESS), LeaseRenewal)


def is_uncounted_nak(payload: bytes) -> bool:
    """Whether a nak asks that its delivery not count towards a group's `max_deliver`."""
    try:
        return decode_request(payload.removeprefix(NAK), _NakOptions).jetray_spare
    except ApiError:
        return False


def nak_delay_ns(payload: bytes) -> int:
    """Return a nak's delay. One that cannot be read counts as none, as on nats-server."""
    text = payload.removeprefix(NAK).strip()
    if not text.startswith(b"{"):
        delay_ns = parse_duration(text.decode(errors="replace")) or 0
    else:
        try:
            delay_ns = decode_request(text, _NakOptions).delay
        except ApiError:
            delay_ns = 0
    return min(max(delay_ns, 0), LARGEST_SEQ)
