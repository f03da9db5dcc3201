"""Event sourcing, fast ingest and message groups over nats-py. See docs/guides/client.md.

Start reading at `stream`, which has the public calls. `appending`, `reading` and `ingesting` do
their work, through the requests in `api`.
"""

from jetray.client.errors import (
    ClientError,
    Conflict,
    IngestFailed,
    OutcomeUnknown,
    Refused,
    Unavailable,
)
from jetray.client.events import Appended, Event, Ingested, StoredEvent, token
from jetray.client.groups import Group
from jetray.client.stream import Stream
from jetray.protocol.api.group_api import GroupInfo, KeyInfo

__all__ = [
    "Appended",
    "ClientError",
    "Conflict",
    "Event",
    "Group",
    "GroupInfo",
    "IngestFailed",
    "Ingested",
    "KeyInfo",
    "OutcomeUnknown",
    "Refused",
    "StoredEvent",
    "Stream",
    "Unavailable",
    "token",
]
