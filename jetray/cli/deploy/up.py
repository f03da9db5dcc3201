"""`jetray up`: run a cluster on this machine, on a Ray of its own.

Only the client and monitoring ports can be beyond loopback, and then they always need a login.
Every process that it starts ends with it.
"""

import asyncio
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import click
from msgspec.structs import replace

from jetray.actors import logs
from jetray.actors.admin_client import ACCESS_FILE, AdminClient, ClusterAccess, read_access
from jetray.actors.data_dir import auth_record, bootstrap, identity
from jetray.actors.limits import LOCK_RETRY_S, LOCK_WAIT_S, STOP_TIMEOUT_S, TICK_S
from jetray.actors.ports import reserve_port
from jetray.actors.ray import local_ray, process_tree
from jetray.actors.spec import NodeSpec, save_spec
from jetray.actors.status import NodeStatus
from jetray.cli.deploy import addresses, pools, ports
from jetray.cli.deploy.addresses import Addresses
from jetray.cli.tables import counted
from jetray.config import config_file, unused_settings
from jetray.config.schema import Config
from jetray.files import (
    DirectoryLocked,
    lock_across_hosts,
    lock_directory,
    make_directory,
    open_private,
)
from jetray.gateway.auth.config import is_loopback
from jetray.terminal import plain

STALL_TIMEOUT_S = 180.0  # for which a start may be idle in all, if no node takes clients yet
NOTICE_S = 60.0  # between the lines that say what a slow start waits for
POLL_S = 0.1
POLL_MAX_S = 1.0  # the pause grows to this, since a status costs a busy machine too
USUAL_CONFIG = "jetray.yaml"
RAY_LOG = "ray.log"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RUN_PREFIX = "jetray-"


@click.command()
@click.option(
    "--nodes",
    type=click.IntRange(1, bootstrap.MAX_LOCAL_NODES),
    help="How many nodes to run.  [default: as many as the directory has, or 3]",
)
@click.option(
    "--port",
    type=click.IntRange(0, ports.MAX_PORT),
    default=4222,
    show_default=True,
    help="The first node's port for clients. The others follow it. 0 picks free ports.",
)
@addresses.listen_option
@click.option(
    "--advertise",
    metavar="HOST[:PORT]",
    envvar="JETRAY_ADVERTISE",
    help="Where clients are told to connect. PORT is the first node's, if it is mapped to another."
    " By default, an address that the nodes listen on [env: JETRAY_ADVERTISE]",
)
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    default=bootstrap.LOCAL_DATA,
    envvar="JETRAY_DATA",
    show_default=True,
    help="Where the nodes keep their data.",
)
@click.option("--config", "file", type=click.Path(path_type=Path), help="A YAML file of settings.")
def up(
    nodes: int | None, port: int, listen: str, advertise: str | None, data: Path, file: Path | None
) -> None:
    """Run a cluster on this machine, until Ctrl-C."""
    config, keys = config_file.load_with_keys(file)
    data = data.expanduser().absolute()
    known = bootstrap.count_nodes(data)
    nodes = nodes or known or bootstrap.LOCAL_NODES
    where = addresses.choose(listen, advertise)
    _check_mapped_port(where.advertised_port, port, nodes)
    names = list(map(bootstrap.node_name, range(nodes)))
    notes = [_origin_of_settings(file), *unused_settings.on_one_machine(config, keys, names)]
    os.umask(0o077)  # for the files and sockets of Ray and of the actors
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            signal.signal(number, _interrupt)

    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if data.exists():
            _lock(data, nodes, stack)
        client_ports, unmonitored = ports.reserve_for_nodes(
            where.listen, port, nodes, config.monitor_port_offset, stack
        )
        if not data.exists():
            make_directory(data)
            _lock(data, nodes, stack)
        cluster = bootstrap.load_or_create_cluster(data, nodes)
        auth = auth_record.record_start(data, config, file)
        auth_record.check_certificates(data, auth)
        config = auth.applied_to(config)
        notes += [*auth_record.explain(data, auth), *unmonitored, *_explain(where, config, data)]
        if where.beyond_loopback and not config.auth.auth_required:
            config = replace(config, token=bootstrap.load_or_create_token(data, cluster))
        run = _make_run_directory(stack)
        links = [reserve_port(bootstrap.LOOPBACK, 0, stack) for _ in range(nodes)]
        specs, urls = [], []
        for index, each in enumerate(client_ports):
            spec = bootstrap.local_spec(index, data, run, cluster, config, each, links)
            told = spec.advertise or where.advertised(index, each)
            specs.append(
                replace(spec, client_host=where.listen, advertise=told, auth_revision=auth.revision)
            )
            # Commands connect directly, unless they need the name that a certificate has.
            direct = addresses.host_and_port(where.local_host, each)
            by_name = advertise and config.tls.cert_file
            urls.append(f"nats://{where.advertised(index, each) if by_name else direct}")
        credentials, seeds = cluster.credentials(config), list(specs[0].seeds)
        access = ClusterAccess(identity.FORMAT, credentials, seeds, urls, config.token, str(run))
        identity.write_json(data / ACCESS_FILE, access)
        stack.callback((data / ACCESS_FILE).unlink, missing_ok=True)
        click.echo(f"Starting {counted(nodes, 'node')} with data in {data}")
        if nodes < known:
            click.echo(f"It holds {known}; streams that need the others will be unavailable.")
        for line in notes:
            click.echo(plain(line))
        _run_on_ray(specs, access, stack, needs_meta=nodes >= known)


def _run_on_ray(
    specs: Sequence[NodeSpec], access: ClusterAccess, stack: ExitStack, needs_meta: bool
) -> NoReturn:
    """Start Ray and the nodes, serve until interrupted, clean up, and exit the process.

    It exits by itself because Ray's exit hooks would wait for processes that are gone.
    """
    code, data, run = 1, Path(specs[0].data_dir).parent, Path(access.run_dir)
    try:
        # Ray prints its warnings to its driver's standard output, whatever `log_to_driver` says.
        sys.stdout = open(data / RAY_LOG, "w", 1, "utf-8", opener=open_private)  # noqa: SIM115
        ray_node = stack.enter_context(local_ray.start_local_ray(run / "ray"))
        signal.signal(signal.SIGTERM, _interrupt)  # Ray has put its own in place
        from jetray.actors.ray.ray_actors import start_node

        local_ray.write_access(data)
        stack.callback((data / local_ray.ACCESS_FILE).unlink, missing_ok=True)
        for spec in specs:
            path = Path(spec.run_dir).with_suffix(".spec")
            save_spec(path, spec)
            start_node(path, spec.name, ray_node)
        asyncio.run(_serve(specs, access, needs_meta))
        code = 0
    except (KeyboardInterrupt, SystemExit):
        code = 0
    except click.ClickException as error:
        error.show()
    except Exception as error:
        traceback.print_exc(file=sys.stdout)
        reason = plain(str(error).strip().partition("\n")[0] or type(error).__name__)
        click.ClickException(f"the cluster has failed: {reason} (see {data / RAY_LOG})").show()
    finally:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        ray_logs, kept = run / "ray/session_latest/logs", data / "ray-logs"
        if code and ray_logs.is_dir():
            with suppress(OSError):
                ray_logs.chmod(0o700)  # the copy gets its mode
                shutil.copytree(ray_logs, kept, dirs_exist_ok=True)
                click.echo(f"Ray's logs are in {kept}", err=True)
        stack.close()
        os._exit(code)


async def _serve(specs: Sequence[NodeSpec], access: ClusterAccess, needs_meta: bool) -> None:
    stop = asyncio.Event()
    for number in _SIGNALS:
        if signal.getsignal(number) is _interrupt:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with AdminClient(access.credentials) as admin:
        watch = asyncio.create_task(_watch(admin, specs, access, needs_meta))
        watch.add_done_callback(lambda _: None if watch.cancelled() else stop.set())
        await stop.wait()
        if watch.done():
            watch.result()
        watch.cancel()
        stop.clear()
        await pools.suspend(Path(specs[0].data_dir).parent, _echo, stop)
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                await asyncio.gather(*(admin.stop(node, False) for node in access.nodes))
    # Closing the loop would put back the default handlers, and a second Ctrl-C must not cut the
    # cleaning up short.
    for number in _SIGNALS:
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)


async def _watch(
    admin: AdminClient, specs: Sequence[NodeSpec], access: ClusterAccess, needs_meta: bool
) -> None:
    statuses = await _wait_until_ready(admin, access, needs_meta, Path(specs[0].data_dir).parent)
    _echo("jetray is ready. Connect to:")
    for node in statuses:
        _echo(plain(f"  nats://{node.url}  ({node.name})"))
    pages = [actor.monitor_url for node in statuses for actor in node.actors if actor.monitor_url]
    if pages:
        _echo(plain(f"Watch it at {', '.join(pages)}"))
    pools.resume(Path(specs[0].data_dir).parent, _echo)
    _echo("Press Ctrl-C to stop.")
    _notify_ready()
    while True:
        await asyncio.sleep(2 * TICK_S)
        _check_ray()


async def _wait_until_ready(
    admin: AdminClient, access: ClusterAccess, needs_meta: bool, data: Path
) -> list[NodeStatus]:
    """Return the nodes' statuses once the cluster serves.

    It waits for as long as any process is working, or once any node has taken clients.
    """
    log, began_s = data / "n*" / logs.FILE, time.monotonic()
    stalled_s, notice_s, has_served = 0.0, NOTICE_S, False
    while True:
        statuses = await asyncio.gather(*map(admin.node_status, access.nodes))
        awaited = _awaited(statuses, needs_meta)
        if awaited is None:
            return [node for node in statuses if node]
        _check_ray()
        waited_s = time.monotonic() - began_s
        pause_s = min(max(POLL_S, waited_s / 50), POLL_MAX_S)
        has_served |= any(node and node.url for node in statuses)
        if not has_served and not process_tree.any_descendant_is_working():
            stalled_s += pause_s
        if stalled_s > STALL_TIMEOUT_S:
            raise click.ClickException(f"the start has stalled, waiting for {awaited}; see {log}")
        if waited_s >= notice_s:
            notice_s = waited_s + NOTICE_S
            _echo(plain(f"Still waiting for {awaited}; see {log}"))
        await asyncio.sleep(pause_s)


def _awaited(statuses: Sequence[NodeStatus | None], needs_meta: bool) -> str | None:
    """Name what the cluster lacks before it serves, if anything. It needs no spare actors."""
    nodes = [node for node in statuses if node]
    if len(nodes) < len(statuses):
        return f"{counted(len(statuses) - len(nodes), 'node')} to answer"
    if closed := [node.name for node in nodes if not node.url]:
        return f"{', '.join(closed)} to take clients"
    if not needs_meta:
        return None
    replicas = (each for node in nodes for actor in node.actors for each in actor.replicas)
    if not any(each.kind == "meta" and each.leader_node for each in replicas):
        return "meta to elect a leader"
    opening = [node.name for node in nodes if not node.ready]
    return f"the replicas of {', '.join(opening)} to open" if opening else None


def _notify_ready() -> None:
    """Tell systemd that the cluster serves, if it runs this as a service with `Type=notify`."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.setblocking(False)
                manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
        except OSError as error:  # the variable may be left from another service
            _echo(plain(f"Could not report being ready at NOTIFY_SOCKET: {error}"))


def _echo(line: str) -> None:
    """Print a line for the user, while `sys.stdout` is redirected to Ray's log."""
    click.echo(line, sys.__stdout__)


def _check_ray() -> None:
    if not local_ray.is_running():
        raise click.ClickException("Ray has died, so the nodes are being stopped")


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _origin_of_settings(file: Path | None) -> str:
    if file:
        return f"Settings are from {file.absolute()}"
    if Path(USUAL_CONFIG).exists():
        return f"Settings are the defaults; {USUAL_CONFIG} is read only with --config"
    return "Settings are the defaults"


def _check_mapped_port(mapped: int, port: int, nodes: int) -> None:
    if mapped and not port:
        raise click.ClickException("--advertise cannot have a port with --port 0")
    if mapped + nodes - 1 > ports.MAX_PORT:
        raise click.ClickException(
            f"{nodes} nodes from the advertised port {mapped} would go past port {ports.MAX_PORT}"
        )


def _explain(where: Addresses, config: Config, data: Path) -> Iterator[str]:
    """Yield the lines that say who can reach the cluster, and how. They hold no secret."""
    host = where.advertised_host
    if not where.beyond_loopback:
        if not is_loopback(host):
            yield f"Clients are told of {host}, but without --listen only this machine can connect."
        return
    encryption = "with TLS" if config.tls.cert_file else "without TLS"
    yield f"Listening on {where.listen} for other machines, {encryption}."
    if where.is_guessed:
        yield f"Clients are told of {host}. If they need another address, pass --advertise."
    if not config.auth.auth_required:
        command = f"jetray env --data {shlex.quote(str(data))}"
        yield f"No login is configured, so clients need the generated token. To see it: {command}"


def _lock(data: Path, nodes: int, stack: ExitStack) -> None:
    """Lock the data directory, and wait for the actors of a killed `jetray up` to leave it."""
    stack.callback(os.close, lock_directory(data))
    stack.callback(os.close, lock_across_hosts(data))
    (data / local_ray.ACCESS_FILE).unlink(missing_ok=True)
    deadline_s = time.monotonic() + LOCK_WAIT_S
    for directory in (data / bootstrap.node_name(index) for index in range(nodes)):
        while directory.exists():
            try:
                os.close(lock_directory(directory))
                break
            except DirectoryLocked:
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(LOCK_RETRY_S)
    with suppress(identity.DataDirError):
        if left := read_access(data):
            _clear_leftovers(Path(left.run_dir), deadline_s)


def _clear_leftovers(run: Path, deadline_s: float) -> None:
    """Remove the run directory of a killed `jetray up`, once its actors have ended."""
    if not run.name.startswith(_RUN_PREFIX):
        return
    with suppress(OSError):
        os.close(lock_directory(run))  # fails if this is a copy of a running cluster's directory
        for path in run.glob("n*/*.sock"):
            while time.monotonic() < deadline_s and bootstrap.is_listening(path):
                time.sleep(LOCK_RETRY_S)
        shutil.rmtree(run)


def _make_run_directory(stack: ExitStack) -> Path:
    """Create and lock a temporary directory whose path is short enough for sockets."""
    parent = bootstrap.short_temp_directory()
    run = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_RUN_PREFIX, dir=parent)))
    stack.callback(os.close, lock_directory(run))
    return run
