"""Writes and reads the numbers in many subjects at once, such as those of acks.

No Python code runs for each row.
"""

from jetray.protocol import speedups

ACK_TOKENS = 9
ACK_DIGITS = 19


def format_rows(prefix: bytes, columns: list[list[int]], suffix: bytes) -> list[bytes]:
    """The pure-Python fallback of `speedups.write_rows`."""
    form = b".".join([b"%d"] * len(columns))
    whole = prefix.replace(b"%", b"%%") + form + suffix.replace(b"%", b"%%")
    return list(map(whole.__mod__, zip(*columns, strict=False)))


def rows(prefix: bytes, columns: list[list[int]], suffix: bytes = b"") -> list[bytes]:
    """Format each row's numbers, joined by dots, between the prefix and the suffix."""
    if speedups.COMPILED:
        try:
            return speedups.write_rows(prefix, columns, suffix)
        except OverflowError:
            pass  # a number is too large for C
    return format_rows(prefix, columns, suffix)


def split_ack_numbers(subjects: list[bytes]) -> tuple[list[int], list[int]] | None:
    """Return the stream and consumer sequences, or None unless all subjects are ack subjects."""
    # A line end is in no subject, so it shows whether each has as many tokens as it should.
    tokens, step = b".\n.".join([*subjects, b""]).split(b"."), ACK_TOKENS + 1
    if tokens[ACK_TOKENS::step] != [b"\n"] * len(subjects) or len(tokens) % step != 1:
        return None
    numbers = tokens[4::step] + tokens[5::step] + tokens[6::step]
    if not all(map(bytes.isdigit, numbers)) or max(map(len, numbers), default=0) > ACK_DIGITS:
        return None
    return list(map(int, tokens[5::step])), list(map(int, tokens[6::step]))


ack_numbers = speedups.walk_ack_numbers if speedups.COMPILED else split_ack_numbers
