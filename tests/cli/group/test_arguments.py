"""The errors that all of `jetray group` shares."""

import pytest

from jetray.cli.group import group
from tests.cli.cluster.test_commands import run
from tests.gateway.api.test_streams import create


@pytest.mark.parametrize(
    "command", ["keys", "members", "replay", "dead", "state", "outputs", "delete"]
)
@pytest.mark.parametrize(("stream", "missing"), [("S", "consumer"), ("OTHER", "stream")])
async def test_a_missing_group_is_named(jetray_server, command, stream, missing):
    await create(await jetray_server.raw(), "S")
    outcome = await run(jetray_server.url, group, command, stream, "G")
    assert outcome.exit_code == 1
    assert outcome.output == f"Error: group {stream}.G: {missing} not found\n"
