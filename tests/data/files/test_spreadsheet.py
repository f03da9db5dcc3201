"""No cell of an exported CSV is a formula, a number or a date, and the escape is undone exactly."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.data.files.spreadsheet import escape, unescape

texts = st.text("=+-@';\t\r\n\" ,a1{é", max_size=12)


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " =1", "\uff1d1", "'quoted", "#N/A"),
        *("007", "1E5", "1234567890123456789", ".5", "(5)", "$5", "5%", "\u0663", "TRUE", "false"),
        *("2026-01-02", "1/2", "12:30", "Mar 1", "SEPT2", "Monday, January 5, 2026"),
    ],
)
def test_what_a_spreadsheet_would_convert_gets_an_apostrophe(text):
    assert escape(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "orders.1", "market.7", '{"a": -1}', "[1]", "été", "it's"])
def test_other_text_is_left_as_it_is(text):
    assert escape(text) == text


@given(texts | st.text())
def test_the_escape_is_undone_exactly(text):
    assert unescape(escape(text)) == text


@given(texts, st.sampled_from(",;\t"))
def test_no_cell_is_a_formula_whichever_separator_is_assumed(text, separator):
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerow([1, escape(text), ""])
    rows = csv.reader(io.StringIO(file.getvalue(), newline=""), delimiter=separator)
    assert not [cell for row in rows for cell in row if re.match(r" *[=+\-@]", cell)]
