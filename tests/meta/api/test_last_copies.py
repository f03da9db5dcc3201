"""Nothing destroys the last copy of a stream or a consumer without refusing first."""

import errno

import pytest

from jetray.wire.envelope import META_GROUP
from tests.meta.rig import GRACE_S, Rig, code

FAR = {node: {"tags": ("far",)} for node in "defgh"}
ON_FAR = {"placement": {"tags": ["far"]}}


def remove(rig, node, **fields):
    """The refusal, or None."""
    answer = rig.request("NODE.REMOVE", body={"node": f"node-{node}", **fields})
    return answer["error"]["description"] if "error" in answer else None


def survivor_is_silent(spare=""):
    """A memory stream and its consumer on d, e and f. Only f, which is cut off, still has them."""
    rig = Rig("abc", "def", **FAR)
    stream = rig.create(storage="memory", **ON_FAR)
    rig.add_consumers(stream, volatile=True, C=0)
    rig.elect("C")
    assert rig.write(stream, b"message") and rig.write("C", b"position")
    for node in spare:
        rig.join(node)
    rig.advance(0.5)
    rig.isolated = {"f"}
    rig.restart("d")
    rig.restart("e")
    rig.advance(6)
    return rig, stream


@pytest.mark.parametrize("spare", ["", "g"])
def test_a_memory_group_waits_for_its_survivor_past_the_node_grace(spare):
    rig, stream = survivor_is_silent(spare)
    rig.advance(GRACE_S + 5)
    assert rig.leader(stream) is rig.leader("C") is None
    problem = rig.replica(stream, "d").status().problem
    assert "waiting for node-f" in problem and "`jetray node remove --force`" in problem
    nodes = rig.request("CLUSTER.INFO")["nodes"]
    assert [node["id"] for node in nodes if node["last_copy_in_memory"]] == ["f"]
    rig.isolated = set()
    rig.advance(5)
    rig.converge()
    for node in rig.holders(stream):
        assert rig.machine(stream, node).payloads() == [b"message"]
        assert rig.machine("C", node).payloads() == [b"position"]
    assert len(rig.holders(stream)) == 3


def test_only_a_forced_removal_gives_up_the_survivor():
    rig, stream = survivor_is_silent()
    assert "stream S may have its last copy there; consumer S > C may" in remove(rig, "f")
    assert remove(rig, "f", force=True) is None
    rig.elect(stream), rig.elect("C")
    assert rig.write(stream, b"new")
    assert rig.machine(stream).payloads() == [b"new"]


@pytest.mark.parametrize("after_s", [0, GRACE_S + 5])
def test_a_survivor_whose_host_has_a_new_disk_is_not_waited_for(after_s):
    rig, stream = survivor_is_silent()
    rig.advance(after_s)
    rig.node_name = lambda node: f"node-{'f' if node == 'g' else node}"
    rig.join("g")
    rig.converge()
    assert rig.holders(stream).replace("f", "") == "deg"


@pytest.mark.parametrize("late_s", [0, 10])
def test_a_memory_group_comes_back_by_itself_after_the_whole_cluster_restarts(late_s):
    rig = Rig()
    stream = rig.create(storage="memory")
    rig.add_consumers(stream, volatile=True, C=0)
    rig.elect("C")
    assert rig.write(stream, b"old")
    for node in "abc":
        rig.crash(node)
    rig.restart("a")
    rig.restart("b")
    rig.advance(late_s)
    rig.restart("c")
    rig.elect(stream), rig.elect("C")
    assert rig.write(stream, b"new")
    assert rig.machine(stream).payloads() == [b"new"]


def test_a_replica_that_has_stopped_for_good_is_not_waited_for():
    rig, stream = survivor_is_silent()
    rig.replica(stream, "f").store._checkpointer.files.fail(OSError(errno.EIO, "a sync has failed"))
    rig.isolated = set()
    assert rig.elect(stream) in "de"


def test_a_forced_recovery_keeps_what_a_memory_survivor_has():
    rig = Rig("abc", "def", **FAR)
    stream = rig.create(storage="memory", **ON_FAR)
    rig.write(stream, b"kept")
    rig.advance(0.5)
    for node in "de":
        rig.crash(node)
    rig.advance(8)
    plan = rig.request("STREAM.RECOVER", "S")
    assert rig.request("STREAM.RECOVER", "S", body={"confirm": plan["id"]})["done"]
    assert rig.elect(stream) == "f"
    assert rig.machine(stream).payloads() == [b"kept"]


@pytest.mark.parametrize("converged", [False, True])
def test_the_second_healthy_node_of_three_is_removed_only_by_force(converged):
    rig = Rig()
    stream = rig.create()
    assert remove(rig, "c") is None
    if converged:
        rig.converge()
    refusal = remove(rig, "b")
    assert "stream S has no quorum without it; meta has no quorum" in refusal
    assert "`jetray node drain node-b`" in refusal
    assert code(rig.request("SERVER.REMOVE", body={"peer": "node-b"})) == 10005
    rig.converge()
    assert rig.holders(stream) == rig.holders(META_GROUP) == "ab"
    assert remove(rig, "b", force=True) is None
    rig.converge()
    assert rig.holders(stream) == "a"


@pytest.mark.parametrize("down", [False, True])
def test_a_node_with_an_only_copy_is_not_removed_until_it_is_drained(down):
    rig = Rig("abc", "def", **FAR)
    stream = rig.create(replicas=1, **ON_FAR)
    rig.write(stream, b"kept")
    holder = rig.holders(stream)
    if down:
        rig.crash(holder)
    assert "stream S has its only copy there" in remove(rig, holder)
    rig.request("NODE.DRAIN", body={"node": f"node-{holder}"})
    if down:
        rig.advance(GRACE_S + 5)
        assert "stream S has its only copy there. Bring it back" in remove(rig, holder)
        rig.restart(holder)
    rig.converge()
    assert remove(rig, holder) is None
    assert rig.machine(stream).payloads() == [b"kept"]


def test_a_node_with_the_only_copy_of_a_consumer_is_not_removed():
    rig = Rig()
    rig.add_consumers(rig.create(), ONE=1)
    assert "consumer S > ONE has its only copy there" in remove(rig, rig.holders("ONE"))


def test_a_stream_keeps_enough_replicas_to_ack_on_as_many_disks_as_it_asked_for():
    rig = Rig("abc", "defgh", **FAR)
    rig.create(replicas=5, **ON_FAR)
    assert remove(rig, "d") is None
    rig.converge()
    assert "stream S would be left with 3 of its 5 replicas" in remove(rig, "e")


def test_a_refusal_names_ten_streams_and_counts_the_rest():
    rig = Rig("abc", "d", **FAR)
    for number in range(12):
        rig.create(f"S{number:02}", replicas=1, **ON_FAR)
    assert "stream S09 has its only copy there; and 2 more." in remove(rig, "d")


@pytest.mark.parametrize(
    "action, names, body",
    [
        ("STREAM.UPDATE", ["S"], {"name": "S", "num_replicas": 1, "storage": "memory", **ON_FAR}),
        ("STREAM.PEER.REMOVE", ["S"], {"peer": "node-f"}),
        ("NODE.DRAIN", [], {"node": "node-f"}),
    ],
)
def test_moving_off_a_silent_survivor_waits_for_its_messages(action, names, body):
    rig, stream = survivor_is_silent("g")
    assert "error" not in rig.request(action, *names, body=body)
    rig.advance(10)
    rig.isolated = set()
    rig.converge()
    assert "f" not in rig.holders(stream)
    assert rig.machine(stream).payloads() == [b"message"]
    assert rig.machine("C").payloads() == [b"position"]
