"""Finds the stream that stores an output, and whether a group may send it outputs at all.

A stream with `discard: new` takes nothing more until its own consumers have made room. If that in
turn needs the group to go on, then both wait for ever once the outbox is full. So such a cycle is
refused. Its edges are the streams' sources, and the targets in groups' claims.
"""

from collections.abc import Callable
from typing import Final

from msgspec import Struct

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.sinks import STREAM
from jetray.meta.catalog.catalog import Catalog
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.subject_owners import SubjectOwners
from jetray.wire.gateway import LeaderClaim

_CACHED_SUBJECTS: Final = 16_384  # of one account
_CACHED_SUBJECT_BYTES: Final = 256


class TargetStream(Struct, frozen=True):
    """A stream as the catalog has it."""

    raft_group: str
    spec: bytes
    config: StreamConfig


class AccountRoutes:
    """One account's streams, by subject."""

    def __init__(
        self,
        account: str,
        streams: dict[str, TargetStream],
        claims: Callable[[], list[LeaderClaim]],
    ) -> None:
        self.streams = streams  # by name
        self.problems: dict[tuple[str, str], str] = {}  # what `problem` has found
        self._account, self._claims = account, claims
        self._owners = SubjectOwners()
        self._by_subject: dict[bytes, TargetStream] = {}
        for name, stream in streams.items():
            self._owners.add(account, stream.config.subjects, name)

    def stream_of(self, subject: bytes) -> TargetStream | None:
        stream = self._by_subject.get(subject)
        if stream is not None:
            return stream
        owners = self._owners.overlapping(self._account, subject.decode(errors="replace"))
        stream = self.streams.get(next(owners, ""))
        if stream is not None and len(subject) <= _CACHED_SUBJECT_BYTES:
            if len(self._by_subject) >= _CACHED_SUBJECTS:
                self._by_subject.clear()
            self._by_subject[subject] = stream
        return stream

    def problem(self, source: str, target: TargetStream) -> str:
        """Return why a group of the stream `source` can send the target nothing, if so."""
        edge = source, target.config.name
        problem = self.problems.get(edge)
        if problem is None:
            problem = self.problems[edge] = self._find_problem(source, target.config)
        return problem

    def _find_problem(self, source: str, config: StreamConfig) -> str:
        if config.sealed:
            return f"stream {config.name} is sealed"
        if config.allow_msg_counter:
            return f"stream {config.name} holds counters, which take no outputs"
        for name in sorted(self._cycle(source, config.name)):
            if name in self.streams and self.streams[name].config.discard == "new":
                return (
                    f"outputs for stream {config.name} would come back to stream {source}, in a"
                    f" cycle through stream {name}, whose discard policy is new"
                )
        return ""

    def _cycle(self, source: str, target: str) -> set[str]:
        """Return the streams that are on some path from `target` back to `source`."""
        edges = [
            (claim.stream, name)
            for claim in self._claims()
            if claim.account == self._account
            for name in claim.targets
        ]
        for name, stream in self.streams.items():
            edges += [(each.name, name) for each in stream.config.origins if not each.remote]
        ahead = _reachable(target, edges)
        if source not in ahead:
            return set()
        return ahead & _reachable(source, [(to, start) for start, to in edges])


class OutputRoutes:
    """Keeps an `AccountRoutes` for each account that commits outputs, as the catalog changes."""

    def __init__(self, catalog: Catalog, leader_table: LeaderTable, accounts: Accounts) -> None:
        self.catalog, self._leader_table, self._accounts = catalog, leader_table, accounts
        self._routes: dict[str, AccountRoutes] = {}
        self._revisions: dict[str, int] = {}  # of the catalog, when each was last compared with it

    def of_account(self, account: str) -> AccountRoutes:
        if self._revisions.get(account) != self.catalog.revision:
            self._revisions[account] = self.catalog.revision
            self._refresh(account)
        return self._routes[account]

    def has_leader_for(self, account: str, subject: bytes) -> bool:
        """Whether some stream's leader claims a subject. The catalog may have yet to say so."""
        nodes, _, _ = self._accounts.sublist(account).match(subject)
        return any(each.kind == STREAM for node in nodes for each in node.plain)

    def on_targets_changed(self, account: str) -> None:
        if account in self._routes:
            self._routes[account].problems.clear()

    def _refresh(self, account: str) -> None:
        """Build the account's routes again if its streams have changed, as few updates do."""
        old, streams = self._routes.get(account), dict[str, TargetStream]()
        for asset in self.catalog.streams(account):
            known = old.streams.get(asset.name) if old else None
            group, spec = asset.raft_group, asset.assignment.spec
            if known is None or (known.raft_group, known.spec) != (group, spec):
                known = TargetStream(group, spec, asset.spec.config)
            streams[asset.name] = known
        if old is None or streams != old.streams:
            self._routes[account] = AccountRoutes(account, streams, self._leader_table.all)


def _reachable(start: str, edges: list[tuple[str, str]]) -> set[str]:
    following: dict[str, list[str]] = {}
    for origin, to in edges:
        following.setdefault(origin, []).append(to)
    found, waiting = {start}, [start]
    while waiting:
        new = [each for each in following.get(waiting.pop(), []) if each not in found]
        found.update(new)
        waiting += new
    return found
