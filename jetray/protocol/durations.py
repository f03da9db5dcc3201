"""Durations as Go writes them, such as `1m30s`, which is how NATS has them in text.

Parsing uses no floats, so a duration is exact to the nanosecond.
"""

import re
from fractions import Fraction

_UNITS_NS = {"h": 3600 * 10**9, "m": 60 * 10**9, "s": 10**9, "ms": 10**6, "µs": 10**3, "ns": 1}
_SPELLINGS_NS = {**_UNITS_NS, "us": 10**3, "\N{GREEK SMALL LETTER MU}s": 10**3}
_UNIT = "|".join(sorted(_SPELLINGS_NS, key=len, reverse=True))
_PART = re.compile(rf"([0-9]{{1,19}}(?:\.[0-9]{{0,19}})?|\.[0-9]{{1,19}})({_UNIT})")
_WHOLE = re.compile(rf"[+-]?(?:{_PART.pattern}){{1,8}}")


def parse_duration(text: str) -> int | None:
    """Return a duration in nanoseconds, or None if the text is not one."""
    if not _WHOLE.fullmatch(text):
        return None
    total_ns = int(sum(Fraction(n) * _SPELLINGS_NS[unit] for n, unit in _PART.findall(text)))
    return -total_ns if text.startswith("-") else total_ns


def format_duration(duration_ns: int) -> str:
    """Format a positive duration as Go does."""
    hours, rest_ns = divmod(duration_ns, _UNITS_NS["h"])
    minutes, rest_ns = divmod(rest_ns, _UNITS_NS["m"])
    unit = next(unit for unit in ("s", "ms", "µs", "ns") if _UNITS_NS[unit] <= duration_ns)
    whole, part = divmod(rest_ns, _UNITS_NS[unit])
    number = f"{whole}.{part:0{len(str(_UNITS_NS[unit])) - 1}}".rstrip("0").rstrip(".")
    return f"{f'{hours}h' * (hours > 0)}{f'{minutes}m' * (hours + minutes > 0)}{number}{unit}"
