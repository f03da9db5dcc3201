"""Turns what an operator can put right into one line, with no traceback."""

from typing import Any

import click

from jetray.actors.identity import DataError
from jetray.config import ConfigError


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (ConfigError, DataError) as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            named = error.filename and error.strerror
            message = f"{error.filename}: {error.strerror}" if named else str(error)
            raise click.ClickException(message or type(error).__name__) from None
