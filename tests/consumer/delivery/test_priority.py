import pytest

from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import code


def rig_with(policy, **config):
    rig = Rig()
    rig.create(priority_policy=policy, priority_groups=["jobs"], **config)
    return rig


def routed(rig):
    return [(got.to, got.status or got.seq) for got in rig.received()]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "Priority Group missing"),
        ({"group": "other"}, "Invalid Priority Group"),
        ({"group": "jobs", "id": "x"}, "Not a Pinned Client Priority consumer"),
        ({"group": "jobs", "priority": 10}, "Priority must be between 0 and 9"),
    ],
)
def test_pull_must_fit_the_policy(fields, reason):
    assert summary(rig_with("prioritized").pull(**fields)) == [f"400 Bad Request - {reason}"]


def test_lower_priority_number_is_served_first():
    rig = rig_with("prioritized")
    rig.request(to="far", batch=5, group="jobs", priority=3)
    rig.request(to="near", batch=2, group="jobs", priority=1)
    rig.fill(3)
    assert routed(rig) == [("near", 1), ("near", 2), ("far", 3)]


def test_overflow_pull_gets_only_what_is_above_its_backlog():
    rig = rig_with("overflow")
    rig.request(to="spare", batch=9, group="jobs", min_pending=4)
    rig.fill(3)
    assert routed(rig) == []
    rig.fill(2)
    assert routed(rig) == [("spare", 1), ("spare", 2)]
    assert summary(rig.pull(9, group="jobs")) == [3, 4, 5]


def test_overflow_pull_starts_when_enough_are_unacknowledged():
    rig = rig_with("overflow")
    rig.fill(4)
    rig.request(to="spare", group="jobs", min_ack_pending=2)
    rig.request(to="main", batch=2, group="jobs")
    assert routed(rig) == [("main", 1), ("main", 2), ("spare", 3)]


def test_pinned_client_gets_everything_until_it_stops_pulling():
    rig = rig_with("pinned_client", priority_timeout=2 * SECOND)
    rig.request(to="first", group="jobs")
    rig.request(to="standby", group="jobs")
    rig.fill(4)
    (got,) = rig.received()
    pin = got.headers["Nats-Pin-Id"]
    assert rig.info()["priority_groups"][0]["pinned_client_id"] == pin
    assert summary(rig.pull(group="jobs", id="stale")) == ["423 Nats-Pin-Id mismatch"]
    rig.world.advance(1.5)
    assert summary(rig.pull(to="first", group="jobs", id=pin)) == [2]
    assert rig.received(1.9) == []
    (got,) = rig.received(0.2)
    assert (got.to, got.seq) == ("standby", 3)
    assert got.headers["Nats-Pin-Id"] != pin
    assert [event["reason"] for event in rig.advisories("consumer_group_unpinned")] == ["timeout"]
    assert len(rig.advisories("consumer_group_pinned")) == 2


def test_unpin_ends_the_pinned_clients_waiting_pull():
    rig = rig_with("pinned_client")
    rig.request(to="first", batch=5, group="jobs")
    rig.request(to="standby", batch=5, group="jobs")
    rig.fill(1)
    assert routed(rig) == [("first", 1)]
    assert code(rig.call(rig.groups["C"], "UNPIN", ["C"], {"group": "other"})) == 10160
    assert code(rig.call(rig.groups["C"], "UNPIN", ["C"], {"group": "jobs"})) is None
    rig.fill(1)
    assert routed(rig) == [("first", "423 Nats-Wrong-Pin-Id"), ("standby", 2)]
