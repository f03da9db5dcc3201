"""The leases of members whose pulls say `jetray_supervised`."""

import pytest

from tests.consumer.groups.test_groups import HOLD, Group
from tests.consumer.rig import SECOND, summary
from tests.stream.rig import message


class Supervised(Group):
    def fetch(self, batch=9, member="m", **fields):
        return super().fetch(batch, member, jetray_supervised=True, **fields)

    def renew(self, got, body="{}"):
        self.send_ack(got, body=f"+WPI {body}", reply="renewed")
        (status,) = summary(self.received())
        return status

    def lose(self, how):
        """Member `m` is gone."""
        if how == "evicted":
            self.control("EVICT", member="m")
            return
        if how == "with the leader":
            self.consumer_fails_over()
        self.world.advance(31)


def suspects(received):
    return {got.seq: "Jetray-Suspect" in got.headers for got in received}


@pytest.mark.parametrize("how", ["evicted", "timed out", "with the leader"])
def test_a_crash_counts_only_against_the_message_that_is_blamed(how):
    rig = Supervised("abc", more=HOLD, max_deliver=1)
    rig.fetch()
    rig.lose(how)
    again = rig.fetch()
    assert suspects(again) == {1: True, 2: True, 3: True}
    rig.add("d")
    rig.fetch()
    assert rig.renew(again[1], '{"blame":true}') == "200 Lease Renewed"
    rig.lose(how)
    assert suspects(rig.fetch()) == {1: True, 3: True, 4: False}
    assert rig.keys()["s.b"]["state"] == "parked"


@pytest.mark.parametrize("how", ["evicted", "timed out"])
def test_a_suspect_that_kills_members_before_they_blame_it_is_blamed_once_it_is_alone(how):
    rig = Supervised("ab", more=HOLD, max_deliver=1)
    for _ in range(5):
        assert len(rig.fetch(2)) == 2
        rig.lose(how)
    (alone,) = rig.fetch(1)
    rig.lose(how)
    assert rig.keys()[f"s.{'ab'[alone.seq - 1]}"]["state"] == "parked"
    assert suspects(rig.fetch()) == {3 - alone.seq: True}


def test_a_message_is_spared_three_lost_members_that_held_only_it():
    rig = Supervised("a", more=HOLD, max_deliver=1)
    for _ in range(4):
        assert rig.fetch(1)
        rig.lose("evicted")
    assert rig.keys()["s.a"]["state"] == "parked"


def test_a_blamed_message_waits_out_its_delay_and_an_answer_clears_it():
    rig = Supervised("a")
    rig.fetch()
    rig.lose("evicted")
    rig.renew(*rig.fetch(), f'{{"blame":true,"delay":{5 * SECOND}}}')
    rig.lose("evicted")
    assert not rig.fetch()
    rig.world.advance(6)
    third = rig.fetch()
    rig.ack(*third, body="-NAK")
    assert (suspects(third), suspects(rig.fetch())) == ({1: True}, {1: False})


def test_a_suspect_is_not_leased_in_a_run_and_publishers_cannot_mark_one():
    rig = Supervised("aa")
    rig.publish_all(message("s.a", headers=b"NATS/1.0\r\nJetray-Suspect: true\r\n\r\n"))
    assert suspects(rig.fetch(jetray_run=3)) == {1: False, 2: False, 3: False}
    rig.lose("evicted")
    alone = rig.fetch(jetray_run=3)
    assert suspects(alone) == {1: True}
    rig.ack(*alone)
    assert suspects(rig.fetch(jetray_run=3)) == {2: False, 3: False}


def test_a_supervised_lease_lasts_ten_seconds_whatever_ack_wait_is():
    rig = Supervised("a", ack_wait=SECOND)
    (first,) = rig.fetch()
    for _ in range(2):
        rig.world.advance(9)
        assert rig.renew(first) == "200 Lease Renewed"
    rig.world.advance(11)
    assert rig.renew(first) == "409 Lease Ended"
    (second,) = Group.fetch(rig)
    assert rig.renew(first) == "409 Lease Ended"
    rig.world.advance(2)
    assert rig.renew(second) == "409 Lease Ended"
    assert rig.renew(second, '{"delay":-1}').startswith("400 Bad Request")


def test_a_nak_can_ask_not_to_count():
    rig = Supervised("a", more=HOLD, max_deliver=1)
    rig.ack(*rig.fetch(), body='-NAK {"jetray_spare":true}')
    rig.ack(*rig.fetch(), body="-NAK")
    assert (rig.keys()["s.a"]["state"], rig.keys()["s.a"]["deliveries"]) == ("parked", 2)
