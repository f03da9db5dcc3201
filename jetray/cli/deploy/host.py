"""`jetray host`: the commands that cluster.yaml runs on each machine.

`start` leaves a running Ray alone, so `ray up` can be run again at any time.
"""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil

from jetray import version
from jetray.actors import logs
from jetray.actors.admin_client import ACCESS_FILE
from jetray.actors.data_dir import auth_record, bootstrap
from jetray.actors.hosts import host_agent, memory_replicas, ray_tls, releases
from jetray.actors.hosts.head_state import HEAD_ID_VARIABLE, RAY_TOKEN_FILE, HeadState
from jetray.actors.hosts.host_agent import RayCommand
from jetray.actors.hosts.host_dir import DATA_DIR_VARIABLE, HostDir, socket_path_problem
from jetray.actors.limits import STOP_TIMEOUT_S
from jetray.actors.ray import ray_settings
from jetray.cli.cluster.host_versions import VERSION_PREFIX
from jetray.cli.deploy import pools, rejoin
from jetray.config import config_file, unused_settings
from jetray.files import make_directory, open_private, replace_file
from jetray.terminal import plain

POLL_S = 0.2
LOG_LINES = 20
_INSTALLED_IN_PLACE = (
    "These setup commands install over the jetray that is running. Take those of the cluster.yaml"
    " that comes with jetray, or run `jetray down` before each upgrade."
)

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

    On the head it also starts or restarts the supervisor and the autoscaler, which read the
    settings and the cluster's YAML anew. Any other host leaves an earlier head first.
    """
    ray = RayCommand(command)
    if command[:2] != ("ray", "start") or not (ray.is_head or ray.option("--address")):
        raise click.UsageError("end with `-- ray start --head ...` or `-- ray start --address=...`")
    if problem := socket_path_problem():
        raise click.ClickException(problem)
    config = config_file.load(file)
    if ray.is_head:
        _refuse_loopback(ray)
        notes = [*unused_settings.on_hosts(config, ray.worker_addresses())]
        notes += auth_record.explain(data, auth_record.for_start(data, config))
        if releases.source() is None and not os.environ.get("JETRAY_VENV"):
            notes.append(_INSTALLED_IN_PLACE)
    else:
        notes = ["--config has no effect: every host gets its settings from the head"] * bool(file)
    for line in notes:
        click.echo(plain(line))
    directory = HostDir(data)
    bootstrap.refuse_local_cluster(data)
    make_directory(data)
    running = _await_agent(directory) if host_agent.is_running(directory) else None
    if running and ray.is_head:
        _refresh_head(directory, ray, running)
    if running and (ray.is_head or _keep_or_stop(directory, running)):
        click.echo("Ray was running, and is left as it is")
        return
    environment = os.environ | {DATA_DIR_VARIABLE: str(data)}  # copied before Ray is imported
    if ray.is_head:
        environment |= _become_head(directory, ray)
    environment |= ray_tls.set_up(ray.address(), environment.get(HEAD_ID_VARIABLE, ""))
    with open(directory.log, "ab", opener=open_private) as log:
        process = subprocess.Popen(
            [releases.for_new_ray(), *_own_arguments("run", data, file, command)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            cwd=os.sep,  # in the data directory, Ray could start no actor once its disk failed
            start_new_session=True,
        )
    _await_agent(directory, process)
    click.echo("Ray has started")


def _refuse_loopback(ray: RayCommand) -> None:
    """Fail if the head would tell other machines to join it on loopback.

    Debian gives a machine's own name the address 127.0.1.1.
    """
    address, workers = ray.address() or "", ray.worker_addresses() or []
    if address.startswith("127.") and not all(each.startswith("127.") for each in workers):
        raise click.ClickException(
            f"on the head, head_ip means {address}, which other hosts cannot reach; use its address"
        )


def _await_agent(directory: HostDir, own: subprocess.Popen[bytes] | None = None) -> psutil.Process:
    """Wait until the host agent has Ray running. `own` is the agent, if this process started it."""
    while not (running := host_agent.find_process(directory)):
        if own.poll() is not None if own else not host_agent.is_running(directory):
            lines = click.unstyle(directory.log.read_text(errors="replace")).splitlines()
            heading = f"Ray did not start; {directory.log} ends:"
            raise click.ClickException("\n".join([heading, *lines[-LOG_LINES:]]))
        time.sleep(POLL_S)
    return running


def _become_head(directory: HostDir, ray: RayCommand) -> dict[str, str]:
    """Take up the head's saved id and token, or make new ones. Returns the variables for Ray."""
    head, address = HeadState(directory), ray.address()
    head_id = head.head_id(address) or head.create(address, ray_tls.ray_token())
    _accept_launch(head, ray)
    return {HEAD_ID_VARIABLE: head_id, "RAY_AUTH_TOKEN_PATH": str(head.token)}


def _refresh_head(directory: HostDir, ray: RayCommand, agent: psutil.Process) -> None:
    """Have the running head take up what `ray up` has brought."""
    if HEAD_ID_VARIABLE not in agent.environ():
        raise click.ClickException("an older jetray runs here; run `jetray down`, then `ray up`")
    releases.activate()
    _accept_launch(HeadState(directory), ray)
    agent.send_signal(signal.SIGHUP)


def _accept_launch(head: HeadState, ray: RayCommand) -> None:
    """Record the cluster's YAML, and put the cluster's token back in place of the operator's."""
    head.record_launch(ray.cluster())
    token_file = Path(RAY_TOKEN_FILE).expanduser()
    make_directory(token_file.parent)
    replace_file(token_file, head.token.read_bytes())


def _keep_or_stop(directory: HostDir, agent: psutil.Process) -> bool:
    """Return whether a host's running Ray stays. If it belongs to an earlier head, stop it."""
    own_head = agent.environ().get(HEAD_ID_VARIABLE)
    if os.environ.get(HEAD_ID_VARIABLE, own_head) != own_head:
        click.echo("Leaving the earlier head, once the cluster can spare this host")
        asyncio.run(rejoin.stop_node_gracefully(directory))
        _stop_agent(directory)
        return False
    # A node that serves keeps its version until `jetray restart`. One that fails may need this one.
    if not asyncio.run(rejoin.may_be_serving(directory)):
        releases.activate()
    return True


def _stop_agent(directory: HostDir) -> None:
    if running := host_agent.find_process(directory):
        with suppress(psutil.NoSuchProcess):
            running.terminate()
        psutil.wait_procs([running], 2 * STOP_TIMEOUT_S)
    host_agent.kill_strays(directory)


@host.command()
@_data
@click.option("--forget-ray", is_flag=True, help="Make the next start of this head a new head.")
@click.option(
    "--force",
    is_flag=True,
    envvar=memory_replicas.FORCE_VARIABLE,
    help="Stop even if this host has the last copy of a memory stream or consumer.",
)
def stop(data: Path, forget_ray: bool, force: bool) -> None:
    """Stop jetray and its Ray on this machine, and nothing else. The data on disk stays."""
    directory = HostDir(data)
    if not force:
        advice = "Move them first, with `jetray node drain`; or pass --force to lose them"
        asyncio.run(rejoin.refuse_to_lose_memory(directory, advice))
    _stop_agent(directory)
    ray_tls.remove()
    if forget_ray:
        HeadState(directory).forget_ray()
        (data / ACCESS_FILE).unlink(missing_ok=True)


@host.command("version", hidden=True)
@click.option("--activate", is_flag=True, help="Start the host's next processes from it.")
def print_version(activate: bool) -> None:
    """Print the installed version, for `jetray restart`. Fails if it needs a full stop."""
    releases.require_same_ray()
    if activate:
        releases.activate()
    click.echo(VERSION_PREFIX + version.running())


@host.command("list", hidden=True)
@_data
def list_hosts(data: Path) -> None:
    """Print the hosts that this head has in use, as one line of JSON, for `jetray down`."""
    click.echo(json.dumps(HeadState(HostDir(data)).hosts_in_use()))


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
    logs.to_stderr("host")
    signal.signal(signal.SIGHUP, lambda *_: None)
    supervisor = [sys.executable, *_own_arguments("supervise", data, file, command)]
    host_agent.run(HostDir(data), RayCommand(command), supervisor)


@host.command(hidden=True)
@_data
@_config
@_command
def supervise(data: Path, file: Path | None, command: tuple[str, ...]) -> None:
    """Be the supervisor. The head's host agent runs this."""
    logs.to_stderr("supervisor")
    config, ray = config_file.load(file), RayCommand(command)
    min_nodes = host_agent.min_nodes(ray.cluster())
    os.environ.update(ray_settings.HOSTS)
    from jetray.actors.hosts.ray_client import RayClient
    from jetray.actors.hosts.supervisor import Supervisor

    supervisor = Supervisor(HostDir(data), config, min_nodes, RayClient(ray.head_address()))
    pools.resume(data, lambda line: logging.getLogger(__name__).info("%s", line))
    asyncio.run(supervisor.run())


def _own_arguments(name: str, data: Path, file: Path | None, ray: tuple[str, ...]) -> list[str]:
    """Return the arguments with which Python runs a command of `jetray host`."""
    options = ["--data", str(data), *(["--config", os.path.abspath(file)] if file else [])]
    # -P, or a checkout named jetray in the working directory would hide the installed package.
    return ["-P", "-m", "jetray.cli", "host", name, *options, "--", *ray]
