"""Publishing JetStream's events. They are best effort, as on nats-server."""

from collections.abc import Mapping

from jetray.protocol.api_json import encode_event
from jetray.protocol.traffic import Replies
from jetray.replica.machine import Port


def advise(port: Port, account: str, subject: str, kind: str, fields: Mapping[str, object]) -> None:
    """`subject` is whole, and `kind` is such as `advisory.v1.stream_batch_abandoned`."""
    for gateway in port.gateways()[:1]:
        event = encode_event(kind, fields, port.now.wall_ns, port.random)
        port.answer(gateway, Replies(account, [subject.encode()], [event]))
