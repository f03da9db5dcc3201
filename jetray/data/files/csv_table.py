"""Writes and reads CSV, whose first row names the columns.

An export's last column, `base64`, names the cells of its row that are in base64. That column also
marks a file whose cells are escaped for spreadsheets, so the cells of no other file are unescaped.
"""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import chain, repeat, starmap
from typing import BinaryIO

import pyarrow as pa
from msgspec import json

from jetray.data import limits
from jetray.data.files.file_rows import (
    LINE_CHARACTERS,
    BadFile,
    Fields,
    FileRows,
    ReadOptions,
    convert,
    text_lines,
    text_rows,
)
from jetray.data.files.layout import Layout, find_layout
from jetray.data.files.spreadsheet import escape, unescape
from jetray.data.files.text_parts import (
    as_text,
    each_message,
    from_base64,
    header_fields,
    header_values,
    to_base64,
)
from jetray.protocol.api.api_json import format_time

# Without a byte order mark, Excel reads a CSV in the system's own code page.
_HEADING = "\ufeffsequence,time,subject,headers,data,base64\r\n".encode()
_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r"sep=(.)\s*")  # Excel's first line
_QUOTED = re.compile(r'"[^"]*"')
_CONTROL_BYTES = bytes({*range(0x20), 0x7F} - {*b"\t\r\n"})

_encode = json.Encoder().encode


@contextmanager
def writer(file: BinaryIO) -> Iterator[Callable[[pa.RecordBatch], None]]:
    def write(messages: pa.RecordBatch) -> None:
        file.write("".join(starmap(_line, each_message(messages))).encode())

    file.write(_HEADING)
    yield write


def _line(seq: int, time_ns: int, subject: bytes, block: bytes, data: bytes) -> str:
    """Format a row, with all text quoted. This is much quicker than `csv.writer`."""
    subject_cell, headers_cell, data_cell = (
        _subject_cell(subject),
        _headers_cell(block),
        _cell(data),
    )
    encoded = ""
    if subject_cell is None:
        subject_cell, encoded = escape(to_base64(subject)), " subject"
    if headers_cell is None:
        headers_cell, encoded = escape(to_base64(block)), f"{encoded} headers"
    if data_cell is None:
        data_cell, encoded = escape(to_base64(data)), f"{encoded} data"
    time = format_time(time_ns)
    return f'{seq},"{time}","{subject_cell}","{headers_cell}","{data_cell}","{encoded[1:]}"\r\n'


def _cell(value: bytes) -> str | None:
    """Return what goes between a cell's quotes, or None if the value is not plain text."""
    text = as_text(value) if len(value.translate(None, _CONTROL_BYTES)) == len(value) else None
    return text and escape(text).replace('"', '""')


def _headers_cell(block: bytes) -> str | None:
    if not block:
        return ""
    values = header_values(block)
    return _cell(_encode(values)) if values else None


_subject_cell = lru_cache(4096)(_cell)


def read(file: BinaryIO, options: ReadOptions) -> Iterator[FileRows]:
    batches = _batches(text_lines(file, options.encoding), options.delimiter)
    [first_line], [first_row] = next(batches, ([0], [[]]))
    heading = _Heading(first_row, first_line)
    first = next(batches, None)
    if first:  # before the layout, since the length of a row shows that a heading is only a title
        heading.fit(*first)
    names, marker = heading.names, heading.marker
    if marker is not None and not options.as_json:
        names = names[:marker] + names[marker + 1 :]
    layout = find_layout(names, options, first_line)
    for places, rows in chain([first] if first else [], batches):
        heading.fit(places, rows)
        encoded = [""] * len(rows)
        if marker is not None:
            if not options.as_json:
                encoded = [cells.pop(marker) for cells in rows]
            rows = [[*map(unescape, cells)] if "'" in "".join(cells) else cells for cells in rows]
        elif layout.data is not None and "sequence" in heading.folded:
            convert(_refuse_apostrophes, rows, places)
        yield _messages(file, layout, places, rows, encoded)


class _Heading:
    """The first row, which names the columns."""

    def __init__(self, cells: list[str], line: int) -> None:
        self._cells, self._line = cells, line
        self.names = names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        if not names:
            raise BadFile(0, "it is empty, and a CSV needs a first row that names its columns")
        if "" in names:
            raise BadFile(line, f"column {names.index('') + 1} has no name in this first row")
        if any("\0" in name for name in names):
            raise BadFile(line, "it has NUL bytes: if it is UTF-16, pass --encoding utf-16-le")
        if not any(map(str.isalpha, "".join(names))):
            raise BadFile(line, "it has no letter, so it looks like data: add a row of names above")
        self.folded = [name.casefold() for name in names]
        is_export = {"subject", "data", "base64"} <= {*self.folded}
        self.marker = self.folded.index("base64") if is_export else None

    def fit(self, places: list[int], rows: list[list[str]]) -> None:
        """Remove the empty cells of unnamed columns. Raises `BadFile` for any other misfit."""
        width = len(self.names)
        first, *others = self._cells[:width]
        for line, cells in zip(places, rows, strict=True):
            if len(cells) != width:
                if not width < len(cells) <= len(self._cells) or any(cells[width:]):
                    raise BadFile(line, self._misfit(len(cells)))
                del cells[width:]
            if first in cells[0] and [cells[0].lstrip("\ufeff"), *cells[1:]] == [first, *others]:
                raise BadFile(line, "it repeats the column names: remove it, or import each part")

    def _misfit(self, count: int) -> str:
        width = len(self.names)
        return (
            f"it has {count} cell{'s' * (count > 1)}, and line {self._line} names {width}"
            f" column{'s' * (width > 1)}. The names must come first, with no title above them, and"
            " a cell that holds the delimiter needs quotes"
        )


def _refuse_apostrophes(cells: list[str]) -> None:
    if any(cell.startswith("'") for cell in cells):
        raise ValueError(
            "a cell starts with an apostrophe, which may be an export's escape. If so, put the"
            " column base64 back. If not, remove the columns sequence and time"
        )


def _messages(
    file: BinaryIO, layout: Layout, places: list[int], rows: list[list[str]], encoded: list[str]
) -> FileRows:
    """Make messages of unescaped rows. `encoded` has each row's cell of the column `base64`."""
    parts = {"subject": layout.subject, "headers": layout.headers, "data": layout.data}

    @cache
    def columns_named(cell: str) -> set[int | None]:
        if unknown := [name for name in cell.lower().split() if parts.get(name) is None]:
            raise ValueError(f"its cell base64 names {unknown[0][:60]!r}, which is no column")
        return {*map(parts.get, cell.lower().split()), *layout.base64_columns}

    def values(column: int) -> list[bytes]:
        found = [cells[column].encode() for cells in rows]
        offsets = [at for at, columns in enumerate(in_base64) if column in columns]
        decode = partial(from_base64, layout.names[column])
        decoded = convert(decode, [found[at] for at in offsets], [places[at] for at in offsets])
        for at, value in zip(offsets, decoded, strict=True):
            found[at] = value
        return found

    def fields_or_block(cell: tuple[bytes, set[int | None]]) -> Fields | bytes:
        return cell[0] if layout.headers in cell[1] else header_fields(cell[0])

    in_base64 = convert(columns_named, encoded, places)
    subjects = layout.subjects([values(column) for column in layout.subject_columns], places)
    headers = []
    if layout.headers is not None and any(cells := values(layout.headers)):
        headers = convert(fields_or_block, zip(cells, in_base64, strict=True), places)
    if layout.data is None:
        payloads = [*map(_encode, map(dict, map(zip, repeat(layout.names), rows)))]
    else:
        payloads = values(layout.data)
    return text_rows(file, places, subjects, headers, payloads, layout.data is None)


def _batches(
    lines: Iterator[str], delimiter: str | None
) -> Iterator[tuple[list[int], list[list[str]]]]:
    """Yield the rows that are not blank, with their lines: the first alone, then by rounds."""
    skipped, first = 0, ""
    for line in lines:
        if declared := _DECLARATION.fullmatch(line):
            delimiter = delimiter or declared[1]
        elif line.strip():
            first = line
            break
        skipped += 1
    csv.field_size_limit(LINE_CHARACTERS)
    start = skipped + 1
    delimiter = delimiter or _delimiter_of(first, start)
    # Spaces after a delimiter are part of the values, unless all the column names have them too.
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    reader = csv.reader(
        chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    places, rows, size, most_rows = list[int](), list[list[str]](), 0, 1
    names_size = len(first)  # a row's JSON repeats them
    try:
        for cells in reader:
            text = "".join(cells)
            if text.strip() or cells == [""]:  # a lone "" is a value
                places.append(start)
                rows.append(cells)
                size += len(text) + names_size
                if len(rows) >= most_rows or size >= limits.ROUND_BYTES:
                    yield places, rows
                    places, rows, size, most_rows = [], [], 0, limits.ROUND_MESSAGES
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(
            start, f"a quote is not closed, or is not doubled within a quoted cell ({error})"
        ) from None
    if rows:
        yield places, rows


def _delimiter_of(heading: str, line: int) -> str:
    unquoted = _QUOTED.sub("", heading)
    found = [each for each in _DELIMITERS if each in unquoted]
    if len(found) > 1:
        either = " or ".join(map(repr, found))
        raise BadFile(line, f"its columns may be separated by {either}: say which with --delimiter")
    return found[0] if found else ","
