"""Writes and reads CSV, whose first row names the columns.

An export's last column, `base64`, names the cells of its row that are in base64. That column also
marks a file whose cells are escaped for spreadsheets, so the cells of no other file are unescaped.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO

import pyarrow as pa
from msgspec import json

from jetray.data.files import spreadsheet
from jetray.data.files.file_rows import (
    LINE_CHARACTERS,
    BadFile,
    Fields,
    FileRows,
    ReadOptions,
    Row,
    in_batches,
    text_lines,
)
from jetray.data.files.layout import Layout, find_layout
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
        text = io.StringIO()
        rows = (_cells(*message) for message in each_message(messages))
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        file.write(text.getvalue().encode())

    file.write(_HEADING)
    yield write


def _cells(seq: int, time_ns: int, subject: bytes, block: bytes, data: bytes) -> list[int | str]:
    cells: list[int | str] = [seq, format_time(time_ns)]
    encoded = []
    values = header_values(block) if block else None
    for name, value, text in (
        ("subject", subject, _printable(subject)),
        ("headers", block, values and _encode(values).decode() if block else ""),
        ("data", data, _printable(data)),
    ):
        if not isinstance(text, str):
            text = to_base64(value)
            encoded.append(name)
        cells.append(spreadsheet.escape(text))
    cells.append(" ".join(encoded))
    return cells


def _printable(value: bytes) -> str | None:
    return as_text(value) if len(value.translate(None, _CONTROL_BYTES)) == len(value) else None


def read(file: BinaryIO, options: ReadOptions) -> Iterator[FileRows]:
    return in_batches(file, _rows(file, options))


def _rows(file: BinaryIO, options: ReadOptions) -> Iterator[Row]:
    records = _records(text_lines(file, options.encoding), options.delimiter)
    first_line, heading = next(records, (0, []))
    names = _names(heading, first_line)
    width, folded = len(names), [name.casefold() for name in names]
    marker = folded.index("base64") if {"subject", "data", "base64"} <= {*folded} else None
    if marker is not None and not options.as_json:
        del names[marker]
    if first_row := next(records, None):  # its length shows whether the heading is only a title
        _trim(*first_row, width, len(heading), first_line)
        records = chain([first_row], records)
    layout = find_layout(names, options, first_line)
    lost_marker = marker is None and layout.data is not None and "sequence" in folded
    for line, cells in records:
        if len(cells) != width:
            _trim(line, cells, width, len(heading), first_line)
        try:
            if cells[0].removeprefix("\ufeff") == heading[0] and cells[1:] == heading[1:width]:
                raise ValueError("it repeats the column names: remove it, or import each part")
            encoded: list[str] = []
            if marker is not None:
                encoded = [] if options.as_json else cells.pop(marker).lower().split()
                cells = [spreadsheet.unescape(cell) for cell in cells]
            elif lost_marker and any(cell.startswith("'") for cell in cells):
                raise ValueError(
                    "a cell starts with an apostrophe, which may be an export's escape. If so, put"
                    " the column base64 back. If not, remove the column sequence"
                )
            row = _row(line, layout, cells, encoded)
        except ValueError as error:
            raise BadFile(line, str(error)) from None
        yield row


def _row(line: int, layout: Layout, cells: list[str], encoded: list[str]) -> Row:
    in_base64 = layout.base64_columns
    if encoded:
        parts = {"subject": layout.subject, "headers": layout.headers, "data": layout.data}
        if unknown := [name for name in encoded if parts.get(name) is None]:
            raise ValueError(f"its cell base64 names {unknown[0][:60]!r}, which is no column")
        in_base64 = in_base64 | {column for name in encoded if (column := parts[name]) is not None}
    values = [cell.encode() for cell in cells] if layout.data is not None else []
    for column in in_base64:
        values[column] = from_base64(values[column], layout.names[column])
    if layout.data is None:
        subject = layout.subject_of([cells[column].encode() for column in layout.subject_columns])
        return line, subject, (), _encode(dict(zip(layout.names, cells, strict=True))), True
    subject = layout.subject_of([values[column] for column in layout.subject_columns])
    headers: Fields | bytes = ()
    if layout.headers is not None and (value := values[layout.headers]):
        headers = value if layout.headers in in_base64 else header_fields(value)
    return line, subject, headers, values[layout.data], False


def _records(lines: Iterator[str], delimiter: str | None) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of its first line."""
    skipped, first = 0, ""
    for line in lines:
        if declared := _DECLARATION.fullmatch(line):
            delimiter = delimiter or declared[1]
        elif line.strip():
            first = line
            break
        skipped += 1
    csv.field_size_limit(LINE_CHARACTERS)
    delimiter = delimiter or _delimiter_of(first, skipped + 1)
    # Spaces after a delimiter are part of the values, unless all the column names have them too.
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    reader = csv.reader(
        chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    start = skipped + 1
    try:
        for cells in reader:
            if cells == [""] or any(map(str.strip, cells)):  # a lone "" is a value
                yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(
            start, f"a quote is not closed, or is not doubled within a quoted cell ({error})"
        ) from None


def _delimiter_of(heading: str, line: int) -> str:
    unquoted = _QUOTED.sub("", heading)
    found = [each for each in _DELIMITERS if each in unquoted]
    if len(found) > 1:
        either = " or ".join(map(repr, found))
        raise BadFile(line, f"its columns may be separated by {either}: say which with --delimiter")
    return found[0] if found else ","


def _names(heading: list[str], line: int) -> list[str]:
    """Return the column names, less the empty ones at the end."""
    names = [cell.strip() for cell in heading]
    while names and not names[-1]:
        names.pop()
    if not names:
        raise BadFile(0, "it is empty, and a CSV needs a first row that names its columns")
    if "" in names:
        raise BadFile(
            line, f"column {names.index('') + 1} has no name: the first row must name all"
        )
    if any("\0" in name for name in names):
        raise BadFile(line, "it has NUL bytes: if it is UTF-16, pass --encoding utf-16-le")
    return names


def _trim(line: int, cells: list[str], width: int, heading_width: int, heading_line: int) -> None:
    """Remove the empty cells of unnamed columns. Raises `BadFile` for any other misfit."""
    if not width <= len(cells) <= heading_width or any(cells[width:]):
        raise BadFile(
            line,
            f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, and line {heading_line} names"
            f" {width} column{'s' * (width > 1)}. The names must come first, with no title above"
            " them, and a cell that holds the delimiter needs quotes",
        )
    del cells[width:]
