"""`jetray config`."""

import asyncio
from pathlib import Path

import click
from msgspec.structs import replace

from jetray import config as config_file
from jetray import unused_settings
from jetray.actors import identity, logins_record
from jetray.actors.console import ACCESS_FILE, Access, Console, read_access
from jetray.actors.control import ReloadAnswer
from jetray.cli.tables import counted, plain
from jetray.cli.target import data_option, data_places


@click.group()
def config() -> None:
    """Work with configuration files."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check a file without running anything."""
    unused = unused_settings.anywhere(config_file.load(file))
    for line in [f"{file} is valid", *unused]:
        click.echo(plain(line))


@config.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
def show(file: Path | None) -> None:
    """Print every key with its value: from FILE, or else the default. Secrets are hidden."""
    click.echo(config_file.dump(config_file.load(file) if file else config_file.Config()), nl=False)


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
@data_option
def reload(file: Path, data: Path | None) -> None:
    """Give a running cluster FILE's token, accounts, mappings, domain and tls.

    Clients that may no longer connect are closed. Other keys that have changed are named.
    """
    settings = config_file.load(file)
    places = data_places(data)
    running = ((place, access) for place in places if (access := read_access(place)))
    place, access = next(running, (places[0], None))
    if access is None:
        raise click.ClickException(f"no cluster is running on {place}")
    if not (access.run or settings.token):  # hosts are never without one
        settings = replace(settings, token=access.token)
    revision, answers = asyncio.run(_reload(access, settings, logins_record.read(place).revision))
    taken = [answer for answer in answers if answer and not answer.refusal]
    click.echo(f"Reloaded {len(taken)} of {counted(len(answers), 'node')}")
    if unapplied := sorted({key for answer in taken for key in answer.unapplied}):
        how = "`jetray up` again" if access.run else "`ray up`, and then `jetray restart`"
        click.echo(plain(f"Not applied: {', '.join(unapplied)}. For that, run {how}."))
    for line in unused_settings.anywhere(settings):
        click.echo(plain(line))
    if taken:
        logins_record.note_reload(place, settings.admission, revision, file)
        identity.write_file(place / ACCESS_FILE, replace(access, token=settings.token))
    silence = "no answer; it gets the reload from the others" if taken else "no answer"
    problems = [
        f"{url}: {answer.refusal if answer else silence}"
        for url, answer in zip(access.urls, answers, strict=True)
        if answer is None or answer.refusal
    ]
    if problems:
        raise click.ClickException("; ".join(problems))


async def _reload(
    access: Access, settings: config_file.Config, last_revision: int
) -> tuple[int, list[ReloadAnswer | None]]:
    """The new revision, and each node's answer.

    All try it first. A node that is down does not keep a user from being revoked on the rest.
    """
    with Console(access.credentials) as console:

        async def ask_all(revision: int, trial: bool) -> list[ReloadAnswer | None]:
            asked = (console.reload(node, settings, revision, trial) for node in access.nodes)
            return await asyncio.gather(*asked)

        trials = await ask_all(0, trial=True)
        for url, answer in zip(access.urls, trials, strict=True):
            if answer and answer.refusal:
                why = f"{url} refuses: {answer.refusal}"
                raise click.ClickException(f"nothing was changed, since {why}")
        if not any(trials):
            await console.require_same_version(access)
            raise click.ClickException("nothing was changed, since no node answers")
        known = [answer.revision for answer in trials if answer]
        revision = logins_record.next_revision(last_revision, *known)
        return revision, await ask_all(revision, trial=False)
