"""Authorization: enforces one user's permissions on what its connection sends and receives.

Rules are evaluated once per run of subjects. Only a run that may hold a violation is checked
message by message.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import json

from jetray.gateway.auth import api_permissions
from jetray.gateway.auth import permissions as rules
from jetray.gateway.auth.permissions import API_CALL, SUBSCRIBE_DENIED, PermissionSet
from jetray.gateway.limits import OPEN_RESPONSES
from jetray.gateway.routing.router import PULL_PREFIX
from jetray.gateway.routing.sinks import ACKS, API, PULLS, STREAM, RoutedBatch
from jetray.gateway.routing.spans import select
from jetray.gateway.routing.sublist import Sublist
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire.gateway import ACK_NEXT

_SERVER_SINKS = STREAM | ACKS | PULLS | API
_ACK_PREFIXES = (b"$JS.ACK.", b"$JS.FC.")  # a consumer takes `+NXT` under either
_ACK = re.compile(rb"\$JS\.(?:ACK|FC)\.([^.]+\.[^.]+)\.")


@dataclass(eq=False)
class Authorizer:
    """Filters one connection's publishes and deliveries, and tracks its response permissions."""

    permissions: PermissionSet
    sublist: Sublist  # the account's
    stream_named: api_permissions.FindStream
    effects_of: api_permissions.EffectsOf
    on_violation: Callable[[str], None]  # gets the `-ERR` text
    clock: Callable[[], float]  # monotonic seconds

    def __post_init__(self) -> None:
        # By reply subject, oldest first: how many responses are left, and until when.
        self._open_responses: OrderedDict[bytes, tuple[int, float]] = OrderedDict()

    def filter_publishes(self, batch: MessageBatch) -> MessageBatch:
        """Return the messages that the user may publish, and report each of the others."""
        subjects, replies, match_run = batch.subjects, batch.replies, self.permissions.match_run
        at, end = 0, len(subjects)
        kept: list[slice] = []
        has_schedule = api_permissions.SCHEDULE_HEADER_PREFIX in b"".join(batch.headers)
        while at < end:
            flags, stop = match_run(subjects, at, end)
            all_allowed = rules.allows_publish(flags) and not flags & API_CALL and not has_schedule
            if all_allowed and subjects[at].startswith(_ACK_PREFIXES):
                all_allowed = ACK_NEXT not in b"".join(batch.payloads[at:stop])
            if all_allowed and self._replies_allowed(replies, at, stop):
                kept.append(slice(at, stop))
            else:
                for each in range(at, stop):
                    if violation := self._violation(batch, each, flags):
                        self.on_violation(violation)
                    else:
                        kept.append(slice(each, each + 1))
            at = stop
        return batch if kept == [slice(0, end)] else select(batch, kept)

    def filter_deliveries(self, routed: RoutedBatch, spans: list[Span]) -> list[Span]:
        """Return the spans that the user may receive, and allow responses to those messages."""
        batch, responses = routed.batch, self.permissions.responses
        if self.permissions.has_subscribe_denies and routed.keys is not batch.subjects:
            spans = self._without_denied(batch.subjects, spans)
        if responses.max:
            allowed, now_s = self._open_responses, self.clock()
            for start, stop, _ in spans:
                for reply in filter(None, batch.replies[start:stop]):
                    allowed[reply] = responses.max, now_s + responses.expires_s
                    allowed.move_to_end(reply)
            while allowed and (
                len(allowed) > OPEN_RESPONSES or next(iter(allowed.values()))[1] < now_s
            ):
                allowed.popitem(last=False)
        return spans

    def inherit_responses(self, before: "Authorizer") -> None:
        """Keep the response permissions that the connection had before a config reload."""
        if self.permissions.responses.max:
            self._open_responses = before._open_responses

    def _replies_allowed(self, replies: list[bytes], at: int, end: int) -> bool:
        while at < end:
            if replies[at]:
                flags, stop = self.permissions.match_run(replies, at, end)
                if not rules.allows_reply(flags, replies[at]):
                    return False
                at = stop
            else:
                at += 1
        return True

    def _violation(self, batch: MessageBatch, at: int, flags: int) -> str:
        """Return the `-ERR` text for one message, or an empty string if it is allowed."""
        subject, reply = batch.subjects[at], batch.replies[at]
        if not rules.allows_publish(flags) and not self._use_response(subject):
            return violation_text(api_permissions.PUBLISH, subject)
        # Other clients answer with their own permissions, but the server has none, and a user who
        # may respond could send itself a message with any reply subject.
        if not self._replies_allowed(batch.replies, at, at + 1) and (
            self.permissions.responses.max or self._is_server_subject(subject)
        ):
            return reply_violation_text(reply)
        for found in api_permissions.schedule_violations(self.permissions, batch.headers[at]):
            return violation_text(*found)
        if reply and batch.payloads[at].startswith(ACK_NEXT) and (ack := _ACK.match(subject)):
            subject = PULL_PREFIX + ack[1]  # it is a pull as well, and is checked as one
            flags = self.permissions.match_run([subject], 0, 1)[0]
            if not rules.allows_publish(flags):
                return violation_text(api_permissions.PUBLISH, subject)
        if flags & API_CALL:
            effects, find = self.effects_of(subject, batch.payloads[at]), self.stream_named
            for found in api_permissions.call_violations(self.permissions, effects, find):
                return violation_text(*found)
        return ""

    def _use_response(self, subject: bytes) -> bool:
        """Use up one permitted response on a reply subject. Returns False if none is left."""
        left, until_s = self._open_responses.get(subject, (0, 0.0))
        if left > 1:
            self._open_responses[subject] = left - 1, until_s
        elif left:
            del self._open_responses[subject]
        return left > 0 and self.clock() <= until_s

    def _is_server_subject(self, subject: bytes) -> bool:
        """Whether a stream, a consumer or the API would receive a message on the subject."""
        nodes, _, _ = self.sublist.match(subject)
        return any(subscriber.kind & _SERVER_SINKS for node in nodes for subscriber in node.plain)

    def _without_denied(self, subjects: list[bytes], spans: list[Span]) -> list[Span]:
        kept = []
        for at, end, sid in spans:
            while at < end:
                flags, stop = self.permissions.match_run(subjects, at, end)
                if not flags & SUBSCRIBE_DENIED:
                    kept.append((at, stop, sid))
                at = stop
        return kept


def violation_text(action: str, subject: bytes, queue: bytes = b"") -> str:
    using = f" using queue {_quoted(queue)}" if queue else ""
    return f"Permissions Violation for {action} to {_quoted(subject)}{using}"


def reply_violation_text(reply: bytes) -> str:
    return f"Permissions Violation for Publish with Reply of {_quoted(reply)}"


def _quoted(text: bytes) -> str:
    return json.encode(text.decode(errors="replace")).decode()
