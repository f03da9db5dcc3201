import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.protocol.api_json import JSON_DEPTH, decode_request, format_time, parse_time
from jetray.protocol.errors import ApiError
from jetray.protocol.stream_api import PurgeRequest


@pytest.mark.parametrize("body", [b"", b" \r\n", b"{}", b'{"seq": null, "gone": null}'])
def test_nothing_and_null_are_absence(body):
    assert decode_request(body, PurgeRequest) == PurgeRequest()


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b'{"seq": -1}', b'{"seq": "1"}', b'{"filter": "\xff"}', b'{"a":' * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_malformed_request_is_invalid_json(body):
    with pytest.raises(ApiError, match=r"^invalid JSON: "):
        decode_request(body, PurgeRequest)


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_nesting_has_a_fixed_limit(opening, closing):
    def nested(depth):
        return b'{"a":' + opening * (depth - 1) + b"1" + closing * (depth - 1) + b"}"

    assert decode_request(nested(JSON_DEPTH), dict)
    with pytest.raises(ApiError, match="nested too deeply"):
        decode_request(nested(JSON_DEPTH + 1), dict)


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
