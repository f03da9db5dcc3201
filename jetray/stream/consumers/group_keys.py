"""Refuses a new message group whose key names a token that none of its subjects can have.

A key is accepted if any subject that the consumer can read may be long enough.
"""

from itertools import product
from math import inf

from jetray.protocol.api import errors, group_api
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.subjects import ANY_TAIL, overlap
from jetray.stream.stored_subjects import stored_subjects


def check_key(config: ConsumerConfig, stream: StreamConfig) -> None:
    """Refuse a consumer whose group key needs more tokens than any subject that it can read."""
    needed = max(group_api.token_numbers(config.group_key), default=0)
    if not needed:
        return
    filters, stored = config.filters or [ANY_TAIL], stored_subjects(stream)
    readable = [min(pair, key=_most_tokens) for pair in product(stored, filters) if overlap(*pair)]
    longest = max(readable or filters, key=_most_tokens)
    if _most_tokens(longest) < needed:
        raise errors.CONSUMER_CREATE(
            f"{group_api.KEY} '{config.group_key}' needs subjects of {needed} tokens,"
            f" and this group's longest is '{longest.decode()}'"
        )


def _most_tokens(filter_: bytes) -> float:
    tokens = filter_.split(b".")
    return inf if tokens[-1] == ANY_TAIL else len(tokens)
