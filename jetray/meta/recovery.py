"""Forced recovery: one replica of a group that has lost its majority goes on alone.

A request without `confirm` only makes a plan. One that confirms that very plan carries it out.
"""

from typing import Any

from msgspec import json
from msgspec.structs import asdict, replace
from xxhash import xxh3_64_hexdigest

from jetray.meta import queries
from jetray.meta.catalog import Asset
from jetray.meta.draft import Draft
from jetray.meta.letters import Trouble
from jetray.meta.presence import Presence
from jetray.meta.reconciler import Reconciler
from jetray.protocol import errors
from jetray.protocol.api_json import decode_request
from jetray.protocol.operator_api import Casualty, RecoverRequest, RecoveryPlan
from jetray.protocol.traffic import Request
from jetray.replica.assignment import Recovery

_NOTHING_KNOWN = Trouble(0)


def alone_on(asset: Asset, node: str, revision: int, afresh: bool = False) -> Asset:
    """The asset with one peer, which shuns the others. They are deleted once it reports."""
    leaving, next_peer = asset.held, asset.next_peer
    peer = leaving.pop(node, 0)
    if afresh:
        peer, next_peer = next_peer, next_peer + 1
    assignment = replace(
        asset.assignment,
        revision=revision,
        peers={node: peer},
        settled=False,
        recovery=Recovery(revision, peer, next_peer),
    )
    alone = replace(asset, assignment=assignment, next_peer=next_peer, leaving=leaving)
    return replace(alone, target=(node,), voters=(node,), origin=None)


def confirmed(casualties: list[Casualty], body: bytes) -> RecoveryPlan:
    """The plan, marked as done if the request confirms it."""
    confirm = decode_request(body, RecoverRequest).confirm
    plan_id = xxh3_64_hexdigest(json.encode(casualties))
    if confirm not in ("", plan_id):
        raise errors.RESCUE_NOT_APPLIED("the cluster has changed since that plan was made")
    return RecoveryPlan(plan_id, casualties, done=bool(confirm))


class Recoveries:
    def __init__(self, draft: Draft, presence: Presence, reconciler: Reconciler) -> None:
        self._draft = draft
        self._catalog = draft.catalog
        self._presence = presence
        self._reconciler = reconciler

    def recover(self, request: Request) -> dict[str, Any]:
        """Recover a stream and its consumers, as far as they need it."""
        stream = queries.find_stream(self._catalog, request.account, request.names[0])
        stranded = list(filter(self._stranded, [stream, *self._catalog.consumers(stream.group)]))
        if not stranded:
            raise errors.RESCUE_NOT_APPLIED(f"{stream.name} and its consumers have their quorums")
        home = self._survivor(stream)
        if home is None:
            raise errors.RESCUE_NOT_APPLIED(
                f"no working node has a replica of {stream.name}; bring one back, or delete it"
            )
        for asset in stranded:
            self._require_word_from_all(asset)
        survivors = [(asset, self._survivor(asset)) for asset in stranded]
        plan = confirmed([self._casualty(*each, home) for each in survivors], request.body)
        for asset, node in survivors if plan.done else ():
            alone = alone_on(asset, node or home, self._draft.revision, afresh=node is None)
            self._draft.put(alone)
            self._reconciler.mark([asset.group])
        return asdict(plan)

    def _stranded(self, asset: Asset) -> bool:
        working = [node for node in self._working(asset) if node in asset.voters]
        troubled = all(asset.group in self._presence.load(node).troubles for node in working)
        return troubled or 2 * len(working) <= len(asset.voters)

    def _require_word_from_all(self, asset: Asset) -> None:
        for node in self._working(asset):
            if asset.group not in self._presence.load(node).troubles:
                raise errors.RESCUE_NOT_APPLIED(
                    f"{self._catalog.name_of(node)} has not yet said how much it has of"
                    f" {self._catalog.title(asset)}; try again, or stop that node"
                )

    def _working(self, asset: Asset) -> list[str]:
        useless = [*self._reconciler.unusable(asset), *self._reconciler.broken(asset)]
        return [node for node in asset.held if self._presence.online(node) and node not in useless]

    def _trouble(self, asset: Asset, node: str) -> Trouble:
        return self._presence.load(node).troubles.get(asset.group, _NOTHING_KNOWN)

    def _survivor(self, asset: Asset) -> str | None:
        """By Raft's own order of logs: a deposed leader's may be longer, and lack commits."""

        def merit(node: str) -> tuple[int, int, bool, bool]:
            trouble = self._trouble(asset, node)
            return trouble.last_term, trouble.last_index, not trouble.problem, node in asset.voters

        return max(self._working(asset), key=merit, default=None)

    def _casualty(self, asset: Asset, node: str | None, home: str) -> Casualty:
        name_of = self._catalog.name_of
        if node is None:
            loss = "its whole position: it starts again where it was first told to"
        else:
            trouble = self._trouble(asset, node)
            what = "deliveries and acks" if asset.stream else "acknowledged messages and changes"
            loss = f"{what} that never reached {name_of(node)}"
            if trouble.last_index:
                loss += f", whose log ends at index {trouble.last_index}"
            elif asset.assignment.volatile or not trouble.problem:
                loss = f"everything: the replica on {name_of(node)} is empty"
            if trouble.problem:
                loss += f"; it reports: {trouble.problem}"
        abandoned = sorted(name_of(each) for each in asset.held if each != node)
        return Casualty(self._catalog.title(asset), name_of(node or home), abandoned, loss)
