"""Escapes a CSV cell so that a spreadsheet keeps it as text, and undoes that exactly.

An apostrophe goes before a cell that could be read as a formula, a number, a date or a truth value.
One also goes before a formula that follows a semicolon, a tab or a line break within a cell, since
a spreadsheet whose separator is not the comma starts a new cell there.
"""

import re

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
_WEEKDAY = "(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
# JSON's brackets and letters start text. So does nothing else, such as a digit, a sign or a space.
_IS_TEXT = re.compile(
    rf"[{{\[]|\Z|(?!(true|false)\s*\Z|({_WEEKDAY}\W*)?({_MONTH})\W*\d|{_WEEKDAY}\W+\d)[^\W\d_]",
    re.IGNORECASE,
).match
_INNER_FORMULA = re.compile(r"""([;\t\r\n])(?=[ "]*+[=+\-@'])""")
_INNER_APOSTROPHE = re.compile(r"([;\t\r\n])'")


def escape(text: str) -> str:
    if ";" in text or "\n" in text or "\t" in text or "\r" in text:
        text = _INNER_FORMULA.sub(r"\1'", text)
    return text if _IS_TEXT(text) else f"'{text}"


def unescape(cell: str) -> str:
    return _INNER_APOSTROPHE.sub(r"\1", cell.removeprefix("'")) if "'" in cell else cell
