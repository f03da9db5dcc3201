"""The fast path for publishes: a whole frame is checked and staged by column.

It takes only frames that `Admission` would accept entirely, with the same result, and leaves any
other frame untouched. `tests/stream/publish/test_fast_paths.py` holds the two equal.
"""

import re

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api.dead_letters import REPLY_PREFIX
from jetray.protocol.api.stream_api import StreamConfig
from jetray.stream.limits import BATCH_ID_BYTES
from jetray.stream.publish.atomic import AtomicBatches, batch_fields
from jetray.stream.publish.fast_ingest import SUFFIX
from jetray.stream.write.admission import Admission
from jetray.wire.gateway import Publishes

# The header block of a batch's first message: the part that all its blocks share, and the batch id.
_FIRST = re.compile(
    rb"(NATS/1\.0\r\n%b: ([!-~]{1,%d})\r\n%b: )1\r\n\r\n"
    % (hdr.BATCH_ID, BATCH_ID_BYTES, hdr.BATCH_SEQ)
)
_NUMERALS = [b"%d" % number for number in range(1, 1001)]


def try_stage(
    frame: Publishes, config: StreamConfig, admission: Admission, atomic: AtomicBatches
) -> bool:
    """Stage a frame of plain messages, or one whole atomic batch, or else change nothing.

    This avoids parsing each message's headers. A batch that comes whole is never open, so it does
    not count towards the limits on open batches' bytes, or on their number per node.
    """
    if config.allow_atomic and (first := _FIRST.fullmatch(frame.headers[0])):
        batch_id, count = first[2], len(frame.headers)
        whole = _is_whole_batch(frame, first[1], batch_id) and atomic.may_begin(batch_id, count)
        if first_seq := whole and admission.admit_plain(frame, []):
            fields = batch_fields(batch_id, count)
            admission.writer.ack(frame.replies[-1], first_seq + count - 1, fields)
        return bool(first_seq)
    ids, replies = hdr.only_message_ids(frame.headers), b" ".join(frame.replies)
    if ids is None or SUFFIX in replies or (admission.may_drop and REPLY_PREFIX in replies):
        return False
    if first_seq := admission.admit_plain(frame, ids):
        admission.writer.ack_each(frame.replies, first_seq)
    return bool(first_seq)


def _is_whole_batch(frame: Publishes, stem: bytes, batch_id: bytes) -> bool:
    """Whether the frame is exactly one atomic batch, and has no other `Nats-*` headers."""
    headers, count = frame.headers, len(frame.headers)
    ending = {hdr.BATCH_ID: batch_id, hdr.BATCH_SEQ: b"%d" % count, hdr.BATCH_COMMIT: b"1"}
    # No header that passes has a zero byte, so the two sides must also be cut alike.
    expected = (b"\r\n\r\n\0" + stem).join(_NUMERALS[: count - 1])
    return (
        b"\0".join(headers[:-1]) == b"%b%b\r\n\r\n" % (stem, expected)
        and count <= len(_NUMERALS)
        and hdr.parse_nats_headers(headers[-1]) == ending
        and headers[-1].startswith(b"NATS/1.0\r\n")
        and not any(frame.replies[:-1])
        and not frame.replies[-1].endswith(SUFFIX)
    )
