"""The header blocks of the status messages that consumers send.

Clients match on the descriptions, so these must stay exactly as nats-server words them.
"""

from jetray.protocol.headers import status

NO_MESSAGES = status(404, b"No Messages")
REQUESTS_PENDING = status(408, b"Requests Pending")
TOO_MANY_WAITING = status(409, b"Exceeded MaxWaiting")
PUSH_BASED = status(409, b"Consumer is push based")
DELETED = status(409, b"Consumer Deleted")
LEADERSHIP_CHANGE = status(409, b"Leadership Change")
PIN_MISMATCH = status(423, b"Nats-Pin-Id mismatch")
FLOW_CONTROL = status(100, b"FlowControl Request")
LEASE_RENEWED = status(200, b"Lease Renewed")
LEASE_ENDED = status(409, b"Lease Ended")

# These answer a nak that gives an error, and say what becomes of its message.
RETRY = status(200, b"Retry")
DEAD_LETTER = status(200, b"Dead Letter")
PARKED = status(200, b"Parked")
DROPPED = status(200, b"Dropped")

# These end a pull with `unfulfilled`.
TIMEOUT = b"408 Request Timeout"
TOO_LARGE = b"409 Message Size Exceeds MaxBytes"
BATCH_COMPLETED = b"409 Batch Completed"
WRONG_PIN = b"423 Nats-Wrong-Pin-Id"

_UNFULFILLED = b"NATS/1.0 %b\r\nNats-Pending-Messages: %d\r\nNats-Pending-Bytes: %d\r\n\r\n"


def unfulfilled(ending: bytes, messages: int, size_bytes: int) -> bytes:
    """Return a status that ends a pull, with how much of the pull was left."""
    return _UNFULFILLED % (ending, messages, size_bytes)


def bad_request(reason: str) -> bytes:
    return status(400, f"Bad Request - {reason}".encode())


def exceeded(limit: str, value: object) -> bytes:
    return status(409, f"Exceeded {limit} of {value}".encode())


def heartbeat(consumer_seq: int, stream_seq: int, stalled: bytes = b"") -> bytes:
    """Return an idle heartbeat. `stalled` is the subject of an unanswered flow control request."""
    fields = [(b"Nats-Last-Consumer", b"%d" % consumer_seq)]
    fields.append((b"Nats-Last-Stream", b"%d" % stream_seq))
    if stalled:
        fields.append((b"Nats-Consumer-Stalled", stalled))
    return status(100, b"Idle Heartbeat", fields)
