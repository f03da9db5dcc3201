"""Which key a message has, and key settings that could never give one."""

import pytest

from jetray.consumer.groups.rekeying import Rekeying
from jetray.protocol.api import group_api
from tests.consumer.groups.test_groups import HOLD, KEY, Group
from tests.consumer.rig import Rig, summary
from tests.stream.rig import code, message


@pytest.mark.parametrize(
    ("stream", "filters", "key", "error"),
    [
        ({"subjects": ["k.*"]}, [], "tokens:3", 10012),
        ({"subjects": ["k.*"]}, [], "tokens:3,1", 10012),
        ({"subjects": ["k.*"]}, [], "tokens:2", None),
        ({"subjects": ["k.>"]}, [], "tokens:9", None),
        ({"subjects": ["k.>"]}, ["k.*"], "tokens:3", 10012),
        ({"subjects": ["k.*", "o.*.*"]}, [], "tokens:3", None),
        ({"subjects": ["k.*", "o.*.*"]}, ["k.>"], "tokens:3", 10012),
        (
            {"subjects": ["k.*"], "subject_transform": {"src": "k.*", "dest": "k.eu.$1"}},
            [],
            "tokens:3",
            None,
        ),
        (
            {"subjects": ["k.*.*"], "subject_transform": {"src": "k.*.*", "dest": "k.$2"}},
            [],
            "tokens:3",
            10012,
        ),
        ({"subjects": ["k.*"], "sources": [{"name": "O"}]}, [], "tokens:3", None),
        (
            {"subjects": ["k.*"], "sources": [{"name": "O", "filter_subject": "o.*"}]},
            [],
            "tokens:3",
            10012,
        ),
    ],
)
def test_token_that_no_subject_can_have_is_refused(stream, filters, key, error):
    answer = Rig(1, **stream).create(metadata={KEY: key}, filter_subjects=filters)
    assert code(answer) == error
    assert not error or "needs subjects of 3 tokens" in answer["error"]["description"]


def test_group_whose_stream_has_lost_the_token_can_still_be_updated():
    rig = Group(key="tokens:3")
    rig.update(subjects=["s.*"])
    assert code(rig.create(**rig.config_of_group, description="new")) is None


def test_header_matches_in_any_letter_case_and_the_exact_one_wins():
    rig = Group(key="header:Order-Id")
    sent = [{"order-id": "a"}, {"ORDER-ID": "a"}, {"order-id": "a", "Order-Id": "A"}]
    rig.publish_all(*[message(headers=each) for each in sent])
    assert [(got.seq, got.headers["Jetray-Key"]) for got in rig.fetch(9)] == [(1, "a"), (3, "A")]


def test_info_counts_each_message_without_a_key_once():
    rig = Group(["a.1", "b", "c", "d"], key="tokens:3")
    assert rig.control("INFO")["keyless_messages"] == 3
    _, done, failed = rig.fetch(3)
    rig.ack(done)
    rig.ack(failed, body="-NAK")
    rig.consumer_fails_over()
    assert rig.control("INFO")["keyless_messages"] == 3
    rig.ack(*rig.fetch(9))
    assert rig.control("INFO")["keyless_messages"] == 3


@pytest.mark.interpreted
def test_leases_and_parked_keys_stored_with_case_sensitive_headers_keep_their_order(monkeypatch):
    with monkeypatch.context() as case_sensitive:
        case_sensitive.setattr(group_api, "_lookup_in_any_case", lambda block, name: b"")
        case_sensitive.setattr(Rekeying, "advance", lambda self: True)
        rig = Group(key="header:Id", more=HOLD)
        sent = [{"id": "leased"}, {"id": "delayed"}, {"Id": "parked"}, {"Other": "x"}]
        rig.publish_all(*[message(headers=each) for each in sent])
        leased, delayed, parked, _ = rig.fetch(9)
        assert "Jetray-Key" not in leased.headers
        rig.ack(delayed, body="-NAK 20s")
        rig.ack(parked, body="+TERM")
        rig.publish_all(*[message(headers={"id": key}) for key in ("leased", "delayed", "parked")])
    rig.restart_all()
    rig.await_leader()
    assert rig.fetch(9) == []
    rig.ack(leased)
    assert summary(rig.fetch(9)) == [5]
    rig.world.advance(20)
    assert summary(rig.fetch(9)) == [2]
