"""The arguments that the group commands share."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote_to_bytes

import click

from jetray.cli.target import RequestRefused, Target, with_target
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.errors import CONSUMER_NOT_FOUND, STREAM_NOT_FOUND
from jetray.protocol.api.group_api import quote_key, stored_key


def quoted_key(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """Return a key as `Jetray-Key` has it, whether or not it was typed percent-encoded."""
    return value and quote_key(stored_key(unquote_to_bytes(os.fsencode(value)))).decode()


def _valid_name(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not is_valid_name(value):
        raise click.BadParameter("a name has no spaces, and none of . * > / \\")
    return value


def with_group_target(command: Callable[..., None]) -> Callable[..., None]:
    """Add the STREAM and GROUP arguments, and pass the command a `Target` and `STREAM.GROUP`."""

    @click.argument("stream", callback=_valid_name)
    @click.argument("name", metavar="GROUP", callback=_valid_name)
    @with_target
    @functools.wraps(command)
    def run(target: Target, stream: str, name: str, **options: Any) -> None:
        try:
            command(target, f"{stream}.{name}", **options)
        except RequestRefused as error:
            if error.message in (STREAM_NOT_FOUND.text, CONSUMER_NOT_FOUND.text):
                raise RequestRefused(f"group {stream}.{name}: {error.message}") from None
            raise

    return run


def with_group_session(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Like `with_group_target`, for an async command that is passed a connected `ApiSession`."""

    async def run(target: Target, names: str, **options: Any) -> None:
        async with target.connect() as session:
            await command(session, names, **options)

    @with_group_target
    @functools.wraps(command)
    def blocking(target: Target, names: str, **options: Any) -> None:
        asyncio.run(run(target, names, **options))

    return blocking
