"""The programs of docs/guides/client.md print what their comments say."""

import asyncio
import re

from tests.e2e.test_docs import blocks, page_text


async def test_the_guides_programs_run(jetray_server, monkeypatch, capsys):
    monkeypatch.setenv("NATS_URL", jetray_server.url)
    programs = blocks(page_text("guides/client"), "python")
    assert len(programs) == 2
    for program in programs:
        await asyncio.to_thread(exec, program, {})
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", program)
