"""`jetray worker`: run a function as an elastic pool of workers."""

import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import click
from msgspec.structs import replace

from jetray.actors.hosts import ray_tls
from jetray.actors.ray import compat, ray_settings
from jetray.actors.ray.local_ray import start_local_ray
from jetray.cli.target import Duration, Target, with_target
from jetray.terminal import log_to_stderr
from jetray.workers import Pool, Settings, WorkerError
from jetray.workers.message import Handler

F = TypeVar("F", bound=Callable[..., Any])


@click.group()
def worker() -> None:
    """Run handlers for message groups."""


def _count(flag: str, field: str, text: str) -> Callable[[F], F]:
    default = getattr(Settings, field)
    return click.option(flag, field, type=int, default=default, show_default=True, help=text)


def _duration(flag: str, field: str, text: str) -> Callable[[F], F]:
    default = f"{getattr(Settings, field):g}s"
    return click.option(flag, field, type=Duration(), default=default, show_default=True, help=text)


@worker.command()
@click.argument("handler", metavar="MODULE:HANDLER")
@click.option("--stream", required=True, help="The stream that the group is on.")
@click.option("--group", required=True, help="The message group to work on.")
@_count("--min", "min_workers", "Workers to keep when there is no work.")
@_count("--max", "max_workers", "The most workers to run.")
@_count("--concurrency", "concurrency", "Keys that one worker handles at once.")
@_count("--run", "run", "Messages of one key that a worker may take in one lease.")
@_duration("--handler-timeout", "handler_timeout_s", "How long one message may take.")
@_duration("--retry", "retry_s", "The delay after a first failure. It doubles.")
@_duration("--max-retry", "max_retry_s", "The longest delay after a failure.")
@_duration("--idle", "idle_s", "How long surplus workers are kept before they are stopped.")
@click.option(
    "--resource",
    "resources",
    multiple=True,
    metavar="NAME=AMOUNT",
    help="A Ray resource for each worker, such as CPU=0.5 or GPU=1.  [default: CPU=1]",
)
@click.option(
    "--ray",
    "address",
    metavar="ADDRESS",
    help="The Ray to run on, such as `auto` on a head.  [default: a private one on this machine]",
)
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory that holds MODULE. With --ray, it is sent to the workers' machines.",
)
@with_target
def run(
    target: Target,
    handler: str,
    resources: tuple[str, ...],
    address: str | None,
    working_dir: Path | None,
    **options: Any,
) -> None:
    """Run MODULE:HANDLER, a function or a class, on a group's messages, until Ctrl-C."""
    amounts = {"CPU": 1.0} | dict(map(_resource, resources))
    log_to_stderr("%(asctime)s %(message)s")
    logging.getLogger("jetray").setLevel(logging.INFO)
    if working_dir:
        os.chdir(working_dir)  # Ray has workers look for modules where their driver runs
    sys.path.insert(0, os.getcwd())
    try:
        login = replace(target.login, token=target.token)
        settings = Settings(servers=target.urls, login=login, resources=amounts, **options)
        for name in ("RAY_COLOR_PREFIX", "RAY_DEDUP_LOGS"):  # how Ray shows the workers' logs
            os.environ[name] = ray_settings.COMMON[name]
        with ExitStack() as stack:
            _start_ray(address, working_dir is not None, stack)
            Pool(_load(handler), settings).run()
    except WorkerError as error:
        raise click.ClickException(str(error)) from None


def _start_ray(address: str | None, send_directory: bool, stack: ExitStack) -> None:
    if address is None:
        directory = stack.enter_context(TemporaryDirectory(prefix="jetray-", dir="/tmp"))
        stack.enter_context(start_local_ray(Path(directory), user_code=True))
    elif address == "auto":
        os.environ.update(ray_tls.for_driver())
    import ray

    if address is not None:
        runtime_env = {"working_dir": "."} if send_directory else None
        compat.connect(address, "jetray worker run", runtime_env)
    stack.callback(ray.shutdown)


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    try:
        return {"cpu": "CPU", "gpu": "GPU"}.get(name.lower(), name), float(amount)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not like CPU=0.5", param_hint="--resource") from None


def _load(name: str) -> Handler:
    if ":" not in name:
        raise WorkerError(f"name the handler as module:function or module:Class, not {name!r}")
    try:
        handler: Handler = pkgutil.resolve_name(name.replace(".py:", ":").replace("/", "."))
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise WorkerError(f"cannot load {name}: {error}") from None
    except Exception:
        raise WorkerError(f"cannot load {name}:\n{traceback.format_exc()}") from None
    return handler
