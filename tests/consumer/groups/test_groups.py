from collections import Counter
from random import Random

import pytest

from jetray.protocol.api.group_api import KEY_BYTES
from jetray.wire.gateway import CancelPulls, Undelivered
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import code, message

KEY = "jetray.group.key"
DEAD = {"jetray.dead_letter": "dead"}
HOLD = {"jetray.group.on_dead": "hold"}
CONTINUE = {"jetray.group.on_dead": "continue"}
WORK_QUEUE = {"retention": "workqueue"}
STORED = '{"stream":"DEAD","seq":1}'


class Group(Rig):
    """`keys` has a letter for each message to publish first."""

    def __init__(self, keys="", key="subject", more=None, stream=None, **config):
        super().__init__(**stream or {})
        self.config_of_group = {"metadata": {KEY: key, **(more or {})}, **config}
        assert code(self.create(**self.config_of_group)) is None
        self.add(keys)

    def add(self, keys):
        if keys:
            self.publish_all(*[message(f"s.{key}") for key in keys])

    def fetch(self, batch=1, member="m", **fields):
        """What is ready now."""
        received = self.pull(batch, no_wait=True, jetray_member=member, **fields)
        return [got for got in received if not got.status]

    def control(self, action, **body):
        return self.call(self.await_leader(), action, ["C"], body, family="GROUP")

    def keys(self):
        return {each["key"]: each for each in self.control("KEYS")["keys"]}


@pytest.mark.parametrize("retention", ["limits", "interest", "workqueue"])
def test_each_key_has_one_message_out_at_a_time(retention):
    rig = Group("aabac", stream={"retention": retention})
    first = rig.fetch(9)
    assert summary(first) == [1, 3, 5]
    assert [got.headers for got in first] == [{"Jetray-Key": f"s.{key}"} for key in "abc"]
    assert rig.ack(*first, reply="done") == 3
    assert rig.live() == ([1, 2, 3, 4, 5] if retention == "limits" else [2, 4])
    assert rig.info()["ack_floor"]["stream_seq"] == 1
    (second,) = rig.fetch(9)
    rig.ack(second)
    assert summary([second, *rig.fetch(9)]) == [2, 4]


def test_ready_keys_are_served_in_turn():
    rig = Group("aaabc")
    seqs = []
    while received := rig.fetch():
        seqs += summary(received)
        rig.ack(*received)
    assert seqs == [1, 4, 5, 2, 3]


def test_keys_come_from_tokens_and_messages_without_one_flow_freely():
    rig = Group(["x.1.p", "y.1.p", "x.1.q", "short", "short"], key="tokens:3,4")
    received = rig.fetch(9)
    assert [(got.seq, got.headers.get("Jetray-Key")) for got in received] == [
        (1, "1.p"),
        (3, "1.q"),
        (4, None),
        (5, None),
    ]


def test_any_bytes_make_a_key_and_publishers_cannot_forge_its_header():
    rig = Group(key="header:Order")
    long = b"k" * KEY_BYTES
    values = [b"\xff \x00%", long + b"1", long + b"2", long + b"1", b"\xff \x00%"]
    forged = b"Jetray-Key: forged\r\n"
    rig.publish_all(
        *[message(headers=b"NATS/1.0\r\nOrder: %b\r\n%b\r\n" % (v, forged)) for v in values]
    )
    received = rig.fetch(9)
    assert summary(received) == [1, 2, 3]
    assert received[0].head == b"NATS/1.0\r\nOrder: \xff \x00%\r\nJetray-Key: %FF%20%00%25\r\n\r\n"


def test_retry_keeps_its_place_in_the_key_and_holds_up_no_other():
    rig = Group("aab", max_ack_pending=1)
    rig.ack(*rig.fetch(9), body="-NAK 5s")
    (other,) = rig.fetch(9)
    rig.ack(other)
    assert (other.seq, rig.fetch(9)) == (3, [])
    assert rig.keys()["s.a"] | {"age_ns": 0} == {
        "key": "s.a",
        "state": "delayed",
        "depth": 2,
        "sequence": 1,
        "deliveries": 1,
        "why": "retry in 5.0 s",
        "age_ns": 0,
    }
    rig.world.advance(5.1)
    assert [(got.seq, got.deliveries) for got in rig.fetch(9)] == [(1, 2)]


def test_next_message_prefers_the_last_member_and_a_retry_another():
    rig = Group("a")
    for member in "xyz":
        rig.request(to=member, batch=9, jetray_member=member)
    served = []
    for answer in ["+ACK", "+ACK", "-NAK", "+ACK", "+ACK"]:
        (got,) = rig.received()
        served.append(got.to)
        rig.ack(got, body=answer)
        if answer == "+ACK":
            rig.add("a")
    assert served == ["x", "x", "x", "y", "y"]


def test_members_take_turns_at_new_keys():
    rig = Group()
    for client in (1, 2):
        rig.request(to=f"c{client}", client=client, batch=9)
    rig.add("abcd")
    assert sorted(got.to for got in rig.received()) == ["c1", "c1", "c2", "c2"]


@pytest.mark.parametrize(("keys", "leases"), [(10, [2, 2, 3, 3]), (6, [1, 1, 2, 2])])
@pytest.mark.parametrize("together", [False, True])
def test_members_that_join_later_get_their_share_of_the_keys(keys, leases, together):
    rig = Group([str(n % keys) for n in range(400)], stream={"replicas": 1})
    held = rig.pull(500, to="first", jetray_member="first")
    for member in "xyz":
        rig.request(to=member, batch=500, jetray_member=member)
    for _ in range(3 if together else 3 * keys):
        count = keys if together else 1
        rig.ack(*held[:count])
        held = held[count:] + rig.received()
    assert sorted(Counter(got.to for got in held).values()) == leases


def test_keys_stay_with_members_that_have_even_shares():
    rig = Group([str(n % 6) for n in range(60)], stream={"replicas": 1})
    for member in "xyz":
        rig.request(to=member, batch=500, jetray_member=member)
    held, owners = rig.received(), set()
    for count in [1, 6, 2, 3, 6, 1, 1, 6]:
        owners |= {(got.subject, got.to) for got in held}
        rig.ack(*held[:count])
        held = held[count:] + rig.received()
    assert len(owners) == 6


def test_only_the_present_delivery_may_refuse_terminate_or_extend():
    rig = Group("aa", ack_wait=SECOND)
    (old,) = rig.fetch()
    rig.world.advance(1.1)
    rig.fetch()
    rig.world.advance(0.5)
    for body in ("-NAK", "+TERM", "+WPI"):
        rig.ack(old, body=body)
    assert rig.fetch() == []
    rig.world.advance(0.6)
    assert [(got.seq, got.deliveries) for got in rig.fetch()] == [(1, 3)]


@pytest.mark.parametrize("ending", ["+ACK", "-NAK", None])
def test_late_ack_completes_the_message_and_the_key_waits_for_its_holder(ending):
    rig = Group("aa", ack_wait=5 * SECOND, stream={"retention": "workqueue"})
    (old,) = rig.fetch()
    rig.world.advance(5.1)
    (present,) = rig.fetch()
    assert rig.ack(old, reply="done") == 1
    assert rig.live() == [2]
    rig.consumer_fails_over()
    assert rig.fetch() == []
    rig.ack(present, body=ending) if ending else rig.world.advance(5.1)
    assert summary(rig.fetch(9)) == [2]


def test_lease_outlives_its_purged_message():
    rig = Group("aab")
    (got,) = rig.fetch()
    rig.api("PURGE")
    rig.add("ab")
    assert summary(rig.fetch(9)) == [5]
    rig.ack(got)
    assert summary(rig.fetch(9)) == [4]


@pytest.mark.parametrize("reached", [0, 1])
def test_delivery_that_reached_nobody_ends_its_lease_and_does_not_count(reached):
    rig = Group("aa", max_deliver=1)
    run = rig.fetch(2, member="gone", jetray_run=2)
    missed = [got.reply.encode() for got in run[reached:]]
    rig.gateway.send(rig.groups["C"], Undelivered([b"inbox"], missed))
    if reached:
        assert rig.fetch(9) == []
        rig.ack(run[0])
    assert summary(rig.fetch(9, jetray_run=2)) == [1, 2][reached:]


def test_disconnect_keeps_a_lease_and_eviction_ends_it():
    rig = Group("ab")
    rig.fetch(member="gone")
    rig.fetch(member="here")
    rig.gateway.send(rig.groups["C"], CancelPulls([b"inbox"]))
    assert rig.fetch(9) == []
    rig.request(to="dead", jetray_member="gone")
    assert rig.control("EVICT", member="gone")["released"] == 1
    assert [(got.to, got.seq, got.deliveries) for got in rig.fetch(9)] == [("inbox", 1, 2)]


@pytest.mark.parametrize("fault", [Rig.consumer_fails_over, Rig.restart_all])
def test_new_leader_keeps_leases_and_restarts_their_time(fault):
    rig = Group("aabbc", ack_wait=10 * SECOND)
    _, b, _ = rig.fetch(3)
    rig.ack(b)
    rig.world.advance(9)
    fault(rig)
    rig.await_leader()
    rig.world.advance(5)
    assert summary(rig.fetch(9)) == [4]
    rig.world.advance(5.1)
    assert summary(rig.fetch(9)) == [1, 5]


def test_key_moves_on_only_after_its_dead_letter_is_stored():
    rig = Group("aa", more=DEAD)
    assert rig.info()["config"]["max_deliver"] == 5
    for _ in range(5):
        rig.ack(*rig.fetch(), body="-NAK")
    (copy,) = rig.published()
    assert copy.headers["Jetray-Key"] == "s.a"
    rig.world.advance(1)
    assert rig.fetch() == []
    assert rig.keys()["s.a"]["why"] == "no stream has acknowledged it"
    rig.ack(rig.published()[-1], body=STORED)
    assert summary(rig.fetch()) == [2]


@pytest.mark.parametrize("body", ["-NAK", "+TERM"])
def test_key_goes_on_past_a_dead_message_if_it_is_told_to(body):
    rig = Group("aa", more=CONTINUE, max_deliver=1)
    rig.ack(*rig.fetch(), body=body)
    assert summary(rig.fetch()) == [2]


@pytest.mark.parametrize("body", ["-NAK", "+TERM"])
def test_key_is_parked_by_default_if_there_is_no_dead_letter_subject(body):
    rig = Group(["1.paid", "1.shipped"], "tokens:2", max_deliver=1, stream=WORK_QUEUE)
    rig.ack(*rig.fetch(), body=body)
    assert (rig.fetch(), rig.live(), rig.keys()["1"]["state"]) == ([], [1, 2], "parked")
    # Nothing is stored for the default, so groups from before it get it too.
    assert "jetray.group.on_dead" not in rig.info()["config"]["metadata"]


def test_removing_the_dead_letter_subject_parks_what_waited_and_what_fails_later():
    rig = Group("aabb", more=DEAD, stream=WORK_QUEUE)
    a, b = rig.fetch(9)
    rig.ack(a, body="+TERM early")
    rig.create(metadata={KEY: "subject"})
    rig.ack(b, body="+TERM late")
    rig.consumer_fails_over()
    assert [each["why"] for each in rig.keys().values()] == [
        "terminated: early",
        "terminated: late",
    ]
    assert (rig.fetch(9), rig.live()) == ([], [1, 2, 3, 4])
    rig.control("RELEASE", key="s.a")
    assert summary(rig.fetch(9)) == [1]


def test_message_without_a_key_is_parked_by_itself():
    rig = Group("aaaa", key="header:Order", stream=WORK_QUEUE)
    rig.ack(*rig.fetch(3), body="+TERM")
    assert (summary(rig.fetch(9)), rig.live()) == ([4], [1, 2, 3, 4])
    listed = [(each["sequence"], each["state"]) for each in rig.control("KEYS")["keys"]]
    assert listed == [(1, "parked"), (2, "parked"), (3, "parked"), (4, "leased")]
    assert "no message without a key" in rig.control("SKIP", sequence=4)["error"]["description"]
    rig.control("RELEASE", sequence=2)
    rig.control("SKIP", sequence=3)
    assert (summary(rig.fetch(9)), rig.live()) == ([2], [1, 2, 4])
    rig.api("PURGE", seq=2)
    assert rig.control("INFO")["parked_keys"] == 0


def test_held_key_is_parked_until_it_is_released_or_skipped():
    rig = Group("aab", more=HOLD | DEAD, max_deliver=2)
    for _ in range(2):
        rig.ack(rig.fetch(9)[0], body="-NAK")
    rig.consumer_fails_over()
    assert (rig.fetch(9), rig.published()) == ([], [])
    assert [(each["state"], each.get("why")) for each in rig.keys().values()] == [
        ("parked", "max_deliver"),
        ("leased", None),
    ]
    assert code(rig.control("RELEASE", key="s.b")) == 10003
    assert rig.control("RELEASE", key="s.a")["sequence"] == 1
    for deliveries in (3, 4):
        (got,) = rig.fetch(9)
        assert (got.seq, got.deliveries) == (1, deliveries)
        rig.ack(got, body="-NAK")
    assert rig.control("INFO")["parked_keys"] == 1
    rig.control("SKIP", key="s.a")
    rig.ack(*rig.published(), body=STORED)
    assert summary(rig.fetch(9)) == [2]


def test_late_ack_frees_a_parked_key():
    rig = Group("aa", stream=WORK_QUEUE)
    [failed] = rig.fetch()
    rig.ack(failed, body="+TERM")
    assert rig.keys()["s.a"]["state"] == "parked"
    rig.ack(failed)
    assert (summary(rig.fetch()), rig.live()) == ([2], [2])


def test_parked_key_outlives_its_message():
    rig = Group("a", more=HOLD)
    rig.ack(*rig.fetch(), body="+TERM")
    rig.api("PURGE")
    rig.add("a")
    assert rig.fetch() == []
    rig.control("RELEASE", key="s.a")
    assert summary(rig.fetch()) == [2]


def test_failure_in_a_run_returns_the_rest_in_order_and_unblamed():
    rig = Group("aaaa", more=CONTINUE, max_deliver=2)
    run = rig.fetch(9, jetray_run=3)
    assert [(got.seq, got.headers["Jetray-Lease"]) for got in run] == [(1, "1"), (2, "1"), (3, "1")]
    rig.ack(run[0])
    rig.ack(run[1], body="-NAK")
    run = rig.fetch(9, jetray_run=3)
    assert summary(run) == [2, 3]
    rig.ack(run[0], body="-NAK")
    for deliveries in (3, 4):
        (got,) = rig.fetch(9)
        assert (got.seq, got.deliveries) == (3, deliveries)
        rig.ack(got, body="-NAK")
    assert summary(rig.fetch(9)) == [4]


def test_progress_extends_a_whole_run():
    rig = Group("aa", ack_wait=SECOND)
    first, _ = rig.fetch(2, jetray_run=2)
    rig.world.advance(0.8)
    rig.ack(first, body="+WPI")
    rig.world.advance(0.1)
    rig.ack(first)
    rig.world.advance(0.8)
    assert rig.fetch(9) == []


def test_max_bytes_and_headers_only_apply_to_groups():
    rig = Group(headers_only=True)
    rig.fill(3, "s.{}", b"12345")
    (first,) = rig.fetch()
    assert (first.headers["Nats-Msg-Size"], first.data) == ("5", b"")
    size = len(first.subject + first.reply) + len(first.head)
    assert summary(rig.pull(9, max_bytes=size + 9)) == [2, "409 Message Size Exceeds MaxBytes"]
    assert summary(rig.pull(9, max_bytes=size)) == [3]


def test_large_messages_all_get_their_turn():
    rig = Group()
    for n in range(6):
        rig.fill(1, f"s.{n}", b"x" * 600_000)
    assert summary(rig.fetch(9)) == [1, 2, 3, 4, 5, 6]


def test_new_key_is_not_held_up_by_a_long_backlog_and_a_purge_clears_it():
    rig = Group()
    rig.fill(20_000, "s.stuck")
    rig.fetch(9)
    rig.consumer_fails_over()
    rig.add("n")
    assert summary(rig.fetch(9)) == [20_001]
    assert rig.keys()["s.stuck"]["depth"] == 20_000
    rig.fill(10_000, "s.k{}")
    assert rig.control("INFO")["ready_keys"] == 10_000
    rig.api("PURGE", keep=2)
    assert rig.control("INFO")["ready_keys"] == 2
    assert summary(rig.fetch(9)) == [30_000, 30_001]


def test_info_counts_keys_and_lists_members_and_keys_are_paged():
    rig = Group("aabcd")
    rig.fetch(2, member="worker")
    rig.world.advance(3)
    info = rig.control("INFO")
    assert (info["ready_keys"], info["leased_keys"], info["waiting_messages"]) == (2, 2, 3)
    assert info["members"] == [{"name": "worker", "leases": 2, "asking": 0}]
    page = rig.control("KEYS", offset=1, limit=2)
    assert page["total"] == 4
    assert [
        (each["key"], each.get("holder"), round(each["age_ns"] / 1e9)) for each in page["keys"]
    ] == [
        ("s.b", "worker", 3),
        ("s.c", None, 3),
    ]
    assert [each["depth"] for each in rig.control("KEYS", key="s.a")["keys"]] == [2]


def test_reset_starts_every_key_again():
    rig = Group("aab")
    rig.ack(rig.fetch(9)[1])
    rig.call(rig.groups["C"], "RESET", ["C"])
    assert summary(rig.fetch(9)) == [1, 3]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"deliver_subject": "out"}, "must be a pull consumer"),
        ({"ack_policy": "all"}, "needs explicit acks"),
        ({"ack_policy": "none"}, "needs explicit acks"),
        ({"priority_policy": "overflow", "priority_groups": ["a"]}, "priority policy"),
        ({"metadata": {KEY: "tokens:0"}}, "counting from 1"),
        ({"metadata": {KEY: "header:"}}, "header:NAME"),
        ({"metadata": {KEY: "subject", "jetray.group.on_dead": "stop"}}, "'continue' or 'hold'"),
        ({"metadata": HOLD}, "needs jetray.group.key"),
        ({"metadata": {KEY: "subject", "jetray.group.size": "3"}}, "jetray.group.size"),
    ],
)
def test_settings_that_cannot_keep_order_are_refused(config, words):
    answer = Rig().create(**{"metadata": {KEY: "subject"}} | config)
    assert words in answer["error"]["description"]


@pytest.mark.parametrize("metadata", [{KEY: "tokens:1"}, {}])
def test_key_of_a_live_group_cannot_change(metadata):
    assert "lose their order" in Group().create(metadata=metadata)["error"]["description"]


@pytest.mark.parametrize("seed", range(12))
def test_order_and_single_leases_hold_under_random_use(seed):
    random = Random(seed)
    retention = random.choice(["limits", "interest", "workqueue"])
    rig = Group(
        ack_wait=60 * SECOND,
        max_ack_pending=random.choice([3, 100]),
        stream={"retention": retention},
    )
    published, done, runs, seq = {}, {}, [], 0

    def fetch():
        received = rig.fetch(
            random.randint(1, 6), random.choice("xyz"), jetray_run=random.choice([1, 3])
        )
        for key in dict.fromkeys(got.subject for got in received):
            assert key not in [run[0].subject for run in runs]
            runs.append([got for got in received if got.subject == key])
        return received

    def finish(run):
        got = run.pop(0)
        done.setdefault(got.subject, []).append(got.seq)
        rig.ack(got)

    for _ in range(150):
        action = random.choices(
            ["add", "fetch", "ack", "nak", "update", "fail"], [8, 10, 20, 5, 1, 0.5]
        )[0]
        if action == "add":
            key, seq = random.choice("abcde"), seq + 1
            published.setdefault(f"s.{key}", []).append(seq)
            rig.add(key)
        elif action == "fetch":
            fetch()
        elif action == "update":
            rig.create(**rig.config_of_group, description=str(seq))
        elif action == "fail":
            rig.consumer_fails_over()
        elif runs:
            run = random.choice(runs)
            if action == "ack":
                finish(run)
            else:
                rig.ack(run[0], body=random.choice(["-NAK", "-NAK 10ms"]))
                rig.world.advance(random.choice([0, 0.02]))
                run.clear()
        runs[:] = filter(None, runs)
    rig.world.advance(0.02)
    while runs or fetch():
        finish(runs[0])
        runs[:] = filter(None, runs)
    assert done == published
    assert rig.counts() == (0, 0, 0)
    assert rig.live() == (list(range(1, seq + 1)) if retention == "limits" else [])


@pytest.mark.parametrize("body", ["+ACK", "+TERM", "-NAK"])
@pytest.mark.parametrize("late", [False, True])
def test_run_cannot_complete_past_a_message_whose_ack_was_lost(body, late):
    rig = Group("aaa", ack_wait=SECOND, stream={"retention": "workqueue"})
    _, second, _ = rig.fetch(3, jetray_run=3)
    rig.world.advance(1.1 * late)
    assert rig.ack(second, body=body, reply="done") == 0
    assert rig.live() == [1, 2, 3]
    rig.world.advance(1.1)
    assert summary(rig.fetch(3, jetray_run=3)) == [1, 2, 3]


def test_acks_of_a_run_count_once_those_ahead_have_come():
    rig = Group("aaaa")
    first, second, third = rig.fetch(3, jetray_run=3)
    assert rig.ack(first, third, reply="done") == 1
    assert rig.ack(second, third, reply="done") == 2
    assert summary(rig.fetch(9)) == [4]


def test_purged_message_does_not_hold_up_the_rest_of_its_run():
    rig = Group("aa")
    _, second = rig.fetch(2, jetray_run=2)
    rig.api("PURGE", seq=2)
    assert rig.ack(second, reply="done") == 1


@pytest.mark.parametrize("key", ["subject", "header:K"])
def test_narrower_filter_leaves_out_what_the_group_had_skipped(key):
    rig = Group(key=key, stream={"retention": "workqueue"})
    rig.publish_all(*[message(f"s.{each}", headers={"K": each}) for each in "aabb"])
    rig.ack(*rig.fetch(9))
    rig.create(**rig.config_of_group, filter_subject="s.b")
    assert summary(rig.fetch(9)) == [4]
    assert (rig.live(), rig.counts()) == ([2, 4], (0, 1, 0))


def test_message_too_large_for_every_pull_holds_up_no_other_key():
    rig = Group()
    rig.fill(1, "s.large", b"x" * 2000)
    rig.add("a")
    assert summary(rig.pull(max_bytes=1000)) == ["409 Message Size Exceeds MaxBytes"]
    assert summary(rig.pull(max_bytes=1000))[0] == 2
    assert summary(rig.fetch()) == [1]
