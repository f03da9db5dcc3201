"""`jetray host`: the commands that cluster.yaml runs on each machine.

`start` leaves a running Ray alone, so `ray up` can be run again at any time.
"""

import asyncio
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil

from jetray.actors import logs
from jetray.actors.admin_client import ACCESS_FILE
from jetray.actors.data_dir import auth_record, bootstrap
from jetray.actors.hosts import host_agent, memory_replicas, ray_tls
from jetray.actors.hosts.host_agent import RayCommand
from jetray.actors.hosts.host_dir import DATA_DIR_VARIABLE, HostDir, run_root
from jetray.actors.hosts.limits import SOCKET_PATH_BYTES
from jetray.actors.limits import STOP_TIMEOUT_S
from jetray.actors.ray import ray_settings
from jetray.config import config_file, unused_settings
from jetray.config.schema import LogConfig
from jetray.files import make_directory, open_private
from jetray.meta.api.node_removal import summarize_reasons
from jetray.terminal import plain

POLL_S = 0.2
LOG_LINES = 20

_data = click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    default=bootstrap.HOST_DATA,
    envvar="JETRAY_DATA",
    show_default=True,
    callback=lambda _, __, path: path.expanduser().absolute(),
    help="This host's data directory.",
)
_config = click.option(
    "--config",
    "file",
    type=click.Path(path_type=Path),
    help="A YAML file of settings. Only the head uses it.",
)
_command = click.argument("command", nargs=-1, required=True, metavar="-- ray start ...")


@click.group()
def host() -> None:
    """Start or stop one machine of a `ray up` cluster."""


@host.command()
@_data
@_config
@_command
def start(data: Path, file: Path | None, command: tuple[str, ...]) -> None:
    """Start Ray with the settings that jetray needs, unless it runs already.

    On the head it also starts the supervisor, or restarts it, which reads the settings anew.
    """
    ray = RayCommand(command)
    if command[:2] != ("ray", "start") or not (ray.is_head or ray.option("--address")):
        raise click.UsageError("end with `-- ray start --head ...` or `-- ray start --address=...`")
    if len(os.fsencode(run_root() / "01234567/A0123456789.sock")) > SOCKET_PATH_BYTES:
        raise click.ClickException(f"{run_root()} is too long a path for the sockets in it")
    config = config_file.load(file)
    if ray.is_head:
        notes = [*unused_settings.on_hosts(config, ray.worker_addresses())]
        notes += auth_record.explain(data, auth_record.for_start(data, config))
    else:
        notes = ["--config has no effect: every host gets its settings from the head"] * bool(file)
    for line in notes:
        click.echo(plain(line))
    directory = HostDir(data)
    make_directory(data)
    process = None
    if not host_agent.is_running(directory):
        environment = os.environ | {DATA_DIR_VARIABLE: str(data)}  # copied before Ray is imported
        environment |= ray_tls.set_up(ray.address())
        with open(directory.log, "ab", opener=open_private) as log:
            process = subprocess.Popen(
                _own_command("run", data, file, command),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=data,
                start_new_session=True,
            )
    while not (running := host_agent.find_process(directory)):
        if process.poll() is not None if process else not host_agent.is_running(directory):
            lines = click.unstyle(directory.log.read_text(errors="replace")).splitlines()
            heading = f"Ray did not start; {directory.log} ends:"
            raise click.ClickException("\n".join([heading, *lines[-LOG_LINES:]]))
        time.sleep(POLL_S)
    if process is None and ray.is_head:
        if not ray_tls.is_on(running.environ()):
            raise click.ClickException(
                "an older jetray started Ray here without TLS; run `jetray down`, then `ray up`"
            )
        running.send_signal(signal.SIGHUP)
    click.echo("Ray has started" if process else "Ray was running, and is left as it is")


@host.command()
@_data
@click.option("--forget-ray", is_flag=True, help="On the head, when every host is stopping.")
@click.option(
    "--force",
    is_flag=True,
    envvar=memory_replicas.FORCE_VARIABLE,
    help="Stop even if this host has the last copy of a memory stream or consumer.",
)
def stop(data: Path, forget_ray: bool, force: bool) -> None:
    """Stop jetray and its Ray on this machine, and nothing else. The data on disk stays."""
    directory = HostDir(data)
    if not force and (last_copies := asyncio.run(memory_replicas.last_copies(directory))):
        raise click.ClickException(
            plain(f"this host's memory may have the last copy of {summarize_reasons(last_copies)}.")
            + " Move them first, with `jetray node drain`; or pass --force to lose them"
        )
    if running := host_agent.find_process(directory):
        with suppress(psutil.NoSuchProcess):
            running.terminate()
        psutil.wait_procs([running], 2 * STOP_TIMEOUT_S)
    host_agent.kill_strays(directory)
    ray_tls.remove()
    if forget_ray:
        shutil.rmtree(directory.ray_state / "gcs", ignore_errors=True)
        (data / ACCESS_FILE).unlink(missing_ok=True)


@host.command("memory", hidden=True)
@_data
def list_memory(data: Path) -> None:
    """Print what this host keeps in memory, as one line of JSON, for `jetray down`."""
    click.echo(json.dumps(sorted(memory_replicas.kept_in_memory(HostDir(data)).values())))


@host.command(hidden=True)
@_data
@_config
@_command
def run(data: Path, file: Path | None, command: tuple[str, ...]) -> None:
    """Be the host agent. `start` runs this in the background."""
    _log_to_stderr("host")
    signal.signal(signal.SIGHUP, lambda *_: None)
    supervisor = _own_command("supervise", data, file, command)
    host_agent.run(HostDir(data), RayCommand(command), supervisor)


@host.command(hidden=True)
@_data
@_config
@_command
def supervise(data: Path, file: Path | None, command: tuple[str, ...]) -> None:
    """Be the supervisor. The head's host agent runs this."""
    _log_to_stderr("supervisor")
    config, ray = config_file.load(file), RayCommand(command)
    kinds = ray.cluster().get("available_node_types", {}).values()
    min_nodes = sum(kind.get("min_workers", 0) for kind in kinds)
    os.environ.update(ray_settings.HOSTS)
    from jetray.actors.hosts.ray_client import RayClient
    from jetray.actors.hosts.supervisor import Supervisor

    head = f"{ray.address() or bootstrap.LOOPBACK}:{ray.option('--port') or host_agent.RAY_PORT}"
    asyncio.run(Supervisor(HostDir(data), config, min_nodes, RayClient(head)).run())


def _own_command(name: str, data: Path, file: Path | None, ray: tuple[str, ...]) -> list[str]:
    options = ["--data", str(data), *(["--config", os.path.abspath(file)] if file else [])]
    # -P, or a checkout named jetray in the working directory would hide the installed package.
    return [sys.executable, "-P", "-m", "jetray.cli", "host", name, *options, "--", *ray]


def _log_to_stderr(actor: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logs.Formatter(LogConfig(), "", actor))
    logging.getLogger("jetray").addHandler(handler)
    logging.getLogger("jetray").setLevel(logging.INFO)
