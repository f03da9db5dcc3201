import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.protocol import headers

BLOCK = b"NATS/1.0\r\nOne: 1\r\nXOne:x\r\nTwo:  a: b \r\nOne: again\r\n\r\n"


def test_fields_keep_their_order_and_repeats():
    expected = [(b"One", b"1"), (b"XOne", b"x"), (b"Two", b"a: b"), (b"One", b"again")]
    assert headers.parse(BLOCK) == expected


@given(
    st.lists(st.sampled_from([b"\r\n", b"\r", b"\n", b":", b" ", b"A", b"a", b"NATS/1.0"])),
    st.sampled_from([b"A", b"a", b"AA"]),
)
def test_lookup_finds_the_first_value_that_parse_does_in_any_bytes(pieces, name):
    block = b"".join(pieces)
    values = [value for each, value in headers.parse(block) if each == name]
    assert headers.lookup(block, name) == (values[0] if values else None)


def test_a_value_cannot_add_a_field():
    block = headers.status(409, b"Why\r\nEvil: 1", [(b"Reason", b"x\r\nEvil: 1")])
    assert [name for name, _ in headers.parse(block)] == [b"Reason"]


@pytest.mark.parametrize(
    ("code", "description", "block"),
    [
        (503, b"", b"NATS/1.0 503\r\n\r\n"),
        (404, b"No Messages", b"NATS/1.0 404 No Messages\r\n\r\n"),
    ],
)
def test_status_blocks(code, description, block):
    assert headers.status(code, description) == block
    assert headers.status_of(block) == (code, description)
    assert headers.status_of(BLOCK) is None


def test_extending_keeps_what_was_there():
    added = [(b"New", b"v")]
    assert headers.extend(b"", added) == headers.build(added) == b"NATS/1.0\r\nNew: v\r\n\r\n"
    assert headers.extend(BLOCK, added) == BLOCK[:-2] + b"New: v\r\n\r\n"


def test_removing_every_field_leaves_no_block_unless_it_has_a_status():
    assert headers.without(BLOCK, lambda name: name != b"XOne") == b"NATS/1.0\r\nXOne:x\r\n\r\n"
    assert headers.without(BLOCK, bool) == headers.without(b"", bool) == b""
    assert headers.without(headers.status(503, fields=[(b"A", b"")]), bool) == headers.status(503)
