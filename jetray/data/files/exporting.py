"""Writes a range of a stream's messages to a file."""

from collections.abc import Callable
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa

from jetray.backup.edit.editing import Edit
from jetray.data.columns import compute
from jetray.data.connection import Connection, retrying
from jetray.data.errors import StreamError
from jetray.data.files.formats import format_of
from jetray.data.files.output_file import output_file
from jetray.data.ranges import resolve_range
from jetray.data.reader import read_messages
from jetray.data.stream_info import stream_info

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_END_NS = 9 * 10**18  # in the year 2255, shortly before a timestamp overflows


async def export_stream(
    connection: Connection,
    stream: str,
    path: Path,
    wanted: Edit,
    *,
    overwrite: bool = False,
    allow_empty: bool = False,
    progress: Callable[[float], None] = lambda fraction: None,
) -> int:
    """Write the selected messages that the stream holds now, and return how many there were."""
    writer = format_of(path).writer
    first_ns, last_ns = (min(max(ns, 0), _END_NS) for ns in (wanted.first_ns, wanted.last_ns))
    selected = await resolve_range(
        connection,
        stream,
        [each.decode() for each in wanted.subjects],
        start_sequence=wanted.first_seq,
        end_sequence=wanted.last_seq,
        # These are rounded outwards to microseconds, and each message's time is checked below.
        start_time=_time(first_ns) if first_ns else None,
        end_time=_time(last_ns + 1000) if last_ns < _END_NS else None,
    )
    count = 0
    with output_file(path, overwrite) as file, writer(file) as write:
        async with aclosing(read_messages(connection, selected)) as pages:
            async for page in pages:
                done = page["sequence"][-1].as_py() + 1 - selected.first
                times = page["time"].cast(pa.int64())
                is_late_enough = compute.greater_equal(times, first_ns)
                page = page.filter(compute.and_(is_late_enough, compute.less_equal(times, last_ns)))
                if len(page):
                    write(page)
                count += len(page)
                progress(done / (selected.last + 1 - selected.first))
        if not count and not allow_empty:
            info = await retrying(stream, lambda: stream_info(connection, stream))
            if info.state.messages:
                raise StreamError(
                    f"selected no message of {stream}, which has {info.state.messages:,}:"
                    " to write the file all the same, pass --allow-empty"
                )
    return count


def _time(ns: int) -> datetime:
    return _EPOCH + timedelta(microseconds=ns // 1000)
