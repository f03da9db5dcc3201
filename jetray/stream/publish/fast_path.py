"""The fast path for publishes: a span of plain messages is checked and staged by column.

A message is *plain* if it has no `Nats-*` header but a new `Nats-Msg-Id`, and its reply subject
steers nothing. `tests/stream/publish/test_fast_paths.py` holds this equal to `Admission.admit`.
"""

from jetray.protocol.api.dead_letters import REPLY_PREFIX
from jetray.protocol.publish_headers import sole_message_id
from jetray.stream.limits import DRAFT_MESSAGES
from jetray.stream.publish.fast_ingest import SUFFIX
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write
from jetray.wire.gateway import Publishes


def stage_plain_span(frame: Publishes, start: int, admission: Admission) -> tuple[int, bool]:
    """Stage the plain messages from `start` on that fit the draft, or else change nothing.

    Returns where they end, and whether they were staged. This avoids judging each one alone.
    """
    replies, headers, payloads = frame.replies, frame.headers, frame.payloads
    room_bytes, may_drop = admission.writer.room_bytes, admission.may_drop
    stop, end = start, min(len(replies), start + DRAFT_MESSAGES)
    offsets: dict[bytes, int] = {}  # of the messages that have ids
    while stop < end:
        reply, header = replies[stop], headers[stop]
        room_bytes -= len(header) + len(payloads[stop])
        if (
            room_bytes <= 0
            or reply.endswith(SUFFIX)
            or (may_drop and reply.startswith(REPLY_PREFIX))
        ):
            break
        if header:
            message_id = sole_message_id(header)
            if message_id is None:
                break
            if message_id:
                if message_id in offsets or admission.has_seen(message_id):
                    break
                offsets[message_id] = stop - start
        stop += 1
    if stop == start:
        return stop, False
    span = Write(frame.subjects[start:stop], headers[start:stop], payloads[start:stop], {})
    first_seq = admission.admit_plain(span, offsets)
    if first_seq:
        admission.writer.ack_each(replies[start:stop], first_seq)
    return stop, first_seq > 0
