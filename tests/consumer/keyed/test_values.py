"""How values are kept, read, listed and expired."""

from base64 import b64decode

import pytest
from msgspec.structs import replace

from jetray.consumer import limits
from jetray.consumer.keyed.values import Values
from jetray.protocol.api.commit_api import VALUE_BYTES
from jetray.protocol.api.group_api import KEY_BYTES
from jetray.store.limits import Limits as StoreLimits
from jetray.wire.gateway import ApiRequest
from tests.consumer.keyed.rig import StatefulGroup, state_of
from tests.consumer.rig import SECOND
from tests.replica.test_recovery import flip

NO_CACHE = {"value_cache_bytes": 0}


def listed(page):
    return {each["key"]: b64decode(each["value"]) for each in page["values"]}


def checkpoint(rig):
    for node in rig.world.hosts:
        rig.world.replica(rig.groups["C"], node).driver.context.checkpoint_when_idle()
    rig.world.advance(5)


@pytest.mark.parametrize("cache", [{}, NO_CACHE])
def test_a_value_is_set_emptied_and_deleted(cache):
    rig = StatefulGroup(limits=cache)
    seen = [rig.handle("a", value) for value in (b"\xff\r\n", b"", None, b"last")]
    assert seen == [None, b"\xff\r\n", b"", None]
    assert (rig.control("INFO")["values"], rig.records()) == (1, [1, 1, 1])


def test_the_next_lease_has_a_value_that_is_not_yet_on_disk():
    rig = StatefulGroup("aa", limits=NO_CACHE)
    (first,) = rig.fetch()
    rig.request(batch=1)
    rig.world.run()
    rig.world.stalled_disks = set(rig.world.hosts)
    rig.send_commit(first, b"1")
    rig.world.advance(0.1)
    rig.world.stalled_disks = set()
    assert [state_of(got) for got in rig.received()] == [b"1"]


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_values_and_lifetimes_survive_a_restart(from_checkpoint):
    rig = StatefulGroup()
    for key, value in [("a", b"1"), ("b", b"2"), ("a", b"3"), ("b", None)]:
        rig.handle(key, value)
    rig.handle("c", b"4", ttl_ns=100 * SECOND)
    if from_checkpoint:
        checkpoint(rig)
    rig.restart_all()
    assert [rig.value(key) for key in "abc"] == [b"3", None, b"4"]
    rig.world.advance(102)
    assert (rig.value("c"), rig.records()) == (None, [1, 1, 1])


def test_a_reset_keeps_the_values():
    rig = StatefulGroup()
    rig.handle("a", b"1")
    rig.call(rig.await_leader(), "RESET", ["C"], {"seq": 1})
    assert [state_of(got) for got in rig.fetch()] == [b"1"]


def test_a_value_is_gone_at_its_expiry_though_its_record_stays_a_little_longer():
    rig = StatefulGroup()
    rig.handle("a", b"1", ttl_ns=1000 * SECOND)
    assert "expires" in rig.control("STATE.GET", key="a")
    rig.world.advance(999.9)
    assert rig.value("a") == b"1"
    rig.world.advance(0.2)
    assert (rig.value("a"), rig.control("STATE.LIST")["values"]) == (None, [])
    rig.world.advance(1000 / 64)
    assert rig.records() == [0, 0, 0]


def test_a_new_value_does_not_inherit_a_lifetime():
    rig = StatefulGroup()
    rig.handle("a", b"1", ttl_ns=SECOND)
    rig.handle("a", b"2")
    rig.world.advance(5)
    assert rig.value("a") == b"2"


def test_a_long_key_is_found_whole_or_as_it_is_listed():
    rig, key = StatefulGroup(), "k" * (2 * KEY_BYTES)
    rig.handle([key], b"1")
    (short,) = listed(rig.control("STATE.LIST"))
    assert short != key
    assert rig.value(key) == rig.value(short) == b"1"


def test_the_pages_of_a_listing_show_one_moment_and_no_outputs():
    rig = StatefulGroup()
    rig.cut_off("OUT")
    for key in "abcd":
        rig.handle(key, key.encode(), [b"waiting"])
    first = rig.control("STATE.LIST", limit=2)
    for key, value in [("a", b"new"), ("c", b"new"), ("d", None), ("e", b"new")]:
        rig.handle(key, value)
    checkpoint(rig)
    second = rig.control("STATE.LIST", limit=2, cursor=first["cursor"])
    assert [listed(first), listed(second)] == [{"a": b"a", "b": b"b"}, {"c": b"c", "d": b"d"}]
    assert (second["total"], second["cursor"]) == (4, "")


def test_a_listing_by_prefix_can_leave_out_the_values():
    rig = StatefulGroup()
    for key in ["ab", "b", "ac"]:
        rig.handle([key], b"123")
    first = rig.control("STATE.LIST", prefix="a", keys_only=True, limit=1)
    second = rig.control("STATE.LIST", prefix="a", keys_only=True, cursor=first["cursor"])
    values = first["values"] + second["values"]
    assert [(each["key"], each["size"], "value" in each) for each in values] == [
        ("ab", 3, False),
        ("ac", 3, False),
    ]


def test_listings_are_bounded_and_end_when_closed_or_idle():
    rig = StatefulGroup()
    rig.handle("a", b"1")
    rig.handle("b", b"1")
    cursors = [rig.control("STATE.LIST", limit=1)["cursor"] for _ in range(limits.MAX_LISTINGS)]
    assert "open listings" in rig.control("STATE.LIST")["error"]["description"]
    assert rig.control("STATE.LIST", cursor=cursors.pop(), close=True)["cursor"] == ""
    assert len(rig.control("STATE.LIST")["values"]) == 2
    rig.world.advance(limits.LISTING_IDLE_S + 1)
    for cursor in (cursors[0], "nonsense"):
        assert "start it again" in rig.control("STATE.LIST", cursor=cursor)["error"]["description"]
    assert len(rig.control("STATE.LIST")["values"]) == 2


@pytest.mark.parametrize("bound", ["TURN_VALUE_READS", "TURN_READ_BYTES"])
def test_more_keys_than_one_turn_reads_all_get_their_values(monkeypatch, bound):
    monkeypatch.setattr(limits, bound, 2)
    rig = StatefulGroup(limits=NO_CACHE)
    for key in "abcdefg":
        rig.handle(key, key.encode())
    checkpoint(rig)
    rig.add("abcdefg")
    assert b"".join(map(state_of, rig.pull(7))) == b"abcdefg"


@pytest.mark.interpreted
def test_many_gets_of_a_large_value_are_answered_over_several_turns(monkeypatch):
    rig, turns = StatefulGroup(), []
    rig.handle("a", bytes(VALUE_BYTES))
    flush = Values.flush
    monkeypatch.setattr(Values, "flush", lambda v: turns.append(v._turn_bytes) or flush(v))
    for number in range(40):
        request = ApiRequest(1000 + number, "GROUP.STATE.GET", "$G", ["S", "C"], b'{"key":"a"}')
        rig.gateway.send(rig.groups["C"], request)
    assert [each["size"] for each in rig.responses()] == [VALUE_BYTES] * 40
    assert 0 < max(turns) <= limits.UNSENT_BYTES + VALUE_BYTES


def test_a_damaged_value_holds_back_no_other_entrys_key_until_it_is_repaired():
    rig = StatefulGroup(limits=NO_CACHE)
    rig.handle("a", b"precious")
    rig.handle("b", b"sound")
    checkpoint(rig)
    group = rig.groups["C"]
    flip(rig.world.disks[rig.world.leader(group), group], b"precious")
    rig.world.drop = lambda sent: sent.channel.name == "TRANSFER"
    rig.add("ab")
    assert [state_of(got) for got in rig.pull(2)] == [b"sound"]
    assert "being repaired" in rig.control("STATE.GET", key="a")["error"]["description"]
    assert "its value is damaged" in rig.keys()["a"]["why"]
    assert rig.info()["jetray"]["records_damaged"] == 1
    rig.world.drop = lambda sent: False
    assert [state_of(got) for got in rig.received(after_s=20)] == [b"precious"]


def test_a_replica_that_needs_a_snapshot_gets_the_values_and_the_outbox():
    rig = StatefulGroup()
    small = StoreLimits(segment_bytes=1024, checkpoint_bytes=1024, keep_log_bytes=0)
    rig.world.limits = replace(rig.world.limits, store=small)
    rig.restart_all()
    rig.out.wait_for_leader()
    group = rig.await_leader()
    behind = next(node for node in rig.world.hosts if node != rig.world.leader(group))
    rig.world.crash(behind)
    rig.wait_for_leader()
    rig.cut_off("OUT")
    for n in range(40):
        rig.handle("a", b"%d" % n * 100, [b"first"] * (not n))
    checkpoint(rig)
    rig.world.restart(behind)
    rig.world.advance(10)
    assert rig.world.replica(group, behind).driver.machine.state.keyed.output_count == 1
    rig.call(group, "LEADER.STEPDOWN", ["C"], {"placement": {"preferred": f"node-{behind}"}})
    rig.world.until(lambda: rig.world.leader(group) == behind)
    rig.cut_off(None)
    assert (rig.value("a"), rig.stored()) == (b"39" * 100, [b"first"])
