"""A consumer's waits last as long under a new leader whose clock is wrong, or was corrected."""

import pytest

from jetray.protocol.api.api_json import format_time, parse_time
from tests.consumer.rig import SECOND, Rig, summary

WRONG = 48 * 3600
LASTING_S = 65


def hand_over(rig):
    """Give the consumer another leader."""
    rig.consumer_fails_over()
    rig.world.advance(0.5)


def rig_with_a_wrong_successor(error_s, **config):
    """Once its leader has died, the consumer is led by a node whose clock has long been wrong."""
    rig = Rig()
    rig.fill(1)
    rig.create(**config)
    leader = rig.world.leader(rig.groups["C"])
    wrong, other = (node for node in "abc" if node != leader)
    rig.world.set_clock(error_s, wrong)
    rig.world.replica(rig.groups["C"], other).driver.context.set_electable(False)
    return rig, wrong


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
@pytest.mark.parametrize("wait", ["ack_wait", "backoff", "nak"])
def test_a_redelivery_comes_on_time_under_a_leader_with_a_wrong_clock(wait, error_s):
    config = {"backoff": [30 * SECOND], "max_deliver": 5} if wait == "backoff" else {}
    rig, wrong = rig_with_a_wrong_successor(error_s, **config)
    rig.world.advance(LASTING_S)
    (got,) = rig.pull()
    began_s = rig.world.now_s
    if wait == "nak":
        rig.ack(got, body=f'-NAK {{"delay":{30 * SECOND}}}')
    rig.world.advance(10)
    hand_over(rig)
    assert rig.world.leader(rig.groups["C"]) == wrong
    rig.request(batch=1)
    assert rig.received(began_s + 29.9 - rig.world.now_s) == []
    assert summary(rig.received(0.2)) == [1]


def test_a_pause_and_an_inactive_threshold_outlast_a_leader_with_a_wrong_clock():
    until = format_time(Rig().world.now.wall_ns + 100 * SECOND)
    rig, wrong = rig_with_a_wrong_successor(
        WRONG, pause_until=until, inactive_threshold=60 * SECOND
    )
    rig.world.advance(LASTING_S)
    hand_over(rig)
    assert rig.world.leader(rig.groups["C"]) == wrong
    assert rig.pull() == []
    assert summary(rig.received(40)) == [1]


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
def test_a_lease_keeps_its_length_across_leaders_after_all_clocks_were_corrected(error_s):
    rig = Rig()
    rig.fill(1)
    rig.create()
    rig.world.set_clock(error_s)
    rig.world.advance(LASTING_S)
    rig.pull()
    began_s, began_ns = rig.world.now_s, rig.world.now_on("a").wall_ns
    rig.world.advance(10)
    hand_over(rig)
    assert abs(parse_time(rig.info()["delivered"]["last_active"]) - began_ns) < SECOND
    rig.request(batch=1)
    assert rig.received(began_s + 29.9 - rig.world.now_s) == []
    assert summary(rig.received(0.2)) == [1]
