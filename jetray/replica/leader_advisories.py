"""The `LEADER_ELECTED` and `QUORUM_LOST` advisories of streams and consumers.

Each new leader of a group with other peers announces itself. Only a former leader reports a lost
quorum, once, if it still knows of no leader `quorum_lost_s` after it stopped leading.
"""

from math import inf

from jetray.replica.advisories import send_advisory
from jetray.replica.machine import PeerView, ReplicaContext


class LeaderAdvisories:
    """Publishes the leadership advisories of one replica."""

    def __init__(
        self, replica: ReplicaContext, quorum_lost_s: float, account: str, **names: str
    ) -> None:
        """`names` are `stream`, and then `consumer` for a consumer."""
        self.followers: list[PeerView] = []  # as of this replica's last election
        self._replica = replica
        self._quorum_lost_s = quorum_lost_s
        self._account = account
        self._names = names
        self._check_s = inf

    def on_leader_start(self) -> None:
        view = self._replica.raft_group_view()
        self.followers = view.followers
        if view.followers:
            self._send("LEADER_ELECTED", leader=view.leader)

    def on_leader_stop(self) -> None:
        self._check_s = self._replica.now.mono_s + self._quorum_lost_s
        self._replica.schedule_tick(self._check_s)

    def on_new_term(self) -> None:
        """Cancel the check for a lost quorum: a new leader's first entry has committed."""
        self._check_s = inf

    def tick(self) -> None:
        if self._replica.now.mono_s >= self._check_s:
            self._check_s = inf
            if self._replica.leader_node is None:
                self._send("QUORUM_LOST")
        self._replica.schedule_tick(self._check_s)

    def _send(self, event: str, **fields: str) -> None:
        names, elected = self._names, event == "LEADER_ELECTED"
        asset = "consumer" if "consumer" in names else "stream"
        replicas = [
            {"name": peer.name, "current": elected and peer.current, "active": 0}
            for peer in self.followers
        ]
        subject = f"{asset.upper()}.{event}.{'.'.join(names.values())}"
        kind, body = f"{asset}_{event.lower()}", names | fields
        send_advisory(self._replica, self._account, subject, kind, {**body, "replicas": replicas})
