from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap64

from jetray.stream.state.timers import MessageTimers

SEQS, TIMES = st.integers(1, 30), st.integers(0, 40)


@given(st.dictionaries(SEQS, TIMES), st.booleans(), st.lists(SEQS), st.integers(-1, 1))
def test_deadlines_are_looked_up_whatever_the_guess(deadlines, in_order, seqs, error):
    if in_order:
        deadlines = dict(zip(sorted(deadlines), sorted(deadlines.values()), strict=True))
    timers = MessageTimers("ttl", 8)
    timers.add(deadlines.items(), BitMap64(deadlines))
    found = timers.look_up(seqs, lambda seq: deadlines[seq] + error)
    assert found == {seq: deadlines[seq] for seq in seqs if seq in deadlines}
