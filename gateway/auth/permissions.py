"""A user's publish and subscribe rules, compiled into a subject trie.

A deny rule wins over an allow rule.
"""

from jetray.gateway.auth.config import Permissions
from jetray.gateway.routing.sinks import Boundary
from jetray.gateway.routing.sublist import Sublist
from jetray.protocol.subjects import covers, end_of_run, matches, overlap

# What the rules say of a subject, as bits.
_PUBLISH_ALLOWED, _PUBLISH_DENIED, _SUBSCRIBE_ALLOWED, SUBSCRIBE_DENIED, API_CALL = 1, 2, 4, 8, 16

_INBOX = b"_INBOX"

_Rule = tuple[bytes, bytes]  # a subject filter, and a filter for the queue group or b""


class PermissionSet:
    """Answers what one user's rules say of a subject or a filter."""

    def __init__(self, permissions: Permissions) -> None:
        self.responses = permissions.responses
        self._publish_allow = _parse_rules(permissions.publish.allow)
        self._publish_deny = _parse_rules(permissions.publish.deny)
        self._subscribe_allow = _parse_rules(permissions.subscribe.allow)
        self._subscribe_deny = _parse_rules(permissions.subscribe.deny)
        self.has_subscribe_denies = bool(self._subscribe_deny)
        self._sublist = Sublist()
        for flag, rules in (
            (_PUBLISH_ALLOWED, self._publish_allow),
            (_PUBLISH_DENIED, self._publish_deny),
            (_SUBSCRIBE_ALLOWED, self._subscribe_allow),
            (SUBSCRIBE_DENIED, self._subscribe_deny),
            # These rules also ensure that all the subjects of a run have the same first token.
            (API_CALL, _parse_rules(("$JS.API.>", "$JETRAY.>"))),
        ):
            for subject, queue in rules:
                if not queue:
                    self._sublist.add(Boundary(subject, flag))

    def match_run(self, subjects: list[bytes], at: int, end: int) -> tuple[int, int]:
        """Return the rule flags of the subject at `at`, and the end of the run that shares them."""
        nodes, prefix, tokens = self._sublist.match(subjects[at])
        flags = 0
        for node in nodes:
            for boundary in node.plain:
                assert isinstance(boundary, Boundary)
                flags |= boundary.flags
        return flags, end_of_run(subjects, at + 1, end, prefix, tokens)

    def may_publish_all(self, filter_: bytes) -> bool:
        """Whether the user may publish to every subject that matches the filter."""
        allowed = any(covers(rule, filter_) for rule, _ in self._publish_allow)
        return allowed and not any(overlap(rule, filter_) for rule, _ in self._publish_deny)

    def may_subscribe(self, filter_: bytes, queue: bytes) -> bool:
        """Whether the user may subscribe to the filter.

        A filter that is denied only in part is accepted, and `denied_within` gives the parts to
        withhold.
        """
        denied = any(covers(rule, filter_) for rule in _for_queue(queue, self._subscribe_deny))
        allowing = _for_queue(queue, self._subscribe_allow)
        return not denied and any(covers(rule, filter_) for rule in allowing)

    def denied_within(self, filter_: bytes, queue: bytes = b"") -> list[bytes]:
        """Return the subscribe deny rules that overlap the filter."""
        return [rule for rule in _for_queue(queue, self._subscribe_deny) if overlap(rule, filter_)]


def allows_publish(flags: int) -> bool:
    return flags & (_PUBLISH_ALLOWED | _PUBLISH_DENIED) == _PUBLISH_ALLOWED


def allows_reply(flags: int, subject: bytes) -> bool:
    """Whether the user may make the server send to the subject, as a reply subject does.

    It may if it could publish there itself, or if the subject is an inbox that it may subscribe to.
    """
    rules = flags & (_SUBSCRIBE_ALLOWED | SUBSCRIBE_DENIED)
    return allows_publish(flags) or (rules == _SUBSCRIBE_ALLOWED and subject.startswith(_INBOX))


def _parse_rules(texts: tuple[str, ...]) -> list[_Rule]:
    parts = (text.encode().split() for text in texts)
    return [(subject, b"".join(queue)) for subject, *queue in parts]


def _for_queue(queue: bytes, rules: list[_Rule]) -> list[bytes]:
    """Return the filters of the rules that apply to a subscription in this queue group."""
    return [rule for rule, only in rules if not only or (queue and matches(only, queue))]
