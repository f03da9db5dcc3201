"""The byte loop that parses `Nats-*` headers, beside the regular expression."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jetray.protocol.publish_headers import match_nats_headers, sole_message_id
from tests.protocol.test_framing import walkers

PIECES = [b"\r\n", b"\r", b"\n", b"\nNats-", b"\r\nNats-A:", b"Nats-", b":", b" ", b"A", b"\xff"]


@walkers
@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join))
def test_the_loop_finds_what_the_regular_expression_does(walker, block):
    assert walker.walk_nats_headers(block) == match_nats_headers(block)


def test_a_message_id_is_sole_only_without_a_status_or_another_instruction():
    def sole(*lines, first=b"NATS/1.0"):
        return sole_message_id(b"\r\n".join([first, *lines, b"", b""]))

    assert sole(b"traceparent: 1") == sole(b"Nats-Msg-Id: ") == b""
    assert sole(b"traceparent: 1", b"Nats-Msg-Id: a", b"Nats-Msg-Id: b") == b"a"
    assert sole(b"Nats-Rollup: sub") is None
    assert sole(b"Nats-Msg-Id: a", b"Nats-Rollup: sub") is None
    assert sole(b"Nats-Msg-Id: a", first=b"NATS/1.0 503") is None
