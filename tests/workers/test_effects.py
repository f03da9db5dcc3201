"""What a handler may do with state and outputs, and how a run's effects become commits."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import UNSET

from jetray.protocol.api.commit_api import MAX_OUTPUTS, MAX_TTL_NS, VALUE_BYTES, encode_commit
from jetray.workers import Message, Retry
from jetray.workers.effects import Effects
from jetray.workers.leases.answers import merge_commits
from jetray.workers.leases.lease import Delivery


def delivery(key=b"k", value=None, max_payload=1 << 20):
    effects = Effects(key is not None, max_payload)
    effects.open(value)
    return Delivery(Message("s", b"", {}, key, None, 1, 1, False, effects), "", 1, effects)


def test_a_handler_reads_its_own_changes():
    message = delivery(value=b"old").message
    assert message.state == b"old"
    message.set_state(buffer := bytearray(b"new"))
    buffer[:] = b"bad"
    assert message.state == b"new"
    message.delete_state()
    assert message.state is None


@pytest.mark.parametrize(
    ("use", "kind", "words"),
    [
        (lambda m: m.set_state("7"), TypeError, r"must be bytes, not str: call its encode\(\)"),
        (lambda m: m.set_state(7), TypeError, "must be bytes, not int"),
        (lambda m: m.set_state(None), TypeError, "must be bytes, not NoneType"),
        (lambda m: m.set_state(bytes(VALUE_BYTES + 1)), ValueError, "at most 524288 bytes"),
        (lambda m: m.set_state(b"", ttl=0), ValueError, "ttl must be over 0"),
        (lambda m: m.set_state(b"", ttl=float("nan")), ValueError, "ttl must be over 0"),
        (lambda m: m.set_state(b"", ttl=60 * 10**9), ValueError, "at most 100 years"),
        (lambda m: m.set_state(b"", ttl="1h"), TypeError, "seconds or a timedelta"),
        (lambda m: m.publish("a", "text"), TypeError, "data must be bytes, not str"),
        (lambda m: m.publish(b"a"), TypeError, "subject must be str"),
        (lambda m: m.publish("a.*"), ValueError, "not a subject"),
        (lambda m: m.publish("a b"), ValueError, "not a subject"),
        (lambda m: m.publish("a", bytes(800_000)), ValueError, "max_payload"),
        (lambda m: m.publish("a", headers={"nats-msg-id": "1"}), ValueError, r"no Nats-\* header"),
        (lambda m: m.publish("a", headers={"A: b": "1"}), ValueError, "not a valid header name"),
        (lambda m: m.publish("a", headers={"A": "1\r\nB: 2"}), ValueError, "line break"),
        (lambda m: m.publish("a", headers={"A": 1}), TypeError, "must be str"),
        (lambda m: Retry(30), TypeError, "after=SECONDS"),
        (lambda m: Retry(after=-1), ValueError, "after must be at least 0"),
    ],
)
def test_a_mistake_raises_and_changes_nothing(use, kind, words):
    held = delivery(value=b"old")
    with pytest.raises(kind, match=words):
        use(held.message)
    assert (held.message.state, held.effects.changed, held.effects.outputs) == (b"old", False, [])


def test_a_message_without_a_key_has_no_state_but_may_publish():
    held = delivery(key=None)
    for use in lambda m: m.state, lambda m: m.set_state(b""), Message.delete_state:
        with pytest.raises(ValueError, match="has no key"):
            use(held.message)
    held.message.publish("a")
    assert len(held.effects.outputs) == 1


def test_no_commit_has_too_many_outputs():
    run = [delivery(), delivery()]
    for _ in range(MAX_OUTPUTS):
        run[0].message.publish("a")
    with pytest.raises(ValueError, match="at most 4096 outputs"):
        run[0].message.publish("a")
    run[1].message.publish("a")
    assert [len(each.outputs) for _, each in merge_commits(run, 1 << 20)] == [MAX_OUTPUTS, 1]


VALUES = st.binary(max_size=90)
CHANGES = st.tuples(
    VALUES | st.none() | st.just(UNSET), st.booleans(), st.lists(VALUES, max_size=2)
)


@given(st.lists(CHANGES, min_size=1, max_size=12))
def test_merged_commits_fit_and_do_what_one_for_each_message_would(changes):
    run, values, value = [], [], (b"old", 0)
    for new, expires, outputs in changes:
        run.append(held := delivery(max_payload=600))
        if new is None:
            held.message.delete_state()
        elif new is not UNSET:
            held.message.set_state(new, ttl=timedelta(days=36_500) if expires else None)
        for data in outputs:
            held.message.publish("é", data, headers={"A": '"'})
        if new is not UNSET:
            value = new, MAX_TTL_NS * (expires and new is not None)
        values.append(value)

    done, value, published = 0, (b"old", 0), []
    for last, commit in merge_commits(run, 600):
        commit.delay = MAX_TTL_NS
        done += commit.count
        value = value if commit.state is UNSET else (commit.state, commit.ttl)
        published += [each.data for each in commit.outputs]
        assert len(encode_commit(commit)) <= 600
        assert last is run[done - 1] and value == values[done - 1]
    assert done == len(run) and published == [data for *_, each in changes for data in each]
