"""Derives a write's metadata from its messages' headers: ids, timers, rollups and source cursors.

Only `StreamWriter` calls the functions that fill in a `WriteMeta`. Nothing here refuses a message:
an invalid header on a sourced, mirrored or restored message is ignored.
"""

from contextlib import suppress
from itertools import compress

from msgspec.structs import replace

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.publish_headers import NatsHeaders
from jetray.store.format.run import RunHead
from jetray.stream.state.dedupe import single_record
from jetray.stream.state.entries import WriteMeta
from jetray.stream.state.state import StreamState
from jetray.stream.state.subjects.filters import SubjectFilter
from jetray.stream.state.ttl import LATEST_NS, NEVER, SECOND_NS, ttl_s
from jetray.stream.write import schedules
from jetray.wire.batch import StoredBatch
from jetray.wire.sources import SourceCursor


def needs_parsing(config: StreamConfig, joined_headers: bytes) -> bool:
    """Whether any header of copied messages may mean something to this stream."""
    return bool(
        config.allow_msg_counter
        or (config.allow_rollup_hdrs and hdr.ROLLUP in joined_headers)
        or (config.allow_msg_ttl and hdr.TTL in joined_headers)
        or (config.duplicate_window and hdr.MESSAGE_ID in joined_headers)
    )


def copied_rollups(config: StreamConfig, subject: bytes, hdrs: NatsHeaders) -> dict[bytes, int]:
    """Return what a copied message replaces, at offset 0: its subject, `b""` for all, or nothing.

    A stream that does not allow rollups stores the message, and removes nothing.
    """
    kind = hdrs.get(hdr.ROLLUP, b"").lower()
    if kind not in (b"sub", b"all") or not config.allow_rollup_hdrs:
        return {}
    return {subject if kind == b"sub" else b"": 0}


def add_timers(
    meta: WriteMeta, config: StreamConfig, hdrs: NatsHeaders, seq: int, time_ns: int, wall_ns: int
) -> None:
    """Add when the message expires by its TTL, and when it is due if it is a schedule."""
    if config.allow_msg_ttl and hdr.TTL in hdrs:
        seconds = ttl_s(hdrs[hdr.TTL])
        if seconds == NEVER:
            meta.no_expiry.append(seq)
        elif seconds:
            meta.ttls.append((seq, min(time_ns + seconds * SECOND_NS, LATEST_NS)))
    if config.allow_msg_schedules and hdr.SCHEDULE in hdrs and hdr.SCHEDULE_TARGET in hdrs:
        with suppress(ApiError):
            due_ns = schedules.next_due_ns(hdrs, wall_ns, wall_ns)
            if schedules.repeats(hdrs):
                meta.repeats[seq] = due_ns
            else:
                meta.delays.append((seq, due_ns))


def add_mirrored(meta: WriteMeta, state: StreamState, batch: StoredBatch, wall_ns: int) -> None:
    """Add the ids, timers, rollups and schedules of mirrored messages."""
    config, joined = state.contents.config, b"".join(batch.headers)
    if needs_parsing(config, joined):
        rows = zip(batch.seqs, batch.times, batch.subjects, batch.headers, strict=True)
        for seq, time_ns, subject, header in rows:
            hdrs = _add_id_and_timers(meta, config, header, seq, time_ns, wall_ns)
            for text in copied_rollups(config, subject, hdrs):
                literal = SubjectFilter(text).literal
                (meta.rollups if literal else meta.wildcard_rollups).append((seq, text))
    if hdr.SCHEDULE in joined and _is_exact_mirror(config):  # it begins `Nats-Scheduler` too
        _add_mirrored_schedules(meta, state, batch, wall_ns)


def restored(config: StreamConfig, head: RunHead, headers: list[bytes], wall_ns: int) -> WriteMeta:
    """Return the metadata that the stream would have logged when these messages came."""
    meta = WriteMeta(last_id=hdr.message_id(headers[-1]))
    for seq, time_ns, header in compress(zip(head.seqs, head.times, headers, strict=True), headers):
        hdrs = _add_id_and_timers(meta, config, header, seq, time_ns, wall_ns)
        fields = hdrs.get(hdr.STREAM_SOURCE, b"").decode(errors="replace").split(" ")
        if len(fields) >= 5 and (origin_seq := hdr.parse_number(fields[1].encode())) > 0:
            key = " ".join([fields[0], *fields[2:4]])
            meta.cursors[key] = SourceCursor(min(origin_seq, 2**62), "", 0)
    return meta


def _add_id_and_timers(
    meta: WriteMeta, config: StreamConfig, header: bytes, seq: int, time_ns: int, wall_ns: int
) -> NatsHeaders:
    """Add the id and timers of a message that keeps its own time, and return its parsed headers."""
    hdrs = hdr.parse_nats_headers(header)
    if hdr.MESSAGE_ID in hdrs and config.duplicate_window > max(wall_ns - time_ns, 0):
        meta.ids[hdrs[hdr.MESSAGE_ID]] = single_record(seq, time_ns)
    add_timers(meta, config, hdrs, seq, time_ns, wall_ns)
    return hdrs


def _add_mirrored_schedules(
    meta: WriteMeta, state: StreamState, batch: StoredBatch, wall_ns: int
) -> None:
    """Track the origin's schedules, so that they go on if the mirror is promoted.

    A mirror fires none itself. It records when each is due, and learns from the messages that they
    publish which have advanced or ended.
    """
    scheduling = replace(state.contents.config, allow_msg_schedules=True, allow_msg_ttl=False)
    begun: dict[bytes, int] = {}
    for seq, subject, header in zip(batch.seqs, batch.subjects, batch.headers, strict=True):
        hdrs = hdr.parse_nats_headers(header)
        if hdr.STREAM_SOURCE in hdrs:
            continue  # it belongs to a stream that the origin sources
        if hdr.SCHEDULE in hdrs:
            add_timers(meta, scheduling, hdrs, seq, 0, wall_ns)  # only a TTL needs the time
            begun[subject] = seq
        scheduler, when = hdrs.get(hdr.SCHEDULER), hdrs.get(hdr.SCHEDULE_NEXT)
        if scheduler and when == schedules.PURGE:
            meta.rollups.append((seq, scheduler))
        elif scheduler and when:
            schedule = begun.get(scheduler) or state.contents.table.last(scheduler)
            if schedule in meta.repeats or schedule in state.repeats.seqs:
                with suppress(ApiError):
                    due_ns = parse_time(when.decode(errors="replace"))
                    meta.repeats[schedule] = max(0, min(due_ns, LATEST_NS))


def _is_exact_mirror(config: StreamConfig) -> bool:
    """Whether the mirror gets every message under its own subject, and may remove a schedule."""
    assert config.mirror is not None
    changed = config.mirror.filters or config.mirror.subject_transforms or config.subject_transform
    return config.allow_rollup_hdrs and not changed
