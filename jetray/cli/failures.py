"""Turns each error that an operator can put right into one line, with no traceback.

An unexpected exception is not caught here, so it keeps its traceback.
"""

import os
import signal
import sys
from contextlib import suppress
from typing import Any

import click

from jetray.actors.data_dir.identity import DataDirError
from jetray.config.config_file import ConfigError
from jetray.extras import MissingExtra
from jetray.terminal import escape_standard_streams


class RootCommand(click.Group):
    """The top-level command group. It escapes all output, and shortens expected errors."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run as a program. One that has used an object store exits without finalizing Python.

        obstore's threads cannot be stopped, and abort the process if they run during that.
        """
        try:
            return super().__call__(*arguments, **options)
        except SystemExit as end:
            if "jetray.backup.storage.object_store" in sys.modules and isinstance(end.code, int):
                with suppress(OSError):  # which Python's own exit then reports
                    sys.stdout.flush()
                    sys.stderr.flush()
                    os._exit(end.code)
            raise

    def main(self, *arguments: Any, **options: Any) -> Any:
        """Run a command, with the control codes in all that it prints escaped."""
        if os.getpid() == 1:  # in a container; Linux drops a signal that it has no handler for
            signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
        escape_standard_streams()
        # Without `color`, click drops some codes where there is no terminal, and misquotes a name.
        options["color"] = True
        return super().main(*arguments, **options)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (ConfigError, DataDirError, MissingExtra) as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            named = error.filename and error.strerror
            message = f"{error.filename}: {error.strerror}" if named else str(error)
            raise click.ClickException(message or type(error).__name__) from None
