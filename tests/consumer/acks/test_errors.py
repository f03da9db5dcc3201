"""The error that a nak gives, and a nak that asks not to be counted."""

import json

import pytest

from jetray.consumer import limits
from jetray.protocol.api.group_api import ERROR_BYTES
from tests.consumer.groups.test_groups import CONTINUE, DEAD, KEY, Group
from tests.consumer.rig import SECOND, Rig

GROUP = {KEY: "subject"}


def nak(rig, got, **options):
    """Returns the status that answers it, if any."""
    rig.send_ack(got, body=f"-NAK {json.dumps(options)}", reply="status")
    return [each.status for each in rig.received() if each.to == "status"]


def rig_with(**config):
    rig = Rig()
    rig.create(**config)
    rig.fill(1)
    return rig


@pytest.mark.parametrize(
    ("metadata", "last"),
    [
        ({}, "Dropped"),
        (DEAD, "Dead Letter"),
        (GROUP, "Parked"),
        (GROUP | CONTINUE, "Dropped"),
        (GROUP | DEAD, "Dead Letter"),
    ],
)
def test_a_nak_with_an_error_is_told_what_becomes_of_its_message(metadata, last):
    rig = rig_with(metadata=metadata, max_deliver=2)
    assert nak(rig, *rig.pull(), jetray_error="first") == ["200 Retry"]
    assert nak(rig, *rig.pull(), jetray_error="second") == [f"200 {last}"]


@pytest.mark.parametrize("metadata", [DEAD, GROUP | DEAD])
def test_the_last_error_reaches_the_dead_letter_as_one_header_through_a_failover(metadata):
    rig = rig_with(metadata=metadata, max_deliver=2)
    nak(rig, *rig.pull(), jetray_error="first")
    nak(rig, *rig.pull(), jetray_error="KeyError: 'x'\r\nNats-Rollup: all")
    rig.published()
    rig.consumer_fails_over()
    letter = rig.published()[-1]
    assert letter.headers["Jetray-Error"] == "KeyError: 'x'  Nats-Rollup: all"
    assert letter.headers["Jetray-Reason"] == "max_deliver"
    rig.ack(letter, body='{"stream":"DEAD","seq":1}')
    rig.info()
    assert rig.world.machine(rig.groups["C"]).state.errors == {}


def test_a_long_error_is_cut_between_characters():
    rig = Group("a", max_deliver=1)
    nak(rig, *rig.fetch(), jetray_error="x" + "é" * ERROR_BYTES)
    assert rig.keys()["s.a"]["error"] == "x" + "é" * (ERROR_BYTES // 2 - 1)


@pytest.mark.interpreted
def test_past_the_bound_only_the_errors_of_last_deliveries_are_kept(monkeypatch):
    monkeypatch.setattr(limits, "RETRIED_ERRORS", 0)
    rig = Group("a", max_deliver=2)
    for shown in (None, "failed"):
        nak(rig, *rig.fetch(), jetray_error="failed")
        assert rig.keys()["s.a"].get("error") == shown


def test_a_plain_consumer_spares_a_delivery_once_however_often_it_is_asked():
    rig = rig_with(max_deliver=1)
    for _ in range(3):
        (got,) = rig.pull()
        assert got.deliveries == 1
        for _ in range(2):
            nak(rig, got, jetray_spare=True, delay=SECOND)
        assert [each.status for each in rig.pull(no_wait=True)] == ["404 No Messages"]
        rig.world.advance(1.1)
    nak(rig, *rig.pull())
    assert rig.counts()[:2] == (0, 0)
