"""`jetray worker run`: a pool that ends with its command."""

import logging
import os
import sys
import threading
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from jetray.actors.ray import compat, local_ray
from jetray.cli.worker import rays
from jetray.cli.worker.options import PoolOptions, with_pool_options
from jetray.terminal import log_to_stderr
from jetray.workers import Pool
from jetray.workers.pools import code
from jetray.workers.pools.environment import make_environment
from jetray.workers.pools.output import Line

_TITLE = "jetray worker run"
_CLUSTER_CHECK_S = 0.5


@click.command()
@with_pool_options
@click.option("--metrics", metavar="[HOST:]PORT", help="Where to serve Prometheus metrics.")
@click.option(
    "--ray",
    metavar="ADDRESS",
    help="The Ray to run on: HOST:PORT, or `auto` beside `jetray up` or on a head."
    "  [default: a private one on this machine]",
)
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory that holds MODULE. With --ray, it is sent to the workers' machines.",
)
def run(options: PoolOptions) -> None:
    """Run MODULE:HANDLER, a function or a class, on a group's messages, until Ctrl-C."""
    make_environment(options.env, options.runtime_env)  # which checks them, before Ray is started
    log_to_stderr("%(asctime)s %(message)s")
    logging.getLogger("jetray").setLevel(logging.INFO)
    chosen, started_in = options.ray and rays.choose(options.ray, options.data), os.getcwd()
    if options.working_dir:
        os.chdir(options.working_dir)  # Ray has workers look for modules where their driver runs
    sys.path.insert(0, os.getcwd())
    with ExitStack() as stack:
        if chosen:
            is_sent = options.working_dir and not chosen.is_local
            runtime_env = code.as_working_dir(Path.cwd()) if is_sent else None
            rays.join(chosen, _TITLE, runtime_env=runtime_env)
            if chosen.is_local:
                _exit_with_cluster(Path(started_in, chosen.pools.parent))
        else:
            directory = stack.enter_context(TemporaryDirectory(prefix="jetray-", dir="/tmp"))
            stack.enter_context(local_ray.start_local_ray(Path(directory), user_code=True))
        stack.callback(sys.modules["ray"].shutdown)
        compat.set_process_title(f"{_TITLE} {options.handler}")  # its arguments may hold secrets
        with chdir(started_in):
            runtime_env = rays.check_runtime_env(options.runtime_env)
        Pool(
            options.handler,
            options.settings,
            env=options.env,
            runtime_env=runtime_env,
            metrics=options.metrics,
            on_output=_show,
            cwd=os.getcwd() if chosen and chosen.is_local else None,
        ).run()


def _exit_with_cluster(data: Path) -> None:
    """Exit as soon as `jetray up` has. Ray would look for its head for a minute, and then abort."""

    def watch() -> None:
        while local_ray.is_serving(data):
            time.sleep(_CLUSTER_CHECK_S)
        click.ClickException("`jetray up` has stopped, and this pool's workers with it").show()
        os._exit(1)  # Ray's exit hooks would wait for processes that are gone

    threading.Thread(target=watch, daemon=True).start()


def _show(line: Line) -> None:
    click.echo(f"(Worker pid={line.pid}) {line.text}", err=line.is_stderr)
