"""The operator's client: it links straight to node actors, so needs no gateway or login.

It holds no state of the cluster. A node that cannot be reached gives an empty answer, not an error.
"""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from msgspec import Struct, field

from jetray.actors import control
from jetray.actors.data_dir import identity
from jetray.actors.host_report import HostReports
from jetray.actors.limits import HOST_REPORT_TIMEOUT_S, STATUS_TIMEOUT_S
from jetray.actors.rpc import RequestFactory, RpcClient
from jetray.actors.status import ClusterStatus, NodeStatus
from jetray.config.schema import Config
from jetray.link.directory import Endpoint
from jetray.link.handshake import Credentials, GreetingRefused
from jetray.link.limits import VERSION
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address, Envelope

ACCESS_FILE = "access.json"
_NODE_TIMEOUT_S = 2 * STATUS_TIMEOUT_S

T = TypeVar("T")


class ClusterAccess(Struct, frozen=True):
    """How to reach a running cluster. `jetray up`, or the head, keeps it in its data directory."""

    format: int = field(name="format")
    credentials: Credentials = field(name="credentials")
    nodes: list[Endpoint] = field(name="nodes")
    urls: list[str] = field(name="urls")
    token: str = field(name="token")
    # A temporary directory, which a `jetray up` that was killed leaves behind.
    run_dir: str = field(name="run", default="")
    deployed: bool = field(name="deployed", default=False)  # by `jetray deploy`

    def __repr__(self) -> str:
        return f"ClusterAccess(urls={self.urls!r})"  # the rest holds secrets


def read_access(data: Path) -> ClusterAccess | None:
    return identity.read_json(data / ACCESS_FILE, ClusterAccess)


class LinkVersionMismatch(ConnectionError):
    """The running nodes speak another link version than this release of jetray."""


class AdminClient:
    """Sends status, reload, stop and meta requests to node actors. Use it in a `with` block."""

    def __init__(self, credentials: Credentials) -> None:
        self._transport = LinkTransport(Address("", "C" + secrets.token_hex(5)), credentials, self)
        self._rpc = RpcClient(self._transport)
        self._linked: dict[Endpoint, Address] = {}
        self._link_down = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    async def require_same_version(self, access: ClusterAccess) -> None:
        """Raise `LinkVersionMismatch`, with advice, if any node refuses this link version."""
        refusals = await asyncio.gather(*map(self._refuses_handshake, access.nodes))
        if urls := [url for url, refused in zip(access.urls, refusals, strict=True) if refused]:
            step = "Run `jetray down` and then `ray up`"
            if access.run_dir:
                step = "Stop `jetray up` and start it again"
            elif access.deployed:
                step = "Run `jetray undeploy` and then `jetray deploy`"
            raise LinkVersionMismatch(
                f"the nodes at {', '.join(urls)} refuse link version {VERSION}, so they run a"
                " version of jetray that cannot talk to this one, nor be restarted node by node."
                f" {step}. That empties memory streams, so back them up first."
                " Nothing has been stopped or changed."
            )

    async def node_status(self, node: Endpoint) -> NodeStatus | None:
        return await self._request(node, control.StatusRequest, NodeStatus)

    async def cluster_status(self, nodes: Sequence[Endpoint]) -> ClusterStatus | None:
        """Return the cluster's status as seen by the first of these nodes that answers."""
        request = partial(control.StatusRequest, cluster=True)
        for node in nodes:
            if status := await self._request(node, request, ClusterStatus, 3 * STATUS_TIMEOUT_S):
                return status
        return None

    async def host_reports(self, nodes: Sequence[Endpoint]) -> HostReports | None:
        """Have every node measure its host, through the first of these nodes that answers."""
        request = partial(control.StatusRequest, cluster=True, host=True)
        wait_s = HOST_REPORT_TIMEOUT_S + STATUS_TIMEOUT_S
        for node in nodes:
            if reports := await self._request(node, request, HostReports, wait_s):
                return reports
        return None

    async def request_meta(self, nodes: Sequence[Endpoint], action: str, body: bytes = b"") -> str:
        """Send a request to meta through any node. Returns its JSON, or "" if none answers."""
        request = partial(control.MetaRequest, action=action, body=body)
        # Linked nodes come first, since one that is down may take seconds to fail.
        for node in sorted(nodes, key=lambda node: not self._is_linked(node)):
            if answer := await self._request(node, request, str):
                return answer
        return ""

    async def reload(
        self, node: Endpoint, config: Config, revision: int, dry_run: bool
    ) -> control.ReloadResult | None:
        """Give a node the auth settings of `config`. Returns None if the node does not answer."""
        config = config.with_hashed_link_secret()
        request = partial(control.ReloadRequest, config=config, revision=revision, dry_run=dry_run)
        return await self._request(node, request, control.ReloadResult)

    async def stop(self, node: Endpoint, graceful: bool, restart: bool = False) -> None:
        """Stop a node. Returns once it has ended its actors, or cannot be reached."""
        actor = await self._connect(node)
        if actor is not None:
            control.send(self._transport, control.Stop(graceful, restart), actor)
            while self._transport.is_up(actor):
                self._link_down.clear()
                await self._link_down.wait()

    def deliver(self, envelope: Envelope) -> None:
        message = control.decode(envelope)
        if isinstance(message, control.ControlResponse):
            self._rpc.on_response(message.id, message.result)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._rpc.on_link_down(actor)
            self._link_down.set()

    def on_directory_changed(self) -> None:
        """Do nothing: an admin client is sent no directory."""

    def flush(self) -> None:
        """Do nothing: an admin client buffers nothing."""

    async def _request(
        self, node: Endpoint, build: RequestFactory, kind: type[T], wait_s: float = _NODE_TIMEOUT_S
    ) -> T | None:
        return await self._rpc.request(await self._connect(node), build, kind, wait_s)

    async def _refuses_handshake(self, node: Endpoint) -> bool:
        for _ in range(2):  # a node that is ending may hang up once
            try:
                self._linked[node] = await self._transport.connect(node)
            except GreetingRefused:
                continue
            except OSError:
                pass  # it is down, which says nothing of its version
            return False
        return True

    def _is_linked(self, node: Endpoint) -> bool:
        return node in self._linked and self._transport.is_up(self._linked[node])

    async def _connect(self, node: Endpoint) -> Address | None:
        if not self._is_linked(node):
            with suppress(OSError):
                self._linked[node] = await self._transport.connect(node)
        return self._linked[node] if self._is_linked(node) else None
