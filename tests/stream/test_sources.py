from base64 import b64decode
from random import Random

import pytest

from jetray.protocol import headers
from jetray.protocol.api_json import format_time
from jetray.stream.limits import Limits
from tests.stream.rig import ID, LAST, ROLLUP, SECOND, Rig, batch, message
from tests.stream.test_recovery import OFTEN


def copy_of(origin, name="C", kind="sources", source=None, **config):
    source = {"name": origin.name, **(source or {})}
    wanted = [source] if kind == "sources" else source
    return Rig(beside=origin, name=name, **{"subjects": [], kind: wanted, **config})


def numbered(first, last, subject="s.a"):
    return [message(subject, b"%d" % number) for number in range(first, last + 1)]


def stored(rig):
    messages = rig.machine.contents.messages
    return messages.read(list(messages.live), 1 << 30)


def payloads(rig):
    rig.world.advance(2)
    return [int(payload) for payload in stored(rig).payloads]


def link(rig):
    info = rig.api("INFO")
    return info.get("mirror") or info["sources"][0]


def test_a_source_renumbers_and_says_where_each_message_came_from():
    origin = Rig(allow_atomic=True)
    copy = copy_of(origin, subjects=["own"])
    copy.publish("own", b"0")
    origin.publish_all(*batch(message("s.a", b"1", {LAST: 0, ID: "x"}), message("s.b", b"2")))
    assert payloads(copy) == [0, 1, 2]
    fields = dict(headers.parse(stored(copy).headers[1]))
    assert list(fields) == [b"Nats-Msg-Id", b"Nats-Stream-Source"]
    assert fields[b"Nats-Stream-Source"].startswith(b"S 1 > > s.a ")
    assert {key: link(copy)[key] for key in ("name", "lag", "seq")} == {
        "name": "S",
        "lag": 0,
        "seq": 2,
    }


def test_a_mirror_keeps_sequences_times_and_gaps_and_can_be_promoted():
    origin = Rig(allow_rollup_hdrs=True)
    origin.publish_all(*numbered(1, 5), *numbered(6, 7, "s.b"))
    origin.api("MSG.DELETE", seq=1)
    origin.api("MSG.DELETE", seq=3)
    mirror = copy_of(origin, kind="mirror", duplicate_window=60 * SECOND)
    origin.world.advance(1)
    origin.publish("s.b", b"8", {ROLLUP: "sub", ID: "x"})
    assert payloads(mirror) == [2, 4, 5, 8]
    assert stored(mirror) == stored(origin)
    mirror.update(mirror=None, subjects=["t"])
    origin.publish_all(*numbered(9, 12))
    assert mirror.publish("t", b"0", {ID: "x"}) == {"stream": "C", "seq": 8, "duplicate": True}
    assert mirror.publish("t", b"0")["seq"] == 9
    assert payloads(mirror) == [2, 4, 5, 8, 0]


def test_a_mirror_that_discards_new_messages_still_keeps_to_its_limits():
    origin = Rig()
    mirror = copy_of(origin, kind="mirror", discard="new", max_msgs=2)
    origin.publish_all(*numbered(1, 5))
    assert payloads(mirror) == [4, 5]


@pytest.mark.parametrize("kind", ["sources", "mirror"])
def test_a_copy_starts_where_it_is_told(kind):
    origin = Rig()
    origin.publish_all(*numbered(1, 3))
    origin.world.advance(1)
    later = format_time(origin.world.now.wall_ns)
    origin.publish_all(*numbered(4, 5))
    starts = [{"opt_start_seq": 2}, {"opt_start_time": later}, {"opt_start_seq": 7}]
    copies = [copy_of(origin, f"C{n}", kind, start) for n, start in enumerate(starts)]
    origin.world.advance(1)
    origin.publish_all(*numbered(6, 7))
    assert list(map(payloads, copies)) == [[2, 3, 4, 5, 6, 7], [4, 5, 6, 7], [7]]


def test_filters_and_transforms_choose_and_rename():
    origin = Rig(limits=Limits(slice_size=4))
    origin.publish_all(*(message(f"s.{'abc'[n % 3]}.{n}", b"%d" % n) for n in range(30)))
    rules = [{"src": "s.a.*", "dest": "x.{{wildcard(1)}}"}, {"src": "s.b.1", "dest": ""}]
    whole = {"src": "x.>", "dest": "y.>"}
    copy = copy_of(origin, source={"subject_transforms": rules}, subject_transform=whole)
    assert payloads(copy) == [0, 1, *range(3, 30, 3)]
    assert stored(copy).subjects[:3] == [b"y.0", b"s.b.1", b"y.3"]
    assert link(copy)["lag"] == 0


@pytest.mark.parametrize("kind", ["sources", "mirror"])
@pytest.mark.parametrize("retention", ["limits", "workqueue", "interest"])
@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_lost_doubled_or_reordered_by_failures(kind, retention, seed):
    random, limits = Random(seed), Limits(slice_size=4, entry_bytes=200)
    origin = Rig(limits=limits, driver_limits=OFTEN, seed=seed, retention=retention)
    copy, world, count = copy_of(origin, kind=kind), origin.world, 0
    world.advance(1)
    for _ in range(15):
        world.drop = lambda letter: letter.channel.name == "MACHINE" and random.random() < 0.2
        size = random.randint(1, 30)
        assert len(origin.publish_all(*numbered(count + 1, count + size))) == size
        count += size
        world.stalled_disks = set(random.sample("abc", random.choice([0, 2])))
        world.advance(random.choice([0, 0.3, 1]))
        node = random.choice("abc")
        world.crash(node)
        world.stalled_disks = set()
        world.advance(random.choice([0, 2]))
        world.restart(node)
        origin.settle()
        copy.settle()
    world.drop = lambda letter: False
    world.advance(3)
    assert payloads(copy) == list(range(1, count + 1))
    assert origin.state()["messages"] == (count if retention == "limits" else 0)


def test_an_emptied_stream_resumes_where_it_was_after_a_restart_and_after_a_pause():
    origin = Rig(driver_limits=OFTEN)
    copy = copy_of(origin)
    origin.publish_all(*numbered(1, 100))
    payloads(copy)
    copy.api("PURGE")
    origin.restart_all()
    copy.settle()
    origin.publish_all(*numbered(101, 101))
    assert payloads(copy) == [101]
    copy.update(sources=[])
    origin.publish_all(*numbered(102, 102))
    assert payloads(copy) == [101]
    copy.update(sources=[{"name": "S"}])
    assert payloads(copy) == [101, 102]


def test_a_recreated_origin_is_sourced_from_its_start_and_stops_a_mirror():
    origin = Rig()
    copy, mirror = copy_of(origin), copy_of(origin, "M", "mirror")
    origin.publish_all(*numbered(1, 5))
    origin.world.advance(1)
    origin.world.delete("S")
    origin.world.advance(2)
    assert "does not exist" in link(copy)["error"]["description"]
    origin = Rig(beside=copy, group="S2")
    origin.publish_all(*numbered(6, 11))
    origin.world.advance(1)
    assert copy.state()["messages"] == 11
    assert "error" not in link(copy)
    assert payloads(mirror) == [1, 2, 3, 4, 5]
    assert "recreated" in link(mirror)["error"]["description"]
    assert link(mirror)["lag"] == 6


def test_a_memory_origin_that_has_forgotten_is_sourced_from_its_start():
    origin = Rig(storage="memory")
    copy = copy_of(origin)
    origin.publish_all(*numbered(1, 5))
    payloads(copy)
    origin.restart_all()
    origin.publish_all(*numbered(6, 7))
    assert payloads(copy) == [1, 2, 3, 4, 5, 6, 7]


def test_a_full_stream_holds_its_source_back_and_says_so():
    origin = Rig(retention="workqueue")
    copy = copy_of(origin, discard="new", max_msgs=3)
    origin.publish_all(*numbered(1, 5))
    assert payloads(copy) == [1, 2, 3]
    assert (link(copy)["lag"], link(copy)["error"]["description"]) == (
        2,
        "maximum messages exceeded",
    )
    assert origin.live() == [4, 5]
    copy.api("PURGE")
    assert payloads(copy) == [4, 5]


def test_a_work_queue_is_sourced_by_one_stream_at_a_time():
    origin = Rig(retention="workqueue")
    first = copy_of(origin)
    origin.world.advance(1)
    second = copy_of(origin, "D", source={"filter_subject": "s.a"})
    origin.publish_all(*numbered(1, 2))
    assert (payloads(first), payloads(second)) == ([1, 2], [])
    assert "not unique" in link(second)["error"]["description"]
    first.update(sources=[])
    origin.publish_all(*numbered(3, 3))
    assert (payloads(first), payloads(second)) == ([1, 2], [3])
    assert origin.state()["consumer_count"] == 1


def test_ids_are_compared_across_sources_only_with_a_window():
    one = Rig()
    two = Rig(beside=one, name="T", subjects=["t"])
    both = [{"name": "S"}, {"name": "T"}]
    plain = Rig(beside=one, name="P", subjects=[], sources=both)
    deduped = Rig(beside=one, name="D", subjects=[], sources=both, duplicate_window=60 * SECOND)
    one.publish("s.a", b"1", {ID: "x"})
    two.publish("t", b"1", {ID: "x"})
    assert (payloads(plain), payloads(deduped)) == ([1, 1], [1])


def test_a_counter_adds_up_its_sources_even_if_it_misses_messages():
    one = Rig(allow_msg_counter=True, max_msgs_per_subject=1)
    two = Rig(beside=one, name="T", subjects=["t.>"], allow_msg_counter=True)
    one.publish_all(*[message("s.a", headers={"Nats-Incr": 5})] * 2)
    sources = [
        {"name": name, "subject_transforms": [{"src": f"{name.lower()}.>", "dest": "all.>"}]}
        for name in "ST"
    ]
    total = Rig(beside=one, name="A", subjects=["all.>"], sources=sources, allow_msg_counter=True)
    two.publish("t.a", headers={"Nats-Incr": 100})
    one.world.advance(1)
    assert total.publish("all.a", headers={"Nats-Incr": 1000})["val"] == "1110"
    one.restart_all()
    one.publish("s.a", headers={"Nats-Incr": -3})
    one.world.advance(3)
    last = total.api("MSG.GET", last_by_subj="all.a")["message"]
    fields = dict(headers.parse(b64decode(last["hdrs"])))
    assert (b64decode(last["data"]), fields[b"Nats-Incr"]) == (b'{"val":"1107"}', b"-3")
    assert fields[b"Nats-Counter-Sources"] == b'{"S":{"s.a":"7"},"T":{"t.a":"100"}}'
