import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.scenarios.audit import Acked, Audit, AuditResult, Received


def verdict_of(facts):
    audit = Audit()
    for fact in facts:
        audit.record(fact)
    return audit.result()


def history(acked, deliveries, batch_size=1):
    received = [Received("p", number, batch_size, sequence) for number, sequence in deliveries]
    return [Acked("p", acked), *received]


def from_group(*numbers):
    """In the order of their deliveries."""
    return [Received("p", number, 1, number + 1, at) for at, number in enumerate(numbers, 1)]


@pytest.mark.parametrize(
    ("facts", "broken"),
    [
        (history(2, [(0, 1), (1, 5)]), {}),
        (history(1, [(0, 1), (1, 2)]), {}),
        (history(1, [(0, 1), (0, 1)]), {}),
        (history(3, [(0, 1), (2, 3)]), {"lost": 1}),
        (history(3, [(0, 1)]), {"lost": 2}),
        (history(1, [(0, 1), (0, 2), (0, 2)]), {"doubled": 1}),
        (history(2, [(0, 2), (1, 1)]), {"reordered": 1}),
        (history(4, [(0, 1), (1, 2), (2, 7), (3, 8)], 2), {}),
        (history(2, [(0, 1), (1, 3)], 2), {"torn batches": 1}),
        (history(0, [(0, 1)], 2), {"torn batches": 1}),
        (history(0, [(1, 1)], 2), {"torn batches": 1}),
        (from_group(0, 0, 1, 1, 2)[::-1], {}),
        (from_group(0, 1, 0), {"overtaking": 1}),
    ],
)
def test_each_broken_promise_is_counted(facts, broken):
    assert verdict_of(facts).broken_promises() == broken


@given(st.permutations([Acked("p", 2), *history(4, [(0, 2), (0, 9), (1, 1), (3, 4), (3, 4)])]))
def test_order_of_arrival_does_not_matter(facts):
    assert verdict_of(facts) == AuditResult(
        acked=4, received=3, redelivered=1, lost=1, doubled=1, reordered=1
    )
