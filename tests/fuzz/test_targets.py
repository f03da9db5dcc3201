"""The short form: seeded changes to each target's inputs, with no guidance by coverage."""

from random import Random

import pytest

from tests.fuzz.targets import TARGETS

INPUTS = 1500
ODD = [b"\r\n", b" ", b".", b"*", b">", b'"', b"{", b"[", b"null", b"-1", b"9" * 20, b"\xff", b"\0"]


def changed(random, seeds):
    data = bytearray(random.choice(seeds))
    for _ in range(random.randint(1, 3)):
        other, at = random.choice(seeds), random.randrange(len(data) + 1)
        start = random.randrange(len(other))
        pieces = [b"", random.randbytes(1), random.choice(ODD), other[start : start + 20]]
        data[at : at + random.choice([0, 1, 1, 4])] = random.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_survives_changed_inputs(name):
    (target, seeds), random = TARGETS[name], Random(name)
    for data in [*seeds, *(changed(random, seeds) for _ in range(INPUTS))]:
        try:
            target(data)
        except Exception as fault:
            fault.add_note(f"The input was {data!r}")
            raise
