"""The README's examples, and the guide to state that goes on from them."""

import asyncio
import os
import re
import shlex
import signal
import sys

from loadtest.brokers import ROOT, JetrayUp
from tests.e2e.test_docs import blocks, page_text, run_jetray, shell_lines
from tests.support import tools
from tests.support.waiting import eventually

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


async def test_the_total_handler_and_then_the_guide_to_state(
    jetray_cluster, nats_cli, tmp_path, monkeypatch
):
    url, guide, log = jetray_cluster.url, page_text("guides/state"), tmp_path / "log"
    [handler] = blocks(guide, "python")
    assert handler == blocks(README, "python")[1]
    (tmp_path / "totals.py").write_text(handler)
    monkeypatch.chdir(tmp_path)
    *before, pool_line = (line for line in shell_lines(README) if not line.startswith("make "))
    assert {*before, pool_line} < set(shell_lines(guide))

    async def run(line):
        program, *arguments = shlex.split(line, comments=True)
        return await (nats_cli if program == "nats" else run_jetray)(url, *arguments)

    async def both_totals_are_stored():
        assert pool.returncode is None, log.read_text()
        return (await client.api("STREAM.INFO.TOTALS"))["state"]["messages"] == 2

    client = await jetray_cluster.raw()
    for line in before:
        await run(line)
    with log.open("w") as file:
        command = sys.executable, "-m", "jetray.cli", *shlex.split(pool_line)[1:]
        env = os.environ | {"NATS_URL": url}
        pool = await asyncio.create_subprocess_exec(*command, env=env, stdout=file, stderr=file)
    try:
        await eventually(both_totals_are_stored, 120, poll_s=0.2)
    finally:
        if pool.returncode is None:
            pool.send_signal(signal.SIGINT)
        await pool.wait()
    assert await run(re.search(r"`(jetray [^`]+)` then prints `12`", README)[1]) == "12\n"
    for line in shell_lines(guide):
        if line not in (*before, pool_line):
            assert line.split("# ")[1] in await run(line), line


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def test_every_page_is_linked_and_every_link_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
    linked = {
        (page.parent / target).resolve()
        for page in pages
        for target in re.findall(r"\]\((?!\w+://)([^)#]+)", prose(page))
    }
    assert [path for path in linked if not path.exists()] == []
    assert [page for page in pages[1:] if page not in linked] == []
