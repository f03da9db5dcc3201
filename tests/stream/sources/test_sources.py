from base64 import b64decode
from random import Random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from jetray.protocol import headers
from jetray.protocol.api.api_json import format_time
from jetray.stream.limits import Limits
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.sources import SourceConsumer, SourceFetch, SourceRefused, decode_source_wire
from tests.stream.rig import (
    ID,
    LAST,
    LAST_ID,
    LAST_SUBJECT_SEQ,
    ROLLUP,
    SECOND,
    StreamRig,
    batch,
    code,
    message,
)
from tests.stream.test_recovery import OFTEN
from tests.stream.timed.test_schedules import at, counts, plan


def copy_of(origin, name="C", kind="sources", source=None, **config):
    source = {"name": origin.name, **(source or {})}
    wanted = [source] if kind == "sources" else source
    return StreamRig(beside=origin, name=name, **{"subjects": [], kind: wanted, **config})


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
    origin = StreamRig(allow_atomic=True)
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
    origin = StreamRig(allow_rollup_hdrs=True)
    origin.publish_all(*numbered(1, 5), *numbered(6, 7, "s.b"))
    origin.api("MSG.DELETE", seq=1)
    origin.api("MSG.DELETE", seq=3)
    mirror = copy_of(origin, kind="mirror", duplicate_window=60 * SECOND, allow_rollup_hdrs=True)
    origin.world.advance(1)
    origin.publish("s.b", b"8", {ROLLUP: "sub", ID: "x"})
    assert payloads(mirror) == [2, 4, 5, 8]
    assert stored(mirror) == stored(origin)
    mirror.update(mirror=None, subjects=["t"])
    origin.publish_all(*numbered(9, 12))
    assert mirror.publish("t", b"0", {ID: "x"}) == {"stream": "C", "seq": 8, "duplicate": True}
    assert mirror.publish("t", b"0")["seq"] == 9
    assert payloads(mirror) == [2, 4, 5, 8, 0]


@pytest.mark.parametrize("kind", ["sources", "mirror"])
def test_a_copy_starts_where_it_is_told(kind):
    origin = StreamRig()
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
    origin = StreamRig(limits=Limits(slice_size=4))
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
    origin = StreamRig(limits=limits, driver_limits=OFTEN, seed=seed, retention=retention)
    copy, world, count = copy_of(origin, kind=kind), origin.world, 0
    world.advance(1)
    for _ in range(15):
        world.drop = lambda envelope: envelope.channel.name == "MACHINE" and random.random() < 0.2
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
        origin.wait_for_leader()
        copy.wait_for_leader()
    world.drop = lambda envelope: False
    world.advance(3)
    assert payloads(copy) == list(range(1, count + 1))
    assert origin.state()["messages"] == (count if retention == "limits" else 0)


def test_an_emptied_stream_resumes_where_it_was_after_a_restart_and_after_a_pause():
    origin = StreamRig(driver_limits=OFTEN)
    copy = copy_of(origin)
    origin.publish_all(*numbered(1, 100))
    payloads(copy)
    copy.api("PURGE")
    origin.restart_all()
    copy.wait_for_leader()
    origin.publish_all(*numbered(101, 101))
    assert payloads(copy) == [101]
    copy.update(sources=[])
    origin.publish_all(*numbered(102, 102))
    assert payloads(copy) == [101]
    copy.update(sources=[{"name": "S"}])
    assert payloads(copy) == [101, 102]


def test_a_recreated_origin_is_sourced_from_its_start_and_stops_a_mirror():
    origin = StreamRig()
    copy, mirror = copy_of(origin), copy_of(origin, "M", "mirror")
    origin.publish_all(*numbered(1, 5))
    origin.world.advance(1)
    origin.world.delete("S")
    origin.world.advance(2)
    assert "does not exist" in link(copy)["error"]["description"]
    origin = StreamRig(beside=copy, group="S2")
    origin.publish_all(*numbered(6, 11))
    origin.world.advance(1)
    assert copy.state()["messages"] == 11
    assert "error" not in link(copy)
    assert payloads(mirror) == [1, 2, 3, 4, 5]
    assert "recreated" in link(mirror)["error"]["description"]
    assert link(mirror)["lag"] == 6


def test_a_memory_origin_that_has_forgotten_is_sourced_from_its_start():
    origin = StreamRig(storage="memory")
    copy = copy_of(origin)
    origin.publish_all(*numbered(1, 5))
    payloads(copy)
    origin.restart_all()
    origin.publish_all(*numbered(6, 7))
    assert payloads(copy) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("kind", ["sources", "mirror"])
def test_a_full_stream_holds_its_source_back_and_says_so(kind):
    origin = StreamRig(retention="workqueue")
    copy = copy_of(origin, kind=kind, discard="new", max_msgs=3)
    origin.publish_all(*numbered(1, 5))
    assert payloads(copy) == [1, 2, 3]
    assert (link(copy)["lag"], link(copy)["error"]["description"]) == (
        2,
        "maximum messages exceeded",
    )
    assert origin.live() == [4, 5]
    copy.update(max_msgs=2)
    assert payloads(copy) == [1, 2, 3]
    copy.api("PURGE")
    assert payloads(copy) == [4, 5]


def test_a_work_queue_is_sourced_by_one_stream_at_a_time():
    origin = StreamRig(retention="workqueue")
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
    one = StreamRig()
    two = StreamRig(beside=one, name="T", subjects=["t"])
    both = [{"name": "S"}, {"name": "T"}]
    plain = StreamRig(beside=one, name="P", subjects=[], sources=both)
    deduped = StreamRig(
        beside=one, name="D", subjects=[], sources=both, duplicate_window=60 * SECOND
    )
    one.publish("s.a", b"1", {ID: "x"})
    two.publish("t", b"1", {ID: "x"})
    assert (payloads(plain), payloads(deduped)) == ([1, 1], [1])


def test_a_counter_adds_up_its_sources_even_if_it_misses_messages():
    one = StreamRig(allow_msg_counter=True, max_msgs_per_subject=1)
    two = StreamRig(beside=one, name="T", subjects=["t.>"], allow_msg_counter=True)
    one.publish_all(*[message("s.a", headers={"Nats-Incr": 5})] * 2)
    sources = [
        {"name": name, "subject_transforms": [{"src": f"{name.lower()}.>", "dest": "all.>"}]}
        for name in "ST"
    ]
    total = StreamRig(
        beside=one, name="A", subjects=["all.>"], sources=sources, allow_msg_counter=True
    )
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


def test_a_deleted_origin_that_still_leads_somewhere_sends_no_copy_back():
    old = StreamRig(replicas=1)
    copy = copy_of(old)
    old.publish_all(*numbered(1, 2))
    assert payloads(copy) == [1, 2]
    new = StreamRig(beside=copy, group="S2", revision=5)
    new.publish_all(*numbered(3, 4))
    assert payloads(copy) == [1, 2, 3, 4]
    copy.world.crash("b")
    copy.world.crash("c")
    copy.world.advance(5)
    # The copy is back first, so only the old origin answers it.
    copy.world.drop = lambda envelope: envelope.to.mailbox == "S2"
    copy.world.restart("b")
    copy.world.advance(5)
    copy.world.drop = lambda envelope: False
    new.wait_for_leader()
    new.publish_all(*numbered(5, 5))
    assert payloads(copy) == [1, 2, 3, 4, 5]


def test_a_leader_of_an_earlier_epoch_sends_no_copy_back():
    origin = StreamRig()
    origin.publish_all(*numbered(1, 3))
    copy = copy_of(origin)
    payloads(copy)
    (cursor,) = copy.machine.state.cursors.values()
    asker, answers = Address("a", "asker"), []
    origin.world.mailboxes[asker] = lambda envelope: answers.append(
        decode_source_wire(envelope.data)
    )
    later = replace(cursor, epoch=cursor.epoch + 1)
    request = SourceFetch("key", later, later, 0, None, [], SourceConsumer("h", {}), False, 1000)
    leader = origin.gateway.claims["S"][0]
    origin.world.send(Envelope(leader, asker, Channel.MACHINE, msgpack.encode(request)))
    origin.world.run()
    assert [type(answer) for answer in answers] == [SourceRefused]


def test_a_promoted_mirror_uses_no_sequence_that_its_origin_has_removed():
    origin = StreamRig()
    origin.publish_all(*numbered(1, 5))
    origin.api("MSG.DELETE", seq=5)
    mirror = copy_of(origin, kind="mirror")
    assert payloads(mirror) == [1, 2, 3, 4]
    mirror.fail_over()
    origin.wait_for_leader()
    origin.api("PURGE", seq=10)
    assert payloads(mirror) == [1, 2, 3, 4]
    assert "error" not in link(mirror)
    mirror.update(mirror=None, subjects=["t"])
    assert mirror.publish("t")["seq"] == 10


def test_a_purge_past_its_end_does_not_stop_a_mirror():
    origin = StreamRig()
    mirror = copy_of(origin, kind="mirror")
    origin.publish_all(*numbered(1, 2))
    payloads(mirror)
    assert mirror.api("PURGE", seq=100)["purged"] == 2
    origin.publish_all(*numbered(3, 3))
    assert payloads(mirror) == [3]


def test_a_mirror_that_becomes_a_source_keeps_its_claim_on_a_work_queue():
    origin = StreamRig(retention="workqueue", driver_limits=OFTEN)
    copy = copy_of(origin, kind="mirror")
    origin.publish_all(*numbered(1, 100))
    payloads(copy)
    copy.update(mirror=None, sources=[{"name": "S"}])
    origin.restart_all()
    copy.wait_for_leader()
    origin.publish_all(*numbered(101, 102))
    assert payloads(copy) == list(range(1, 103))
    assert origin.state()["consumer_count"] == 1


def test_a_mirror_keeps_its_times_in_order_whatever_the_origins_clock_did():
    origin = StreamRig()
    origin.publish_all(*numbered(1, 3))

    def skew(envelope):
        if envelope.channel == Channel.MACHINE and envelope.sender.mailbox == "S":
            copies = decode_source_wire(envelope.data)
            if copies.batch.seqs == [1, 2, 3] and copies.batch.times != [50, 90, 70]:
                copies.batch.times[:] = 50, 90, 70
                origin.world.send(replace(envelope, data=msgpack.encode(copies)))
                return True
        return False

    origin.world.drop = skew
    mirror = copy_of(origin, kind="mirror")
    payloads(mirror)
    assert stored(mirror).times == [50, 90, 90]


@pytest.mark.parametrize("kind", ["sources", "mirror"])
def test_a_copy_drops_headers_meant_only_for_its_origin(kind):
    origin = StreamRig(allow_atomic=True)
    copy = copy_of(origin, kind=kind)
    onward = copy_of(copy, "D")
    origin.publish("s.a", b"1", {LAST: 0})
    origin.publish_all(*batch(message("s.a", b"2", {"Own": "Nats-Batch-Id: kept", ID: "x"})))
    assert payloads(onward) == [1, 2]
    names = [[name.decode() for name, _ in headers.parse(each)] for each in stored(copy).headers]
    added = ["Nats-Stream-Source"] * (kind == "sources")
    assert names == [added, ["Own", ID, *added]]
    assert bool(stored(copy).headers[0]) == bool(added)
    assert stored(onward).headers[0].startswith(b"NATS/1.0\r\nNats-Stream-Source: C 1 ")
    copy.update(mirror=None, sources=[], subjects=["t"])
    assert copy.publish("t", b"3", {LAST_ID: "x"})["seq"] == 3


@pytest.mark.parametrize("kind", ["sources", "mirror"])
@pytest.mark.parametrize(("allowed", "left"), [(True, [3]), (False, [1, 2, 3])])
def test_rollups_and_ttls_take_effect_in_a_copy_that_allows_them(kind, allowed, left):
    origin = StreamRig(allow_rollup_hdrs=True, allow_msg_ttl=True)
    copy = copy_of(origin, kind=kind, allow_msg_ttl=allowed, allow_rollup_hdrs=allowed)
    origin.publish("s.a", b"1")
    origin.publish("s.b", b"2", {"Nats-TTL": 5})
    assert payloads(copy) == [1, 2]
    origin.publish("s.a", b"3", {ROLLUP: "sub"})
    origin.world.advance(5)
    assert payloads(copy) == left


def test_several_sources_each_keep_their_order_and_their_cursor():
    one = StreamRig()
    two = StreamRig(beside=one, name="T", subjects=["t"])
    sources = [
        {"name": "S", "filter_subject": "s.a"},
        {"name": "S", "filter_subject": "s.b"},
        {"name": "T"},
    ]
    copy = StreamRig(beside=one, name="C", subjects=[], sources=sources)
    for first in (0, 10, 20):
        one.publish_all(*numbered(first, first + 9), *numbered(first + 100, first + 109, "s.b"))
        two.publish_all(*numbered(first + 200, first + 209, "t"))
        copy.fail_over()
        one.wait_for_leader()
        two.wait_for_leader()
    got = payloads(copy)
    assert sorted(got, key=lambda number: number // 100) == [
        base + number for base in (0, 100, 200) for number in range(30)
    ]
    assert [each["seq"] >= 30 for each in copy.api("INFO")["sources"]] == [True] * 3


@pytest.mark.parametrize("kind", ["sources", "mirror"])
def test_a_message_too_large_for_a_copy_holds_its_source_back_until_the_limit_is_raised(kind):
    origin = StreamRig()
    copy = copy_of(origin, kind=kind, max_msg_size=100)
    origin.publish_all(*numbered(1, 1), message("s.a", b"2".zfill(101)), *numbered(3, 3))
    assert payloads(copy) == [1]
    assert "exceeds maximum" in link(copy)["error"]["description"]
    copy.update(max_msg_size=1000)
    assert payloads(copy) == [1, 2, 3]


def test_a_batch_that_must_wait_on_a_counter_with_sources_is_not_refused():
    origin = StreamRig(allow_msg_counter=True)
    config = {"allow_msg_counter": True, "allow_atomic": True, "max_msgs": 2}
    total = copy_of(origin, subjects=["t"], subject_transform={"src": "t", "dest": "s.a"}, **config)
    total.update(subjects=["t", "u", "v"])
    one = {"Nats-Incr": 1}
    total.publish("u", headers=one)
    origin.publish("s.a", headers=one)
    origin.world.advance(1)
    total.send(message("v", headers=one))
    total.send(*batch(message("t", headers=one), message("u", headers=one)))
    assert list(map(code, total.answers())) == [None, None]


@pytest.mark.parametrize("kind", ["sources", "mirror"])
def test_a_rollup_on_a_wildcard_replaces_all_its_matches_in_flight_and_in_a_copy(kind):
    origin = StreamRig(allow_rollup_hdrs=True)
    copy = copy_of(origin, kind=kind, allow_rollup_hdrs=True)
    origin.publish("s.k.a", b"1")
    answers = origin.publish_all(
        message("s.k.b", b"2"),
        message("s.other", b"3"),
        message("s.k.*", b"4", {ROLLUP: "sub"}),
        message("s.k.b", b"5", {LAST_SUBJECT_SEQ: 0}),
    )
    assert list(map(code, answers)) == [None] * 4
    assert payloads(origin) == payloads(copy) == [3, 4, 5]


def test_a_mirror_fires_no_schedule_until_it_is_promoted_and_then_none_twice():
    origin = StreamRig(allow_msg_schedules=True)
    mirror = copy_of(origin, kind="mirror", allow_rollup_hdrs=True)
    origin.publish_all(
        plan(at(origin, 1), "s.fired", b"1"),
        plan("@every 10s", "s.often", b"2", Target="s.tick"),
        plan(at(origin, 16), "s.later", b"3"),
    )
    origin.world.advance(12)
    assert counts(mirror) == counts(origin) == {"s.often": 1, "s.later": 1, "s.out": 1, "s.tick": 1}
    origin.world.delete("S")
    origin.world.advance(5)
    mirror.fail_over()
    assert counts(mirror)["s.out"] == 1
    mirror.update(mirror=None, subjects=["s.>"], allow_msg_schedules=True)
    mirror.world.advance(0.5)
    assert counts(mirror) == {"s.often": 1, "s.out": 2, "s.tick": 1}
    mirror.world.advance(5)
    assert counts(mirror)["s.tick"] == 2
