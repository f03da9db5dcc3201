"""The command `python -m loadtest.scale`, which runs cases and prints their figures."""

import asyncio
import pkgutil
import traceback
from importlib import import_module

import click
import nats

from loadtest import scale
from loadtest.brokers import scratch_directory
from loadtest.scale.harness import CASES, Case, Run

BROKERS = ("nats-server", "jetray")

for module in pkgutil.iter_modules(scale.__path__):
    if module.name != "__main__":
        import_module(f"{scale.__name__}.{module.name}")


async def measure(case: Case, kind: str, times: float) -> tuple[dict[str, float], bool]:
    """Run a case on a new broker. Return its figures, and whether it ran to its end."""
    with scratch_directory() as home, case.make_broker(kind, home, case.nodes) as broker:
        run = Run(broker, await nats.connect(broker.urls[0]), times)
        try:
            await case.measure(run)
        except Exception:
            click.echo(f"{kind} failed: {traceback.format_exc()}", err=True)
            return run.figures, False
        finally:
            await run.client.close()
        return run.figures, True


def report(figures: dict[str, dict[str, float]]) -> None:
    """Print a line for each figure, with a column for each broker."""
    click.echo(f"  {'':<52}" + "".join(f"{kind:>14}" for kind in figures))
    for name in dict.fromkeys(name for each in figures.values() for name in each):
        values = [f"{each[name]:,.2f}" if name in each else "" for each in figures.values()]
        click.echo(f"  {name:<52}" + "".join(f"{value:>14}" for value in values))


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--times", type=click.FloatRange(0, min_open=True), default=1.0, help="The size.")
@click.option("--broker", "kinds", type=click.Choice(BROKERS), multiple=True, default=BROKERS)
def main(names: list[str], times: float, kinds: list[str]) -> None:
    """Run the named cases, or all of them, on nats-server and on jetray."""
    failed = []
    for name in names or CASES:
        click.echo(f"{name}: {(CASES[name].measure.__doc__ or '').splitlines()[0]}")
        figures = {}
        for kind in kinds:
            figures[kind], ended = asyncio.run(measure(CASES[name], kind, times))
            if not ended:
                failed.append(f"{name} on {kind}")
        report(figures)
    if failed:
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
