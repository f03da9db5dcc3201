"""The `LEADER.STEPDOWN` request, which streams, consumers and meta all handle alike."""

from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.stream_api import StepDownRequest
from jetray.replica.machine import ReplicaContext


def step_down(replica: ReplicaContext, body: bytes) -> None:
    """Transfer the leadership as a request asks. A Raft group of one does nothing, and succeeds."""
    placement = decode_request(body, StepDownRequest).placement
    view, node = replica.raft_group_view(), None
    if placement and placement.preferred:
        name = placement.preferred
        node = next((peer.node for peer in view.followers if peer.name == name), None)
        if node is None:
            problem = "is already leader" if name == view.leader else "not known"
            raise errors.CLUSTER_NO_PEERS(f'preferred server "{name}" {problem}')
    elif placement and placement.tags:
        raise errors.CLUSTER_TAGS()
    if view.followers and not replica.step_down(node):
        raise errors.CLUSTER_NO_PEERS("no replacement peer connected")
