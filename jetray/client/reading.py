"""Reading the messages that pass a filter, in order, up to the last one at the start.

The stream's leader says where the read ends, and gives the first few messages one by one. A longer
read goes on in pages, from a consumer that acks nothing. Whenever that consumer gives nothing, the
leader is asked for the next message instead. So the read's position is only ever the last sequence
that it yielded, and neither a lost consumer nor a replica that lags can make it skip or stop.

Direct gets are not used: most streams do not allow them, and any replica may answer one.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress

from msgspec import Struct, json

from jetray.client.api import (
    Api,
    Interrupted,
    Msg,
    Replies,
    Tries,
    has_code,
)
from jetray.client.errors import Refused
from jetray.client.events import StoredEvent, own_headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.stream_api import StoredMessage

SINGLE_GETS = 6  # before a consumer is worth making and deleting
PAGE_MESSAGES = 4096
PAGE_BYTES = 8 << 20
CONSUMER_IDLE_S = 5  # after which the server deletes a consumer that the client could not

_PAGE_ENDS = (  # the statuses that only say that no message is ready, or that the pull is full
    b"NATS/1.0 404",
    b"NATS/1.0 408",
    b"NATS/1.0 409 Message Size Exceeds MaxBytes",
    b"NATS/1.0 409 Batch Completed",
)


class _Message(StoredMessage, kw_only=True):
    subject: str


class _Got(Struct):
    message: _Message


class _Done(Struct):
    """A reply of which only the success matters."""


async def version(api: Api, subject: str, tries: Tries) -> int:
    """Return the sequence of the last message that passes a filter, or 0."""
    last = await _get(api, {"last_by_subj": subject}, tries)
    return last.sequence if last else 0


async def next_event(api: Api, subject: str, after: int, tries: Tries) -> StoredEvent | None:
    """Return the first message after a sequence that passes a filter."""
    return await _get(api, {"seq": after + 1, "next_by_subj": subject}, tries)


async def read(api: Api, subject: str, after: int) -> AsyncGenerator[StoredEvent, None]:
    if subject == ">":  # nats-server finds no last message for it, if the newest was deleted
        first, last, state = None, None, (await api.info(api.tries())).state
        end, end_ns = state.last_seq, parse_time(state.last_ts)
    else:
        last, first = await asyncio.gather(
            _get(api, {"last_by_subj": subject}, api.tries()),
            next_event(api, subject, after, api.tries()),
        )
        end, end_ns = (last.sequence, last.time_ns) if last else (0, 0)
    pages = _Pages(api, subject, end)
    try:
        while after < end:
            page = [last] if last and after + 1 == end else await pages.fetch(after)
            if not page:
                if (event := first or await next_event(api, subject, after, api.tries())) is None:
                    return
                first, page = None, [event]
            if page[-1].time_ns > end_ns:
                await _check_not_recreated(api, end_ns, page[-1].time_ns)
            if page[-1].sequence >= end:
                await pages.close()
            for event in page:
                if event.sequence > end:
                    return
                yield event
            after = page[-1].sequence
    finally:
        await pages.close()


async def _check_not_recreated(api: Api, earlier_ns: int, later_ns: int) -> None:
    """Raise `Refused` if the stream was created between the times of two of its messages."""
    if earlier_ns < parse_time((await api.info(api.tries())).created) <= later_ns:
        raise Refused(f"stream {api.stream} was deleted and created again during the read")


async def _get(api: Api, request: dict[str, object], tries: Tries) -> StoredEvent | None:
    try:
        got = await api.call(f"$JS.API.STREAM.MSG.GET.{api.stream}", _Got, request, tries)
    except Refused as refusal:
        if has_code(refusal, errors.NO_MESSAGE_FOUND):
            return None
        raise
    stored = got.message
    time_ns = parse_time(stored.time)
    return StoredEvent(stored.subject, stored.data, own_headers(stored.hdrs), stored.seq, time_ns)


class _Pages:
    """Fetches pages of messages from a consumer, which it replaces after any failure."""

    def __init__(self, api: Api, subject: str, end: int) -> None:
        self._api, self._subject, self._end = api, subject, end
        self._name = ""  # of the consumer, if there may be one
        self._creation: asyncio.Task[None] | None = None
        self._delivered = 0  # by that consumer
        self._gets_due = SINGLE_GETS  # before the next try with a consumer
        self._failures = 0  # in a row

    async def fetch(self, after: int) -> list[StoredEvent]:
        """Return the next messages after a sequence, or none if the leader is to be asked."""
        if self._gets_due or not self._api.client.is_connected:
            self._gets_due = max(self._gets_due - 1, 0)
            return []
        try:
            if not self._name:
                self._name, self._delivered = f"read-{secrets.token_hex(8)}", 0
                self._creation = asyncio.create_task(self._create(after))
                await asyncio.shield(self._creation)  # so that `close` cannot overtake it
            page, is_healthy = await self._pull()
        except Refused:  # as by a WorkQueue stream, at `max_consumers`, or for a permission
            page, is_healthy, self._failures = [], False, 4
        except Interrupted:
            page, is_healthy = [], False
        if page or is_healthy:
            self._failures = 0
        else:  # a failure may take seconds, so tries become rarer
            self._gets_due, self._failures = 8**self._failures, min(self._failures + 1, 5)
        if not is_healthy:
            await self.close()
        return [event for event in page if event.sequence > after]

    async def close(self) -> None:
        """Delete the consumer, with one try."""
        api, name, creation = self._api, self._name, self._creation
        self._name, self._creation = "", None
        if creation:
            with suppress(Interrupted, Refused):
                await creation
        if name and api.client.is_connected:
            with suppress(Interrupted, Refused):
                await api.request(f"$JS.API.CONSUMER.DELETE.{api.stream}.{name}", b"", api.tries())

    async def _create(self, after: int) -> None:
        api, tries = self._api, self._api.tries()
        config = {
            "name": self._name,
            "filter_subject": "" if self._subject == ">" else self._subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "ack_policy": "none",
            "num_replicas": 1,
            "mem_storage": True,
            "inactive_threshold": CONSUMER_IDLE_S * 10**9,
        }
        request = json.encode({"stream_name": api.stream, "config": config})
        subject = f"$JS.API.CONSUMER.CREATE.{api.stream}.{self._name}"
        api.decode(await api.request(subject, request, tries), _Done)

    async def _pull(self) -> tuple[list[StoredEvent], bool]:
        """Return the messages of one pull, up to any gap, and whether the consumer can go on."""
        api, replies = self._api, Replies()
        page: list[StoredEvent] = []
        is_healthy: bool | None = None  # until the pull has ended

        def on_reply(reply: Msg) -> None:
            nonlocal is_healthy
            replies.notify()
            if is_healthy is not None:
                return
            if not reply.reply:
                is_healthy = reply.header_block.startswith(_PAGE_ENDS)
                return
            _, sequence, delivered, time_ns, _ = reply.reply.rsplit(b".", 4)
            if int(delivered) != self._delivered + 1:
                is_healthy = False
                return
            self._delivered += 1
            subject, fields = (
                reply.subject.decode(errors="replace"),
                own_headers(reply.header_block),
            )
            page.append(StoredEvent(subject, reply.data, fields, int(sequence), int(time_ns)))
            if len(page) == PAGE_MESSAGES:
                is_healthy = True
            elif page[-1].sequence >= self._end:
                is_healthy = False

        subject = f"$JS.API.CONSUMER.MSG.NEXT.{api.stream}.{self._name}"
        pull = {"batch": PAGE_MESSAGES, "max_bytes": PAGE_BYTES, "no_wait": True}
        async with api.inbox(on_reply) as inbox, api.sending([subject]):
            await api.publish(subject, json.encode(pull), inbox)
            await replies.until(lambda: is_healthy is not None, api.tries().wait_s)
        return page, bool(is_healthy)
