"""A quiet process frees its garbage and trims its heap. A busy or large one is not held up."""

import pytest

from jetray.actors import limits
from jetray.actors.resources import idle_heap
from tests.actors.resources.test_garbage import Part, instances, only_explicit_collections


@pytest.mark.parametrize(
    ("cpu_s", "blocks", "collects", "trims"),
    [(0, 0, True, True), (1, 0, False, False), (0, 2 * limits.QUIET_COLLECT_BLOCKS, False, True)],
)
def test_what_a_check_frees(monkeypatch, cpu_s, blocks, collects, trims):
    clock_s, trimmed = [0], []
    monkeypatch.setattr(idle_heap, "thread_time", lambda: clock_s[0])
    monkeypatch.setattr(idle_heap, "trim_heap", lambda: trimmed.append(True))
    with only_explicit_collections():
        heap = idle_heap.IdleHeap()
        Part(held=[object() for _ in range(blocks)])
        clock_s[0] += cpu_s
        heap.check()
        assert (instances(Part) == [0], bool(trimmed)) == (collects, trims)
