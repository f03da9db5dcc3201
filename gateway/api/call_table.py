"""Collects every declared `ApiCall`, and finds the one that a subject belongs to.

Nothing is listed here call by call. A leader's call is forwarded to that leader, unless a module in
`calls/` gives it a handler in the gateway. A subject that no call claims needs an operator, except
under the prefixes of `_UNHANDLED`.
"""

import re
from collections.abc import Iterator

from jetray.consumer.api.calls import ConsumerCalls
from jetray.consumer.api.group_calls import GroupCalls
from jetray.consumer.api.state_backups import StateBackups
from jetray.consumer.api.state_calls import StateCalls
from jetray.consumer.api.state_restore import StateRestore
from jetray.gateway.api.backup.handler import BackupTransfers
from jetray.gateway.api.calls import cluster, consumers, message_groups, streams
from jetray.gateway.api.calls.direct_gets import DirectGets
from jetray.meta.api.nodes import NodeApi
from jetray.meta.api.restores import RestoreApi
from jetray.meta.api.stream_recovery import StreamRecovery
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog.queries import CatalogQueries
from jetray.meta.leader import MetaLeader
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.calls import StreamCalls
from jetray.stream.consumers.requests import RegistryRequests
from jetray.wire.api_call import ApiCall, Fields, Permission, Retry, declared_in
from jetray.wire.api_effects import Effects, EffectsCheck, reads_stream

# The classes and modules that declare calls, by who answers them.
OF_STREAM = StreamCalls, RegistryRequests, BackupHandler
OF_CONSUMER = ConsumerCalls, GroupCalls, StateCalls, StateBackups, StateRestore
OF_META = MetaLeader, CatalogQueries, StreamApi, NodeApi, RestoreApi, StreamRecovery
SELF_REPLYING = DirectGets, BackupTransfers, cluster.StatusRelay  # these publish their own replies
OF_GATEWAY = streams, consumers, cluster, message_groups, *SELF_REPLYING

# Subjects that the dispatcher does not answer, but that still need a permission.
_UNHANDLED: dict[str, Permission | EffectsCheck] = {
    ">": Permission.OPERATOR,
    "$JS.API.>": Permission.USER,
    "$JS.API.META.>": Permission.OPERATOR,
    "$JS.API.SERVER.>": Permission.OPERATOR,
    "$JS.API.ACCOUNT.>": Permission.OPERATOR,
    "$JS.API.CONSUMER.MSG.NEXT.>": reads_stream,  # a pull goes straight to its consumer
    "$JETRAY.GROUP.>": lambda names, body: Effects(reads=names[1:2]),
    "$SYS.REQ.USER.INFO": Permission.USER,  # `monitor/system.py` answers `$SYS.REQ.>`
}
_NO_EFFECTS = Effects()


def _all_calls() -> Iterator[ApiCall]:
    """Yield every call. Of two with one subject, the later has the handler that counts."""
    yield from (ApiCall(*entry, Retry.NEVER) for entry in _UNHANDLED.items())
    for each in declared_in(*OF_STREAM):
        yield each.with_handler(lambda api, call: api.leaders.stream(call, bytes))
    for each in declared_in(*OF_CONSUMER):
        yield each.with_handler(lambda api, call: api.leaders.consumer(call, Fields))
    for each in declared_in(*OF_META):
        yield each.with_handler(lambda api, call: api.leaders.meta(call, Fields))
    yield from declared_in(*OF_GATEWAY)


CALLS = {
    call.prefix.encode(): call
    for call in _all_calls()
    if call.permission is not Permission.INTERNAL
}
"""The calls that clients can make, by the subject up to the first name."""

# In reverse order, a prefix comes before any shorter one that it begins with.
_match_prefix = re.compile(
    b"|".join(
        re.escape(prefix) + (b"" if ">" in CALLS[prefix].subject else rb"\Z")
        for prefix in sorted(CALLS, reverse=True)
    )
).match


def find_call(subject: bytes) -> tuple[ApiCall, list[str]]:
    """Return the call with the longest matching prefix, and the names that follow the prefix.

    Their number is not checked. There are three at most: the third, a filter, keeps its dots.
    """
    found = _match_prefix(subject)
    assert found is not None  # `>` matches anything
    rest = subject[found.end() :]
    return CALLS[found[0]], rest.decode(errors="replace").split(".", 2) if rest else []


def effects_of(subject: bytes, body: bytes) -> Effects:
    """Return what a message on an API subject would make the server do for its sender."""
    call, names = find_call(subject)
    return call.permission(names, body) if callable(call.permission) and names else _NO_EFFECTS
