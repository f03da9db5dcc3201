"""The commands of docs/guides/export.md print what its comments say."""

import shlex
from pathlib import Path

from tests.data.files.rig import jetray
from tests.e2e.test_docs import blocks, page_text, shell_lines


async def test_the_guide(jetray_server, nats_cli):
    page = page_text("guides/export")
    [parcels] = blocks(page, "csv")
    Path("parcels.csv").write_text(parcels, encoding="utf-8")
    lines = shell_lines(page)
    assert len(lines) == 8
    for line in lines:
        command, _, expected = line.partition(" # ")
        program, _, arguments = command.partition(" ")
        if program == "nats":
            output = await nats_cli(jetray_server.url, *shlex.split(arguments))
        else:
            output = await jetray(jetray_server, arguments)
        assert (expected or "was created") in output, line
