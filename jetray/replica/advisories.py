"""Publishes JetStream's advisories.

Advisories are best effort, as on nats-server: none is confirmed or sent again.
"""

from collections.abc import Mapping

from jetray.protocol.api.api_json import encode_advisory
from jetray.replica.machine import ReplicaContext
from jetray.wire.gateway import Replies


def send_advisory(
    replica: ReplicaContext, account: str, event: str, kind: str, fields: Mapping[str, object]
) -> None:
    """Publish one advisory through any gateway. `encode_advisory` explains the arguments."""
    for gateway in replica.gateways()[:1]:
        subject, payload = encode_advisory(event, kind, fields, replica.now.wall_ns, replica.random)
        replica.send_to_gateway(gateway, Replies(account, [subject], [payload]))
