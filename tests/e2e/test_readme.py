"""The README's first screen, followed on a real `jetray up`."""

import re
import sys

from loadtest.brokers import ROOT, JetrayUp
from tests.support import tools

README = (ROOT / "README.md").read_text()


async def test_example_runs_and_its_stream_outlives_a_restart(tmp_path):
    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    broker = JetrayUp(tmp_path)
    example = example.replace("nats://127.0.0.1:4222", broker.urls[0])

    for sequence in 1, 2:
        with broker:
            done = await tools.run(sys.executable, "-c", example)
        assert done.stdout == f"stored as {sequence}\ngot one tea\n"
        assert "raylet" not in broker.log.read_text()


def test_every_page_is_linked_and_every_link_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
    linked = {
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\((?!\w+://)([^)#]+)", page.read_text())
    }
    assert [path for path in linked if not path.exists()] == []
    assert [page for page in pages[1:] if page not in linked] == []
