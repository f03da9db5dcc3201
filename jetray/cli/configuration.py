"""`jetray config`: check, show and reload configuration files.

A reload is tried on every node that answers, and saved, before any node applies it.
"""

import asyncio
from pathlib import Path

import click
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, AdminClient, ClusterAccess, read_access
from jetray.actors.control import ReloadResult
from jetray.actors.data_dir import auth_record, bootstrap, identity
from jetray.actors.existing_ray import last_deployment
from jetray.cli.tables import counted
from jetray.cli.target import data_directories, data_option
from jetray.config import config_file, unused_settings
from jetray.config.schema import Config
from jetray.terminal import plain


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
    """Print every key with its value from FILE, or its default. Secrets are hidden."""
    click.echo(config_file.dump(config_file.load(file)), nl=False)


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
@data_option
def reload(file: Path, data: Path | None) -> None:
    """Apply FILE's token, accounts, mappings, domain and tls to a running cluster.

    Clients that may no longer connect are closed. Any other changed keys are listed, not applied.
    """
    settings = config_file.load(file)
    directories = data_directories(data)
    running = ((each, access) for each in directories if (access := read_access(each)))
    directory, access = next(running, (directories[0], None))
    deployed = access.deployed if access else last_deployment.is_recorded(data)
    if deployed:  # its supervisor would undo a reload at a node's next start
        raise click.ClickException("run `jetray deploy` with this file, which applies it")
    if access is None:
        raise click.ClickException(f"no cluster is running on {directory}")
    if not (access.run_dir or settings.token):  # a `ray up` cluster always has a token
        settings = replace(settings, token=access.token)
    to_record, had_generated = settings.auth, _uses_generated_token(directory, access)
    if had_generated and not settings.auth.auth_required:
        # It stays out of the record, since a later start on loopback does without it.
        settings = replace(settings, token=access.token)
    known = asyncio.run(_try_reload(access, settings))
    revision = auth_record.next_revision(auth_record.read(directory).revision, *known)
    problems = []
    try:  # saved first, so that a restart cannot undo what a node has already applied
        auth_record.record_reload(directory, to_record, revision, file)
        identity.write_json(directory / ACCESS_FILE, replace(access, token=settings.token))
    except OSError as error:  # a full disk must not keep a revoked user in
        problems.append(f"the reload is not saved, so a restart may undo it: {error}")
    answers = asyncio.run(_reload(access, settings, revision, dry_run=False))
    applied = [answer for answer in answers if answer and not answer.refusal]
    click.echo(f"Reloaded {len(applied)} of {counted(len(answers), 'node')}")
    if had_generated and settings.token != access.token:
        click.echo("The file's logins replace the generated token, which no longer works.")
    if note := _restart_note(access, applied):
        click.echo(plain(note))
    for line in unused_settings.anywhere(settings):
        click.echo(plain(line))
    no_answer = "no answer; it gets the reload from the others" if applied else "no answer"
    problems += [
        f"{url}: {answer.refusal if answer else no_answer}"
        for url, answer in zip(access.urls, answers, strict=True)
        if answer is None or answer.refusal
    ]
    if problems:
        raise click.ClickException("; ".join(problems))


def _uses_generated_token(data: Path, access: ClusterAccess) -> bool:
    """Whether this is a `jetray up` that listens beyond loopback with no configured login."""
    return bool(access.run_dir) and bootstrap.is_generated_token(data, access.token)


def _restart_note(access: ClusterAccess, answers: list[ReloadResult]) -> str:
    """Name the keys that a reload cannot change, where the file and the cluster differ."""
    keys = sorted({key for answer in answers for key in answer.unapplied})
    how = "`jetray up` with it" if access.run_dir else "`ray up` with it, and then `jetray restart`"
    note = (
        f"Not applied: {', '.join(keys)}. The cluster keeps its own values for these. To use this"
        f" file's, or the defaults where it has none, run {how}."
    )
    return note if keys else ""


async def _try_reload(access: ClusterAccess, settings: Config) -> list[int]:
    """Fail unless every node that answers would accept the reload. Returns their revisions.

    A node that is down does not keep a user from being revoked on the rest.
    """
    answers = await _reload(access, settings, 0, dry_run=True)
    for url, answer in zip(access.urls, answers, strict=True):
        if answer and answer.refusal:
            why = f"{url} refuses: {answer.refusal}\n{_restart_note(access, [answer])}".strip()
            raise click.ClickException(f"nothing was changed, since {why}")
    if not any(answers):
        with AdminClient(access.credentials) as admin:
            await admin.require_same_version(access)
        raise click.ClickException("nothing was changed, since no node answers")
    return [answer.revision for answer in answers if answer]


async def _reload(
    access: ClusterAccess, settings: Config, revision: int, dry_run: bool
) -> list[ReloadResult | None]:
    with AdminClient(access.credentials) as admin:
        requests = (admin.reload(node, settings, revision, dry_run) for node in access.nodes)
        return await asyncio.gather(*requests)
