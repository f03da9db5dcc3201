"""The functions that `jetray deploy`, `undeploy` and their supervisor run on a labelled host.

Each host's disk has a copy of the settings, so the supervisor can restart on any of them.
"""

import asyncio
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, field, msgpack

from jetray.actors.admin_client import ACCESS_FILE, ClusterAccess
from jetray.actors.data_dir import bootstrap, identity
from jetray.actors.hosts import host_dir, memory_replicas
from jetray.actors.hosts.host_calls import HostError
from jetray.actors.hosts.host_dir import HostProbe, own_dir, run_root
from jetray.actors.reserve import save_file
from jetray.actors.spec import load_spec
from jetray.config.schema import Config, HostsConfig
from jetray.files import make_directory
from jetray.gateway.auth.config import TlsConfig
from jetray.gateway.auth.tls import server_context

_SETTINGS_FILE = "settings"


class Settings(Struct, frozen=True):
    """The configuration that one run of `jetray deploy` gave. A later run has a higher revision."""

    revision: int = field(name="revision")
    config: Config = field(name="config")


class _Revision(Struct):
    revision: int = field(name="revision")


class Inspection(Struct, frozen=True):
    """What `jetray deploy` finds on a host. A field that is added needs a default."""

    probe: HostProbe
    revision: int = 0  # the highest of its settings and of its node's auth config
    config: Config | None = None  # in its node's spec
    listening: bool = False  # its node actor does


def inspect_host() -> Inspection:
    """Check that this host can hold a node, and report what it holds."""
    directory = own_dir()
    if problem := host_dir.socket_path_problem():
        raise HostError(problem)
    try:
        make_directory(directory.data)
        host_dir.write_mark("")
    except OSError as error:
        raise HostError(
            f"Ray's user, with the id {os.geteuid()}, cannot write to {directory.data}:"
            f" {error.strerror}"
        ) from None
    probe, revision = host_dir.probe(), _revision(read_settings())
    with suppress(FileNotFoundError, DecodeError, UnicodeDecodeError):
        if probe.node:
            spec = load_spec(directory.spec)
            listening = bootstrap.is_listening(spec.node_socket)
            return Inspection(probe, max(revision, spec.auth_revision), spec.config, listening)
    return Inspection(probe, revision)


def check_certificates(tls: TlsConfig) -> None:
    try:
        server_context(tls)
    except ValueError as error:
        raise HostError(f"tls: {error}. Each labelled host needs these files") from None


def check_ports_and_mark(hosts: HostsConfig, address: str, mark: str) -> None:
    """Mark this host's data directory, and check that a node could listen on its ports."""
    host_dir.write_mark(mark)
    node = host_dir.probe().node
    if node and host_dir.has_running_actors(node):
        return  # its own actors have them
    wanted = {"port": (hosts.listen, hosts.port), "link_port": (address, hosts.link_port)}
    for key, (host, port) in wanted.items():
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno else str(error)
            raise HostError(f"cannot listen on {host}:{port}: {why}. Set hosts.{key}") from None


def read_settings() -> bytes:
    """Return this host's copy of the encoded `Settings`, which is empty if it has none."""
    try:
        return _settings_file().read_bytes()
    except FileNotFoundError:
        return b""


def save_settings(settings: bytes, access: ClusterAccess | None) -> None:
    """Save the encoded `Settings`, and how commands reach the cluster, unless they are outdated."""
    make_directory(own_dir().data)
    saved = read_settings()
    if _revision(saved) < _revision(settings):
        save_file(_settings_file(), settings)
    if access is not None:
        identity.write_json(own_dir().data / ACCESS_FILE, access)


def list_memory() -> list[str]:
    """Name the memory streams and consumers that this host's node holds."""
    return sorted(memory_replicas.kept_in_memory(own_dir()).values())


def stop_node() -> None:
    """Stop this host's node, and delete the files that stand for a running cluster."""
    directory = own_dir()
    asyncio.run(host_dir.stop_node(directory))
    (directory.data / ACCESS_FILE).unlink(missing_ok=True)
    _settings_file().unlink(missing_ok=True)
    shutil.rmtree(supervisor_directory(), ignore_errors=True)


def supervisor_directory() -> Path:
    """Return where a supervisor on this host keeps the files that do not outlast it."""
    return run_root() / "supervisor"


def _settings_file() -> Path:
    return own_dir().data / _SETTINGS_FILE


def _revision(settings: bytes) -> int:
    try:
        return msgpack.decode(settings, type=_Revision).revision
    except (DecodeError, UnicodeDecodeError):  # none, or a damaged copy that is written again
        return 0
