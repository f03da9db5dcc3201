from base64 import b64decode

import pytest

from jetray.stream.limits import Limits
from tests.stream.rig import StreamRig, code, message
from tests.support.schemas import check

SLICED = Limits(slice_size=8)


def spread(count):
    return [message(f"s.{number:03}.{'ab'[number % 2]}", b"%d" % number) for number in range(count)]


def test_a_request_sees_the_writes_before_it_and_none_after():
    rig = StreamRig()
    for action in ("INFO", "PURGE", "INFO"):
        rig.send(message())
        rig.send_request(action)
    rig.send(message())
    first, purge, second = rig.responses()
    assert (first["state"]["messages"], purge["purged"], second["state"]["messages"]) == (1, 2, 1)


def test_responses_fit_their_schemas():
    rig = StreamRig()
    rig.publish_all(*spread(4))
    for action, fields in (
        ("MSG.DELETE", {"seq": 2}),
        ("MSG.GET", {"seq": 1}),
        ("MSG.GET", {"seq": 2}),
        ("INFO", {"subjects_filter": ">", "deleted_details": True}),
        ("PURGE", {}),
        ("LEADER.STEPDOWN", {}),
    ):
        check(rig.api(action, **fields))


def test_subject_details_come_in_pages(monkeypatch):
    monkeypatch.setattr("jetray.stream.api.info.SUBJECT_DETAILS", 30)
    rig = StreamRig(limits=SLICED)
    rig.publish_all(*spread(100))
    pages = [rig.api("INFO", subjects_filter="s.*.a", offset=offset) for offset in (0, 30, 60)]
    assert [page["total"] for page in pages] == [50] * 3
    listed = [subject for page in pages for subject in page["state"].get("subjects", {})]
    assert listed == [f"s.{number:03}.a" for number in range(0, 100, 2)]


def test_long_reads_past_their_limit_are_refused():
    rig = StreamRig(limits=Limits(slice_size=8, max_background_reads=2))
    rig.publish_all(*spread(100))
    for _ in range(3):
        rig.send_request("INFO", subjects_filter=">")
    assert [code(response) for response in rig.responses()] == [10167, None, None]


@pytest.mark.parametrize(
    ("fields", "number"),
    [
        ({"last_by_subj": "s.*.a"}, 198),
        ({"last_by_subj": "s.*.rare"}, 200),
        ({"last_by_subj": "s.007.*"}, 7),
        ({"next_by_subj": "s.*.b", "seq": 101}, 101),
        ({"next_by_subj": "s.*.rare"}, 200),
        ({"next_by_subj": "s.*.none"}, None),
        ({"next_by_subj": "s.007.*", "seq": 9}, None),
    ],
)
def test_a_get_by_filter_finds_its_message_among_many_subjects(fields, number):
    rig = StreamRig(limits=SLICED)
    rig.publish_all(*spread(200), message("s.100.rare", b"200"), *[message("s.0")] * 100)
    response = rig.api("MSG.GET", **fields)
    if number is None:
        assert code(response) == 10037
    else:
        assert int(b64decode(response["message"]["data"])) == number


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, []),
        ({"keep": 50}, range(151, 201)),
        ({"seq": 120}, range(120, 201)),
        ({"filter": "s.*.a"}, range(2, 201, 2)),
    ],
)
def test_a_purge_of_many_subjects_is_answered_when_all_are_gone(fields, kept):
    rig = StreamRig(limits=SLICED)
    rig.publish_all(*spread(200))
    assert rig.api("PURGE", **fields)["purged"] == 200 - len(kept)
    assert rig.state().get("num_subjects", 0) == len(kept)
    assert rig.live() == list(kept)
    assert not any(machine.contents.index.needs_step for machine in rig.machines())


def test_sequences_may_be_very_large():
    rig = StreamRig(first_seq=2**62, max_msgs_per_subject=300)
    assert rig.publish_all(*[message()] * 400)[-1]["seq"] == 2**62 + 399
    assert rig.api("MSG.GET", last_by_subj="s.*")["message"]["seq"] == 2**62 + 399
    assert rig.state()["first_seq"] == 2**62 + 100
    for action, error in (("MSG.GET", 10037), ("MSG.DELETE", 10057), ("PURGE", 10003)):
        assert code(rig.api(action, seq=2**64 - 1)) == error
    assert rig.api("PURGE", keep=2**64 - 1)["purged"] == 0


@pytest.mark.parametrize("preferred", ["node-a", "nobody"])
def test_a_step_down_to_no_other_peer_is_refused(preferred):
    rig = StreamRig()
    assert code(rig.api("LEADER.STEPDOWN", placement={"preferred": preferred})) == 10005
    rig.world.advance(1)
    assert rig.world.leader("S") == "a"


def test_a_rollup_on_a_wildcard_over_very_many_subjects_is_refused(monkeypatch):
    monkeypatch.setattr("jetray.stream.write.header_rules.WILDCARD_ROLLUP_SUBJECTS", 100)
    rig = StreamRig(allow_rollup_hdrs=True)
    rig.publish_all(*spread(200))
    assert code(rig.publish("s.*.a", headers={"Nats-Rollup": "sub"})) == 10111
    assert len(rig.live()) == 200
