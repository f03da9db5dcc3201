"""Estimates the memory that a stream's indexes take, which counts towards its node's limit.

`tests/stream/test_footprint.py` holds these sizes close to what is really allocated.
"""

from jetray.stream.state.state import StreamState

_MESSAGE_BYTES = 6
_SUBJECT_BYTES = 200
_ID_BYTES = 170
_TIMER_BYTES = 16


def index_bytes(state: StreamState) -> int:
    """Return the memory of a stream's tables of messages, subjects, message ids and timers."""
    return (
        state.contents.count * _MESSAGE_BYTES
        + len(state.contents.table) * _SUBJECT_BYTES
        + len(state.ids) * _ID_BYTES
        + (len(state.ttls) + len(state.delays)) * _TIMER_BYTES
    )
