"""Fixes which messages a read covers, so that every part of it and every retry agree."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from jetray.data.connection import Connection, retrying
from jetray.data.stream_info import get_message, stream_info
from jetray.protocol.subjects import is_valid_filter

# nats-server keeps a time as 64 bits of nanoseconds, and one beyond them wraps around.
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(2262, 1, 1, tzinfo=UTC)


class StreamRange(Struct, frozen=True):
    """The messages of one stream from `first` to `last` that pass any of the filters."""

    stream: str
    created: str
    first: int
    last: int  # below `first` if the range is empty
    filters: tuple[str, ...]  # empty for all subjects
    # Estimates from the whole stream's state. They take no account of the filters.
    message_count: int
    message_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.message_count * self.message_bytes

    @property
    def common_filter(self) -> str:
        """One filter that passes every subject that any of the filters does."""
        filters = [each.split(".") for each in self.filters or [">"]]
        columns = list(zip(*filters, strict=False))
        tokens = [each[0] if len(set(each)) == 1 else "*" for each in columns]
        if len(set(map(len, filters))) > 1 or ">" in columns[-1]:
            tokens[-1] = ">"
        return ".".join(tokens)

    def split(self, parts: int) -> list["StreamRange"]:
        """Cut the range into at most so many, in order. An empty range gives itself."""
        width = self.last + 1 - self.first
        parts = max(min(parts, width), 1)
        starts = [self.first + width * part // parts for part in range(parts + 1)]
        count = -(-self.message_count // parts)
        return [
            replace(self, first=start, last=stop - 1, message_count=count)
            for start, stop in pairwise(starts)
        ]


async def resolve_range(
    connection: Connection,
    stream: str,
    filters: Sequence[str] = (),
    *,
    start_sequence: int | None = None,
    end_sequence: int | None = None,
    start_time: datetime | None = None,
    end_time: datetime | None = None,
) -> StreamRange:
    """Return the range that the bounds select now. Each bound is inclusive, except `end_time`."""
    for each in filters:
        if not is_valid_filter(each.encode()):
            raise ValueError(f"{each!r} is not a subject filter")
    for name, sequence in ("start_sequence", start_sequence), ("end_sequence", end_sequence):
        if sequence is not None and sequence < 0:
            raise ValueError(f"{name} is {sequence}, but a sequence is never negative")
    for name, time in ("start_time", start_time), ("end_time", end_time):
        if time is not None and time.utcoffset() is None:
            raise ValueError(f"{name} has no time zone: give it one, such as tzinfo=datetime.UTC")

    async def resolve() -> StreamRange:
        info = await stream_info(connection, stream)
        state = info.state

        async def sequence_at(time: datetime) -> int:
            time = min(max(time, _EARLIEST), _LATEST)
            found = await get_message(
                connection, stream, start_time=time.isoformat(), next_by_subj=">"
            )
            return found.seq if found else state.last_seq + 1

        first, last = max(state.first_seq, start_sequence or 1), state.last_seq
        if end_sequence is not None:
            last = min(last, end_sequence)
        if start_time is not None:
            first = max(first, await sequence_at(start_time))
        if end_time is not None:
            last = min(last, await sequence_at(end_time) - 1)
        last = max(last, first - 1)
        count = state.messages * (last + 1 - first) // max(state.last_seq + 1 - state.first_seq, 1)
        size_bytes = state.bytes // max(state.messages, 1)
        unique = tuple(dict.fromkeys(filters))
        return StreamRange(stream, info.created, first, last, unique, count, size_bytes)

    return await retrying(stream, resolve)
