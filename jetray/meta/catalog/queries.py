"""The calls that only read the catalog.

Meta's leader answers them. If it is absent or slow, the gateway does, from its own copy, which may
be stale. So no handler here changes the catalog or proposes anything.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from jetray.meta.catalog.catalog import Asset, Catalog
from jetray.meta.limits import LIST_PAGE, NAMES_PAGE
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.backup_api import is_staging_account
from jetray.protocol.api.cluster_api import StreamPageRequest
from jetray.protocol.subjects import overlap
from jetray.wire.api_bodies import AssetLocation
from jetray.wire.api_call import EMPTY_PAGE, ApiCall, Fields, Permission, Retry
from jetray.wire.gateway import ApiRequest


def find_stream(catalog: Catalog, account: str, name: str) -> Asset:
    asset = catalog.stream(account, name)
    if asset is None:
        raise errors.STREAM_NOT_FOUND()
    return asset


def find_node(catalog: Catalog, name: str, among: Iterable[str] | None = None) -> str | None:
    """Find a node by its id or its name. Of several with one name, the last to have joined."""
    nodes = list(catalog.nodes if among is None else among)
    if name in nodes:
        return name
    named = [node for node, record in catalog.nodes.items() if record.info.name == name]
    return next((node for node in reversed(named) if node in nodes), None)


def location_of(asset: Asset, changed: bool = False) -> AssetLocation:
    return AssetLocation(asset.raft_group, asset.assignment.revision, changed)


@dataclass
class CatalogQueries:
    """The handlers of the calls that only read a catalog."""

    catalog: Catalog

    @ApiCall("STREAM.FIND", Permission.INTERNAL, Retry.READ_ONLY)
    def find(self, request: ApiRequest) -> AssetLocation:
        return location_of(find_stream(self.catalog, request.account, request.names[0]))

    @ApiCall(
        "$JS.API.STREAM.NAMES",
        Permission.USER,
        Retry.READ_ONLY,
        on_error=EMPTY_PAGE | {"streams": None},
    )
    def names(self, request: ApiRequest) -> Fields:
        page, streams = _page(self.catalog, request, NAMES_PAGE)
        return page | {"streams": [stream.name for stream in streams]}

    @ApiCall(
        "$JS.API.STREAM.LIST",
        Permission.USER,
        Retry.READ_ONLY,
        on_error=EMPTY_PAGE | {"streams": []},
    )
    def listing(self, request: ApiRequest) -> Fields:
        """Give each stream's Raft group. The gateway then asks their leaders for the infos."""
        page, streams = _page(self.catalog, request, LIST_PAGE)
        return page | {"streams": {stream.name: stream.raft_group for stream in streams}}

    @ApiCall("ACCOUNT.NAMES", Permission.INTERNAL, Retry.READ_ONLY)
    def accounts(self, request: ApiRequest) -> Fields:
        """Count each account's streams."""
        names = [name for name in self.catalog.accounts() if not is_staging_account(name)]
        return {"accounts": {name: self.catalog.stream_count(name) for name in names}}


def _page(catalog: Catalog, request: ApiRequest, limit: int) -> tuple[Fields, list[Asset]]:
    wanted, account = decode_request(request.body, StreamPageRequest), request.account
    if wanted.subject:
        subject = wanted.subject.encode()
        matching = [each for each in catalog.streams(account) if _listens(each, subject)]
        total = len(matching)
        offset = min(max(wanted.offset, 0), total)
        streams = matching[offset : offset + limit]
    else:
        total = catalog.stream_count(account)
        offset = min(max(wanted.offset, 0), total)
        streams = list(catalog.streams(account, offset, offset + limit))
    return {"total": total, "offset": offset, "limit": limit}, streams


def _listens(stream: Asset, subject: bytes) -> bool:
    return any(overlap(each.encode(), subject) for each in stream.spec.config.subjects)
