"""Three ways to fetch the next messages of a range, none of which consumes any.

A page is a batch of `MESSAGES`. It starts at the sequence asked for and skips no message that
passes the filters, but it may end early, be empty, or hold messages that were not asked for.
"""

import secrets
from contextlib import suppress
from itertools import combinations
from typing import Any

import pyarrow as pa
from msgspec import Struct

from jetray.data import limits
from jetray.data.columns import BINARY, Column, compute, count_from, first_false, join
from jetray.data.connection import Connection, api_frame, decode_reply
from jetray.data.errors import Interrupted, StreamError
from jetray.data.ranges import StreamRange
from jetray.data.rows import MESSAGES, TIME
from jetray.data.stream_info import GetReply, Message, get_message
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.framing import MessageBatch
from jetray.protocol.headers import VERSION
from jetray.protocol.subjects import overlap

EMPTY = pa.RecordBatch.from_pylist([], schema=MESSAGES)

_STATUS = VERSION + b" "
# What a batched direct get adds to each message's own headers, in order.
_ADDED = ("Stream", "Subject", "Sequence", "Time-Stamp", "Num-Pending", "Last-Sequence")


class Pages:
    """Fetches the pages of one range."""

    def __init__(self, connection: Connection, wanted: StreamRange) -> None:
        self._connection, self._wanted = connection, wanted

    async def fetch(self, start: int) -> pa.RecordBatch:
        raise NotImplementedError

    async def close(self) -> None:
        """Remove whatever was made on the server."""

    def _count_from(self, start: int) -> int:
        return min(limits.PAGE_MESSAGES, self._wanted.last + 1 - start)


class DirectGetPages(Pages):
    """Reads with batched direct gets, which the stream must allow."""

    async def fetch(self, start: int) -> pa.RecordBatch:
        stream = self._wanted.stream
        request = {
            "seq": start,
            "next_by_subj": self._wanted.common_filter,
            "batch": self._count_from(start),
            "max_bytes": limits.PAGE_BYTES,
        }
        received = await self._connection.exchange(
            lambda inbox: api_frame(f"DIRECT.GET.{stream}", inbox + b"0", request),
            lambda got: got.headers[-1].startswith(_STATUS),
        )
        if received.headers and received.headers[-1].startswith(_STATUS):
            del received.headers[-1], received.payloads[-1]
        if not received.headers:
            return EMPTY
        blocks = pa.array(received.headers, BINARY)
        lines = compute.split_pattern(blocks, "\r\n", max_splits=len(_ADDED) + 2, reverse=True)
        lines = lines[: first_false(compute.equal(lines.value_lengths(), len(_ADDED) + 3))]
        added = {}
        for position, name in enumerate(_ADDED, 1):
            line, prefix = compute.list_element(lines, position), f"Nats-{name}: "
            if first_false(compute.starts_with(line, prefix)) is not None:
                return EMPTY
            added[name] = compute.binary_replace_slice(line, 0, len(prefix), "")
        if not len(lines) or added["Stream"][0].as_py() != stream.encode():
            return EMPTY  # a mirror has answered, which may lack some messages
        own = compute.list_element(lines, 0)
        has_own = compute.greater(compute.binary_length(own), len(VERSION))
        sequences = added["Sequence"].cast(pa.int64())
        page = _page(
            sequences,
            added["Time-Stamp"].cast(pa.large_string()).cast(TIME),
            added["Subject"],
            compute.if_else(has_own, join(own, b"\r\n\r\n"), pa.scalar(b"", BINARY)),
            received.payloads[: len(lines)],
        )
        # Replies can be lost between servers. Each names the one before it.
        before = pa.concat_arrays([pa.array([0], pa.int64()), sequences[:-1]])
        return page[: first_false(compute.equal(added["Last-Sequence"].cast(pa.int64()), before))]


class ConsumerPages(Pages):
    """Reads with an ordered consumer. Only a stream with Limits retention may be given one."""

    def __init__(self, connection: Connection, wanted: StreamRange) -> None:
        super().__init__(connection, wanted)
        self._name = ""
        self._next = 0  # the sequence from which the consumer goes on, or 0 if that is unknown
        self._delivered = 0

    async def fetch(self, start: int) -> pa.RecordBatch:
        if start != self._next:
            await self._create(start)
        self._next, count = 0, self._count_from(start)
        action = f"CONSUMER.MSG.NEXT.{self._wanted.stream}.{self._name}"
        request = {"batch": count, "max_bytes": limits.PAGE_BYTES, "no_wait": True}
        received = await self._connection.exchange(
            lambda inbox: api_frame(action, inbox + b"0", request),
            lambda got: len(got.replies) >= count or not got.replies[-1],
        )
        # A status has no reply subject.
        replies = received.replies
        if not (replies := replies[: replies.index(b"")] if b"" in replies else replies):
            return EMPTY
        # $JS.ACK.<stream>.<consumer>.<deliveries>.<sequence>.<its own sequence>.<time>.<pending>
        tokens = compute.split_pattern(pa.array(replies, BINARY), ".", max_splits=4, reverse=True)
        sequences, delivered, times = (
            compute.list_element(tokens, position).cast(pa.int64()) for position in (1, 2, 3)
        )
        others = received.subjects, received.headers, received.payloads
        page = _page(sequences, times.cast(TIME), *(each[: len(replies)] for each in others))
        expected = count_from(self._delivered + 1, len(page))
        if (gap := first_false(compute.equal(delivered, expected))) is not None:
            return page[:gap]
        self._delivered += len(page)
        self._next = sequences[-1].as_py() + 1
        return page

    async def close(self) -> None:
        if name := self._name:
            self._name, self._next = "", 0
            with suppress(ApiError, Interrupted, StreamError):  # then it ends when it is idle
                await self._connection.request(
                    f"CONSUMER.DELETE.{self._wanted.stream}.{name}", Struct
                )

    async def _create(self, start: int) -> None:
        await self.close()
        wanted = self._wanted
        self._name, self._delivered = f"jetray-data-{secrets.token_hex(8)}", 0
        config: dict[str, Any] = {
            "name": self._name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": start,
            "ack_policy": "none",
            "max_deliver": 1,
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": int(limits.CONSUMER_IDLE_S * 1e9),
        }
        filters = [each.encode() for each in wanted.filters]
        if len(filters) > 1 and not any(overlap(*pair) for pair in combinations(filters, 2)):
            config["filter_subjects"] = wanted.filters
        elif filters:
            config["filter_subject"] = wanted.common_filter
        await self._connection.request(
            f"CONSUMER.CREATE.{wanted.stream}.{self._name}",
            Struct,
            {"stream_name": wanted.stream, "config": config},
        )


class GetPages(Pages):
    """Reads with a `STREAM.MSG.GET` for each message, which any stream answers.

    It asks for a run of sequences at once, and for the next match after them. The run grows while
    it finds messages, so a gap costs few requests.
    """

    def __init__(self, connection: Connection, wanted: StreamRange) -> None:
        super().__init__(connection, wanted)
        self._run = 0

    async def fetch(self, start: int) -> pa.RecordBatch:
        wanted, run = self._wanted, min(self._run, self._wanted.last - start)
        self._run = 0
        requests: list[dict[str, Any]] = [{"seq": start + offset} for offset in range(run)]
        requests.append({"seq": start + run, "next_by_subj": wanted.common_filter})
        action = f"STREAM.MSG.GET.{wanted.stream}"
        received = await self._connection.exchange(
            lambda inbox: b"".join(
                api_frame(action, b"%b%d" % (inbox, at), each) for at, each in enumerate(requests)
            ),
            lambda got: len(got.payloads) >= len(requests),
        )
        found = _found_in_order(received, len(requests))
        if found and found[-1].seq - start < 8 * (run + 1):
            largest_bytes = max(map(len, received.payloads))
            self._run = min(2 * run + 1, limits.GETS_IN_FLIGHT, limits.PAGE_BYTES // largest_bytes)
        return await page_of(self._connection, wanted.stream, found)


async def page_of(connection: Connection, stream: str, found: list[Message]) -> pa.RecordBatch:
    """Make a page of what `STREAM.MSG.GET` gave, unless its JSON has altered a subject."""
    for each in found:
        if "\N{REPLACEMENT CHARACTER}" in each.subject:
            same = await get_message(connection, stream, seq=each.seq, next_by_subj=each.subject)
            if same is None or same.seq != each.seq:
                raise StreamError(f"message {each.seq} cannot be read: its subject is not UTF-8")
    return _page(
        [each.seq for each in found],
        [parse_time(each.time) for each in found],
        [each.subject.encode() for each in found],
        [each.hdrs for each in found],
        [each.data for each in found],
    )


def _found_in_order(received: MessageBatch, asked: int) -> list[Message]:
    answers = {
        int(subject.rpartition(b".")[2]): payload
        for subject, payload in zip(received.subjects, received.payloads, strict=True)
    }
    found = []
    for at in range(asked):
        try:
            found.append(decode_reply(answers.get(at, b""), GetReply).message)
        except ApiError as error:
            if error.body.err_code != errors.NO_MESSAGE_FOUND.err_code:
                raise
    return found


def _page(*columns: Column) -> pa.RecordBatch:
    return pa.record_batch(list(columns), schema=MESSAGES)
