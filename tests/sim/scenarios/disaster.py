"""A stream loses most of its nodes for good, and meta may too. An operator forces recovery."""

from msgspec import json, msgpack

from jetray.meta.api.meta_recovery import MetaRecoveryRequest
from jetray.wire.envelope import META_GROUP, Address
from tests.sim.checks import convergence
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.placement import Placement
from tests.sim.workload.stream_clients import Writer

_RECOVER_S = 30


class Disaster(Placement):
    """All that the survivor had is kept, and the lost nodes do no harm if they come back."""

    memory_share = 0
    away_share = 0
    return_share = 0.5  # of the runs, in which the lost nodes come back
    faults_s = (0.5, 4)
    sizes = (2, 3, 3, 3, 5)

    def require_failover(self):
        cluster, random = self.cluster, self.random
        convergence.require_convergence(cluster, self.assignments)
        kept = self.stored().payloads if self.retention == "limits" else []
        spared = []
        for group in self.groups()[::-1]:
            if not any(node in spared for node in cluster.replicas(group)):
                spared.append(random.choice(list(cluster.replicas(group))))
        lost = self.pick_lost(spared)
        if not lost:
            return
        writer = Writer(self.gateways[0], self.stream, 0.02)
        self.world.advance(random.uniform(0, 0.3))
        writer.stopped = True
        self.world.reach("nodes lost for good", [node.id for node in lost])
        for node in lost:
            cluster.retire(node)
        everyone, self.gateways = self.gateways, [g for g in self.gateways if g.node not in lost]
        for worker in self.workers:
            worker.gateway = random.choice(self.gateways)
        self.world.advance(5)
        cluster.invariants.forced = True
        self.world.require("forced recovery brings back every group", self._recover, _RECOVER_S)
        self.require_writes(self.gateways, convergence.RECOVERY_S)
        if self.world.chance(self.return_share):
            self.world.reach("lost nodes come back")
            self.world.advance(random.uniform(0, 8))
            for node in lost:
                cluster.storage.append(node)
                node.power_on()
            self.gateways = everyone
        else:
            for node in lost:
                removal = {"node": f"node-{node.id}"}
                if "cannot be spared" in str(self.ask_meta_until_answered("NODE.REMOVE", removal)):
                    self.world.reach("node removed by force")
                    self.ask_meta_until_answered("NODE.REMOVE", removal | {"force": True})
        convergence.require_convergence(cluster, self.assignments)
        if missing := set(kept) - set(self.stored().payloads):
            raise Violation(f"{len(missing)} messages that the survivor had are lost")

    def pick_lost(self, spared):
        cluster = self.cluster
        exposed = self.random.choice([cluster.storage, cluster.replicas(self.stream.group)])
        return [node for node in exposed if node not in spared]

    def _recover(self):
        """An operator asks for a plan, and confirms it, for whatever has no leader."""
        cluster, assets = self.cluster, self.catalog().assets
        leaderless = [asset for group, asset in assets.items() if cluster.leader(group) is None]
        if not leaderless:
            return None
        if self.world.chance(0.2):
            asset = leaderless[0]
            if cluster.leader(META_GROUP) is None:
                self._recover_meta(self.random.choice(list(cluster.replicas(META_GROUP))))
            else:
                self._recover_stream(assets.get(asset.stream, asset).name)
        group = leaderless[0].raft_group
        return f"{group} has no leader{convergence.describe(cluster, group)}"

    def _recover_stream(self, name, confirm=""):
        def answered(plan):
            if plan.get("done"):
                self.world.reach("stream recovered by force")
            elif "error" not in plan:
                self._recover_stream(name, plan["id"])

        self.ask_meta("STREAM.RECOVER", [name], {"confirm": confirm}, answered)

    def _recover_meta(self, node, confirm=""):
        def answered(plan):
            self.world.log(f"meta on {node.id} answers {plan}")
            if plan.get("done"):
                self.world.reach("meta recovered by force")
            elif "error" not in plan:
                self._recover_meta(node, plan["id"])

        gateway = next(each for each in self.gateways if each.node is node)
        body = MetaRecoveryRequest(
            json.encode({"confirm": confirm}), self.node_actors[node].catalog.full_update()
        )
        to = Address(node.id, META_GROUP)
        gateway.request_at(to, "META.RECOVER", [], msgpack.encode(body), answered)
