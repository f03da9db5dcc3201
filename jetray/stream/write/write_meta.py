"""Derives a write's metadata from the headers of its messages: ids, timers and source cursors.

Nothing here refuses a message. An invalid header on a copied message is ignored.
"""

from contextlib import suppress

from jetray.protocol import publish_headers as m
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig
from jetray.stream.state import ttl
from jetray.stream.state.dedupe import single_record
from jetray.stream.state.entries import WriteMeta
from jetray.stream.state.ttl import LATEST_NS, NEVER, SECOND_NS
from jetray.stream.write import schedules
from jetray.wire.sources import SourceCursor


def add_timers(
    meta: WriteMeta, config: StreamConfig, hdrs: m.NatsHeaders, seq: int, time_ns: int, wall_ns: int
) -> None:
    """Add when the message expires by its TTL, and when it is due if it is a schedule."""
    if config.allow_msg_ttl and m.TTL in hdrs:
        ttl_s = ttl.ttl_s(hdrs[m.TTL])
        if ttl_s == NEVER:
            meta.no_expiry.append(seq)
        elif ttl_s:
            meta.ttls.append((seq, min(time_ns + ttl_s * SECOND_NS, LATEST_NS)))
    if config.allow_msg_schedules and m.SCHEDULE in hdrs and m.SCHEDULE_TARGET in hdrs:
        with suppress(ApiError):
            due_ns = schedules.next_due_ns(hdrs, wall_ns, wall_ns)
            if schedules.repeats(hdrs):
                meta.repeats[seq] = due_ns
            else:
                meta.delays.append((seq, due_ns))


def add_id_and_timers(
    meta: WriteMeta, config: StreamConfig, hdrs: m.NatsHeaders, seq: int, time_ns: int, wall_ns: int
) -> None:
    """Add the id and timers of a mirrored or restored message, which keeps its sequence and time."""
    if m.MESSAGE_ID in hdrs and config.duplicate_window > max(wall_ns - time_ns, 0):
        meta.ids[hdrs[m.MESSAGE_ID]] = single_record(seq, time_ns)
    add_timers(meta, config, hdrs, seq, time_ns, wall_ns)


def add_source_cursor(meta: WriteMeta, hdrs: m.NatsHeaders) -> None:
    """Add the source cursor that a restored message's `Nats-Stream-Source` header implies."""
    fields = hdrs.get(m.STREAM_SOURCE, b"").decode(errors="replace").split(" ")
    if len(fields) >= 5 and (seq := m.parse_number(fields[1].encode())) > 0:
        meta.cursors[" ".join([fields[0], *fields[2:4]])] = SourceCursor(min(seq, 2**62), "", 0)
