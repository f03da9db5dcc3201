"""Whatever clients send, a stream answers, and its replicas go on."""

import json

from hypothesis import given
from hypothesis import strategies as st

from jetray.protocol import publish_headers
from jetray.wire.gateway import ApiRequest, ApiResponse
from tests.stream.rig import StreamRig, message

NAMES = [
    value
    for name, value in vars(publish_headers).items()
    if name.isupper() and type(value) is bytes
]
values = st.sampled_from(
    [b"", b"0", b"1", b"2", b"-1", b"eob", b"all", b"sub", b"s.*", b">", b"..", b"%d", b"9" * 30]
) | st.binary(max_size=4)
lines = st.tuples(st.sampled_from(NAMES), values).map(lambda field: b"%b: %b\r\n" % field)
headers = st.tuples(
    st.sampled_from([b"NATS/1.0\r\n", b"NATS/1.0\r\n", b"NATS/1.0 503\r\n", b"\n", b""]),
    st.lists(lines, max_size=5).map(b"".join),
    st.sampled_from([b"\r\n", b""]),
).map(b"".join)
replies = st.just("r") | st.from_regex(
    r"(i\.)?[f%]?\.(2|0|x)\.(ok|fail)\.([0-3]|9{19})\.[0-5]\.\$FI", fullmatch=True
)
messages = st.builds(message, st.sampled_from(["s.a", "s.*", "s.b.c"]), values, headers, replies)
numbers = st.sampled_from([0, 1, 2, -1, 2**63 - 1, 2**64, 10**30])
texts = st.sampled_from(["", "s.a", "s.*", ">", ".", "s.>.a", "*.", " ", "é"])
times = st.sampled_from(["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59Z", "", "now"])
FIELDS = {
    "STREAM.INFO": {"offset": numbers, "subjects_filter": texts},
    "STREAM.PURGE": {"seq": numbers, "keep": numbers, "filter": texts},
    "STREAM.MSG.DELETE": {"seq": numbers},
    "STREAM.MSG.GET": {"seq": numbers, "next_by_subj": texts, "last_by_subj": texts},
    "DIRECT.GET": {
        **dict.fromkeys(("seq", "batch", "max_bytes", "up_to_seq"), numbers),
        **dict.fromkeys(("start_time", "up_to_time"), times),
        "next_by_subj": texts,
        "multi_last": st.lists(texts, max_size=2),
    },
    "STREAM.UNHEARD": {},
}
requests = st.one_of(
    st.tuples(st.just(action), st.fixed_dictionaries({}, optional=fields))
    for action, fields in FIELDS.items()
)


@given(st.booleans(), st.lists(st.lists(messages, max_size=8), max_size=4))
def test_any_headers_and_reply_subjects_are_survived(counter, frames):
    features = dict.fromkeys(("allow_atomic", "allow_batched", "allow_rollup_hdrs"), True)
    rig = StreamRig(1, allow_msg_counter=counter, **features)
    for frame in frames:
        rig.publish_all(*frame)
    before = rig.state()
    rig.restart_all()
    assert rig.state() == before


@given(st.lists(requests, min_size=10, max_size=20))
def test_every_request_is_answered(asked):
    rig = StreamRig(1, allow_direct=True)
    for number, (action, fields) in enumerate(asked):
        rig.publish_all(message("s.a"), message("s.b"))
        rig.gateway.send(
            "S", ApiRequest(number, action, "$G", ["S", "r"], json.dumps(fields).encode())
        )
        rig.world.until(lambda: any(isinstance(m, ApiResponse) for _, m in rig.gateway.received))
        assert [response.id for response in rig.gateway.pop_received(ApiResponse)] == [number]
        rig.gateway.pop_received()
