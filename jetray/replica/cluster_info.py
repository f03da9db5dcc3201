"""The `cluster` member of an info, which streams, consumers and meta all show alike."""

from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.cluster_api import CLUSTER_NAME
from jetray.replica.machine import PeerView, RaftGroupView
from jetray.wire.api_call import Fields

_LONGEST_SILENCE_S = 10**9  # a peer that was never heard from has been silent for longer


def cluster_info(view: RaftGroupView) -> Fields:
    """Describe a Raft group as the `cluster` member of an info.

    `desired` is present only until the group has converged. A leader knows only its next step, so
    the gateway adds where the move began and where it ends.
    """
    info: Fields = {"name": CLUSTER_NAME, "leader": view.leader}
    if view.followers:
        info["raft_group"] = view.raft_group
        info["leader_since"] = format_time(view.leader_since_ns)
        followers = sorted(view.followers, key=lambda peer: peer.name)
        info["replicas"] = list(map(_peer_info, followers))
    if (step := view.pending_step) is not None:
        status = {"description": step.description, "type": step.type}
        created = format_time(view.leader_since_ns)
        info["desired"] = {"name": CLUSTER_NAME, "created": created, "status": status}
    return info


def _peer_info(peer: PeerView) -> Fields:
    contacted = peer.last_contact_ago_s < _LONGEST_SILENCE_S
    always = {
        "name": peer.name,
        "current": peer.current,
        "active": max(round(peer.last_contact_ago_s * 1e9), 0) if contacted else 0,
        "peer": peer.node,
    }
    if_set = {"offline": peer.offline, "lag": peer.lag, "pending": not peer.voter}
    return always | {key: value for key, value in if_set.items() if value}
