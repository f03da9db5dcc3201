"""Holds one connection to its user's permissions, a run of subjects at a time."""

import re
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic

from msgspec import json

from jetray.gateway import delegation
from jetray.gateway.index import ACKS, API, PULLS, STREAM, Index, Parcel
from jetray.gateway.limits import OPEN_RESPONSES
from jetray.gateway.permissions import CALL, SUBSCRIBE_DENIED, Permit, lets_answer, lets_publish
from jetray.gateway.router import PULL_PREFIX
from jetray.gateway.spans import select
from jetray.protocol.framing import Batch, Span
from jetray.protocol.traffic import NEXT, Route

_SERVER = STREAM | ACKS | PULLS | API
_ACK_PREFIXES = (b"$JS.ACK.", b"$JS.FC.")  # a consumer takes `+NXT` under either
_ACK = re.compile(rb"\$JS\.(?:ACK|FC)\.([^.]+\.[^.]+)\.")


class Guard:
    def __init__(
        self,
        permit: Permit,
        index: Index,
        stream_named: Callable[[str], Route | None],
        refuse: Callable[[str], None],
    ) -> None:
        """`index` is the account's. `refuse` gets the text of each violation."""
        self.permit = permit
        self._index = index
        self._stream_named = stream_named
        self._refuse = refuse
        # By reply subject, oldest first: how many responses are left, and until when.
        self._owed: OrderedDict[bytes, tuple[int, float]] = OrderedDict()

    def admit(self, batch: Batch) -> Batch:
        """The messages that may be published."""
        subjects, replies, judge = batch.subjects, batch.replies, self.permit.judge
        at, end = 0, len(subjects)
        kept: list[slice] = []
        slow = delegation.SCHEDULING in b"".join(batch.headers)
        while at < end:
            verdict, stop = judge(subjects, at, end)
            plain = lets_publish(verdict) and not verdict & CALL and not slow
            if plain and subjects[at].startswith(_ACK_PREFIXES):
                plain = NEXT not in b"".join(batch.payloads[at:stop])
            if plain and self._all_open(replies, at, stop):
                kept.append(slice(at, stop))
            else:
                for each in range(at, stop):
                    if violation := self._violation(batch, each, verdict):
                        self._refuse(violation)
                    else:
                        kept.append(slice(each, each + 1))
            at = stop
        return batch if kept == [slice(0, end)] else select(batch, kept)

    def show(self, parcel: Parcel, spans: list[Span]) -> list[Span]:
        """What the client may see of its share. It may then respond to those messages."""
        batch, responses = parcel.batch, self.permit.responses
        if self.permit.hides and parcel.keys is not batch.subjects:
            spans = self._not_denied(batch.subjects, spans)
        if responses.max:
            owed, now_s = self._owed, monotonic()
            for start, stop, _ in spans:
                for reply in filter(None, batch.replies[start:stop]):
                    owed[reply] = responses.max, now_s + responses.expires_s
                    owed.move_to_end(reply)
            while owed and (len(owed) > OPEN_RESPONSES or next(iter(owed.values()))[1] < now_s):
                owed.popitem(last=False)
        return spans

    def carry_over(self, before: "Guard") -> None:
        if self.permit.responses.max:
            self._owed = before._owed

    def _all_open(self, replies: list[bytes], at: int, end: int) -> bool:
        while at < end:
            if replies[at]:
                verdict, stop = self.permit.judge(replies, at, end)
                if not lets_answer(verdict, replies[at]):
                    return False
                at = stop
            else:
                at += 1
        return True

    def _violation(self, batch: Batch, at: int, verdict: int) -> str:
        subject, reply = batch.subjects[at], batch.replies[at]
        if not lets_publish(verdict) and not self._responds(subject):
            return violation(delegation.PUBLISH, subject)
        # Other clients answer with their own permissions, but the server has none, and a user who
        # may respond could send itself a message with any reply subject.
        if not self._all_open(batch.replies, at, at + 1) and (
            self.permit.responses.max or self._server_takes(subject)
        ):
            return reply_violation(reply)
        for found in delegation.of_schedule(self.permit, batch.headers[at]):
            return violation(*found)
        if reply and batch.payloads[at].startswith(NEXT) and (ack := _ACK.match(subject)):
            subject = PULL_PREFIX + ack[1]  # it is a pull as well, and is judged as one
            verdict = self.permit.judge([subject], 0, 1)[0]
            if not lets_publish(verdict):
                return violation(delegation.PUBLISH, subject)
        if verdict & CALL:
            body = batch.payloads[at]
            for found in delegation.violations(self.permit, subject, body, self._stream_named):
                return violation(*found)
        return ""

    def _responds(self, subject: bytes) -> bool:
        left, until_s = self._owed.get(subject, (0, 0.0))
        if left > 1:
            self._owed[subject] = left - 1, until_s
        elif left:
            del self._owed[subject]
        return left > 0 and monotonic() <= until_s

    def _server_takes(self, subject: bytes) -> bool:
        nodes, _, _ = self._index.match(subject)
        return any(taker.kind & _SERVER for node in nodes for taker in node.plain)

    def _not_denied(self, subjects: list[bytes], spans: list[Span]) -> list[Span]:
        shown = []
        for at, end, sid in spans:
            while at < end:
                verdict, stop = self.permit.judge(subjects, at, end)
                if not verdict & SUBSCRIBE_DENIED:
                    shown.append((at, stop, sid))
                at = stop
        return shown


def violation(act: str, subject: bytes, queue: bytes = b"") -> str:
    using = f" using queue {quoted(queue)}" if queue else ""
    return f"Permissions Violation for {act} to {quoted(subject)}{using}"


def reply_violation(reply: bytes) -> str:
    return f"Permissions Violation for Publish with Reply of {quoted(reply)}"


def quoted(text: bytes) -> str:
    return json.encode(text.decode(errors="replace")).decode()
