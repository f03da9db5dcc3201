"""An operator's way in: a link to a node actor, which works whether or not its gateway does."""

import asyncio
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

from msgspec import Struct, field

from jetray.actors import control, identity
from jetray.actors.asking import Asking
from jetray.actors.limits import STATUS_S
from jetray.actors.status import ClusterStatus, NodeStatus
from jetray.config import Config
from jetray.link.directory import Endpoint
from jetray.link.handshake import Credentials, GreetingRefused
from jetray.link.limits import VERSION
from jetray.link.post import LinkPost
from jetray.protocol.letters import Address, Letter

ACCESS_FILE = "access.json"


class Access(Struct, frozen=True):
    """How to reach a running cluster. Whatever runs it keeps this in its data directory."""

    format: int = field(name="format")
    credentials: Credentials = field(name="credentials")
    nodes: list[Endpoint] = field(name="nodes")
    urls: list[str] = field(name="urls")
    token: str = field(name="token")
    # A temporary directory, which a `jetray up` that was killed leaves behind.
    run: str = field(name="run", default="")

    def __repr__(self) -> str:
        return f"Access(urls={self.urls!r})"  # the rest holds secrets


def read_access(data: Path) -> Access | None:
    return identity.read_file(data / ACCESS_FILE, Access)


class OtherLinkVersion(ConnectionError):
    """The running nodes cannot talk to this version of jetray."""


class Console:
    def __init__(self, credentials: Credentials) -> None:
        self._post = LinkPost(Address("", "C" + secrets.token_hex(5)), credentials, self)
        self._asking = Asking(self._post)
        self._linked: dict[Endpoint, Address] = {}
        self._lost = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._post.close()

    async def require_same_version(self, access: Access) -> None:
        """Raises `OtherLinkVersion`, with what to do about it, if any node speaks another."""
        refusals = await asyncio.gather(*map(self._refuses_greetings, access.nodes))
        if urls := [url for url, refused in zip(access.urls, refusals, strict=True) if refused]:
            step = (
                "Stop `jetray up` and start it again"
                if access.run
                else "Run `jetray down` and then `ray up`"
            )
            raise OtherLinkVersion(
                f"the nodes at {', '.join(urls)} refuse link version {VERSION}, so they run a"
                " version of jetray that cannot talk to this one, nor be restarted node by node."
                f" {step}. That empties memory streams, so back them up first."
                " Nothing has been stopped or changed."
            )

    async def node_status(self, node: Endpoint) -> NodeStatus | None:
        actor = await self._reach(node)
        return await self._asking.ask(actor, NodeStatus, 2 * STATUS_S) if actor else None

    async def cluster_status(self, nodes: Sequence[Endpoint]) -> ClusterStatus | None:
        """As the first of these nodes that answers sees it."""
        for node in nodes:
            if (actor := await self._reach(node)) and (
                status := await self._asking.ask(actor, ClusterStatus, 3 * STATUS_S, True)
            ):
                return status
        return None

    async def ask_meta(self, nodes: Sequence[Endpoint], action: str, body: bytes = b"") -> str:
        """Meta's JSON, by way of the first node that gets any; or nothing."""
        question = partial(control.AskMeta, action=action, body=body)
        # Those that are linked first, since one that is down may take seconds to fail.
        for node in sorted(nodes, key=lambda node: not self._is_linked(node)):
            if (actor := await self._reach(node)) and (
                answer := await self._asking.put(actor, question, str, 2 * STATUS_S)
            ):
                return answer
        return ""

    async def reload(
        self, node: Endpoint, config: Config, revision: int, trial: bool
    ) -> control.ReloadAnswer | None:
        """None if the node does not answer."""
        if (actor := await self._reach(node)) is None:
            return None
        config = config.with_hashed_link_secret()
        question = partial(control.Reload, config=config, revision=revision, trial=trial)
        return await self._asking.put(actor, question, control.ReloadAnswer, 2 * STATUS_S)

    async def stop(self, node: Endpoint, gently: bool, again: bool = False) -> None:
        """Returns once the node has ended its actors, or cannot be reached."""
        actor = await self._reach(node)
        if actor is not None:
            control.tell(self._post, control.Stop(gently, again), actor)
            while self._post.is_up(actor):
                self._lost.clear()
                await self._lost.wait()

    def deliver(self, letter: Letter) -> None:
        message = control.read(letter)
        if isinstance(message, control.Answer):
            self._asking.answered(message)

    def link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._asking.link_lost(actor)
            self._lost.set()

    def directory_changed(self) -> None:
        """It is sent no directory."""

    def flush(self) -> None:
        """It saves nothing up."""

    async def _refuses_greetings(self, node: Endpoint) -> bool:
        for _ in range(2):  # a node that is ending may hang up once
            try:
                self._linked[node] = await self._post.meet(node)
            except GreetingRefused:
                continue
            except OSError:
                return False
            return False
        return True

    def _is_linked(self, node: Endpoint) -> bool:
        return node in self._linked and self._post.is_up(self._linked[node])

    async def _reach(self, node: Endpoint) -> Address | None:
        if not self._is_linked(node):
            try:
                self._linked[node] = await self._post.meet(node)
            except OSError:
                return None
        return self._linked[node] if self._is_linked(node) else None
