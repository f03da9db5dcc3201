"""The HTTP monitoring port: JSON endpoints, Prometheus metrics and the page.

Every endpoint is read-only. If clients need a login, every path except `/healthz` needs an
operator's.
"""

import asyncio
import base64
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web
from msgspec import json

from jetray.gateway.auth.config import is_loopback
from jetray.gateway.auth.tls import certificate_names
from jetray.gateway.monitor.limits import HTTP_IDLE_S, HTTP_REQUESTS_IN_FLIGHT
from jetray.gateway.monitor.metrics import metrics
from jetray.gateway.monitor.overview import overview
from jetray.gateway.monitor.server_stats import ENDPOINTS, Endpoint, MonitorOptions, ServerStats
from jetray.protocol.handshake import ConnectOptions

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_ENDPOINTS = {f"/{name.lower()}": each for name, each in ENDPOINTS.items() if name != "STATSZ"}
_ENDPOINTS["/overview"] = lambda stats, _: overview(stats)
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class HttpMonitor:
    """Serves the monitoring port, and follows the gateway's TLS settings across reloads."""

    def __init__(self, stats: ServerStats) -> None:
        self._stats, self._auth = stats, stats.context.auth
        self._on_loopback = True
        self._in_flight = 0
        self._reloaded = asyncio.Event()
        self._reload_task: asyncio.Task[None] | None = None
        app = web.Application(middlewares=[self._middleware])
        for path, endpoint in _ENDPOINTS.items():
            app.router.add_get(path, partial(self._handle_endpoint, endpoint))
        for path, (name, kind) in _FILES.items():
            app.router.add_get(path, partial(_handle_file, name, kind))
        app.router.add_get("/metrics", self._handle_metrics)
        self._runner = web.AppRunner(
            app, access_log=None, keepalive_timeout=HTTP_IDLE_S, shutdown_timeout=0
        )

    async def serve(self, sock: socket.socket) -> str:
        """Serve on a listening socket, with TLS if the gateway has it. Returns the page's URL."""
        host, port = sock.getsockname()[:2]
        self._on_loopback = is_loopback(host)
        await self._runner.setup()
        self._auth.listeners.append(self._reloaded.set)
        site = await self._listen(sock)
        self._reload_task = asyncio.create_task(self._follow_reloads(sock, site))
        host = self._stats.info.host
        scheme = "https" if self._auth.tls_context else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"

    async def close(self) -> None:
        if self._reload_task is not None:
            self._reload_task.cancel()
            await asyncio.wait([self._reload_task])
        await self._runner.cleanup()

    async def _listen(self, sock: socket.socket) -> web.SockSite:
        site = web.SockSite(self._runner, sock.dup(), ssl_context=self._auth.tls_context)
        await site.start()
        return site

    async def _follow_reloads(self, sock: socket.socket, site: web.SockSite) -> None:
        """Restart the site and close its connections after each config reload.

        A site keeps one TLS context for life, and a connection keeps the certificate that it came
        with.
        """
        with sock:
            while await self._reloaded.wait():
                self._reloaded.clear()
                await site.stop()
                assert self._runner.server is not None
                for connection in self._runner.server.connections:
                    connection.force_close()
                site = await self._listen(sock)

    @web.middleware
    async def _middleware(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        if request.path == "/healthz":
            return await handler(request)
        if self._in_flight >= HTTP_REQUESTS_IN_FLIGHT:
            raise web.HTTPTooManyRequests()
        self._in_flight += 1
        try:
            await self._authorize(request)
            response = await handler(request)
        finally:
            self._in_flight -= 1
        response.headers.update(_HEADERS)
        return response

    async def _authorize(self, request: web.Request) -> None:
        users = self._auth.users
        cert_names = certificate_names(request.get_extra_info("peercert"))
        presented = _credentials(request.headers.get("Authorization", ""))
        identity, proved = users.identify(presented, "", cert_names)
        if not isinstance(proved, bool):
            proved = await asyncio.shield(proved)
        if (
            identity is None
            or not proved
            or not identity.is_operator(users.account(identity.account))
        ):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="jetray"'})
        # Another site could point its own name at 127.0.0.1, and read this from a browser.
        host = request.host.rpartition(":")[0].strip("[]") or request.host
        if self._on_loopback and not is_loopback(host):
            raise web.HTTPForbidden(text="on loopback, the host must be localhost or an address")

    async def _handle_endpoint(self, endpoint: Endpoint, request: web.Request) -> web.Response:
        try:
            options = msgspec.convert(dict(request.query), MonitorOptions, strict=False)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        fields = await endpoint(self._stats, options)
        body, status = json.encode(fields), fields.get("status_code", 200)
        return web.Response(body=body, status=status, content_type="application/json")

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=await metrics(self._stats), headers=headers)


async def _handle_file(name: str, kind: str, request: web.Request) -> web.Response:
    body = files(__package__).joinpath("page").joinpath(name).read_bytes()
    return web.Response(body=body, content_type=kind, charset="utf-8")


def _credentials(authorization: str) -> ConnectOptions:
    """Parse a bearer token, a user and password, or a token given as a password with no user."""
    scheme, _, value = authorization.encode(errors="replace").partition(b" ")
    if scheme.lower() == b"bearer":
        return ConnectOptions(auth_token=value.strip().decode())
    try:
        user, _, password = base64.b64decode(value).decode(errors="replace").partition(":")
    except ValueError:
        return ConnectOptions()
    if not user:
        return ConnectOptions(auth_token=password)
    return ConnectOptions(user=user, password=password)
