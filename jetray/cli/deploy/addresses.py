"""Works out where `jetray up` listens, and at which address it tells clients to connect.

Nothing here resolves a name or sends a packet.
"""

import re
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import click
import psutil
from msgspec import Struct

from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.gateway.auth.config import is_loopback

WILDCARDS = ("0.0.0.0", "::")
_HOST_NAME = re.compile(r"(?![\d.]+$)[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*):(\d{1,5})", re.ASCII)
_ROUTES = Path("/proc/net/route")


class Addresses(Struct, frozen=True):
    """The address that the nodes listen on, and the one that their clients are told of."""

    listen: str
    advertised_host: str
    advertised_port: int = 0  # the first node's, if a port is mapped to another outside
    is_guessed: bool = False  # the advertised host is one of several that the wildcard covers

    @property
    def beyond_loopback(self) -> bool:
        return not is_loopback(self.listen)

    @property
    def local_host(self) -> str:
        """The address at which a program on this machine reaches the nodes."""
        return LOOPBACK if self.listen in WILDCARDS else self.listen

    def advertised(self, index: int, port: int) -> str:
        """Return the host:port to tell clients of, for the node that listens on `port`."""
        mapped = self.advertised_port and self.advertised_port + index
        return host_and_port(self.advertised_host, mapped or port)


listen_option = click.option(
    "--listen",
    metavar="ADDRESS",
    default=LOOPBACK,
    envvar="JETRAY_LISTEN",
    show_default=True,
    help="The IP address for clients and monitoring. 0.0.0.0 is every IPv4 address of this"
    " machine, and :: adds IPv6 [env: JETRAY_LISTEN]",
)


def choose(listen: str, advertise: str | None) -> Addresses:
    """Check `--listen` and `--advertise`, and fill in the advertised host if there is none."""
    listen = parse_listen(listen)
    if advertise:
        return Addresses(listen, *_parse_advertise(advertise))
    if listen in WILDCARDS:
        return Addresses(listen, _own_address(ipv6_too=listen == "::"), is_guessed=True)
    return Addresses(listen, listen)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_listen(text: str) -> str:
    """Return the IP address that `--listen` names, in its usual form."""
    address = _parse_ip(LOOPBACK if text.lower() == "localhost" else text)
    if address is None or address.is_multicast:
        raise click.ClickException(
            f"--listen needs an IP address of this machine, or 0.0.0.0 or :: for all of them,"
            f" and not {text!r}. A name goes in --advertise, and a port in --port"
        )
    return str(address)


def _parse_advertise(text: str) -> tuple[str, int]:
    with_port = _HOST_AND_PORT.fullmatch(text)
    host, port = (with_port[1], int(with_port[2])) if with_port else (text, 0)
    address = _parse_ip(host)
    if not (address or _HOST_NAME.fullmatch(host)) or (with_port and not 0 < port <= 65535):
        raise click.ClickException(
            f"--advertise needs HOST or HOST:PORT, such as broker.example.com or"
            f" [2001:db8::1]:4222, and not {text!r}"
        )
    if address and address.is_unspecified:
        raise click.ClickException(
            f"clients cannot connect to {address}; give --advertise a name or address of this"
            " machine, or leave it out"
        )
    return str(address or host), port


def _parse_ip(text: str) -> IPv4Address | IPv6Address | None:
    """Parse an IP address, with or without brackets. One with a zone means nothing elsewhere."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address


def _own_address(ipv6_too: bool) -> str:
    """Return the address at which other machines most likely reach this one, or else loopback.

    IPv4 comes before IPv6, and the interface of the default route before the others.
    """
    families = (socket.AF_INET, socket.AF_INET6) if ipv6_too else (socket.AF_INET,)
    states, default = psutil.net_if_stats(), _default_interface()
    found = [
        (address.version, name != default, str(address))
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup
        for entry in entries
        if entry.family in families and (address := _parse_ip(entry.address))
        if not (address.is_loopback or address.is_link_local)
    ]
    return min(found, key=lambda each: each[:2])[2] if found else LOOPBACK


def _default_interface() -> str | None:
    """Name the interface of the IPv4 default route with the lowest metric."""
    with suppress(OSError, ValueError):  # only Linux has the table, and it may have no such route
        rows = (line.split() for line in _ROUTES.read_text().splitlines()[1:])
        return min((int(row[6]), row[0]) for row in rows if row[1] == row[7] == "00000000")[1]
    return None
