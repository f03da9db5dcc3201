import pytest
from msgspec.structs import replace

from jetray.protocol import headers
from jetray.protocol.api import dead_letters
from jetray.replica.assignment import ForcedRecovery
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import ID, LAST, code

STORED = '{"stream":"DEAD","seq":1}'


def dead_letter(subject="dead"):
    return {"metadata": {"jetray.dead_letter": subject}}


@pytest.fixture
def rig():
    rig = Rig(retention="workqueue")
    rig.publish("s.a", b"job", {"Colour": "red", ID: "first", LAST: 0})
    rig.create(max_deliver=2, ack_wait=SECOND, **dead_letter())
    return rig


def test_message_out_of_deliveries_is_copied_and_only_then_removed(rig):
    rig.pull(2)
    rig.world.advance(2.1)
    (copy,) = rig.published()
    assert (copy.subject, copy.data) == ("dead", b"job")
    assert copy.headers == {
        "Colour": "red",
        ID: f"{rig.groups['C']}:1:1:{rig.created_ns}",
        "Jetray-Stream": "S",
        "Jetray-Consumer": "C",
        "Jetray-Subject": "s.a",
        "Jetray-Sequence": "1",
        "Jetray-Time": copy.headers["Jetray-Time"],
        "Jetray-Deliveries": "2",
        "Jetray-Reason": "max_deliver",
        "Jetray-Hops": "1",
        "Jetray-Msg-Id": "first",
    }
    assert rig.live() == [1]
    rig.ack(copy, body=STORED)
    assert (rig.live(), rig.counts()) == ([], (0, 0, 0))


def test_term_is_confirmed_once_its_copy_is_stored(rig):
    rig.send_ack(*rig.pull(), body="+TERM bad\r\nForged: yes", reply="done")
    (copy,) = rig.published()
    assert copy.headers["Jetray-Reason"] == "terminated: bad  Forged: yes"
    rig.ack(copy, body=STORED)
    assert rig.answers() == [None]


def test_copy_is_sent_again_under_the_same_id_by_a_new_leader(rig):
    rig.ack(*rig.pull(), body="+TERM")
    (copy,) = rig.published()
    rig.consumer_fails_over()
    assert {again.head for again in rig.published()} == {copy.head}
    assert rig.pull() == []
    assert rig.received(5) == []


def test_copy_waits_for_the_term_ack_to_commit(rig):
    (got,) = rig.pull()
    rig.world.stalled_disks = {"a", "b", "c"}
    rig.ack(got, body="+TERM")
    assert rig.published() == []


def test_info_says_why_a_copy_is_not_stored(rig):
    rig.ack(*rig.pull(), body="+TERM")
    rig.world.advance(1)
    assert rig.info()["jetray"]["dead_letter_error"] == "no stream has acknowledged it"
    copy = rig.published()[-1]
    rig.ack(copy, body='{"error":{"code":503,"err_code":10077,"description":"it is full"}}')
    assert rig.info()["jetray"] == {"dead_letters_waiting": 1, "dead_letter_error": "it is full"}
    rig.world.advance(3)
    rig.ack(rig.published()[-1], body=STORED)
    assert "jetray" not in rig.info()


def test_many_copies_go_a_window_at_a_time(rig):
    rig.fill(599)
    rig.ack(*rig.pull(600), body="+TERM")
    sizes = []
    while copies := rig.published():
        sizes.append(len(copies))
        rig.ack(*copies, body=STORED)
    assert sizes == [256, 256, 88]
    assert rig.live() == []


def test_without_the_setting_a_waiting_message_just_stays_in_the_stream(rig):
    rig.ack(*rig.pull(), body="+TERM")
    rig.create(max_deliver=2, ack_wait=SECOND)
    assert (rig.counts(), rig.live(), summary(rig.pull())) == ((0, 0, 0), [1], [])


@pytest.mark.parametrize(
    ("config", "error"),
    [
        (dead_letter("s.dead"), 10012),
        ({**dead_letter("s.dead"), "filter_subject": "s.*"}, 10012),
        ({**dead_letter("s.dead"), "filter_subject": "s.a"}, None),
        (dead_letter("dead.*"), 10012),
        (dead_letter(""), 10012),
        (dead_letter("$JS.API.STREAM.DELETE.S"), 10012),
        ({**dead_letter(), "ack_policy": "none"}, 10012),
        ({"metadata": {"jetray.deadletter": "dead"}}, 10012),
    ],
)
def test_subject_that_would_loop_or_is_no_subject_is_refused(config, error):
    assert code(Rig().create(**config)) == error


@pytest.mark.parametrize("answer", ["", "+ACK", "+TERM", "{}", "thanks"])
def test_nothing_but_a_streams_ack_counts_as_stored(rig, answer):
    rig.ack(*rig.pull(), body="+TERM")
    rig.ack(*rig.published(), body=answer)
    assert rig.live() == [1]


@pytest.mark.parametrize("group", [{}, {"jetray.group.key": "subject"}])
def test_loop_through_other_streams_ends_and_the_message_stays(group):
    rig = Rig(1, retention="workqueue")
    rig.create(metadata={"jetray.dead_letter": "dead", **group})
    rig.publish("s.a", b"poison")
    for _ in range(dead_letters.MAX_HOPS):
        rig.ack(*rig.pull(), body="+TERM")
        (copy,) = rig.published()
        rig.ack(copy, body=STORED)
        rig.publish("s.a", copy.data, copy.headers)
    rig.ack(*rig.pull(), body="+TERM")
    assert "there is a loop" in rig.advisories("terminated")[-1]["reason"]
    assert (rig.published(), rig.pull(), rig.live()) == ([], [], [9])
    if group:
        rig.call(rig.groups["C"], "SKIP", ["C"], {"key": "s.a"}, family="GROUP")
        assert (rig.published(), rig.live()) == ([], [])


def test_subject_that_a_transform_would_bring_back_is_refused():
    rig = Rig(subjects=["s.>", "dead"], subject_transform={"src": "dead", "dest": "s.a"})
    assert code(rig.create(filter_subject="s.a", **dead_letter())) == 10012


def test_copies_wait_while_an_update_of_the_stream_would_make_them_loop(rig):
    rig.update(subjects=["s.>", "dead"])
    rig.ack(*rig.pull(), body="+TERM")
    assert rig.published() == []
    assert "would loop back" in rig.info()["jetray"]["dead_letter_error"]
    rig.update(subjects=["s.>"])
    rig.ack(*rig.published(), body=STORED)
    assert rig.live() == []


@pytest.mark.parametrize(
    ("allowed", "orders"),
    [
        ("allow_msg_ttl", {"Nats-TTL": "1h"}),
        ("allow_msg_counter", {"Nats-Incr": "+1"}),
        ("allow_msg_schedules", {"Nats-Schedule": "@every 1h", "Nats-Schedule-Target": "s.b"}),
    ],
)
def test_copy_gives_no_orders_to_the_stream_that_keeps_it(allowed, orders):
    rig = Rig(**{allowed: True})
    rig.publish("s.a", b"", orders)
    rig.create(**dead_letter())
    rig.ack(*rig.pull(), body="+TERM")
    (copy,) = rig.published()
    assert code(Rig(1).publish("s.dead", copy.data, copy.headers)) is None
    assert {f"Jetray-Was-{name}": value for name, value in orders.items()}.items() <= (
        copy.headers.items()
    )


def test_copy_that_is_republished_has_its_ttl_again():
    copy = dead_letters.dead_letter_headers(headers.build([(b"Nats-TTL", b"1h")]), b"id", [])
    assert headers.parse(dead_letters.republish_headers(copy)) == [
        (b"Nats-TTL", b"1h"),
        (b"Nats-Msg-Id", b"again:id"),
    ]


def test_copy_that_is_replayed_has_all_its_orders_and_its_id_again():
    fields = [(b"Nats-TTL", b"1h"), (b"Nats-Incr", b"+1"), (b"Nats-Msg-Id", b"first")]
    copy = dead_letters.dead_letter_headers(
        headers.build(fields), b"id", [(b"Jetray-Reason", b"terminated")]
    )
    assert headers.parse(dead_letters.replay_headers(copy)) == [
        *fields,
        (b"Jetray-Replay", b"true"),
    ]


def test_copy_keeps_its_id_through_a_forced_recovery_of_its_stream(rig):
    rig.ack(*rig.pull(), body="+TERM")
    (copy,) = rig.published()
    node, stream = rig.world.leader(rig.groups["C"]), rig.world.assignments["S"]
    peer = stream.peers[node]
    forced = replace(stream, revision=9, peers={node: peer}, recovery=ForcedRecovery(9, peer, 4))
    rig.world.hosts[node].assign(forced)
    rig.world.advance(5)
    assert rig.world.machine(rig.groups["C"]).state.stream_position[0] > 0
    assert {again.head for again in rig.published()} == {copy.head}
