"""Publishes JetStream's advisories. They are best effort, as on nats-server."""

from collections.abc import Mapping

from jetray.protocol.api.api_json import encode_event
from jetray.replica.machine import ReplicaContext
from jetray.wire.gateway import Replies


def send_advisory(
    replica: ReplicaContext, account: str, subject: str, kind: str, fields: Mapping[str, object]
) -> None:
    """Publish one advisory. `kind` is its type, such as `advisory.v1.stream_batch_abandoned`."""
    for gateway in replica.gateways()[:1]:
        event = encode_event(kind, fields, replica.now.wall_ns, replica.random)
        replica.send_to_gateway(gateway, Replies(account, [subject.encode()], [event]))
