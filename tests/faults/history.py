"""What the clients saw, and what the replicas held in the end."""

from collections import defaultdict
from typing import Literal

from msgspec import Struct, json

ACK_WAIT_S = 3.0
STUCK_KEY = "orders.stuck"  # no member ever acks it


class Event(Struct, frozen=True, omit_defaults=True):
    """
    | `op` | `id` | `seq` | `count` |
    |---|---|---|---|
    | `publish` | the message | as acknowledged | |
    | `batch` | its messages are `id/0`, `id/1`, … | of the last | messages |
    | `get` | what was found, if anything | asked for | |
    | `read`, `swap` | a key's value; a swap replaces `expected` | the revision | |
    | `deliver`, `see` | the message; `start_s` is that of the pull | its own | deliveries |
    | `ack`, `nak` | the same | the same | the same |
    | `stored` | a message that the replica `client` holds | its own | |
    | `replica` | none: `client` has been read in full | | |
    | `position` | a consumer's, as the replica `client` has it | | |
    | `value` | the ledger's value for `key`, as the replica `client` has it | | |
    | `fault` | what was done; `key` is its kind | | |
    | `must_serve` | why every workload had to succeed in this time; `key` is the promise | | |
    """

    op: str
    client: str = ""
    stream: str = ""
    start_s: float = 0.0
    end_s: float = 0.0
    outcome: Literal["ok", "refused", "unknown"] = "ok"
    id: str = ""
    seq: int = 0
    key: str = ""
    count: int = 0
    expected: str = ""
    error: str = ""


_decode_lines = json.Decoder(Event).decode_lines


def parse(lines):
    return _decode_lines(lines)


class History:
    """The events of a trial, indexed by operation and stream."""

    def __init__(self, events=()):
        self._events = defaultdict(list)
        self.extend(events)

    def extend(self, events):
        for event in events:
            self._events[event.op, event.stream].append(event)

    def of(self, op, stream=""):
        return self._events[op, stream]

    def ok(self, op, stream=""):
        return [event for event in self.of(op, stream) if event.outcome == "ok"]

    def __iter__(self):
        return (event for events in list(self._events.values()) for event in events)

    def replicas(self, stream):
        """Each replica's messages, by sequence."""
        found = {event.client: {} for event in self.ok("replica", stream)}
        for event in self.of("stored", stream):
            found[event.client][event.seq] = event
        return found

    def idle(self, workloads, start_s, end_s):
        """Those of the workloads that began and finished nothing between the two times."""
        return [
            (op, stream)
            for op, stream in workloads
            if not any(
                event.outcome == "ok" and start_s <= event.start_s and event.end_s <= end_s
                for event in reversed(self.of(op, stream))
            )
        ]
