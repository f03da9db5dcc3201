from hypothesis import given
from hypothesis import strategies as st

from jetray.consumer.groups.group_headers import key_line, with_group_headers, with_key_headers

BLOCKS = [
    b"",
    b"NATS/1.0\r\n\r\n",
    b"NATS/1.0\r\nA: 1\r\n\r\n",
    b"NATS/1.0\r\nJetray-Key: x\r\n\r\n",
]
KEYS = [b"a", b"s.1", b"", b"two words"]


@given(st.lists(st.tuples(st.sampled_from(BLOCKS), st.sampled_from(KEYS)), max_size=3))
def test_a_column_of_headers_is_as_if_built_one_by_one(messages):
    blocks, keys = [block for block, _ in messages], [key for _, key in messages]
    expected = [with_group_headers(block, key_line(key)) for block, key in messages]
    assert with_key_headers(blocks, keys) == expected
