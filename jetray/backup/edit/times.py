"""Parses the times that users type, such as "2026-01-31 14:00 UTC" or "2h ago".

A time that could mean two moments is refused.
"""

import re
from datetime import UTC, datetime, timedelta

_EXAMPLE = 'such as "2026-01-31 14:00 UTC", "2026-01-31T14:00:00+01:00" or "2h30m ago"'
_ABSOLUTE = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[t ]+(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?)?"
    r" *(z|utc|gmt|[+-]\d\d(?::?\d\d)?|local)?",
    re.ASCII,
)
_AMOUNT = re.compile(
    r"(\d+(?:\.\d+)?) *(s|m|h|d|w)(?:ec|econd|in|inute|our|r|ay|eek)?s? *", re.ASCII
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_user_time(text: str, now_ns: int) -> int:
    """Return nanoseconds since 1970. Raises ValueError, with examples, for an ambiguous time."""
    typed = text.strip().lower()
    if typed == "now":
        return now_ns
    amounts = typed.removesuffix("ago")
    if amounts != typed and amounts and not _AMOUNT.sub("", amounts) and "ms" not in amounts:
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in _AMOUNT.findall(amounts))
        return now_ns - round(seconds * 1e9)
    match = _ABSOLUTE.fullmatch(typed)
    if match is None:
        raise ValueError(f'"{text}" is not an unambiguous time, {_EXAMPLE}')
    *numbers, fraction, zone = match.groups()
    if zone is None:
        raise ValueError(f'"{text}" has no time zone: add UTC, an offset or "local", {_EXAMPLE}')
    offset = "" if zone == "local" else zone if zone[0] in "+-" else "Z"
    year, month, day, hour, minute, second = (int(number or 0) for number in numbers)
    try:
        moment = datetime.fromisoformat(
            f"{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}{offset}"
        )
        if not offset and moment.timestamp() != moment.replace(fold=1).timestamp():
            raise ValueError("the clocks changed at that local time, so give a UTC offset")
        whole_s = (moment.astimezone(UTC) - _EPOCH) // timedelta(seconds=1)
    except (ValueError, OverflowError) as error:
        raise ValueError(f'"{text}": {error}') from None
    return whole_s * 10**9 + int((fraction or "")[:9].ljust(9, "0"))
