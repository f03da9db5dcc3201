from base64 import b64decode
from random import Random

import pytest

from jetray.stream.limits import Limits
from jetray.stream.state.ttl import NEVER, ttl_s
from tests.stream.rig import LAST_SUBJECT_SEQ, SECOND, StreamRig, code, message
from tests.stream.test_recovery import OFTEN

TTL = "Nats-TTL"


def header_of(rig, subject):
    return b64decode(rig.api("MSG.GET", last_by_subj=subject)["message"].get("hdrs", ""))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *{"90": 90, "1m30s": 90, "1.5h": 5400, "2500ms": 2, "+1s": 1, "NEVER": NEVER}.items(),
        *((text, 0) for text in ("0", "999ms", "-1s", "1d", "s", "1 s", "9" * 30 + "h")),
    ],
)
def test_a_ttl_is_seconds_or_a_duration(text, seconds):
    assert ttl_s(text.encode()) == seconds


@pytest.mark.parametrize("seed", range(4))
def test_each_message_goes_at_its_own_time_through_restarts(seed):
    random, deadlines = Random(seed), {}
    limits = Limits(bucket_ids=8, slice_size=4)
    rig = StreamRig(1, limits, driver_limits=OFTEN, allow_msg_ttl=True, max_msgs_per_subject=1)
    for _ in range(30):
        ttls = {f"s.{random.randrange(60)}": random.choice([1, 2, 5, 20]) for _ in range(8)}
        acks = rig.publish_all(*(message(name, headers={TTL: ttl}) for name, ttl in ttls.items()))
        for (name, ttl), ack in zip(ttls.items(), acks, strict=True):
            deadlines[name] = ack["seq"], rig.world.now_s + ttl
        if random.random() < 0.2:
            rig.restart_all()
        rig.world.advance(0.37)
        live, now_s = rig.live(), rig.world.now_s
        assert {seq for seq, at_s in deadlines.values() if at_s > now_s} <= set(live)
        assert set(live) <= {seq for seq, at_s in deadlines.values() if at_s > now_s - 0.06}
    rig.world.advance(21)
    assert (rig.live(), len(rig.machine.state.ttls)) == ([], 0)


def test_deadlines_of_replaced_messages_do_not_pile_up():
    rig = StreamRig(1, Limits(bucket_ids=16), allow_msg_ttl=True, max_msgs_per_subject=1)
    for number in range(1000):
        rig.publish("s.hot" if number % 16 else f"s.{number}", headers={TTL: "24h"})
    assert len(rig.machine.state.ttls) <= 4 * len(rig.live())


def test_never_outlives_max_age_under_any_leader():
    rig = StreamRig(allow_msg_ttl=True, max_age=2 * SECOND, driver_limits=OFTEN)
    rig.publish_all(
        message(headers={TTL: "never"}), message(payload=bytes(5000), headers={TTL: 60})
    )
    rig.restart_all()
    rig.world.advance(3)
    rig.publish()
    assert rig.live() == [1, 3]
    rig.fail_over()
    rig.world.advance(3)
    assert rig.live() == [1]
    assert rig.world.replica("S", rig.world.leader("S")).driver.context.tick_s > rig.world.now_s + 1


@pytest.mark.parametrize("config", [{"max_age": SECOND * 5}, {}])
def test_a_subjects_last_message_leaves_a_marker_and_the_marker_leaves_nothing(config):
    rig = StreamRig(subject_delete_marker_ttl=2 * SECOND, **config)
    headers = {} if config else {TTL: 5}
    rig.publish_all(*(message(subject, headers=headers) for subject in ("s.a", "s.a", "s.b")))
    rig.publish("s.c", headers=headers | {"KV-Operation": "PURGE"})
    rig.world.advance(4)
    rig.publish("s.b", headers={TTL: "never"})
    rig.world.advance(1.1)
    assert rig.live() == [5, 6]
    marker = b"NATS/1.0\r\nNats-Marker-Reason: MaxAge\r\nNats-TTL: 2s\r\nNats-Rollup: sub\r\n\r\n"
    assert header_of(rig, "s.a") == marker
    rig.world.advance(2)
    assert rig.live() == [5]


def test_a_write_in_flight_is_not_replaced_by_a_marker():
    rig = StreamRig(subject_delete_marker_ttl=SECOND)
    rig.publish(headers={TTL: 1})
    rig.world.advance(0.9)
    rig.world.stalled_disks = {"b", "c"}
    rig.send(message(payload=b"new"))
    rig.world.advance(0.2)
    rig.world.stalled_disks = set()
    assert rig.live() == [2]


def test_an_expectation_sees_the_message_that_an_expiry_in_flight_uncovers():
    rig = StreamRig(allow_msg_ttl=True)
    rig.publish_all(message(), message(headers={TTL: 1}))
    rig.world.stalled_disks = {"b", "c"}
    rig.world.advance(1.1)
    rig.send(message(headers={LAST_SUBJECT_SEQ: 2}), message(headers={LAST_SUBJECT_SEQ: 1}))
    rig.world.run()
    rig.world.stalled_disks = set()
    assert [code(answer) for answer in rig.answers()] == [10071, None]
