"""Keeps a user from having JetStream do what the user's own permissions forbid.

An API call or a schedule can make the server publish somewhere, listen somewhere, or read a stream.
The user must be allowed to publish there, and nothing that it would listen to or read may be
denied. Each `ApiCall` declares its own `Effects`.
"""

from collections.abc import Callable, Iterable, Iterator

from jetray.gateway.auth.permissions import PermissionSet, allows_reply
from jetray.protocol.publish_headers import (
    SCHEDULE_SOURCE,
    SCHEDULE_TARGET,
    SCHEDULER,
    parse_nats_headers,
)
from jetray.wire.api_effects import Effects
from jetray.wire.gateway import LeaderClaim

PUBLISH, SUBSCRIBE = "Publish", "Subscription"
SCHEDULE_HEADER_PREFIX = b"\nNats-Schedule"  # is in any block that `schedule_violations` refuses

Violation = tuple[str, bytes]  # what would be done, and to which subject
FindStream = Callable[[str], LeaderClaim | None]
EffectsOf = Callable[[bytes, bytes], Effects]  # of a message, by its subject and body


def call_violations(
    rules: PermissionSet, effects: Effects, find: FindStream
) -> Iterator[Violation]:
    """Yield each effect of an API call that the rules forbid."""
    publishes = [*effects.publishes, *_subjects_of(effects.publishes_as, find)]
    yield from publish_violations(rules, publishes, effects.delivers_to)
    if rules.has_subscribe_denies:
        for each in [*effects.subscribes, *_subjects_of(effects.reads, find)]:
            yield from ((SUBSCRIBE, denied) for denied in rules.denied_within(each))


def schedule_violations(rules: PermissionSet, header: bytes) -> Iterator[Violation]:
    """A schedule publishes on one subject, may copy from another, and may end that of a third."""
    found = parse_nats_headers(header)
    yield from publish_violations(
        rules, [found.get(SCHEDULE_TARGET, b""), found.get(SCHEDULER, b"")]
    )
    if source := found.get(SCHEDULE_SOURCE):
        yield from ((SUBSCRIBE, denied) for denied in rules.denied_within(source))


def publish_violations(
    rules: PermissionSet, filters: Iterable[bytes], delivers_to: bytes = b""
) -> Iterator[Violation]:
    """Yield what the server may not publish to for the user. `delivers_to` may be its inbox."""
    for each in filter(None, filters):
        if not rules.may_publish_all(each):
            yield PUBLISH, each
    if delivers_to and not allows_reply(rules.match_run([delivers_to], 0, 1)[0], delivers_to):
        yield PUBLISH, delivers_to


def _subjects_of(streams: Iterable[str], find: FindStream) -> Iterator[bytes]:
    """Yield filters for all that these streams store, through any chain of sources."""
    waiting, seen = list(streams), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if (claim := find(name)) is None:
            yield b">"  # with no leader, nobody here knows what it holds
        else:
            yield from claim.subjects + claim.imported_subjects
            waiting += claim.copied_streams
