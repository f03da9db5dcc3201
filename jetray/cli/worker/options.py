"""The options that `jetray worker run` and `jetray worker deploy` share."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import yaml
from msgspec import Struct
from msgspec.structs import replace

from jetray.cli.target import Duration, Target, with_target
from jetray.workers import Settings, WorkerError
from jetray.workers.handler import check_handler

Command = Callable[..., None]

_MOST_OF_A_RESOURCE = 1e14  # that a node of Ray can have
_LOGIN_FILES = ("nkey", "tlsca", "tlscert", "tlskey")


class PoolOptions(Struct, frozen=True):
    """What a command line says of a pool."""

    handler: str
    settings: Settings
    env: dict[str, str]
    runtime_env: dict[str, Any]
    metrics: str | None
    ray: str | None
    working_dir: Path | None
    data: Path | None
    target: Target

    def __repr__(self) -> str:
        return "PoolOptions(...)"  # it holds secrets


def _count(flag: str, field: str, text: str) -> Callable[[Command], Command]:
    default = getattr(Settings, field)
    shown = bool(default) or field == "min_workers"
    return click.option(flag, field, type=int, default=default, show_default=shown, help=text)


def _duration(flag: str, field: str, text: str) -> Callable[[Command], Command]:
    default = f"{getattr(Settings, field):g}s"
    return click.option(flag, field, type=Duration(), default=default, show_default=True, help=text)


_OPTIONS = [
    click.argument("handler", metavar="MODULE:HANDLER"),
    click.option("--stream", required=True, help="The stream that the group is on."),
    click.option(
        "--group", "--consumer", required=True, help="The message group or pull consumer."
    ),
    _count("--min", "min_workers", "Workers to keep when there is no work."),
    _count("--max", "max_workers", "The most workers to run."),
    _count(
        "--concurrency",
        "concurrency",
        "Calls of the handler that one worker makes at once.  [default: 16, or 1 with --batch]",
    ),
    _count(
        "--run",
        "run",
        "Messages of one key that a worker may take in one lease.  [default: 1, or more in a group"
        " with state]",
    ),
    _count("--batch", "batch", "Pass the handler a list of up to this many messages."),
    _duration("--batch-wait", "batch_wait_s", "How long to wait for a batch to fill."),
    _duration("--handler-timeout", "handler_timeout_s", "How long one call may take."),
    _duration("--retry", "retry_s", "The delay after a first failure. It doubles."),
    _duration("--max-retry", "max_retry_s", "The longest delay after a failure."),
    _duration("--idle", "idle_s", "How long surplus workers are kept before they are stopped."),
    click.option(
        "--resource",
        "resources",
        multiple=True,
        metavar="NAME=AMOUNT",
        help="A Ray resource for each worker, such as CPU=0.5 or GPU=1.  [default: CPU=1]",
    ),
    click.option(
        "--env",
        multiple=True,
        metavar="NAME[=VALUE]",
        help="An environment variable for the workers. A NAME alone passes this shell's value.",
    ),
    click.option(
        "--runtime-env",
        metavar="FILE|JSON",
        help="""A Ray runtime environment for the workers, such as '{"pip": ["httpx"]}'.""",
    ),
]


def with_pool_options(command: Command) -> Command:
    """Add the options of a pool, and pass the command a `PoolOptions` first.

    The command itself declares `--metrics`, `--ray` and `--working-dir`, whose defaults differ.
    """

    @functools.wraps(command)
    def run(
        target: Target,
        handler: str,
        resources: tuple[str, ...],
        env: tuple[str, ...],
        runtime_env: str | None,
        metrics: str | None,
        ray: str | None,
        working_dir: Path | None,
        **rest: Any,
    ) -> None:
        check_handler(handler)
        files = {name: getattr(target.login, name) for name in _LOGIN_FILES}
        absolute = {name: os.path.abspath(path) for name, path in files.items() if path}
        settings = Settings(
            servers=target.urls,
            login=replace(target.login, token=target.token, **absolute),
            resources={"CPU": 1.0} | dict(map(_resource, resources)),
            **{name: rest.pop(name) for name in list(rest) if name in Settings.__annotations__},
        )
        options = PoolOptions(
            *(handler, settings, dict(map(_variable, env)), _runtime_env(runtime_env), metrics),
            *(ray, working_dir, click.get_current_context().params["data"], target),
        )
        command(options, **rest)

    decorated = with_target(with_short_errors(run))
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def with_short_errors(command: Command) -> Command:
    """Show a `WorkerError` as a command's error, with no traceback."""

    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except WorkerError as error:
            raise click.ClickException(str(error)) from None

    return run


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    with suppress(ValueError):
        if name and float(amount) < _MOST_OF_A_RESOURCE:
            return {"cpu": "CPU", "gpu": "GPU"}.get(name.lower(), name), float(amount)
    raise click.BadParameter(f"{text!r} is not like CPU=0.5", param_hint="--resource")


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not (name.isascii() and name.isidentifier()):  # it may be a secret, so it is not shown
        raise click.BadParameter("it takes NAME or NAME=VALUE", param_hint="--env")
    if not has_value and name not in os.environ:
        raise click.BadParameter(f"{name} is not set in this shell", param_hint="--env")
    return name, value if has_value else os.environ[name]


def _runtime_env(text: str | None) -> dict[str, Any]:
    """Parse JSON or YAML, given in place or in a file. No error quotes it."""
    if text is None:
        return {}
    try:
        parsed = yaml.safe_load(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise WorkerError(f"--runtime-env is not valid JSON or YAML{where}") from None
    if not isinstance(parsed, dict) or not all(isinstance(key, str) for key in parsed):
        raise WorkerError("""--runtime-env must be a mapping, such as {"pip": ["httpx"]}""")
    return parsed
