"""Handing a group's leadership over on request. Consumers and meta do it as streams do."""

from jetray.protocol import errors
from jetray.protocol.api_json import decode_request
from jetray.protocol.stream_api import StepDownRequest
from jetray.replica.machine import Port


def step_down(port: Port, body: bytes) -> None:
    """A group of one has nobody to hand over to, and that is no error."""
    placement, view, node = decode_request(body, StepDownRequest).placement, port.view(), None
    if placement and placement.preferred:
        name = placement.preferred
        node = next((peer.node for peer in view.others if peer.name == name), None)
        if node is None:
            problem = "is already leader" if name == view.leader else "not known"
            raise errors.CLUSTER_NO_PEERS(f'preferred server "{name}" {problem}')
    elif placement and placement.tags:
        raise errors.CLUSTER_TAGS()
    if view.others and not port.step_down(node):
        raise errors.CLUSTER_NO_PEERS("no replacement peer connected")
