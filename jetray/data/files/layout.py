"""Decides from a file's column names whether its rows are messages, or are to become JSON.

No column is ever dropped, except an export's sequence and time. Names match in any letter case.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from jetray.client.events import token
from jetray.data.files.file_rows import BadFile, ReadOptions, convert

# The part of a message that each column holds. `backup cat` prints `seq` and `payload`.
_PARTS = {
    "sequence": "sequence",
    "seq": "sequence",
    "time": "time",
    "subject": "subject",
    "subject_base64": "subject",
    "headers": "headers",
    "headers_base64": "headers",
    "data": "data",
    "data_base64": "data",
    "payload": "data",
    "payload_base64": "data",
    "__index_level_0__": "index",  # which pandas adds to a filtered table
}
# The columns that show a file to be an export. A user's own `sequence` or `time` is data.
_EXPORTS = [
    {"sequence", "time", "headers"},
    {"seq", "time", "payload"},
    {"seq", "time", "payload_base64"},
]
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_NAMES_SHOWN = 12


class Layout(Struct, frozen=True):
    """Which columns make each part of a message, by their positions."""

    names: Sequence[str]
    subject_form: bytes  # with a %b for each of `subject_columns`
    subject_columns: Sequence[int]
    subject: int | None  # the column whose text goes into a subject as it is
    headers: int | None
    data: int | None  # None if the payload is the whole row, as JSON
    base64_columns: set[int]

    def subjects(self, columns: Sequence[list[bytes]], places: Sequence[int]) -> list[bytes]:
        """Build each row's subject from the values of `subject_columns`. Raises `BadFile`."""
        parts = []
        for column, values in zip(self.subject_columns, columns, strict=True):
            if b"" in values:
                place = places[values.index(b"")]
                raise BadFile(place, f"its {self.names[column]} is empty, so it has no subject")
            parts.append(values if column == self.subject else convert(_token, values, places))
        if not parts:
            return [self.subject_form % ()] * len(places)
        if self.subject_form == b"%b":
            return parts[0]
        return [*map(self.subject_form.__mod__, zip(*parts, strict=True))]


@lru_cache(4096)
def _token(value: bytes) -> bytes:
    return token(value.decode()).encode()


def find_layout(names: Sequence[str], options: ReadOptions, place: int) -> Layout:
    """Return the layout of rows with these columns. Raises `BadFile`, at `place`."""
    for name, count in Counter(names).items():
        if count > 1:
            raise BadFile(place, f"{count} columns are named {name!r}: rename all but one")
    parts: dict[str, int] = {}
    others = []
    is_export = any(each <= {*map(_folded, names)} for each in _EXPORTS)
    for column, name in enumerate(names):
        part = _PARTS.get(_folded(name))
        if part is None or part in parts or (part in ("sequence", "time") and not is_export):
            others.append(name)
        else:
            parts[part] = column
    is_message = "data" in parts and not options.as_json
    if is_message and "subject" not in parts:
        is_message = not others and parts.keys() <= {"headers", "data"}
    elif is_message and others:
        raise BadFile(
            place,
            f"beside a subject and a payload it has {_listed(others)}, which a message has no place"
            " for: remove that, or pass --as-json to store each whole row as JSON",
        )
    subject = parts.get("subject")
    if options.subject is None and subject is None:
        raise BadFile(
            place,
            f"it has no subject, only {_listed(names)}: pass one, as in --subject orders, or build"
            f" it from columns, as in --subject 'orders.{{{names[0] if names else 'id'}}}'",
        )
    pieces = _PLACEHOLDER.split("{subject}" if options.subject is None else options.subject)
    form = "%b".join(piece.replace("%", "%%") for piece in pieces[::2]).encode()
    columns = [
        subject if subject is not None and _folded(name) == "subject" else _find(names, name, place)
        for name in pieces[1::2]
    ]
    if is_message and subject not in (None, *columns) and not is_export:
        raise BadFile(
            place,
            "--subject would leave out its column subject: put {subject} in it, remove that"
            " column, or pass --as-json to store each whole row as JSON",
        )
    headers, data = (parts.get(part) if is_message else None for part in ("headers", "data"))
    encoded = {at for at in parts.values() if is_message and _folded(names[at]).endswith("_base64")}
    return Layout(names, form, columns, subject, headers, data, encoded)


def _find(names: Sequence[str], wanted: str, place: int) -> int:
    if wanted in names:
        return names.index(wanted)
    found = [column for column, name in enumerate(names) if _folded(name) == _folded(wanted)]
    if len(found) != 1:
        raise BadFile(place, f"--subject needs {wanted!r}, and it has only {_listed(names)}")
    return found[0]


def _folded(name: str) -> str:
    return name.strip().casefold()


def _listed(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _NAMES_SHOWN else ""
    return ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN]) + more or "nothing"
