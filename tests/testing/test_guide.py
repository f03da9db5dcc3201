"""The files that docs/guides/testing.md shows."""

import sys

from tests.e2e.test_docs import blocks, page_text
from tests.support import tools

USES_THE_SHARED_BROKER = """
import nats, pytest, sys

@pytest.mark.asyncio
async def test_it(shared_broker):
    await (await nats.connect(shared_broker.url, token="secret")).close()
    assert "ray" not in sys.modules
"""


async def test_they_pass_with_every_warning_as_an_error(tmp_path):
    for block in blocks(page_text("guides/testing"), "python"):
        (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
    (tmp_path / "test_with_a_shared_broker.py").write_text(USES_THE_SHARED_BROKER)
    options = "-W", "error", "-p", "no:locust", "-o", "asyncio_default_fixture_loop_scope=function"
    few_files = "sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"  # as on macOS
    done = await tools.run(*few_files, sys.executable, "-m", "pytest", *options, cwd=tmp_path)
    assert "3 passed" in done.stdout
