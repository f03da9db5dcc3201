"""Sources that are changed or removed, and rollups among several sources."""

import pytest
from msgspec import msgpack

from jetray.protocol.api.api_json import format_time
from jetray.stream.limits import Limits
from jetray.wire.stream_spec import StreamSpec, decode_spec
from tests.stream.rig import ID, ROLLUP, SECOND, StreamRig, message
from tests.stream.sources.test_sources import copy_of, link, numbered, payloads, stored


def taking(*filters, **more):
    return [{"name": "S", "subject_transforms": [{"src": text} for text in filters], **more}]


def two_origins(**config):
    one = StreamRig(allow_rollup_hdrs=True, limits=Limits(slice_size=4))
    two = StreamRig(beside=one, name="T", subjects=["t"])
    sources = [{"name": "S"}, {"name": "T"}]
    return one, two, StreamRig(beside=one, name="C", subjects=["own"], sources=sources, **config)


def test_a_rollup_of_all_replaces_only_what_its_own_source_brought():
    one, two, copy = two_origins(allow_rollup_hdrs=True)
    onward = copy_of(copy, "M", "mirror", allow_rollup_hdrs=True)
    copy.publish("own", b"0")
    one.publish_all(*numbered(1, 9))
    two.publish_all(*numbered(101, 102, "t"))
    assert len(payloads(copy)) == 12
    one.publish_all(message("s.b", b"10", {ROLLUP: "all"}), *numbered(11, 11))
    assert payloads(copy) == [0, 101, 102, 10, 11]
    one.publish("s.c", b"12", {ROLLUP: "all"})
    assert payloads(copy) == [0, 101, 102, 12]
    copy.fail_over()
    one.wait_for_leader()
    one.publish("s.c", b"13", {ROLLUP: "all"})
    assert payloads(copy) == [0, 101, 102, 13]
    assert {0, 101, 102, 13} <= set(payloads(onward))


def test_a_rollup_that_is_a_duplicate_replaces_nothing():
    one, two, copy = two_origins(allow_rollup_hdrs=True, duplicate_window=60 * SECOND)
    one.publish("s.a", b"1")
    two.publish("t", b"2", {ID: "x"})
    assert payloads(copy) == [1, 2]
    one.publish("s.a", b"3", {ROLLUP: "all", ID: "x"})
    assert payloads(copy) == [1, 2]


def test_a_rollup_of_all_spares_what_a_removed_source_brought():
    one, two, copy = two_origins(allow_rollup_hdrs=True)
    two.publish("t", b"1")
    payloads(copy)
    copy.update(subjects=[], sources=[{"name": "S"}])
    one.publish("s.a", b"2", {ROLLUP: "all"})
    assert payloads(copy) == [1, 2]


def test_changed_filters_bring_what_is_new_and_double_nothing():
    origin = StreamRig(limits=Limits(slice_size=4))
    origin.publish_all(*(message(f"s.{'abc'[n % 3]}", b"%d" % n) for n in range(9)))
    copy = StreamRig(beside=origin, name="C", subjects=[], sources=taking("s.a"))
    assert payloads(copy) == [0, 3, 6]
    copy.update(sources=taking("s.a", "s.b"))
    copy.fail_over()
    origin.wait_for_leader()
    origin.publish("s.a", b"9")
    assert payloads(copy) == [0, 3, 6, 1, 4, 7, 9]
    copy.update(sources=[{"name": "S"}])
    assert payloads(copy) == [0, 3, 6, 1, 4, 7, 9, 2, 5, 8]
    copy.update(sources=taking("s.a"))
    origin.publish("s.a", b"10")
    assert payloads(copy) == [0, 3, 6, 1, 4, 7, 9, 2, 5, 8, 10]


def test_a_changed_source_brings_what_the_old_one_began_after_or_stored_elsewhere():
    origin = StreamRig()
    origin.publish_all(*numbered(1, 4))
    copy = StreamRig(beside=origin, name="C", subjects=[], sources=taking("s.a", opt_start_seq=3))
    assert payloads(copy) == [3, 4]
    copy.update(sources=[{"name": "S"}])
    assert payloads(copy) == [3, 4, 1, 2]
    copy.update(sources=[{"name": "S", "subject_transforms": [{"src": "s.a", "dest": "x"}]}])
    assert payloads(copy) == [3, 4, 1, 2, 1, 2, 3, 4]
    assert stored(copy).subjects[4:] == [b"x"] * 4


def test_a_changed_source_brings_all_of_a_recreated_origin():
    origin = StreamRig()
    origin.publish_all(*numbered(1, 2))
    copy = StreamRig(beside=origin, name="C", subjects=[], sources=taking("s.a"))
    payloads(copy)
    origin.world.delete("S")
    copy.update(sources=[{"name": "S"}])
    StreamRig(beside=copy, group="S2").publish_all(*numbered(3, 4))
    assert payloads(copy) == [1, 2, 3, 4]


@pytest.mark.parametrize("retention", ["interest", "workqueue"])
def test_changed_filters_lose_nothing_that_the_origin_keeps_for_the_source(retention):
    origin = StreamRig(retention=retention)
    copy = StreamRig(
        beside=origin, name="C", subjects=[], sources=taking("s.a"), discard="new", max_msgs=2
    )
    origin.world.advance(1)
    origin.publish_all(*numbered(1, 5))
    assert payloads(copy) == [1, 2]
    copy.update(sources=taking("s.a", "s.b"), max_msgs=10)
    origin.world.advance(3)
    assert payloads(copy) == [1, 2, 3, 4, 5]
    assert (origin.state()["messages"], origin.state()["consumer_count"]) == (0, 1)


def test_a_removed_source_gives_up_a_work_queue_that_could_not_be_reached_at_the_time():
    origin = StreamRig(retention="workqueue")
    copy = copy_of(origin)
    origin.world.advance(1)
    origin.world.drop = lambda envelope: (
        envelope.channel.name == "MACHINE" and envelope.to.mailbox == "S"
    )
    origin.publish("s.a", b"1")
    origin.world.advance(0.1)
    assert (copy.state()["messages"], origin.state()["messages"]) == (1, 1)
    copy.update(sources=[])
    origin.world.advance(5)
    origin.world.drop = lambda envelope: False
    origin.world.advance(5)
    assert (origin.state()["messages"], origin.state()["consumer_count"]) == (0, 0)


def test_a_new_leader_removes_the_consumer_that_stands_in_a_changed_sources_way():
    origin = StreamRig(retention="workqueue")
    copy = StreamRig(beside=origin, name="C", subjects=[], sources=taking("s.a"))
    origin.world.advance(1)
    origin.world.drop = lambda envelope: b"CopyEnd" in envelope.data
    copy.update(sources=[{"name": "S"}])
    copy.fail_over()
    origin.world.drop = lambda envelope: False
    origin.wait_for_leader()
    origin.publish("s.b", b"1")
    origin.world.advance(5)
    assert payloads(copy) == [1]
    assert "error" not in link(copy)


def test_a_start_time_stored_in_another_spelling_is_the_same_mirror():
    origin = StreamRig()
    origin.publish_all(*numbered(1, 2))
    start = format_time(origin.world.now.wall_ns // SECOND * SECOND - SECOND)
    mirror = copy_of(origin, kind="mirror", source={"opt_start_time": start})
    spec = msgpack.decode(msgpack.encode(StreamSpec("$G", mirror.config, 0)))
    spec["config"]["mirror"]["opt_start_time"] = start.replace("Z", ".000+00:00")
    mirror.config = decode_spec(msgpack.encode(spec)).config
    mirror.update(max_msgs=10)
    assert payloads(mirror) == [1, 2]


def test_a_changed_source_knows_that_the_old_one_removed_a_prefix():
    origin = StreamRig()
    origin.publish_all(message("s.eu.x", b"1"), message("s.us.y", b"2"))
    eu, us = ({"src": f"s.{region}.>", "dest": ">"} for region in ("eu", "us"))
    sources = [{"name": "S", "subject_transforms": [eu]}]
    copy = StreamRig(beside=origin, name="C", subjects=[], sources=sources)
    assert payloads(copy) == [1]
    copy.update(sources=[{"name": "S", "subject_transforms": [eu, us]}])
    assert payloads(copy) == [1, 2]
    copy.update(sources=[{"name": "S"}])
    assert payloads(copy) == [1, 2, 1, 2]
    assert stored(copy).subjects == [b"x", b"y", b"s.eu.x", b"s.us.y"]
