"""`jetray group`: create, inspect, unblock and delete message groups."""

import click

from jetray.cli.group import dead_letters, keys, lifetime, outputs, state


@click.group(
    commands=[
        lifetime.create,
        lifetime.delete,
        keys.members,
        keys.keys,
        keys.release,
        keys.skip,
        dead_letters.dead,
        dead_letters.replay,
        state.state,
        outputs.outputs,
    ]
)
def group() -> None:
    """Message groups: each key's messages in order, over any number of members."""
