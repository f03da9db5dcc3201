"""Raft's timing and flow control."""

from msgspec import Struct, field


class Limits(Struct, frozen=True):
    retry_interval_s: float = field(
        name="heartbeat_s", default=0.1
    )  # how soon a leader asks again of a peer that owes it an answer
    election_timeout_s: float = field(
        name="silence_s", default=1.5
    )  # after this long without a word, a peer or leader counts as gone
    election_backoff_s: float = field(
        name="campaign_s", default=0.15
    )  # the first pause between campaigns; it doubles, up to `silence_s`
    linger_s: float = 0.004  # how late news goes to voters that the quorum can do without
    append_bytes: int = 1 << 20  # entries in one message, unless one alone is larger
    in_flight_bytes: int = 8 << 20  # sent to one peer and not yet on its disk
