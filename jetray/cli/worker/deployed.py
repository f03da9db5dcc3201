"""`jetray worker deploy`, `list`, `logs` and `stop`: named pools that outlive the terminal."""

import os
import re
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from msgspec import msgpack, structs

from jetray.actors.admin_client import read_access
from jetray.actors.data_dir.bootstrap import count_nodes
from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.hosts.host_dir import HostDir, run_root
from jetray.actors.ray import compat, local_ray
from jetray.cli.tables import counted, print_json, print_table
from jetray.cli.target import Duration, data_directories, data_option
from jetray.cli.worker import rays
from jetray.cli.worker.options import PoolOptions, with_pool_options, with_short_errors
from jetray.terminal import plain
from jetray.workers import WorkerError
from jetray.workers.pools import code, limits
from jetray.workers.pools.deployed import deploying, log
from jetray.workers.pools.deployed.directory import PoolDirectory, Status, Version
from jetray.workers.pools.environment import make_environment
from jetray.workers.pools.metrics import parse_address
from jetray.workers.pools.saved_settings import SavedSettings

_HEADINGS = "Pool", "Version", "Handler", "Group", "Workers", "Handled", "Errors", "Metrics"
_MISSING_FILE = re.compile("FileNotFoundError|No such file|unable to open database file")


@click.command()
@click.argument("name")
@with_pool_options
@click.option(
    "--metrics",
    metavar="[HOST:]PORT|off",
    help="Where to serve Prometheus metrics.  [default: a free port on 127.0.0.1]",
)
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="The Ray to run on, as HOST:PORT.  [default: that of the cluster on this machine]",
)
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory that holds MODULE, to be copied whole."
    "  [default: only the Python files of the current one]",
)
@click.option(
    "--start-timeout",
    type=Duration(),
    default="10m",
    show_default=True,
    help="How long to wait for the first worker to start.",
)
def deploy(options: PoolOptions, name: str, start_timeout: float) -> None:
    """Run MODULE:HANDLER as the pool NAME, in place of any earlier version, until it is stopped."""
    make_environment(options.env, options.runtime_env)  # which checks them, before Ray is joined
    if options.metrics and options.metrics != "off":
        parse_address(options.metrics)
    _require_head(options)
    chosen = rays.choose(options.ray, options.data)
    pool = PoolDirectory(chosen.pools, name)
    for other in _pools(options.data):
        if other.name == name and other.path != pool.path and other.is_deployed:
            home = other.path.parents[1]
            if not options.ray and count_nodes(home) and not local_ray.is_serving(home):
                raise rays.not_running(home)
            raise WorkerError(f"a pool named {name} is on another Ray, in {other.path.parent}")
    files = _copy_code(options.working_dir)
    rays.join_to_deploy(chosen)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's
    compat.set_process_title(f"jetray worker deploy {name}")  # its arguments may hold secrets
    from jetray.workers.pools.deployed import controller_actor

    version = _version(options, chosen)
    copied = counted(len(files.files), "file" if options.working_dir else "Python file")
    click.echo(f"Starting {options.handler}, from a copy of {copied}")
    encoded = msgpack.encode(files)
    try:
        version = deploying.deploy(
            pool, version, encoded, start_timeout, controller_actor.start, _echo
        )
    except WorkerError as error:
        hint = f"\nIts output is in `jetray worker logs {name}`" * pool.log.exists()
        if not options.working_dir and _MISSING_FILE.search(str(error)):
            hint = f"\nOnly Python files were copied. For data files, pass --working-dir .{hint}"
        raise WorkerError(f"{error}{hint}") from None
    click.echo(f"Deployed version {version.number} of {name}")
    status = pool.status()
    if (status.candidate or status.workers).waiting and version.number == 1:
        _echo(f"No worker has started yet, so the handler is untried: {status.workers}")
    if status.metrics_url:
        click.echo(f"Its metrics are at {status.metrics_url}")


def _require_head(options: PoolOptions) -> None:
    """Refuse another host of `ray up`, which may be let go, and would not resume the pool."""
    for data in data_directories(options.data):
        access = None if options.ray not in (None, "auto") else read_access(data)
        if access and (access.deployed or count_nodes(data) or HostDir(data).ray_state.is_dir()):
            return
        if access:
            raise WorkerError("this is not the head of the cluster; deploy pools there")


def _copy_code(working_dir: Path | None) -> code.Code:
    root = working_dir or Path.cwd()
    files = code.copy_directory(root) if working_dir else code.copy_sources(root)
    if not files.is_complete:
        raise WorkerError(
            f"{root.absolute()} is too large to copy: the limits are {limits.CODE_BYTES >> 20} MiB"
            f" and {limits.CODE_ENTRIES:,} files. Name a smaller directory with --working-dir"
        )
    return files


def _version(options: PoolOptions, chosen: rays.ChosenRay) -> Version:
    settings, access = options.settings, options.target.access
    found = [each for each in data_directories(options.data) if access == read_access(each)]
    data = os.path.abspath(found[0]) if access and found else ""
    if access and data and settings.login.token == access.token:  # it is read anew at each start
        settings = replace(settings, login=structs.replace(settings.login, token=None))
    return Version(
        id="",
        number=0,
        deployed="",
        handler=options.handler,
        settings=SavedSettings.of(settings),
        environment=make_environment(options.env, rays.check_runtime_env(options.runtime_env)),
        metrics=None if options.metrics == "off" else options.metrics or "",
        ray="" if chosen.is_local else chosen.address,
        data=data,
    )


@click.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@data_option
@with_short_errors
def list_pools(as_json: bool, data: Path | None) -> None:
    """List the pools that were deployed from this machine."""
    pools = [_describe(pool) for pool in _pools(data) if pool.is_in_use]
    if as_json:
        return print_json(pools)
    if not pools:
        return click.echo(f"No pool is deployed in {_searched(data)}")
    print_table(_HEADINGS, map(_row, pools), wrap=False)
    for pool in pools:
        if pool["problem"]:
            first, *others = map(plain, pool["problem"].splitlines())
            click.echo("\n    ".join([f"\n{pool['name']}: {first}", *others]))


def _describe(pool: PoolDirectory) -> dict[str, Any]:
    is_running = pool.is_locked("controller")
    status, version = pool.status() if is_running else Status(), None
    try:
        version = pool.current() or pool.candidate()
    except DataDirError as error:
        status.problem = f"{error}; stop the pool, and deploy it again"
    if not is_running:
        state = "down"
        status.problem = status.problem or f"it is not running; {_how_to_resume(pool)}"
    elif pool.is_deployed and not pool.is_requested("suspend"):
        state = "failing" if status.problem else "deploying" if status.candidate else "running"
    else:
        state = "deploying" if status.candidate else "stopping"
    return {
        "name": pool.name,
        "state": state,
        "version": version and version.number,
        "deployed": version and version.deployed,
        "handler": version and version.handler,
        "stream": version and version.settings.stream,
        "group": version and version.settings.group,
        "min": version and version.settings.min_workers,
        "max": version and version.settings.max_workers,
        "env": version.environment.names if version else [],
        "workers": status.workers,
        "handled": status.handled,
        "errors": status.errors,
        "metrics": status.metrics_url,
        "problem": status.problem,
    }


def _how_to_resume(pool: PoolDirectory) -> str:
    if pool.path.is_relative_to(run_root()):
        return "unless Ray is restarting it, deploy it again"
    return f"it starts with the cluster of {pool.path.parents[1]}, or at a deploy"


def _row(pool: dict[str, Any]) -> list[str]:
    states, is_down = {"running": "{}", "down": "down"}, pool["state"] == "down"
    return [
        *(str(pool[key] or "") for key in ("name", "version", "handler")),
        f"{pool['stream']} > {pool['group']}" if pool["stream"] else "",
        states.get(pool["state"], f"{{}} ({pool['state']})").format(pool["workers"]),
        *("" if is_down else f"{pool[key]:,}" for key in ("handled", "errors")),
        pool["metrics"],
    ]


@click.command()
@click.argument("name")
@click.option(
    "-n", "--lines", type=click.IntRange(0), help="Show only this many of the last lines."
)
@click.option("-f", "--follow", is_flag=True, help="Go on showing new lines, until Ctrl-C.")
@data_option
@with_short_errors
def logs(name: str, lines: int | None, follow: bool, data: Path | None) -> None:
    """Show a pool's log, with all that its workers have printed."""
    named = [pool for pool in _pools(data) if pool.name == name]
    if not named:
        raise _unknown(name, data)
    for line in log.read(max(named, key=lambda pool: pool.is_in_use).log, lines, follow):
        click.echo(line)


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Kill the workers. Their messages are delivered again.")
@data_option
@with_short_errors
def stop(name: str, force: bool, data: Path | None) -> None:
    """Stop a pool for good, once its workers have finished their messages. Its log stays."""
    pool = next((pool for pool in _pools(data) if pool.name == name and pool.is_in_use), None)
    if pool is None:
        raise _unknown(name, data)
    was_running = pool.is_locked("controller")
    try:
        version = pool.current()
    except DataDirError:
        version = None
    deploying.stop(pool, force, _echo)
    if not was_running and version and version.ray:
        _kill_what_is_left(pool, version.ray, data)
    click.echo(f"Stopped {name}")


def _kill_what_is_left(pool: PoolDirectory, address: str, data: Path | None) -> None:
    """Kill the workers of a pool that has no controller. They may be on other machines."""
    try:
        rays.join_to_deploy(rays.choose(address, data))
    except (WorkerError, OSError) as error:
        return _echo(f"Any workers that it still has cannot be reached: {error}")
    from jetray.workers.pools.deployed import controller_actor

    for kind in ("controller", "worker"):
        controller_actor.kill_actors(controller_actor.pool_id(pool), kind)


def _pools(data: Path | None) -> Iterator[PoolDirectory]:
    for folder in rays.pool_folders(data):
        yield from PoolDirectory.all_in(folder)


def _searched(data: Path | None) -> str:
    return " or ".join(str(folder.parent.absolute()) for folder in rays.pool_folders(data))


def _unknown(name: str, data: Path | None) -> WorkerError:
    names = ", ".join(pool.name for pool in _pools(data) if pool.is_in_use)
    others = f"it has {names}" if names else "--data names another cluster's directory"
    return WorkerError(f"no pool named {plain(name)} is deployed in {_searched(data)}; {others}")


def _echo(line: str) -> None:
    click.echo(plain(line))
