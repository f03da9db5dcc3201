"""Finds the cluster that a command is for, and sends it API requests.

`--server` comes first, then `--data`, then `NATS_URL`, then a cluster in a default data directory,
then the one that `jetray deploy` last started from this machine.
"""

import asyncio
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import nats.errors
from msgspec import Struct, json
from msgspec.structs import replace
from nats.aio.client import Client

from jetray.actors.admin_client import ClusterAccess, read_access
from jetray.actors.data_dir.bootstrap import HOST_DATA, LOCAL_DATA
from jetray.actors.existing_ray import last_deployment
from jetray.config.config_file import parse_duration
from jetray.gateway.auth.account_tokens import SigningKey
from jetray.login import DEFAULT_URL, CannotConnect, Login
from jetray.protocol.api.errors import ErrorReply

T = TypeVar("T")


class Duration(click.ParamType[float]):
    """A command-line duration, such as `30s` or `1h30m`, in seconds."""

    name = "duration"

    def convert(self, value: Any, *_: Any) -> float:
        try:
            return parse_duration(str(value))
        except ValueError as error:
            self.fail(str(error))


class RequestFailed(click.ClickException):
    """The cluster answered with an error, or not at all."""


class RequestRefused(RequestFailed):
    """The cluster rejected the request, as opposed to being unavailable or silent."""


class ApiSession:
    """A NATS connection for JSON API requests."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self.client = client
        self._timeout_s = timeout_s
        self._violation: asyncio.Future[Exception] = asyncio.Future()

    def on_error(self, error: Exception) -> None:
        """Fail requests on a permissions violation, which a server sends in place of a reply."""
        if "permissions violation" in str(error) and not self._violation.done():
            self._violation.set_result(error)

    async def request(self, subject: str, kind: type[T], body: Any = None) -> T:
        """Send a JSON request, and decode the answer as `kind`. Raises `RequestFailed`."""
        data = b"" if body is None else json.encode(body)
        pending = asyncio.create_task(self.client.request(subject, data, self._timeout_s))
        outcomes: list[asyncio.Future[Any]] = [pending, self._violation]
        try:
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not pending.done():
                raise RequestRefused(f"{subject}: {self._violation.result()}")
            reply = pending.result()
        except nats.errors.NoRespondersError:
            raise RequestFailed(f"nothing answers {subject}: is that server jetray?") from None
        except TimeoutError:
            raise RequestFailed(f"no answer to {subject} in {self._timeout_s:g} s") from None
        except nats.errors.Error as error:
            raise RequestFailed(f"{subject}: {error}") from None
        finally:
            pending.cancel()
        if problem := json.decode(reply.data, type=ErrorReply).error:
            raise (RequestFailed if problem.code == 503 else RequestRefused)(problem.description)
        return json.decode(reply.data, type=kind)


class Target(Struct, frozen=True):
    """The cluster that a command is for, and how to log in to it."""

    urls: list[str]
    token: str | None
    timeout_s: float
    access: ClusterAccess | None = None  # if it was found through its data directory
    login: Login = Login()  # every credential except the token

    def __repr__(self) -> str:
        return "Target(...)"  # its token and its URLs hold secrets

    def logged_in_to(self, account: str) -> "Target":
        """Return this target with an operator's login to an account, from its data directory."""
        assert self.access is not None
        token = SigningKey(self.access.credentials.secret).make_token(account, time.time())
        login = replace(self.login, user=None, password=None, nkey=None)
        return replace(self, token=token, login=login)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[ApiSession]:
        client, login = Client(), replace(self.login, token=self.token)
        session = ApiSession(client, self.timeout_s)
        try:
            await login.connect(client, self.urls, "jetray", session.on_error)
        except CannotConnect as error:
            raise RequestFailed(str(error)) from None
        try:
            yield session
        finally:
            await client.close()

    async def request(self, subject: str, kind: type[T], body: Any = None) -> T:
        """Make one API request, on a connection of its own."""
        async with self.connect() as session:
            return await session.request(subject, kind, body)


data_option = click.option(
    "--data",
    type=click.Path(path_type=Path),
    envvar="JETRAY_DATA",
    help="The data directory of a cluster run from this machine [env: JETRAY_DATA]",
)


def data_directories(data: Path | None) -> list[Path]:
    """List the directories in which to look for a running cluster, in order."""
    return [data] if data else [LOCAL_DATA, HOST_DATA.expanduser()]


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that name a cluster, and pass the command a `Target` first."""
    return _with_target_from(_find, command)


def with_optional_target(command: Callable[..., None]) -> Callable[..., None]:
    """Like `with_target`, but pass None if no server is named and no cluster is found."""
    return _with_target_from(_find_if_any, command)


def _with_target_from(
    find: Callable[[str | None, str | None, Path | None, float], Target | None],
    command: Callable[..., None],
) -> Callable[..., None]:
    @click.option("-s", "--server", metavar="URLS", help="Comma-separated URLs [env: NATS_URL]")
    @click.option("--token", envvar="NATS_TOKEN", help="The client token [env: NATS_TOKEN]")
    @click.option("--user", envvar="NATS_USER", help="A user, or a token [env: NATS_USER]")
    @click.option("--password", envvar="NATS_PASSWORD", help="Its password [env: NATS_PASSWORD]")
    @click.option("--nkey", envvar="NATS_NKEY", help="A user's NKey seed file [env: NATS_NKEY]")
    @click.option("--tlsca", envvar="NATS_CA", help="The CA file to trust [env: NATS_CA]")
    @click.option("--tlscert", envvar="NATS_CERT", help="A client certificate [env: NATS_CERT]")
    @click.option("--tlskey", envvar="NATS_KEY", help="Its key file [env: NATS_KEY]")
    @click.option(
        "--tlsfirst", envvar="NATS_TLSFIRST", is_flag=True, help="Start with the TLS handshake."
    )
    @data_option
    @click.option("--timeout", type=Duration(), default="15s", help="How long to wait for a reply.")
    @functools.wraps(command)
    def run(
        server: str | None, token: str | None, data: Path | None, timeout: float, **rest: Any
    ) -> None:
        login = Login(**{key: rest.pop(key) for key in Login.__struct_fields__ if key != "token"})
        target = find(server, token, data, timeout)
        command(target and replace(target, login=login), **rest)

    return run


def with_session(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Like `with_target`, for an async command that is passed a connected `ApiSession` first."""

    async def run(target: Target, **options: Any) -> None:
        async with target.connect() as session:
            await command(session, **options)

    @with_target
    @functools.wraps(command)
    def blocking(target: Target, **options: Any) -> None:
        asyncio.run(run(target, **options))

    return blocking


def _find_if_any(
    server: str | None, token: str | None, data: Path | None, timeout_s: float
) -> Target | None:
    is_named = server or (not data and os.environ.get("NATS_URL"))
    is_found = is_named or any(map(read_access, data_directories(data)))
    return _find(server, token, data, timeout_s) if is_found else None


def _find(server: str | None, token: str | None, data: Path | None, timeout_s: float) -> Target:
    access = None
    if data and not server:
        access = read_access(data) or last_deployment.fetch_access(data)
        if access is None:
            raise click.ClickException(f"no cluster is running on {data}")
    elif not (server := server or os.environ.get("NATS_URL")):
        access = next(filter(None, map(read_access, data_directories(None))), None)
        access = access or last_deployment.fetch_access(None)
    if access is not None:
        return Target(access.urls, token or access.token or None, timeout_s, access)
    urls = [url.strip() for url in (server or DEFAULT_URL).split(",")]
    return Target([url if "://" in url else f"nats://{url}" for url in urls], token, timeout_s)
