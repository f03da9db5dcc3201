"""Questions that any catalog can answer: the leader's, or a gateway's while there is no leader."""

from collections.abc import Callable, Iterable
from typing import Any

from jetray.meta.catalog.catalog import Asset, Catalog
from jetray.meta.limits import LIST_PAGE, NAMES_PAGE
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.backup_api import is_staging_account
from jetray.protocol.api.cluster_api import StreamPageRequest
from jetray.protocol.subjects import overlap
from jetray.wire.gateway import ApiRequest

Fields = dict[str, Any]


def find_stream(catalog: Catalog, account: str, name: str) -> Asset:
    asset = catalog.stream(account, name)
    if asset is None:
        raise errors.STREAM_NOT_FOUND()
    return asset


def find_node(catalog: Catalog, name: str, among: Iterable[str] | None = None) -> str | None:
    """A node by its id or its name. Of several with one name, the last to have joined."""
    nodes = list(catalog.nodes if among is None else among)
    if name in nodes:
        return name
    named = [node for node, record in catalog.nodes.items() if record.info.name == name]
    return next((node for node in reversed(named) if node in nodes), None)


def location_of(asset: Asset) -> Fields:
    """What a gateway needs in order to wait for a group's route."""
    return {"group": asset.raft_group, "revision": asset.assignment.revision}


def _find(catalog: Catalog, request: ApiRequest) -> Fields:
    return location_of(find_stream(catalog, request.account, request.names[0]))


def _names(catalog: Catalog, request: ApiRequest) -> Fields:
    page, streams = _page(catalog, request, NAMES_PAGE)
    return page | {"streams": [stream.name for stream in streams]}


def _list(catalog: Catalog, request: ApiRequest) -> Fields:
    page, streams = _page(catalog, request, LIST_PAGE)
    return page | {"streams": {stream.name: stream.raft_group for stream in streams}}


def _accounts(catalog: Catalog, request: ApiRequest) -> Fields:
    """How many streams each account has."""
    names = [name for name in catalog.accounts() if not is_staging_account(name)]
    return {"accounts": {name: catalog.stream_count(name) for name in names}}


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


QUERIES: dict[str, Callable[[Catalog, ApiRequest], Fields]] = {
    "STREAM.FIND": _find,
    "STREAM.NAMES": _names,
    "STREAM.LIST": _list,
    "ACCOUNT.NAMES": _accounts,
}
