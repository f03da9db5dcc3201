"""Envelopes come out of a frame as they went in, and a malformed body is refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import DecodeError, msgpack

from jetray.link import frames
from jetray.link.limits import CACHED_ROUTES
from jetray.wire.envelope import Address, Channel, Envelope

addresses = st.builds(Address, st.sampled_from(["1", "2"]), st.sampled_from(["a", "a/b", "é"]))
payloads = st.sampled_from([0, 1, 300, 4096, 70_000]).map(bytes)
ROUTE = msgpack.encode((Address("1", "a"), Address("2", "b"), Channel.RAFT))


def round_trip(envelopes):
    data = b"before" + frames.encode_frame(envelopes)
    assert frames.length_at(data, 6) == len(data) - 10
    return frames.decode_body(data + b"after", 10, len(data))


@given(st.lists(st.builds(Envelope, addresses, addresses, st.sampled_from(Channel), payloads)))
def test_a_frame_holds_its_envelopes(envelopes):
    decoded = round_trip(envelopes)
    assert decoded == envelopes
    assert all(type(each.channel) is Channel for each in decoded)


def test_more_routes_than_are_cached_all_arrive_and_the_caches_stay_bounded():
    mailboxes = [Address("1", f"a/{number}") for number in range(CACHED_ROUTES + 10)]
    envelopes = [Envelope(each, mailboxes[0], Channel.CLIENT, b"") for each in mailboxes]
    assert round_trip(envelopes) == envelopes
    assert max(len(frames._encoded_routes), len(frames._decoded_routes)) <= CACHED_ROUTES


@pytest.mark.parametrize(
    "parts", [[ROUTE], [ROUTE, "text"], [b"", b""], [ROUTE[:-1] + b"\x63", b""], {"a": 1}]
)
def test_a_malformed_body_is_refused(parts):
    body = msgpack.encode(parts)
    with pytest.raises(DecodeError):
        frames.decode_body(body, 0, len(body))
