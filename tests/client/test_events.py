"""Users' text never becomes protocol, and bad arguments are refused before anything is sent."""

import sys
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.aio.client import Client

from jetray.client import Event, Stream, token
from jetray.client.events import checked_size
from tests.support import tools

UNCONNECTED = Stream(Client(), "S")


@given(st.text(min_size=1, max_size=50))
def test_any_text_becomes_one_literal_token(text):
    assert "." not in token(text) and unquote(token(text)) == text
    assert checked_size(Event(token(text)), 2**20)


@pytest.mark.parametrize(
    "event",
    [
        *map(Event, ["", "s.*", "s.>", "s..a", "s.", "s.a b", "s.a\n", "s.\0", "s." + "a" * 4000]),
        Event("s.a 1\r\nx\r\nPUB s.b"),
        Event("$JS.API.STREAM.DELETE.S"),
        Event("s.a", b"", {"A": "b\r\nNats-Rollup: all"}),
        Event("s.a", b"", {"A": " b"}),
        Event("s.a", b"", {"A: b\r\nC": "d"}),
        Event("s.a", b"", {"Nats-Rollup": "all"}),
        Event("s.a", b"", {"nats-batch-commit": "1"}),
        Event("s.a", b"", {"Nats-Msg-Id": "1"}),
        Event("s.a", bytes(2**20 - 10)),
        Event("s.a", bytes(2**19), {"A": "b" * 2**19}),
    ],
    ids=lambda event: ascii(event.headers and next(iter(event.headers))) + ascii(event.subject[:9]),
)
async def test_an_event_that_would_not_be_stored_as_it_is_is_refused(event):
    with pytest.raises(ValueError):
        await UNCONNECTED.append([Event("s.fine"), event])


@pytest.mark.parametrize(
    ("events", "options", "text"),
    [
        ([], {}, "at least one event"),
        ([("s.a", b"")], {}, "must be an Event"),
        ([Event("s.a", "text")], {}, "must be bytes"),
        ([Event("s.a", b"", {"A": 1})], {}, "must be str"),
        ([Event("s.a")], {"aggregate": "s.*"}, "needs an expected_version"),
        ([Event("s.a")], {"aggregate": "t.*", "expected_version": 0}, "not in the aggregate"),
        ([Event("s.a"), Event("s.b")], {"expected_version": 0}, "pass a wildcard"),
        ([Event("s.a")], {"expected_version": -1}, "a sequence or 0"),
        ([Event("s.a")], {"expected_version": "1"}, "must be int"),
        ([Event("s.a")], {"id": ""}, "1 to 256 bytes"),
        ([Event("s.a")], {"id": "a\r\nNats-Rollup: all"}, "line break"),
    ],
)
async def test_a_wrong_argument_is_named(events, options, text):
    with pytest.raises((ValueError, TypeError), match=text):
        await UNCONNECTED.append(events, **options)


@pytest.mark.parametrize("name", ["", "a.b", "*", "a b", "a\r\n", "a" * 256])
def test_a_name_cannot_change_an_api_subject(name):
    with pytest.raises(ValueError, match="not a stream name"):
        Stream(Client(), name)
    with pytest.raises(ValueError, match="not a group name"):
        UNCONNECTED.group(name)


async def test_the_client_imports_no_ray():
    code = "import sys, jetray.client; print('ray' in sys.modules)"
    assert (await tools.run(sys.executable, "-c", code)).stdout == "False\n"
