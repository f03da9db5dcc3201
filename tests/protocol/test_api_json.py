import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.protocol.api.api_json import decode_request, format_time, is_empty_request, parse_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.go_json import MAX_DEPTH
from jetray.protocol.api.group_api import KeysRequest
from jetray.protocol.api.stream_api import Placement, PurgeRequest, StreamConfig
from jetray.protocol.api.stream_sources import StreamSource


@pytest.mark.parametrize("body", [b"", b" \r\n", b"{}", b"null", b'{"seq": null, "gone": null}'])
def test_nothing_and_null_are_absence(body):
    assert decode_request(body, PurgeRequest) == PurgeRequest()


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b'{"seq": -1}',
        b'{"seq": "1"}',
        b'{"seq": NaN}',
        b"everything",
        b'{"a":' * 100_000,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_request_is_invalid_json(body):
    with pytest.raises(ApiError, match=r"^invalid JSON: "):
        decode_request(body, PurgeRequest)


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (b'{"NAME": "S", "Max_Msgs": 3}', {"name": "S", "max_msgs": 3}),
        ('{"\u017fealed": true}'.encode(), {"sealed": True}),
        (b'{"name": "A", "Name": "B", "name": null}', {"name": "B"}),
        (b'{"subjects": ["a"], "subjects": null}', {}),
        (b'{"max_msgs": 3, "max_msgs": 0}', {}),
        (
            b'{"placement": {"cluster": "c"}, "Placement": {"Tags": ["t"]}}',
            {"placement": Placement("c", ("t",))},
        ),
        (b'{"sources": [{"Name": "O"}, null]}', {"sources": (StreamSource("O"), StreamSource())}),
        (b'{"Metadata": {"Key": "a", "key": null}}', {"metadata": {"Key": "a", "key": ""}}),
        (b'{"discard": "New"}', {"discard": "new"}),
        (b'{"description": "K\xf6ln \\ud800"}', {"description": "K\ufffdln \ufffd"}),
    ],
)
def test_a_request_is_read_as_go_reads_it(body, fields):
    assert decode_request(body, StreamConfig) == StreamConfig(**fields)


def test_zero_asks_for_the_default():
    assert decode_request(b'{"limit": 0}', KeysRequest).limit == 100


@pytest.mark.parametrize(
    ("body", "empty"),
    [(b" ", True), (b"{ }\n", True), (b"null", True), (b"}{", False), (b'{"a": 1}', False)],
)
def test_an_empty_request_has_several_spellings(body, empty):
    assert is_empty_request(body) == empty


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_nesting_has_a_fixed_limit(opening, closing):
    def nested(depth):
        return b'{"a":' + opening * (depth - 1) + b"1" + closing * (depth - 1) + b"}"

    assert decode_request(nested(MAX_DEPTH), dict)
    with pytest.raises(ApiError, match="nested too deeply"):
        decode_request(nested(MAX_DEPTH + 1), dict)


@given(st.integers(0, 2**63 - 1))
def test_a_time_keeps_its_nanoseconds(wall_ns):
    assert parse_time(format_time(wall_ns)) == wall_ns


def test_times_are_written_and_read_as_rfc_3339():
    assert format_time(10 * 10**9) == "1970-01-01T00:00:10Z"
    assert format_time(1_500_000) == "1970-01-01T00:00:00.0015Z"
    assert parse_time("1970-01-01T01:00:00.5+01:00") == 500_000_000


@pytest.mark.parametrize("text", ["", "2026-01-02", "2026-01-02T15:04:05", "2026-13-02T15:04:05Z"])
def test_a_bad_time_is_refused_with_an_example(text):
    with pytest.raises(ApiError, match="2026-01-02T15:04:05Z"):
        parse_time(text)
