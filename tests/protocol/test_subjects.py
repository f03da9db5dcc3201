from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.protocol import subjects

# Longer than any filter below, and with a token that none names.
EVERY_SUBJECT = [
    b".".join(tokens) for size in range(1, 5) for tokens in product([b"a", b"b", b"z"], repeat=size)
]

filters = st.builds(
    lambda tokens, last: b".".join([*tokens, last]),
    st.lists(st.sampled_from([b"a", b"b", b"*"]), max_size=2),
    st.sampled_from([b"a", b"b", b"*", b">"]),
)


def passing(filter_):
    return {subject for subject in EVERY_SUBJECT if subjects.matches(filter_, subject)}


@pytest.mark.parametrize(
    ("subject", "as_filter", "as_literal"),
    [
        (b"a", True, True),
        (b"a.b*.>c.\xff", True, True),
        (b"a.*.b", True, False),
        (b">", True, False),
        (b"a.>", True, False),
        (b"a.>.b", False, False),
        (b"", False, False),
        (b".a", False, False),
        (b"a.", False, False),
        (b"a..b", False, False),
        (b"a b", False, False),
        (b"a\tb", False, False),
        (b"a\n", False, False),
    ],
)
def test_validity(subject, as_filter, as_literal):
    assert subjects.is_valid_filter(subject) is as_filter
    assert subjects.is_valid_literal(subject) is as_literal


@pytest.mark.parametrize(
    ("filter_", "subject", "expected"),
    [
        (b"a.b", b"a.b", True),
        (b"a.*", b"a.b", True),
        (b"a.*", b"a", False),
        (b"a.*", b"a.b.c", False),
        (b"a.>", b"a", False),
        (b"a.>", b"a.b.c", True),
        (b"a.b*", b"a.bc", False),
        (b"a.b", b"a.*", False),
    ],
)
def test_matching(filter_, subject, expected):
    assert subjects.matches(filter_, subject) is expected


@given(filters, filters)
def test_overlap_and_cover_agree_with_the_subjects_that_pass(one, other):
    assert subjects.overlap(one, other) is bool(passing(one) & passing(other))
    assert subjects.covers(one, other) is (passing(one) >= passing(other))
