"""`jetray backup`: make and restore backups, and work on them with no server.

The commands are a thin layer over `jetray.backup`. Start with `creating.py`.
"""

import click

from jetray.cli.backup import creating, editing, reading, restoring


@click.group(
    commands=[
        creating.create,
        restoring.restore,
        reading.inspect,
        reading.verify,
        reading.cat,
        editing.edit,
    ]
)
def backup() -> None:
    """Back streams up, restore them, and look into or edit backups.

    Each DIR is a local directory, or a URL that begins with s3://, gs:// or az://.
    """
