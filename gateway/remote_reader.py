"""Reads a stream on another server through a pull consumer, for one source or mirror.

The copier's place is the only truth. Whenever the consumer may not be there, as after a gap in its
deliveries, it is made anew, or reset if it is the durable one of a WorkQueue or interest stream.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from msgspec import json
from msgspec.structs import astuple, replace
from nats.aio.client import Client
from nats.aio.msg import Msg
from xxhash import xxh32_hexdigest

from jetray.protocol import errors
from jetray.protocol.api_json import format_time
from jetray.store.messages import Batch
from jetray.stream.copy_letters import Copies, CopyAsk
from jetray.stream.entries import Place
from jetray.stream.limits import COPY_RETRY_S, COPY_WAIT_S

REQUEST_S = 5.0
PULL_MESSAGES = 2048
RAW = "raw"

_SECOND_NS = 10**9
_ENVELOPE_BYTES = 64 << 10  # what a pull counts for a message, beside its payload
_NO_MESSAGE = errors.NO_MESSAGE_FOUND().body.err_code
_EPHEMERAL = {
    "ack_policy": "none",
    "num_replicas": 1,
    "mem_storage": True,
    "inactive_threshold": 30 * _SECOND_NS,
}
_DURABLE = {"ack_policy": "explicit", "ack_wait": 3600 * _SECOND_NS, "max_ack_pending": -1}
_ORDINARY_ENDS = ("Request Timeout", "Batch Completed", "Message Size Exceeds MaxBytes")


class RemoteError(Exception):
    """The message is for stream info."""


class Disrupted(Exception):
    """The consumer must be opened again."""


class RawClient(Client):
    """Keeps a header block whole. As a dict it would lose repeated names and their order."""

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        if not headers or headers.startswith(b"NATS/1.0 "):
            return await super()._process_headers(headers)
        return {RAW: headers.decode("latin-1")}


async def call(client: Client, subject: str, body: object = None) -> dict[str, Any]:
    data = b"" if body is None else json.encode(body)
    reply = await client.request(f"$JS.API.{subject}", data, REQUEST_S)
    answer = json.decode(reply.data, type=dict[str, Any])
    if "error" in answer:
        raise RemoteError(answer["error"]["description"])
    return answer


class RemoteReader:
    def __init__(self, client: Client, stream: str) -> None:
        self.client = client
        self._stream = stream
        self._consumer = ""
        self._durable = False
        self._inbox = client.new_inbox()
        self._last: Copies | None = None  # the last answer, which may be asked for again
        self._arrived: list[Msg] = []
        self._unacked: deque[tuple[int, str]] = deque()
        self._delivered = self._pending = self._pulls = self._owed = 0
        self._tail_seq = 0  # the origin's last, when the consumer was made
        self._pull_ends_s = 0.0
        self._disrupted = self._quiet = False
        self._news = asyncio.Event()
        self._unsubscribe: Callable[[], Awaitable[None]] | None = None

    async def answer(self, ask: CopyAsk) -> Copies:
        last, place = self._last, ask.place
        if (
            last is None
            or place is None
            or replace(place, seq=last.start.seq) != last.start
            or not last.start.seq <= place.seq <= last.upto
        ):
            start = await self._open(ask)
            if not ask.room_bytes:
                return Copies(ask.key, place, start, start.seq, self._pending, _empty())
        else:
            start = place
            await self._ack(ask.stored, start)
            taken = bisect_right(last.batch.seqs, place.seq)
            if taken < len(last.batch.seqs):
                rest = Batch(*(column[taken:] for column in astuple(last.batch)))
                return replace(last, asked=place, start=start, batch=rest)
        await self._pull()
        with suppress(TimeoutError):
            async with asyncio.timeout(COPY_WAIT_S if ask.patient else COPY_RETRY_S):
                await self._news.wait()
        batch = self._take(start.seq)
        upto = max([start.seq, *batch.seqs[-1:]])
        if not self._pending:
            upto = await self._pass_removed_tail(upto)
        await self._pull()
        self._last = Copies(ask.key, place, start, upto, self._pending, batch)
        return self._last

    async def close(self) -> None:
        if self._unsubscribe is not None and self.client.is_connected:
            await self._unsubscribe()
            if not self._durable:
                subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._consumer}"
                await self.client.publish(subject, reply=self._inbox)
        self._unsubscribe = self._last = None

    async def _open(self, ask: CopyAsk) -> Place:
        await self.close()
        info = await self._info()
        start = _start(ask, info)
        self._pending = info["state"]["messages"]
        if not ask.room_bytes:
            return start
        self._durable = info["config"]["retention"] != "limits"
        config: dict[str, object] = {"filter_subjects": [text.decode() for text in ask.filters]}
        subject = f"CONSUMER.CREATE.{self._stream}"
        if self._durable:
            config |= _DURABLE | {"durable_name": ask.holder.name, "metadata": ask.holder.metadata}
            subject += f".{ask.holder.name}"
        else:
            config |= _EPHEMERAL
        if ask.start_seq or (start.seq and not self._durable):
            first_seq = ask.start_seq if self._durable else start.seq + 1
            config |= {"deliver_policy": "by_start_sequence", "opt_start_seq": first_seq}
        elif ask.start_ns is not None and (self._durable or ask.place is None):
            config |= {
                "deliver_policy": "by_start_time",
                "opt_start_time": format_time(ask.start_ns),
            }
        consumer = await call(self.client, subject, {"stream_name": self._stream, "config": config})
        self._consumer = consumer["name"]
        if self._durable:
            consumer = await call(self.client, f"CONSUMER.RESET.{self._stream}.{self._consumer}")
        if (await self._info())["created"] != info["created"]:
            raise Disrupted  # the consumer may be of the next stream, and placed for the last
        if ask.place is None:
            start = replace(start, seq=max(start.seq, consumer["delivered"]["stream_seq"]))
        self._delivered, self._pending = (
            consumer["delivered"]["consumer_seq"],
            consumer["num_pending"],
        )
        self._inbox, self._owed, self._disrupted = self.client.new_inbox(), 0, False
        self._tail_seq = 0 if ask.filters else info["state"]["last_seq"]
        self._arrived.clear()
        self._unacked.clear()
        self._news.clear()
        subscription = await self.client.subscribe(f"{self._inbox}.*", cb=self._arrive)
        self._unsubscribe = subscription.unsubscribe
        return start

    async def _info(self) -> dict[str, Any]:
        """Without a leader, a replica that lags may answer, and seem to have lost messages."""
        info = await call(self.client, f"STREAM.INFO.{self._stream}")
        cluster = info.get("cluster", {})
        if cluster.get("replicas") and not cluster.get("leader"):
            raise RemoteError(f"stream {self._stream} has no leader")
        return info

    async def _pull(self) -> None:
        """One pull is open at a time, and none while an answer's worth is waiting."""
        now_s = asyncio.get_running_loop().time()
        if self._owed and now_s > self._pull_ends_s + REQUEST_S:
            raise Disrupted
        if not self._owed and not self._arrived:
            if self._quiet:
                await self._check_none_strayed()
            self._pulls, self._owed = self._pulls + 1, PULL_MESSAGES
            self._pull_ends_s = now_s + COPY_WAIT_S
            pull = {
                "batch": PULL_MESSAGES,
                "max_bytes": self.client.max_payload + _ENVELOPE_BYTES,
                "expires": int(COPY_WAIT_S * _SECOND_NS),
            }
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._consumer}"
            await self.client.publish(subject, json.encode(pull), f"{self._inbox}.{self._pulls}")

    async def _check_none_strayed(self) -> None:
        """No gap shows when the last deliveries went elsewhere, as to an earlier leader's pull."""
        self._quiet = False
        info = await call(self.client, f"CONSUMER.INFO.{self._stream}.{self._consumer}")
        if info["delivered"]["consumer_seq"] != self._delivered:
            raise Disrupted

    async def _pass_removed_tail(self, after: int) -> int:
        """No delivery tells of last messages that are gone, and a mirror must skip them too."""
        tail_seq, self._tail_seq = self._tail_seq, 0
        if tail_seq > after:
            subject = f"$JS.API.STREAM.MSG.GET.{self._stream}"
            body = json.encode({"seq": after + 1, "next_by_subj": ">"})
            with suppress(TimeoutError):  # the login may not be allowed to ask
                reply = await self.client.request(subject, body, REQUEST_S)
                if json.decode(reply.data).get("error", {}).get("err_code") == _NO_MESSAGE:
                    return tail_seq
        return after

    async def _arrive(self, message: Msg) -> None:
        if message.reply:
            self._arrived.append(message)
            self._owed = max(self._owed - 1, 0)
            if not self._owed or message.reply.endswith(".0"):  # none is pending
                self._news.set()
        elif message.subject == f"{self._inbox}.{self._pulls}":
            self._owed = 0
            reason = (message.headers or {}).get("Description")
            self._disrupted |= reason not in _ORDINARY_ENDS
            self._quiet = reason == "Request Timeout"
            self._news.set()

    def _take(self, after: int) -> Batch:
        arrived, self._arrived, batch = self._arrived, [], _empty()
        self._news.clear()
        if self._disrupted:
            raise Disrupted
        for message in arrived:
            tokens = message.reply.split(".")
            seq, delivery, time_ns, self._pending = map(
                int, tokens[5:] if len(tokens) == 9 else tokens[7:11]
            )
            self._delivered += 1
            if delivery != self._delivered:
                raise Disrupted
            if self._durable:
                self._unacked.append((seq, message.reply))
            if seq > after:
                after = seq
                batch.seqs.append(seq)
                batch.times.append(time_ns)
                batch.subjects.append(message.subject.encode())
                batch.headers.append((message.headers or {}).get(RAW, "").encode("latin-1"))
                batch.payloads.append(message.data)
        return batch

    async def _ack(self, stored: Place | None, place: Place) -> None:
        if stored and replace(stored, seq=place.seq) == place:
            while self._unacked and self._unacked[0][0] <= stored.seq:
                await self.client.publish(self._unacked.popleft()[1])


def _empty() -> Batch:
    return Batch([], [], [], [], [])


def _start(ask: CopyAsk, info: dict[str, Any]) -> Place:
    identity, last_seq = xxh32_hexdigest(info["created"].encode()), info["state"]["last_seq"]
    place = ask.place
    if place is None:
        return Place(max(ask.start_seq - 1, 0), identity, 0)
    if place.identity not in ("", identity):
        return Place(0, identity, 0)
    if place.seq <= max(last_seq, ask.start_seq):
        return replace(place, identity=identity)
    # The origin has lost messages, and will use their sequences again.
    forgot = info["config"]["storage"] == "memory" or not place.identity
    return Place(0 if forgot else last_seq, identity, place.epoch + 1)
