"""Creating, placing and deleting streams and their consumers."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.link.limits import ENVELOPE_BYTES
from jetray.meta.catalog import catalog, sync
from jetray.meta.catalog.catalog import Catalog, CatalogUpdate, decode_catalog_update
from jetray.protocol.subject_owners import SubjectOwners
from jetray.protocol.subjects import overlap
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Channel
from jetray.wire.gateway import ApiResponse, Quota
from tests.meta.rig import ACCOUNT, Rig, code


def test_creating_a_stream_waits_on_no_timer():
    rig = Rig()
    before_s = rig.now_s
    group = rig.create()
    assert rig.now_s == before_s
    assert rig.holders(group) == "abc"


def test_same_config_is_the_same_stream_and_another_is_refused():
    rig = Rig()
    group = rig.create()
    assert rig.create() == group
    assert code(rig.configure("CREATE", "S", 1)) == 10058


def test_recreated_stream_has_a_new_id_and_the_old_replicas_are_gone():
    rig = Rig()
    old = rig.create()
    rig.add_consumers(old, C=0)
    rig.send_request("STREAM.DELETE", "S")
    new = rig.create()  # in the same update
    assert new != old
    assert (rig.holders(old), rig.holders("C"), rig.holders(new)) == ("", "", "abc")
    assert rig.catalog.stream(ACCOUNT, "S").raft_group == new
    assert rig.catalog.is_deleted(old) and not rig.catalog.is_deleted(new)
    rig.advance(2)
    assert not any(rig.catalog.tombstones(node) for node in "abc")


def test_requests_in_flight_together_see_each_other():
    rig = Rig()
    rig.send_request("STREAM.CREATE", "A", body={"name": "A", "subjects": ["x.*"]})
    assert code(rig.configure("CREATE", "B", 1, subjects=["x.y"])) == 10065


def test_update_frees_the_subjects_that_it_drops():
    rig = Rig()
    rig.create("A", subjects=["x.>"])
    rig.update("A", subjects=["x.a.>", "y"])
    rig.create("B", subjects=["x.b"])
    assert code(rig.update("B", subjects=["y"])) == 10065
    assert rig.request("STREAM.NAMES", body={"subject": "x.*"})["streams"] == ["B"]


def test_account_keeps_within_its_quota():
    rig = Rig()
    rig.quota = Quota(max_streams=2, max_storage=1000, max_memory=10)
    assert code(rig.configure("CREATE", "A", 3)) == 10113
    rig.create("A", max_bytes=300)
    assert code(rig.configure("CREATE", "B", 1, max_bytes=101)) == 10047
    assert code(rig.configure("CREATE", "B", 1, max_bytes=11, storage="memory")) == 10028
    rig.create("B", 1, max_bytes=100)
    assert code(rig.configure("CREATE", "C", 1, max_bytes=1, storage="memory")) == 10027
    assert code(rig.update("B", 2, max_bytes=100)) == 10047
    rig.request("STREAM.DELETE", "A")
    assert "error" not in rig.update("B", 2, max_bytes=500)
    rig.quota = Quota(max_storage=1)
    assert "error" not in rig.update("B", 2, max_bytes=400)


def filters():
    tokens = st.lists(st.sampled_from("ab*"), max_size=3)
    return st.builds(lambda head, last: ".".join([*head, last]), tokens, st.sampled_from("ab*>"))


@given(st.lists(filters(), unique=True), st.integers(0, 4), filters())
def test_subject_tree_finds_what_comparing_each_would(subjects, removed, asked):
    claims = SubjectOwners()
    for subject in subjects:
        claims.add(ACCOUNT, [subject], subject)
    claims.remove(ACCOUNT, subjects[:removed])
    expected = {each for each in subjects[removed:] if overlap(each.encode(), asked.encode())}
    assert set(claims.overlapping(ACCOUNT, asked)) == expected
    assert not list(claims.overlapping("other", asked))


def test_replicas_spread_over_zones_before_load():
    zones = dict(zip("abcde", "xxxyz", strict=True))
    rig = Rig("abc", "de", **{node: {"zone": zone} for node, zone in zones.items()})
    groups = [rig.create(f"S{number}") for number in range(6)]
    assert all({zones[node] for node in rig.holders(group)} == set("xyz") for group in groups)
    assert Counter(rig.holders(group)[0] for group in groups) == dict.fromkeys("abc", 2)


def test_first_leaders_spread_too():
    rig = Rig()
    leaders = Counter(rig.leader(rig.create(f"S{number}")) for number in range(6))
    assert leaders == dict.fromkeys("abc", 2)


@pytest.mark.parametrize(("tags", "nodes"), [(["SSD"], "ab"), (["!old"], "bc")])
def test_tags_choose_nodes(tags, nodes):
    rig = Rig(a={"tags": ("ssd", "old")}, b={"tags": ("ssd",)})
    assert rig.holders(rig.create(replicas=2, placement={"tags": tags})) == nodes


def test_refused_placement_says_why_and_asks_for_a_node():
    rig = Rig()
    down, full = (node for node in "abc" if node != rig.leader(META_GROUP))
    rig.crash(down)
    rig.full.add(full)
    rig.advance(5)
    assert rig.configure("CREATE", "S", 3)["error"]["description"] == (
        "no suitable peers for placement, insufficient storage, peer offline"
    )
    assert rig.request("CLUSTER.INFO")["wanted_nodes"] == [[]]
    assert rig.request("STREAM.NAMES")["total"] == 0


def test_consumers_sit_beside_their_stream_and_single_ones_spread():
    rig = Rig("abc", "de")
    stream = rig.create()
    rig.add_consumers(stream, ALL=0, X=1, Y=1, Z=1)
    assert rig.holders("ALL") == rig.holders(stream)
    assert rig.leader("ALL") == rig.leader(stream)
    assert "".join(sorted(map(rig.holders, "XYZ"))) == rig.holders(stream)


def test_late_or_gapped_placement_update_changes_nothing():
    rig = Rig()
    stream = rig.create()
    rig.send_placement_update(stream, (0, 0), (0, 2), [("B", 0)], ["A"])
    rig.send_placement_update(stream, (0, 0), (0, 1), [("A", 0)])
    rig.send_placement_update(stream, (0, 3), (0, 4), [("C", 0)])
    assert [rig.holders(group) for group in "ABC"] == ["", "abc", ""]
    rig.send_placement_update(stream, None, (1, 0), [("C", 0)])
    assert [rig.holders(group) for group in "ABC"] == ["", "", "abc"]


@pytest.mark.parametrize("history", [1024, 2])
def test_node_that_was_away_deletes_only_what_its_tombstones_name(monkeypatch, history):
    monkeypatch.setattr(sync, "HISTORY_UPDATES", history)
    rig = Rig()
    kept, deleted = rig.create("KEPT"), rig.create("DELETED")
    rig.crash("c")
    rig.advance(5)
    rig.request("STREAM.DELETE", "DELETED")
    for number in range(30):
        rig.create(f"S{number}", replicas=1)
    assert [order.raft_group for order in rig.catalog.tombstones("c")] == [deleted]
    rig.restart("c")
    rig.advance(4)
    assert (rig.holders(kept), rig.holders(deleted)) == ("abc", "")
    assert rig.catalogs["c"].full_update() == rig.machine(META_GROUP, "c").catalog.full_update()
    assert not rig.catalog.tombstones("c")


def test_catalog_survives_a_restart_of_every_node():
    rig = Rig()
    groups = {f"S{number}": rig.create(f"S{number}", replicas=1) for number in range(30)}
    for node in "abc":
        rig.restart(node)
    assert rig.replica(META_GROUP, "a").store.checkpoint
    assert rig.request("STREAM.LIST")["streams"] == groups


def test_leader_that_has_just_started_waits_for_the_nodes_heartbeats():
    rig = Rig("a", "b", b={"tags": ("x",)})
    rig.advance(0.1)
    rig.drop = lambda envelope: envelope.sender.mailbox == NODE_MAILBOX
    rig.restart("a")
    rig.elect(META_GROUP)
    rig.drop = lambda envelope: False
    assert rig.holders(rig.create(replicas=1, placement={"tags": ["x"]})) == "b"


def test_one_change_is_sent_as_one_asset_and_an_idle_meta_sends_nothing():
    rig = Rig()
    stream = rig.create()
    rig.add_consumers(stream, **{f"C{number}": 0 for number in range(10)})
    rig.converge()
    sent = []
    rig.drop = lambda envelope: sent.append(envelope)
    rig.advance(10)
    assert not [
        each for each in sent if each.to.mailbox == NODE_MAILBOX or each.channel == Channel.REPORT
    ]
    rig.add_consumers(stream, MORE=0)
    updates = [decode_catalog_update(each.data) for each in sent if each.to.mailbox == NODE_MAILBOX]
    assert [[asset.raft_group for asset in update.assets] for update in updates] == [["MORE"]] * 3


def test_change_that_may_still_commit_is_not_offered_for_retry():
    rig = Rig()
    rig.isolated.add(rig.leader(META_GROUP))
    change = rig.send_request("STREAM.CREATE", "S", body={"name": "S"})
    question = rig.send_request("STREAM.NAMES")
    rig.advance(10)
    answers = {answer.id: answer.body for answer in rig.gateway.pop_received(ApiResponse)}
    assert b"10004" in answers[change]
    assert answers[question] is None


def test_catalog_of_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="newer jetray"):
        Catalog().apply(CatalogUpdate(2, None, 1))


def test_the_catalog_always_fits_in_an_envelope(monkeypatch):
    assert 2 * catalog.CATALOG_BYTES + (4 << 20) < ENVELOPE_BYTES
    monkeypatch.setattr(catalog, "CATALOG_BYTES", 12_000)
    rig, large = Rig(), {"metadata": {"notes": "n" * 3000}}
    stream = rig.create(**large)
    rig.create("T", **large)
    assert code(rig.configure("CREATE", "U", 3, **large)) == 10002
    assert code(rig.update(metadata={"notes": "n" * 9000})) == 10002
    for name in "ABCDEFGHIJ":
        rig.add_consumers(stream, **{name: 0})
    placed = len(rig.catalog.consumers(stream))
    assert 0 < placed < 10
    assert len(catalog.encode_catalog_update(rig.catalog.full_update())) < 12_000
    assert "error" not in rig.update(**large, max_msgs=-1)
    rig.request("STREAM.DELETE", "T")
    rig.add_consumers(stream, J=0)
    assert len(rig.catalog.consumers(stream)) == placed + 1
