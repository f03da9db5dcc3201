"""Dead letters that are delivered again, to their consumer alone."""

import pytest
from msgspec import to_builtins

from jetray.consumer.api import replay_requests
from jetray.wire.api_bodies import QueueReplaysRequest
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream import rig as streams
from tests.stream.rig import ID, message

PLAIN = {"jetray.dead_letter": "dead"}
GROUP = {**PLAIN, "jetray.group.key": "subject"}
STORED = '{"stream":"DEAD","seq":1}'

either_kind = pytest.mark.parametrize("metadata", [PLAIN, GROUP], ids=["plain", "group"])


class Replaying(Rig):
    """The consumer C on S, and the stream DEAD. `keys` has a letter for each dead letter."""

    def __init__(self, metadata, keys="a", retention="workqueue", replicas=1, **config):
        super().__init__(replicas, retention=retention)
        self.dead = self.new_dead_stream("DEAD")
        self.consumer_config = {"metadata": metadata, **config}
        self.create(**self.consumer_config)
        for key in keys:
            self.add(key)
            self.fail(*self.fetch())

    def new_dead_stream(self, group):
        fields = {"name": "DEAD", "subjects": ["dead"], "num_replicas": self.replicas}
        return streams.StreamRig(self.replicas, beside=self, group=group, **fields)

    def add(self, keys):
        self.publish_all(*[message(f"s.{key}", key.encode()) for key in keys])

    def fetch(self, batch=9, name="C", **fields):
        return [got for got in self.pull(batch, name, no_wait=True, **fields) if not got.status]

    def fail(self, *received, body="+TERM"):
        self.ack(*received, body=body)
        self.store_dead_letters()

    def store_dead_letters(self):
        for copy in self.published():
            self.dead.publish("dead", copy.data, copy.head)
            self.ack(copy, body=STORED)

    def dead_letters(self):
        found = self.dead.machine.contents.messages.read(self.dead.live(), 1 << 30)
        return list(zip(found.seqs, found.times, found.headers, strict=True))

    def replay(self, dead_letters=None):
        body = to_builtins(QueueReplaysRequest("DEAD", dead_letters or self.dead_letters()))
        answer = self.call(self.await_leader(), "REPLAY.QUEUE", ["C"], body, family="GROUP")
        return answer.get("error") or (answer["replayed"], answer["skipped"])


@either_kind
@pytest.mark.parametrize("retention", ["limits", "interest", "workqueue"])
def test_replay_is_the_original_with_a_mark_and_its_dead_letter_goes_with_its_ack(
    metadata, retention
):
    rig = Replaying(metadata, "", retention)
    rig.publish("s.a", b"+50", {"Colour": "red", ID: "first"})
    (first,) = rig.fetch()
    rig.fail(first)
    rig.add("b")
    rig.ack(*rig.fetch())
    assert rig.replay() == (1, 0)
    assert (rig.counts(), rig.info()["jetray"]) == ((1, 0, 0), {"replays": 1})

    (again,) = rig.fetch()
    assert (again.subject, again.data, again.seq, again.deliveries) == ("s.a", b"+50", 1, 2)
    assert again.headers == first.headers | {"Jetray-Replay": "true"}
    assert again.reply.split(".")[7] == first.reply.split(".")[7]
    assert (rig.dead.live(), rig.info()["ack_floor"]["stream_seq"]) == ([1], 2)
    rig.ack(again)
    assert (rig.dead.live(), rig.counts(), rig.fetch()) == ([], (0, 0, 0), [])
    assert rig.live() == ([1, 2] if retention == "limits" else [])


@either_kind
@pytest.mark.parametrize("delivered", [False, True])
@pytest.mark.parametrize("fault", [Rig.consumer_fails_over, Rig.restart_all])
def test_replay_outlives_its_leader(metadata, delivered, fault):
    rig = Replaying(metadata, replicas=3, ack_wait=SECOND)
    rig.replay()
    if delivered:
        rig.fetch()
    fault(rig)
    rig.await_leader()
    rig.dead.wait_for_leader()
    rig.world.advance(1.1)
    (again,) = rig.fetch()
    assert (again.data, again.deliveries) == (b"a", 2 + delivered)
    rig.ack(again)
    assert rig.dead.live() == []


@pytest.mark.parametrize("metadata", [PLAIN, GROUP, GROUP | {"jetray.group.on_dead": "hold"}])
def test_replay_has_all_of_max_deliver_and_then_is_a_dead_letter_again(metadata):
    rig = Replaying(PLAIN if metadata is PLAIN else GROUP, max_deliver=2)
    rig.create(metadata=metadata, max_deliver=2)
    rig.replay()
    rig.ack(*rig.fetch(), body="-NAK")
    rig.ack(*rig.fetch(), body="-NAK")
    (copy,) = rig.published()
    assert (copy.data, copy.headers["Jetray-Deliveries"]) == (b"a", "3")
    assert "Jetray-Replay" not in copy.headers
    rig.dead.publish("dead", copy.data, copy.head)
    assert (rig.replay(), rig.dead.live()) == ((0, 2), [1, 2])
    rig.ack(copy, body=STORED)
    assert (rig.dead.live(), rig.replay()) == ([2], (1, 0))
    assert [got.deliveries for got in rig.fetch()] == [4]


@either_kind
def test_repeated_requests_and_a_dead_letter_stored_twice_make_one_delivery(metadata):
    rig = Replaying(metadata)
    rig.world.advance(121)  # past the duplicate window
    rig.dead.publish("dead", b"a", rig.dead_letters()[0][2])
    dead_letters = rig.dead_letters()
    assert rig.replay() == rig.replay() == (2, 0)
    (again,) = rig.fetch()
    rig.replay()
    rig.ack(again)
    assert rig.dead.live() == []
    rig.replay(dead_letters)
    assert (rig.fetch(), rig.counts()) == ([], (0, 0, 0))


@either_kind
@pytest.mark.parametrize("body", ["+ACK", "+TERM", "-NAK"])
def test_answer_to_a_delivery_from_before_the_dead_letter_does_nothing(metadata, body):
    rig = Replaying(metadata, "")
    rig.add("a")
    (first,) = rig.fetch()
    rig.fail(first)
    rig.replay()
    rig.fetch()
    assert rig.ack(first, body=body, reply="done") == 1
    assert (rig.fetch(), rig.counts()[1], rig.dead.live()) == ([], 1, [1])
    assert "dead_letter_error" not in rig.info()["jetray"]


def test_replays_wait_for_their_keys_lease_and_go_ahead_of_its_backlog_in_order():
    rig = Replaying(GROUP, "aab")
    rig.add("aa")
    (leased,) = rig.fetch()
    rig.replay(rig.dead_letters()[::-1])
    assert summary(rig.fetch()) == [3]
    keys = rig.call(rig.groups["C"], "KEYS", ["C"], {"key": "s.a"}, family="GROUP")["keys"]
    assert [(each["state"], each["depth"]) for each in keys] == [("leased", 4)]
    rig.ack(leased)
    run = rig.fetch(jetray_run=9)
    assert summary(run) == [1, 2]
    rig.ack(*run)
    assert [(got.seq, "Jetray-Replay" in got.headers) for got in rig.fetch()] == [(5, False)]


def test_group_drops_a_publishers_mark_of_a_replay():
    rig = Replaying(GROUP, "")
    rig.publish("s.a", b"", {"Jetray-Replay": "true"})
    assert rig.fetch()[0].headers == {"Jetray-Key": "s.a"}


@either_kind
def test_replays_keep_to_max_ack_pending_and_go_before_the_backlog(metadata):
    rig = Replaying(metadata, "aaa", max_ack_pending=1)
    rig.add("a")
    rig.replay()
    for seq in (1, 2, 3, 4):
        (got,) = rig.fetch()
        assert (got.seq, got.left) == (seq, 4 - seq)
        rig.ack(got)


def test_push_consumer_gets_its_replays():
    rig = Replaying(PLAIN, "", deliver_subject="out")
    rig.add("a")
    rig.fail(*rig.subscribe())
    rig.replay()
    rig.ack(*rig.received())
    assert rig.dead.live() == []


def test_ack_of_all_settles_only_the_replays_delivered_before_it():
    rig = Replaying(PLAIN, "abc", "limits", ack_policy="all")
    rig.add("d")
    (later,) = rig.fetch()
    rig.replay()
    _, second, _ = rig.fetch()
    rig.ack(later)
    assert rig.dead.live() == [1, 2, 3]
    rig.ack(second)
    assert (rig.dead.live(), rig.counts()[1]) == ([3], 1)


@either_kind
@pytest.mark.parametrize("delivered", [False, True])
@pytest.mark.parametrize("change", ["reset", "no dead letters", "delete"])
def test_dead_letter_stays_if_its_replay_is_cut_short(metadata, delivered, change):
    rig = Replaying(metadata, ack_wait=SECOND)
    rig.replay()
    if delivered:
        rig.fetch()
    if change == "reset":
        rig.call(rig.groups["C"], "RESET", ["C"])
    elif change == "delete":
        rig.delete()
    else:
        rig.create(metadata={key: metadata[key] for key in metadata.keys() - PLAIN.keys()})
    rig.create(**rig.consumer_config)
    rig.world.advance(1.1)
    assert (rig.fetch(), rig.counts(), rig.dead.live()) == ([], (0, 0, 0), [1])
    assert rig.replay() == (1, 0)
    rig.ack(*rig.fetch())
    assert rig.dead.live() == []


@either_kind
def test_consumer_that_was_created_again_takes_the_old_ones_dead_letters(metadata):
    rig = Replaying(PLAIN, "")
    rig.add("abc")
    rig.fail(rig.fetch()[1])
    rig.delete()
    rig.create(metadata=metadata)
    assert rig.replay() == (1, 0)
    received = rig.fetch()
    assert sorted(summary(received)) == [1, 2, 3]
    rig.ack(*received)
    assert (rig.live(), rig.dead.live(), rig.counts()) == ([], [], (0, 0, 0))


@either_kind
def test_stream_of_dead_letters_that_is_gone_holds_up_no_other_message(metadata):
    rig = Replaying(metadata)
    rig.replay()
    rig.world.delete("DEAD")
    rig.add("b")
    rig.request(batch=9, no_wait=True)
    assert summary(rig.received(1.1)) == [2, "404 No Messages"]
    assert "stream DEAD" in rig.info()["jetray"]["replay_error"]

    rig.dead = rig.new_dead_stream("DEAD2")
    rig.dead.publish("dead", b"another message at the dead letter's sequence")
    rig.world.advance(2)
    assert "dead letter was deleted" in rig.advisories("terminated")[-1]["reason"]
    rig.add("a")
    assert (summary(rig.fetch()), rig.dead.live()) == ([3], [1])


@either_kind
def test_replay_goes_on_once_its_stream_of_dead_letters_is_back(metadata):
    rig = Replaying(metadata)
    rig.replay()
    mailboxes, at_gateway = rig.world.mailboxes, rig.world.mailboxes[rig.gateway.address]
    mailboxes[rig.gateway.address] = lambda envelope: None
    rig.request(batch=9)
    assert rig.received(3) == []
    mailboxes[rig.gateway.address] = at_gateway
    assert summary(rig.received(2)) == [1]


@either_kind
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"Sequence: 1", b"Sequence: 2"),  # a message that the consumer has yet to deliver
        (b"Sequence: 1", b"Sequence: 3"),  # one that the stream has yet to store
        (b"Sequence: 1", b"Sequence: -1"),
        (b"Sequence: 1", b"Sequence: 1" + b"0" * 30),
        (b"Deliveries: 1", b"Deliveries: many"),
        (b"Time: 2", b"Time: 9"),
        (b"Time: 2", b"Time: \xff"),
        (b"Subject: s.a", b"Subject: s a"),
    ],
)
def test_dead_letter_that_is_malformed_or_names_another_message_is_skipped(metadata, old, new):
    rig = Replaying(metadata)
    rig.add("b")
    ((seq, time_ns, block),) = rig.dead_letters()
    assert rig.replay([(seq, time_ns, block.replace(old, new))]) == (0, 1)
    assert (summary(rig.fetch()), rig.dead.live()) == ([2], [1])


def test_unfinished_replays_have_a_limit(monkeypatch):
    monkeypatch.setattr(replay_requests, "MAX_REPLAYS", 2)
    rig = Replaying(PLAIN, "abc")
    assert rig.replay(rig.dead_letters()[:2]) == (2, 0)
    assert "2 unfinished replays at most" in rig.replay()["description"]
    rig.ack(*rig.fetch())
    assert rig.replay() == (1, 0)


@either_kind
def test_large_dead_letters_all_come(metadata):
    rig = Replaying(metadata, "")
    for n in range(4):
        rig.fill(1, f"s.{n}", b"x" * 600_000)
    rig.fail(*rig.fetch())
    rig.replay()
    assert summary(rig.fetch()) == [1, 2, 3, 4]


@pytest.mark.parametrize("metadata", [{}, PLAIN, GROUP], ids=["no dead letters", "plain", "group"])
@pytest.mark.parametrize("before", [b"\r\n", b"\n", b"\r\n "])
def test_publisher_cannot_mark_its_message_as_a_replay(metadata, before):
    rig = Replaying(metadata, "")
    rig.publish("s.a", b"job", b"NATS/1.0\r\nColour: red%bJetray-Replay: true\r\n\r\n" % before)
    (first,) = rig.fetch()
    rig.ack(first, body="-NAK")
    (second,) = rig.fetch()
    for got in (first, second):
        assert (got.headers["Colour"], b"Jetray-Replay" in got.head) == ("red", False)
