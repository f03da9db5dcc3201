"""Names the rows of Locust's report, so that ids in subjects and errors do not multiply them."""

import logging
import re

from jetray.login import CannotConnect

MAX_NAMES = 100
MAX_ERRORS = 100
OTHER = "(other subjects)"

# A token with a digit, unless it is a version such as `v2`.
_ID_TOKEN = re.compile(r"(?<![^.])(?!v\d{1,2}(?:\.|$))[^.\d]*\d[^.]*")
# A word with a digit, unless it is the value of `code=` or `err_code=`.
_ID_WORD = re.compile(r"(?<![\w-])(?<!code=)[\w-]*?\d[\w-]*")
_MAX_ERROR_CHARACTERS = 300

log = logging.getLogger("jetray.locust")


class Rows:
    """The names and error texts that one process has reported."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._errors: set[str] = set()

    def clear(self, **_: object) -> None:
        self._names.clear()
        self._errors.clear()

    def name(self, subject: str) -> str:
        """Return a subject with `*` for each token that holds a digit, or `OTHER` for too many."""
        name = _ID_TOKEN.sub("*", subject)
        if name not in self._names:
            if len(self._names) >= MAX_NAMES:
                if OTHER not in self._names:
                    log.warning(
                        "More than %d subjects have rows. Others, such as %r, are reported as %s."
                        " Pass name= to group them.",
                        *(MAX_NAMES, subject, OTHER),
                    )
                name = OTHER
            self._names.add(name)
        return name

    def error(self, error: Exception) -> str:
        """Return an error's type and text with `*` for its numbers, or its type for too many."""
        kind, text = type(error).__name__, str(error)[:_MAX_ERROR_CHARACTERS]
        if not isinstance(error, CannotConnect | TimeoutError):
            text = _ID_WORD.sub("*", text)
        text = f"{kind}: {text}" if text else kind
        if text not in self._errors and len(self._errors) >= MAX_ERRORS:
            return kind
        self._errors.add(text)
        return text


ROWS = Rows()
