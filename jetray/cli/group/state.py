"""`jetray group state`: get, list and export the values of a group with state."""

import asyncio
import os
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import IO

import click
from msgspec import json
from msgspec.structs import replace

from jetray import files
from jetray.cli.backup.output import progress_bar
from jetray.cli.group.arguments import quoted_key, with_group_session
from jetray.cli.group.display import as_text, print_payload, raw_option, shortened, to_the_second
from jetray.cli.tables import counted, print_table
from jetray.cli.target import ApiSession, RequestFailed, RequestRefused
from jetray.protocol.api.state_api import (
    CURSOR_EXPIRED,
    VALUES_PAGE,
    KeyValue,
    ValueRequest,
    ValuesPage,
    ValuesRequest,
)
from jetray.terminal import plain

EXPORT_ATTEMPTS = 3
LISTED_VALUES = 50

_CLOSE_TIMEOUT_S = 2.0
_SHOWN_BYTES = 1024  # of a value, which is more than a table's cell takes
_encode_lines = json.Encoder().encode_lines


@click.command()
@with_group_session
@click.argument("key", required=False, callback=quoted_key)
@raw_option
@click.option("--json", "as_json", is_flag=True, help="Print KEY's value as an export has it.")
@click.option("--prefix", callback=quoted_key, help="Only the keys that begin with this.")
@click.option(
    "--limit",
    type=click.IntRange(1, VALUES_PAGE),
    help=f"How many values to list.  [default: {LISTED_VALUES}]",
)
@click.option(
    "--export",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write all the values to this file, as lines of JSON.",
)
@click.option("--force", is_flag=True, help="Let --export replace a file.")
async def state(
    session: ApiSession,
    names: str,
    key: str | None,
    raw: bool,
    as_json: bool,
    prefix: str | None,
    limit: int | None,
    path: Path | None,
    force: bool,
) -> None:
    """List a group's values, print the value of KEY, or export them.

    A key is written as the list shows it, which is percent-encoded.
    """
    if key is not None and (prefix or limit or path):
        raise click.UsageError("--prefix, --limit and --export do not go with a KEY.")
    if raw + as_json > (key is not None):
        raise click.UsageError("Give --raw or --json with a KEY, and not both. Or use --export.")
    if force and not path:
        raise click.UsageError("--force goes with --export.")
    if path and limit:
        raise click.UsageError("An export has every value, so it takes no --limit.")
    if path:
        await _export(session, names, prefix or "", path, force)
    elif key is None:
        await _list(session, names, prefix or "", limit or LISTED_VALUES)
    else:
        subject = f"$JETRAY.GROUP.STATE.GET.{names}"
        found = await session.request(subject, KeyValue, ValueRequest(key))
        if as_json:
            click.echo(json.encode(found).decode())
        else:
            print_payload(found.value or b"", raw)


async def _pages(
    session: ApiSession, names: str, request: ValuesRequest
) -> AsyncGenerator[ValuesPage, None]:
    """Yield the pages of one listing. If it is left early, end it, since a group has only a few."""
    subject = f"$JETRAY.GROUP.STATE.LIST.{names}"
    try:
        while True:
            page = await session.request(subject, ValuesPage, request)
            request = replace(request, cursor=page.cursor)
            yield page
            if not page.cursor:
                return
    finally:
        if request.cursor:
            with suppress(RequestFailed, TimeoutError):  # it then ends by itself, once it is idle
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await session.request(subject, ValuesPage, replace(request, close=True))


async def _list(session: ApiSession, names: str, prefix: str, limit: int) -> None:
    rows: list[list[str]] = []
    async with aclosing(_pages(session, names, ValuesRequest(limit=limit, prefix=prefix))) as pages:
        async for page in pages:
            rows += map(_row, page.values[: limit - len(rows)])
            if len(rows) == limit:
                break
    click.echo(f"{len(rows):,} of {counted(page.total, 'value')}")
    if rows:
        print_table(["Key", "Bytes", "Updated", "Expires", "Value"], rows)


def _row(found: KeyValue) -> list[str]:
    times = map(to_the_second, (found.updated, found.expires))
    start = shortened(as_text((found.value or b"")[:_SHOWN_BYTES]))
    return [found.key, f"{found.size:,}", *times, start]


async def _export(session: ApiSession, names: str, prefix: str, path: Path, force: bool) -> None:
    """Write the values of one moment to a file. If the listing breaks off, start another."""
    request = ValuesRequest(limit=VALUES_PAGE, prefix=prefix)
    for attempt in range(1, EXPORT_ATTEMPTS + 1):
        try:
            with _whole_file(path, force) as file:
                count = await _write_values(_pages(session, names, request), file)
        except RequestFailed as error:
            if isinstance(error, RequestRefused) and error.message != CURSOR_EXPIRED.text:
                raise
            if attempt == EXPORT_ATTEMPTS:
                raise RequestFailed(plain(f"{path} was not written: {error.message}")) from None
            click.echo(plain(f"The export starts again, after this: {error.message}"), err=True)
        else:
            click.echo(plain(f"Exported {counted(count, 'value')} to {path}."))
            return


async def _write_values(pages: AsyncGenerator[ValuesPage, None], file: IO[bytes]) -> int:
    count = 0
    with progress_bar("Exporting", None) as update:
        async with aclosing(pages):
            async for page in pages:
                file.write(_encode_lines(page.values))
                count += len(page.values)
                update(completed=count, total=page.total)
    return count


@contextmanager
def _whole_file(path: Path, force: bool) -> Iterator[IO[bytes]]:
    """Open a private file that gets the name `path` only once all of it is on disk."""
    real = path.resolve()
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise click.UsageError("--export needs a regular file, so that it can be whole or absent.")
    if real.exists() and not force:
        raise click.ClickException(plain(f"{path} exists. To replace it, add --force."))
    try:
        descriptor, draft = tempfile.mkstemp(".partial", f"{real.name}.", real.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                files.sync_now(descriptor)
            os.replace(draft, real)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise click.ClickException(plain(f"{path} was not written: {error.strerror}")) from None
    files.sync_directory(real.parent)
