"""`jetray config`."""

import asyncio
from pathlib import Path

import click
from msgspec.structs import replace

from jetray import config as config_file
from jetray.actors import identity
from jetray.actors.console import ACCESS_FILE, Access, Console, read_access
from jetray.cli.tables import counted
from jetray.cli.target import data_option, data_places
from jetray.gateway.access import Admission


@click.group()
def config() -> None:
    """Work with configuration files."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check a file without running anything."""
    config_file.load(file)
    click.echo(f"{file} is valid")


@config.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
def show(file: Path | None) -> None:
    """Print every key with its value: from FILE, or else the default. Secrets are left out."""
    click.echo(config_file.dump(config_file.load(file) if file else config_file.Config()), nl=False)


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
@data_option
def reload(file: Path, data: Path | None) -> None:
    """Give a running cluster FILE's token, accounts, mappings and tls.

    Clients that may no longer connect are closed. Other keys take effect at the next start.
    """
    admission = config_file.load(file).admission
    places = data_places(data)
    running = ((place, access) for place in places if (access := read_access(place)))
    place, access = next(running, (places[0], None))
    if access is None:
        raise click.ClickException(f"no cluster is running on {place}")
    problems = asyncio.run(_reload(access, admission))
    if len(problems) < len(access.nodes):
        token = admission.token or ("" if access.run else access.token)
        identity.write_file(place / ACCESS_FILE, replace(access, token=token))
    click.echo(
        f"Reloaded {len(access.nodes) - len(problems)} of {counted(len(access.nodes), 'node')}"
    )
    if problems:
        raise click.ClickException("; ".join(problems))


async def _reload(access: Access, admission: Admission) -> list[str]:
    """All try it first. A node that is down does not keep a user from being revoked on the rest."""
    with Console(access.credentials) as console:

        async def ask_all(trial: bool) -> list[tuple[str, str | None]]:
            asked = (console.reload(node, admission, trial) for node in access.nodes)
            return list(zip(access.urls, await asyncio.gather(*asked), strict=True))

        for url, refusal in await ask_all(trial=True):
            if refusal:
                raise click.ClickException(f"nothing was changed, since {url} refuses: {refusal}")
        answers = await ask_all(trial=False)
    return [f"{url}: {refusal or 'no answer'}" for url, refusal in answers if refusal != ""]
