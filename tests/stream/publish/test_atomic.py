from random import Random

import pytest

from jetray.stream.limits import Limits
from jetray.stream.publish.batch_usage import BatchUsage, Usage
from jetray.stream.state.state import StreamState
from jetray.wire.envelope import Channel
from tests.stream.rig import (
    ID,
    LAST_ID,
    LAST_SUBJECT,
    LAST_SUBJECT_SEQ,
    StreamRig,
    batch,
    code,
    message,
)
from tests.stream.test_recovery import OFTEN


def atomic(replicas=3, limits=None, **more):
    return StreamRig(replicas, limits, allow_atomic=True, **more)


def some(count, payload=b""):
    return [message(f"s.{number}", payload) for number in range(count)]


def begin(rig, batch_id, count=1, payload=b""):
    return rig.publish_all(*batch(*some(count, payload), batch_id=batch_id, commit=None))[-1]


def end(rig, batch_id, seq):
    hdrs = {"Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": seq, "Nats-Batch-Commit": 1}
    return rig.publish(headers=hdrs)


def test_a_full_batch_may_end_with_a_marker_that_is_not_stored():
    rig = atomic()
    answer = rig.commit(*some(1001), commit="eob")
    assert answer == {"stream": "S", "seq": 1000, "batch": "b", "count": 1000}
    assert rig.state()["messages"] == 1000


def test_counters_add_up_within_a_batch_and_after_it():
    rig = atomic(allow_msg_counter=True)
    adds = [message(headers={"Nats-Incr": amount}) for amount in ("+1", "+2")]
    assert rig.commit(*adds)["val"] == "3"
    assert code(rig.commit(*adds, message())) == 10169
    assert rig.publish(headers={"Nats-Incr": "+1"})["val"] == "4"


def test_several_messages_may_expect_a_sequence_of_one_subject():
    rig = atomic()
    rig.publish("s.a")
    assert rig.commit(*[message("s.a", headers={LAST_SUBJECT_SEQ: 1})] * 3)["seq"] == 4
    stale = [
        message("s.a", headers={LAST_SUBJECT_SEQ: 4}),
        message("s.a", headers={LAST_SUBJECT_SEQ: 5}),
    ]
    assert rig.commit(*stale)["error"]["description"] == "wrong last sequence: 4"
    assert rig.live() == [1, 2, 3, 4]


def test_only_the_first_message_may_expect_the_last_id():
    rig = atomic()
    rig.publish(headers={ID: "x"})
    assert code(rig.commit(message(), message(headers={LAST_ID: "x"}))) == 10177
    assert code(rig.commit(message(headers={LAST_ID: "y"}), message())) == 10070
    assert rig.commit(message(headers={LAST_ID: "x"}), message(headers={ID: "z"}))["seq"] == 3
    assert rig.publish(headers={LAST_ID: "z"})["seq"] == 4


def with_ids(ids):
    return [
        message(headers={LAST_SUBJECT_SEQ: 0} | ({ID: each} if each != "-" else {})) for each in ids
    ]


@pytest.mark.parametrize("ids", ["abc", "a--", "-b-"])
def test_a_batch_sent_again_gets_its_first_ack(ids):
    rig = atomic()
    rig.send(*batch(*with_ids(ids)))
    rig.send(*batch(*with_ids(ids)))
    first, in_flight = rig.answers()
    assert in_flight == first | {"duplicate": True}
    rig.publish("s.b")
    rig.fail_over()
    assert rig.commit(*with_ids(ids), batch_id="new") == in_flight | {"batch": "new"}
    assert rig.live() == [1, 2, 3, 4]


@pytest.mark.parametrize("ids", ["ab", "bc", "abcd", "abd", "acb", "ab-", "abc-", "x", "abx", "dd"])
def test_a_partial_overlap_is_an_error(ids):
    rig = atomic()
    rig.commit(*with_ids("abc"))
    rig.publish(headers={ID: "x"})
    assert code(rig.commit(*with_ids(ids))) == 10201


def test_six_racing_writers_make_one_unbroken_chain():
    rig, random = atomic(), Random(1)
    believed, chain, wins = [0] * 6, [], [0] * 6
    while min(wins) < 3:
        writes = [
            batch(
                message(
                    "s.7.a", headers={LAST_SUBJECT_SEQ: believed[writer], LAST_SUBJECT: "s.7.*"}
                ),
                *[message("s.7.b")] * 2,
                batch_id=f"w{writer}",
            )
            for writer in range(6)
        ]
        order = random.sample([*range(6)] * 3, 18)
        finished = []
        for writer in order:
            rig.send(writes[writer].pop(0))
            if not writes[writer]:
                finished.append(writer)
        for writer, answer in zip(finished, rig.answers(), strict=True):
            if code(answer):
                believed[writer] = int(answer["error"]["description"].rpartition(" ")[2])
            else:
                chain.append((believed[writer], answer["seq"]))
                believed[writer], wins[writer] = answer["seq"], wins[writer] + 1
    assert chain == [(seq, seq + 3) for seq in range(0, rig.state()["last_seq"], 3)]


def test_an_idle_batch_is_abandoned_and_a_busy_one_is_not():
    rig = atomic()
    begin(rig, "idle")
    begin(rig, "busy")
    rig.world.advance(6)
    rig.publish(headers={"Nats-Batch-Id": "busy", "Nats-Batch-Sequence": 2})
    rig.world.advance(6)
    assert rig.abandoned() == [("idle", "timeout")]
    assert (code(end(rig, "idle", 2)), end(rig, "busy", 3)["count"]) == (10176, 3)


def test_past_a_limit_a_batch_is_refused_and_nothing_of_it_remains():
    usage = BatchUsage()
    limits = Limits(batch_messages=5, batches_per_stream=2, staged_bytes_per_stream=2000)
    rig = atomic(limits=limits, usage=usage)
    assert code(rig.commit(*some(6))) == 10199
    assert code(begin(rig, "huge", 1, bytes(2000))) == 10199
    assert begin(rig, "one", 1, bytes(1200)) is None
    assert code(begin(rig, "crowded", 1, bytes(1200))) == 10210
    assert begin(rig, "two") is None
    assert code(begin(rig, "three")) == 10210
    assert rig.abandoned() == [("b", "large"), ("huge", "large"), ("crowded", "large")]
    assert [end(rig, each, 2)["seq"] for each in ("one", "two")] == [2, 4]
    assert [usage.total(kind) for kind in Usage] == [0, 0, 0]


def test_the_streams_of_a_node_share_its_limits():
    cells, limits = [0] * 2 * len(Usage), Limits(batches_per_node=2, staged_bytes_per_node=1000)
    one, other = (atomic(1, limits, usage=BatchUsage(cells, row)) for row in range(2))
    assert begin(one, "a", 1, bytes(600)) is None
    assert code(begin(other, "b", 1, bytes(600))) == 10210
    assert [begin(other, "c"), code(begin(other, "d"))] == [None, 10210]
    end(one, "a", 2)
    assert begin(other, "d", 1, bytes(600)) is None


@pytest.mark.parametrize("cause", ["update", "step-down"])
def test_open_batches_end_with_the_setting_or_the_leadership(cause):
    usage = BatchUsage()
    rig = atomic(usage=usage)
    begin(rig, "open", 3)
    if cause == "update":
        rig.update(allow_atomic=False)
        assert code(end(rig, "open", 4)) == 10174
        rig.update(allow_atomic=True)
    else:
        rig.api("LEADER.STEPDOWN")
        rig.world.advance(1)
    assert [usage.total(kind) for kind in Usage] == [0, 0, 0]
    assert rig.abandoned() == [("open", "incomplete")]
    assert code(end(rig, "open", 4)) == 10176


@pytest.mark.parametrize(
    ("offset", "change"),
    [
        (2, {}),
        (2, {"Nats-Batch-Sequence": 4}),
        (2, {"Nats-Batch-Id": "other"}),
        (2, {"Nats-Batch-Commit": 1}),
        (2, {LAST_SUBJECT_SEQ: 9}),
        (4, {LAST_SUBJECT_SEQ: 9}),
        (4, {"Nats-Batch-Commit": "eob"}),
        (4, {"Nats-Batch-Sequence": 4}),
        (4, {"Other": "header"}),
    ],
)
def test_a_batch_in_one_frame_has_the_same_outcome_as_in_many(offset, change):
    parts, whole, apart = batch(*some(5)), atomic(1), atomic(1)
    parts[offset][2].update(change)
    assert whole.publish_all(*parts) == [each for part in parts for each in apart.publish_all(part)]
    assert whole.state() == apart.state()
    assert whole.abandoned() == apart.abandoned()


def test_messages_that_look_alike_are_each_checked():
    rig = atomic(max_msg_size=200)
    messages = [message(headers={"Note": "100%d"}) for _ in range(6)]
    assert rig.commit(*messages, batch_id="%s")["count"] == 6
    messages[3] = message(payload=bytes(200), headers={"Note": "100%d"})
    assert code(rig.commit(*messages)) == 10176
    gap = batch(*some(6), batch_id="gap")
    assert [code(answer) for answer in rig.publish_all(*gap[:3], *gap[4:])] == [10176]
    assert rig.state()["messages"] == 6


@pytest.mark.parametrize("restart", [False, True])
def test_a_large_batch_is_whole_or_absent_wherever_its_leader_dies(restart):
    outcomes = set()
    for envelopes in range(0, 40, 2):
        rig = atomic(limits=Limits(entry_bytes=1000), driver_limits=OFTEN)
        rig.publish()
        rig.live()
        passed, counts = [], set()

        def drop(envelope, rig=rig, passed=passed, counts=counts, envelopes=envelopes):
            counts.update(machine.contents.count for machine in rig.machines())
            if envelope.channel == Channel.RAFT and envelope.sender.node == "a":
                passed.append(envelope)
                return len(passed) > envelopes
            return False

        rig.world.drop = drop
        acks = rig.publish_all(*batch(*some(8, bytes(900))))
        was_open = any(machine.state.open_runs for machine in rig.machines())
        rig.world.crash("a")
        rig.world.drop = lambda envelope: False
        rig.restart_all() if restart else rig.wait_for_leader()
        seq = rig.publish()["seq"]
        assert seq == 10 or (seq == 2 and not acks)
        assert rig.live() == list(range(1, seq + 1))
        assert counts <= {1, 9}
        outcomes.add((seq, was_open))
    assert {(2, True), (10, True)} <= outcomes


@pytest.mark.interpreted
@pytest.mark.parametrize("lost", range(3))
def test_a_batch_with_an_entry_lost_for_good_is_dropped_whole(lost, monkeypatch):
    rig, apply_run = atomic(1, Limits(entry_bytes=1000)), StreamState.apply_run

    def lossy(state, index, head):
        if head.first_seq != 1 + lost:
            apply_run(state, index, head)

    monkeypatch.setattr(StreamState, "apply_run", lossy)
    rig.commit(*some(3, bytes(900)))
    rig.publish()
    assert rig.live() == [4]


def test_nonstop_large_batches_leave_the_disk_small():
    rig = atomic(limits=Limits(entry_bytes=1000), driver_limits=OFTEN, max_msgs=8)
    for _ in range(100):
        rig.send(*batch(*some(8, bytes(900))))
    sizes = []

    def measure(envelope):
        disk = rig.world.disks["b", "S"]
        sizes.append(sum(map(disk.size, disk.names())))

    rig.world.drop = measure
    assert rig.answers()[-1]["seq"] == 800
    assert max(sizes) < 100 * 8 * 900 / 5
