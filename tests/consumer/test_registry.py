import json

import pytest

from jetray.stream.limits import Limits
from jetray.wire.gateway import ApiRequest, Quota
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import code, message

ORDERED = {"durable": False, "ack_policy": "none", "num_replicas": 1, "mem_storage": True}


@pytest.fixture
def rig():
    return Rig(limits=Limits(slice_size=8))


@pytest.mark.parametrize(
    ("config", "seqs"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"deliver_policy": "new"}, [6, 7]),
        ({"deliver_policy": "last"}, [5, 6, 7]),
        ({"deliver_policy": "last", "filter_subject": "s.b"}, [4, 7]),
        ({"deliver_policy": "last", "filter_subject": "s.z"}, []),
        ({"deliver_policy": "last_per_subject", "filter_subject": "s.*"}, [3, 4, 5, 6, 7]),
        ({"deliver_policy": "by_start_sequence", "opt_start_seq": 7}, [7]),
        (
            {"deliver_policy": "by_start_time", "opt_start_time": "2027-01-15T09:00:30+01:00"},
            [3, 4, 5, 6, 7],
        ),
        ({"filter_subjects": ["s.c", "s.b"]}, [2, 4, 5, 7]),
    ],
)
def test_start_is_fixed_when_the_consumer_is_created(rig, config, seqs):
    rig.publish_all(message("s.a"), message("s.b"))
    rig.world.advance(60)
    rig.publish_all(message("s.a"), message("s.b"), message("s.c"))
    rig.create(**config)
    rig.publish_all(message("s.a"), message("s.b"))
    rig.consumer_fails_over()
    assert summary(rig.pull(9)) == seqs


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("policy", ["all", "last_per_subject"])
def test_filter_over_many_subjects_is_counted_before_the_first_delivery(rig, policy, repeats):
    for _ in range(repeats):
        rig.fill(100, "s.{}.x")
        rig.fill(100, "s.{}.y")
    count = 100 * (repeats if policy == "all" else 1)
    assert rig.create(filter_subject="s.*.y", deliver_policy=policy)["num_pending"] == count
    received = rig.pull(999)
    assert [got.left for got in received] == list(reversed(range(count)))
    assert {got.subject[-1] for got in received} == {"y"}


def test_one_publish_reaches_just_the_consumers_that_want_it(rig):
    filters = [f"s.{n}.*" for n in range(10)] + ["s.3.a", "s.*.a", "s.>", "*.3.b"]
    for n, text in enumerate(filters):
        rig.create(f"C{n}", filter_subject=text)
        rig.request(f"C{n}", to=text)
    rig.world.run()
    rig.publish("s.3.a")
    assert sorted(got.to for got in rig.received()) == ["s.*.a", "s.3.*", "s.3.a", "s.>"]


def test_create_is_idempotent_and_respects_its_action(rig):
    assert code(rig.create(action="update")) == 10149
    created = rig.create(action="create")["created"]
    rig.world.advance(1)
    assert rig.create(action="create")["created"] == created
    assert code(rig.create(action="create", description="other")) == 10148
    assert rig.create(action="update", description="other")["config"]["description"] == "other"
    assert code(rig.create(ack_policy="all")) == 10012


def test_consumer_limit_counts_only_new_ones():
    rig = Rig(limits=Limits(default_max_consumers=1))
    rig.create("A")
    assert code(rig.create("B")) == 10026
    assert code(rig.create("A", description="still allowed")) is None
    rig.update(max_consumers=2)
    assert code(rig.create("B")) is None


def test_deletion_ends_waiting_pulls_and_the_name_starts_afresh(rig):
    rig.fill(1)
    rig.create()
    old = rig.groups["C"]
    rig.pull(2)
    assert rig.delete()["success"]
    assert summary(rig.received()) == ["409 Consumer Deleted"]
    assert (rig.names(), rig.placed, code(rig.delete())) == ([], {}, 10014)
    assert rig.create()["num_pending"] == 1
    assert rig.groups["C"] != old
    assert [event["action"] for event in rig.advisories("consumer_action")] == [
        "create",
        "delete",
        "create",
    ]


def test_updates_and_deletions_need_no_meta_which_catches_up_later(rig):
    rig.create("A")
    rig.create("B")
    rig.meta_is_up = False
    assert rig.create("A", description="new")["config"]["description"] == "new"
    rig.delete("B")
    assert rig.groups["B"] not in rig.gateway.claims
    rig.create("D", wait=False)
    rig.fail_over()
    rig.meta_is_up = True
    rig.world.advance(1)
    assert sorted(each.spec.name for each in rig.placed.values()) == ["A", "D"]


def test_pause_holds_messages_until_its_time(rig):
    rig.fill(1)
    rig.create()
    answer = rig.call("S", "PAUSE", ["C"], {"pause_until": "2027-01-15T08:01:00Z"})
    assert answer["paused"] and rig.info()["paused"]
    rig.consumer_fails_over()
    assert rig.create(description="an update keeps the pause")["paused"]
    assert rig.pull() == []
    assert rig.received(59.9 - rig.world.now_s) == []
    assert summary(rig.received(0.2)) == [1]
    assert [event["paused"] for event in rig.advisories("consumer_pause")] == [True, False]


def test_pause_without_a_time_resumes(rig):
    rig.fill(1)
    rig.create(pause_until="2030-01-01T00:00:00Z")
    assert rig.pull() == []
    assert not rig.call("S", "PAUSE", ["C"])["paused"]
    assert summary(rig.received()) == [1]


def test_reset_starts_again_from_the_floor_or_a_sequence(rig):
    rig.fill(5)
    rig.create(deliver_policy="by_start_sequence", opt_start_seq=2)
    rig.ack(rig.pull(3)[0])
    answer = rig.call(rig.groups["C"], "RESET", ["C"])
    assert (answer["reset_seq"], answer["num_pending"], answer["num_ack_pending"]) == (3, 3, 0)
    assert [(got.seq, got.consumer_seq, got.deliveries) for got in rig.pull()] == [(3, 1, 1)]
    assert code(rig.call(rig.groups["C"], "RESET", ["C"], {"seq": 1})) == 10204
    rig.call(rig.groups["C"], "RESET", ["C"], {"seq": 2})
    assert summary(rig.pull()) == [2]


@pytest.mark.parametrize("durable", [True, False])
def test_unused_consumer_is_deleted_but_not_while_a_pull_waits(rig, durable):
    rig.create(durable=durable, inactive_threshold=SECOND)
    rig.pull(expires=5 * SECOND)
    rig.world.advance(5.9)
    assert rig.names() == ["C"]
    rig.world.advance(0.3)
    assert rig.names() == []


def test_consumer_survives_while_a_message_is_being_worked_on(rig):
    rig.fill(1)
    rig.create(inactive_threshold=SECOND, ack_wait=10 * SECOND)
    (got,) = rig.pull()
    rig.world.advance(4)
    assert rig.ack(got, reply="done") == 1
    assert rig.names() == ["C"]
    rig.world.advance(1.2)
    assert rig.names() == []


def test_ordered_consumer_needs_no_meta_and_stays_when_the_leader_moves(rig):
    rig.meta_is_up = False
    rig.create(**ORDERED)
    host = rig.world.leader("S")
    rig.pull(2)
    rig.api("LEADER.STEPDOWN")
    rig.world.until(lambda: rig.world.leader("S") not in (None, host))
    rig.wait_for_leader()
    rig.fill(1)
    assert summary(rig.received(20)) == [1]
    assert rig.info()["cluster"]["leader"] == f"node-{host}"
    assert code(rig.create(**ORDERED | {"num_replicas": 3})) == 10012


@pytest.mark.parametrize("returns", [True, False])
def test_ordered_consumer_is_deleted_once_its_host_has_gone(rig, returns):
    rig.create(**ORDERED, inactive_threshold=(300 if returns else 5) * SECOND)
    host = rig.world.leader("S")
    (rig.world.restart if returns else rig.world.crash)(host)
    rig.wait_for_leader()
    rig.world.advance(8)
    assert rig.names() == []


@pytest.mark.parametrize(
    "config",
    [
        {"durable": False},
        {"durable": False, "num_replicas": 1},
        {"durable": False, "num_replicas": 1, "ack_policy": "none"},
    ],
)
def test_other_ephemeral_consumer_keeps_its_place_when_every_node_restarts(rig, config):
    rig.fill(2)
    rig.create(**config)
    rig.ack(*rig.pull())
    for node in "abc":
        rig.world.restart(node)
    rig.wait_for_leader()
    rig.await_leader()
    assert summary(rig.pull()) == [2]


def test_consumer_like_an_ordered_one_but_for_a_long_threshold_is_placed(rig):
    rig.create(**ORDERED, inactive_threshold=3600 * SECOND)
    assert list(rig.placed) == [rig.groups["C"]]


def test_update_that_overtakes_the_deletion_of_an_unused_consumer_keeps_it(rig):
    rig.create(durable=False)
    delayed = []
    rig.world.drop = lambda envelope: b"Retire" in envelope.data and not delayed.append(envelope)
    rig.world.until(lambda: delayed)
    rig.create(durable=True)
    rig.world.drop = lambda envelope: False
    rig.world.send(delayed[0])
    rig.world.advance(60)
    assert rig.names() == ["C"]


def test_shortest_threshold_runs_from_the_answer_to_the_create(rig):
    rig.create(inactive_threshold=1, wait=False)
    rig.await_leader()
    rig.world.advance(0.5)
    assert rig.info()["name"] == "C"
    rig.world.advance(0.2)
    assert rig.names() == []


@pytest.mark.parametrize(
    ("default", "of_stream", "of_account", "created"),
    [(-1, -1, -1, 4), (2, 1, -1, 1), (2, -1, 3, 3), (2, -1, 1, 1), (1, 3, 2, 2), (1, 2, 3, 2)],
)
def test_lowest_given_limit_replaces_the_default(default, of_stream, of_account, created):
    rig = Rig(1, limits=Limits(default_max_consumers=default), max_consumers=of_stream)
    for name in "ABCD":
        body = json.dumps({"stream_name": "S", "config": {"durable_name": name}}).encode()
        quota = Quota(max_consumers=of_account)
        rig.gateway.send("S", ApiRequest(0, "CONSUMER.CREATE", "$G", ["S", name], body, quota))
    assert len(rig.names()) == created
