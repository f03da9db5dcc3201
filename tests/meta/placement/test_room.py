"""Streams reserve their `max_bytes` on their nodes, and go only where there is room."""

from jetray.meta.wire import NODE_HEARTBEAT_S
from jetray.replica.resources import Resources
from jetray.wire.envelope import META_GROUP
from tests.meta.rig import Rig, code

LIMITS = Resources(memory=100, storage=1000)


def limited(rig, **used):
    for node in rig.hosts:
        rig.loads[node] = {"limits": LIMITS, "used": used.get(node, Resources())}
    rig.advance(NODE_HEARTBEAT_S)
    return rig


def test_one_node_counts_reservations_and_not_what_it_holds():
    rig = limited(Rig("a"), a=LIMITS)
    rig.create("A", 1, max_bytes=600)
    rig.create("M", 1, max_bytes=100, storage="memory")
    assert code(rig.configure("CREATE", "B", 1, max_bytes=401)) == 10047
    assert code(rig.configure("CREATE", "N", 1, max_bytes=1, storage="memory")) == 10028
    assert code(rig.update("A", 1, max_bytes=1001)) == 10047
    assert "error" not in rig.update("A", 1, max_bytes=1000)
    rig.create("UNBOUNDED", 1)
    assert code(rig.update("UNBOUNDED", 1, max_bytes=1)) == 10047
    rig.request("STREAM.DELETE", "A")
    rig.create("B", 1, max_bytes=1000)


def test_a_new_leader_knows_the_reservations():
    rig = limited(Rig())
    rig.create("A", 3, max_bytes=600)
    old = rig.leader(META_GROUP)
    rig.crash(old)
    rig.elect(META_GROUP)
    rig.restart(old)
    rig.advance(2 * NODE_HEARTBEAT_S)
    error = rig.configure("CREATE", "B", 1, max_bytes=401)["error"]
    assert error["description"] == "no suitable peers for placement, insufficient storage"
    rig.create("B", 3, max_bytes=400)


def test_placing_and_scaling_avoid_nodes_without_room():
    rig = limited(Rig(), a=Resources(storage=1000), b=Resources(storage=500))
    assert rig.target(rig.create("A", 1, max_bytes=600)) == "c"
    assert rig.target(rig.create("U", 2)) == "bc"
    assert rig.target(rig.create("V", 3)) == "abc"
    assert code(rig.update("A", 2, max_bytes=600)) == 10005
    assert code(rig.request("STREAM.PEER.REMOVE", "A", body={"peer": rig.node_name("c")})) == 10075
    assert rig.target(rig.update("A", 2, max_bytes=500)["group"]) == "bc"


def test_only_a_stream_that_another_node_could_hold_asks_for_one():
    rig = limited(Rig())
    rig.create("A", 3, max_bytes=600)
    for max_bytes, wanted in (1001, []), (1000, [[]]):
        assert code(rig.configure("CREATE", "B", 1, max_bytes=max_bytes)) == 10005
        assert rig.request("CLUSTER.INFO")["wanted_nodes"] == wanted


def test_a_stream_above_every_limit_can_still_be_changed_and_moved():
    rig = Rig()
    group = rig.create("S", 1, max_bytes=10**12)
    limited(rig)
    assert "error" not in rig.update("S", 1, max_bytes=10**12, description="changed")
    assert "error" not in rig.update("S", 1, max_bytes=10**11)
    assert code(rig.update("S", 1, max_bytes=10**12)) == 10047
    old = rig.target(group)
    rig.request("NODE.DRAIN", body={"node": rig.node_name(old)})
    rig.converge()
    assert rig.holders(group) not in ("", old)
    assert "error" not in rig.update("S", 2, max_bytes=10**11)


def test_a_drain_waits_for_room_and_goes_on_when_there_is_some():
    rig = limited(Rig())
    group = rig.create("S", 1, max_bytes=600)
    rig.create("T", 2, max_bytes=600)
    old = rig.target(group)
    rig.request("NODE.DRAIN", body={"node": rig.node_name(old)})
    rig.converge()
    assert rig.catalog.assets[group].blocked.endswith("insufficient storage, peer draining")
    rig.request("STREAM.DELETE", "T")
    rig.until(lambda: old not in rig.holders(group))
