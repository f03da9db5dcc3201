"""What counts towards a node's memory limit is close to what a memory stream really takes."""

import gc
import tracemalloc

import pytest

from jetray.stream.footprint import index_bytes
from tests.stream.rig import ID, StreamRig, message

COUNT = 20_000
SHAPES = {
    "one subject": lambda n: message("s.a", b"x", reply=""),
    "a subject each": lambda n: message(f"s.device.{n}", b"x", reply=""),
    "an id each": lambda n: message("s.a", b"x", {ID: f"order-{n:016}"}, reply=""),
    "large": lambda n: message("s.a", bytes(500), reply=""),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_is_near_the_allocated_memory(shape):
    rig = StreamRig(replicas=1, storage="memory")
    tracemalloc.start()
    try:
        for start in range(0, COUNT, 1000):
            rig.publish_all(*map(SHAPES[shape], range(start, start + 1000)))
        rig.world.advance(2)  # which drops the caches
        log_bytes = rig.world.replica("S", "a").log_memory_bytes
        estimate_bytes = log_bytes + index_bytes(rig.machine.state)
        gc.collect()
        real_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rig.machine.contents.count == COUNT
    assert 0.6 < estimate_bytes / real_bytes < 2
