"""Gets while the stream moves on: each answer holds for one moment, and no part comes twice."""

import pytest

from jetray.replica.limits import Limits as DriverLimits
from jetray.store.limits import Limits as StoreLimits
from jetray.stream.limits import Limits
from jetray.wire.gateway import ApiResponse, Replies
from tests.stream.rig import StreamRig, batch, message

END = 204


def bucket(keys=400, **config):
    """One value for each key, and so many keys that a search for `s.*.hit.>` takes many turns."""
    files = DriverLimits(store=StoreLimits(segment_bytes=64, zero_ahead_bytes=0))
    config |= {"allow_direct": True, "allow_atomic": True, "max_msgs_per_subject": 1}
    rig = StreamRig(limits=Limits(slice_size=8), driver_limits=files, **config)
    for start in range(0, keys, 2):
        rig.publish_all(*(message(f"s.{n:03}.miss", b"%d" % n) for n in range(start, start + 2)))
    return rig


@pytest.fixture(autouse=True)
def _slow_scans(monkeypatch):
    monkeypatch.setattr("jetray.stream.state.subjects.table.SUBJECT_CHUNK", 2)


def overwrite_once_begun(rig, *messages):
    once_begun(rig, lambda: rig.send(*messages))


def once_begun(rig, action):
    """Acts when a read is under way, and has taken a turn or two."""
    background = rig.machine._stream.reads
    tick, turns = background.tick, iter(range(1000))

    def tick_and_act():
        tick()
        if next(turns) == 1:
            rig.world._events.append(action)

    background.tick = tick_and_act


@pytest.mark.interpreted
def test_a_key_that_is_overwritten_during_a_search_for_it_is_found():
    rig = bucket(0)
    rig.publish("s.399.hit", b"old")
    rig.publish_all(*(message(f"s.{number:03}.miss") for number in range(400)))
    overwrite_once_begun(rig, message("s.399.hit", b"new"))
    rig.send_direct_get(last_by_subj="s.*.hit")
    assert rig.direct_answers() == [b"new"]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("request_", "answers"),
    [
        ({"next_by_subj": "s.*.hit"}, [b"first"]),
        ({"next_by_subj": "s.*.hit", "batch": 5}, [b"first", b"second", END]),
        ({"multi_last": ["s.*.hit"]}, [b"first", b"second", END]),
    ],
)
def test_a_batch_that_commits_during_a_search_is_seen_whole(request_, answers):
    rig = bucket()
    both = batch(message("s.000.hit", b"first"), message("s.399.hit", b"second"))
    overwrite_once_begun(rig, *both)
    rig.send_direct_get(**request_)
    assert rig.direct_answers() == answers


@pytest.mark.interpreted
def test_keys_that_are_overwritten_while_their_values_are_sent_are_not_left_out(monkeypatch):
    monkeypatch.setattr("jetray.stream.api.gets._TURN_MESSAGES", 1)
    rig = bucket(40)
    overwrite_once_begun(rig, message("s.039.miss", b"new"))
    rig.send_direct_get(multi_last=[f"s.{number:03}.miss" for number in range(40)])
    assert rig.direct_answers() == [*(b"%d" % number for number in range(40)), END]
    assert not rig.world.replica("S", "a").store.messages._files.pins


@pytest.mark.interpreted
def test_a_batch_get_cut_short_by_its_leaders_end_gets_503_and_is_not_begun_again(monkeypatch):
    monkeypatch.setattr("jetray.stream.api.gets._TURN_MESSAGES", 1)
    rig = bucket(200)
    pins = rig.machine.contents.messages._files.pins
    once_begun(rig, lambda: rig.world.delete("S", ["a"]))
    rig.send_direct_get(seq=1, batch=200)
    *sent, last = rig.direct_answers()
    assert (sent, last) == ([b"%d" % number for number in range(len(sent))], 503)
    assert None not in [response.body for response in rig.gateway.pop_received(ApiResponse)]
    assert not pins


def test_a_leader_that_does_not_know_it_was_replaced_serves_no_old_value():
    rig = StreamRig(allow_direct=True)
    rig.publish("s.key", b"old")
    rig.world.isolated.add("a")
    rig.send_direct_get(last_by_subj="s.key")
    rig.world.advance(5)
    rig.wait_for_leader()
    assert not [each for each in rig.gateway.pop_received(Replies) if each.subjects == [b"inbox"]]
    assert [response.body for response in rig.gateway.pop_received(ApiResponse)] == [None]
