"""Messages that a test makes, to call a handler directly."""

from datetime import UTC, datetime, timedelta

import pytest

from jetray.testing import Output, with_state
from jetray.workers import Message


def test_a_message_needs_only_the_fields_that_matter():
    message = Message(data=b"tea")
    assert (message.subject, message.headers, message.key) == ("", {}, None)
    assert (message.sequence, message.deliveries, message.replay) == (1, 1, False)
    assert abs(message.time - datetime.now(UTC)) < timedelta(minutes=1)


def test_a_message_with_state_shows_its_value_and_outputs():
    message = with_state(Message("a", b"5", key=b"k", sequence=9), b"7")
    assert (message.state, message.data, message.sequence, message.outputs) == (b"7", b"5", 9, [])
    message.set_state(b"12")
    message.publish("totals", b"12")
    assert (message.state, message.outputs) == (b"12", [Output("totals", b"12")])


def test_it_is_checked_as_in_a_worker():
    with pytest.raises(TypeError, match="must be bytes"):
        with_state(Message(key=b"k")).set_state("text")
    with pytest.raises(ValueError, match="no key"):
        with_state(Message()).set_state(b"")
    with pytest.raises(ValueError, match="without a key"):
        with_state(Message(), b"7")
