import pytest

from loadtest.memory_cap import MemoryCap
from tests.support.tools import require


@pytest.fixture
def cgroups():
    """Require that this process may make memory cgroups."""
    try:
        with MemoryCap(1 << 20):
            pass
    except OSError as error:
        require(False, f"a memory cgroup of its own ({error})")
