"""The answer to `STREAM.INFO`.

The answer is bounded: it lists at most `SUBJECT_DETAILS` subjects and `DELETED_DETAILS` deleted
sequences. Subjects are scanned one slice per loop turn.
"""

from itertools import islice
from typing import Any

from jetray.protocol.api.api_json import NO_TIME, decode_request, format_time
from jetray.protocol.api.stream_api import InfoRequest, config_json
from jetray.replica.cluster_info import cluster_info
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Sliced, Wait
from jetray.stream.limits import DELETED_DETAILS, SUBJECT_DETAILS
from jetray.stream.state.contents import StreamContents
from jetray.stream.state.subjects.filters import SubjectFilter
from jetray.stream.state.subjects.seq_lists import count_of


def stream_info(stream: StreamContext, body: bytes) -> Sliced[dict[str, Any]]:
    """Return the fields of the response, apart from those about sources and mirrors."""
    request, replica, contents = decode_request(body, InfoRequest), stream.replica, stream.contents
    consumer_count = len(stream.registry.consumers)
    offset, counts, total = max(request.offset, 0), dict[str, int](), 0
    if request.subjects_filter:
        counts, total = yield from _subject_counts(contents, request.subjects_filter, offset)
    while contents.index.sweep():  # the subjects can be counted only then
        yield Wait.NEXT_TURN
    state = _state(contents, request.deleted_details) | {"consumer_count": consumer_count}
    if counts:
        state["subjects"] = counts
    return {
        "total": total,
        "offset": offset if total else 0,
        "limit": SUBJECT_DETAILS if total else 0,
        "config": config_json(contents.config),
        "created": format_time(contents.spec.created_ns),
        "state": state,
        "cluster": cluster_info(replica.raft_group_view()),
        "ts": format_time(replica.now.wall_ns),
    }


def _state(contents: StreamContents, list_deleted: bool) -> dict[str, Any]:
    first_seq, last_seq, count = contents.first_seq, contents.last_seq, contents.count
    state: dict[str, Any] = {
        "messages": count,
        "bytes": contents.size_bytes,
        "first_seq": first_seq if last_seq or contents.skipped or contents.config.first_seq else 0,
        "first_ts": format_time(contents.messages.time_of(first_seq)) if count else NO_TIME,
        "last_seq": last_seq,
        "last_ts": format_time(contents.last_time_ns) if contents.last_time_ns else NO_TIME,
    }
    if count:
        state["num_subjects"] = len(contents.table)
    if deleted := last_seq - first_seq + 1 - count:
        state["num_deleted"] = deleted
        if list_deleted:
            stop = min(last_seq + 1, first_seq + count + DELETED_DETAILS)
            gaps = contents.live.flip(first_seq, stop)
            state["deleted"] = list(islice(gaps, min(deleted, DELETED_DETAILS)))
    return state


def _subject_counts(
    contents: StreamContents, text: str, offset: int
) -> Sliced[tuple[dict[str, int], int]]:
    counts: dict[str, int] = {}
    total = 0
    for found, more in contents.table.scan(SubjectFilter(text.encode()), contents.slice_size):
        page = found[max(offset - total, 0) : max(offset + SUBJECT_DETAILS - total, 0)]
        for subject, seqs in page:
            counts[subject.decode(errors="replace")] = count_of(seqs)
        total += len(found)
        if more:
            yield Wait.NEXT_TURN
    return counts, total
