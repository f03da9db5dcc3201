"""The Go program of docs/reference/keyed-state-protocol.md, built from the page."""

import asyncio
import re
import subprocess
from base64 import b64decode
from itertools import accumulate

from loadtest.brokers import ROOT
from tests.gateway.api.test_cluster import running
from tests.gateway.api.test_streams import create
from tests.support import tools
from tests.support.waiting import eventually

PAGE = (ROOT / "docs/reference/keyed-state-protocol.md").read_text()
KEYS, AMOUNTS = ("ann", "bob", "caf\u00e9"), range(1, 11)


async def build(directory):
    tools.require_program("go")
    [source] = re.findall(r"^```go\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    (directory / "main.go").write_text(source)
    program = directory / "totals"
    await tools.run("go", "build", "-o", program, directory / "main.go", cwd=tools.INTEROP)
    return program


async def test_totals_are_exact_through_a_full_outbox_and_a_new_leader(tmp_path):
    program, log = await build(tmp_path), tmp_path / "log"
    async with running(tmp_path / "data", 3, "consumer: {outbox_bytes: 500}") as (_, server):
        client, totals = await server.raw(), {"subjects": ["totals.*"], "num_replicas": 3}
        await create(client, "AMOUNTS", subjects=["amounts.*"], num_replicas=3)
        await create(client, "TOTALS", **totals, max_msgs=4, discard="new")
        await client.request("amounts.eve", b"lots")
        for amount in AMOUNTS:
            for key in KEYS:
                await client.request(f"amounts.{key}", b"%d" % amount)

        async def call(action, **body):
            return (await client.request(f"$JETRAY.GROUP.{action}.AMOUNTS.GO_SUMS", body)).json()

        async def is_done():
            info = await call("INFO")
            state = (await client.api("STREAM.INFO.TOTALS"))["state"]
            return info.get("parked_keys") and state["messages"] >= len(KEYS) * len(AMOUNTS)

        with log.open("w") as file:
            members = [subprocess.Popen([program, url], stderr=file) for url in server.urls[:2]]
        try:
            await eventually(lambda: "the outbox for stream TOTALS is full" in log.read_text())
            assert (await client.api("CONSUMER.LEADER.STEPDOWN.AMOUNTS.GO_SUMS"))["success"]
            await client.api("STREAM.UPDATE.TOTALS", {"name": "TOTALS", **totals})
            await eventually(is_done, 90, poll_s=0.1)
        finally:
            for member in members:
                member.kill()
                await asyncio.to_thread(member.wait)

        stored, sums = {}, [b"%d" % each for each in accumulate(AMOUNTS)]
        for seq in range(1, (await client.api("STREAM.INFO.TOTALS"))["state"]["last_seq"] + 1):
            message = (await client.api("STREAM.MSG.GET.TOTALS", {"seq": seq}))["message"]
            stored.setdefault(message["subject"], []).append(b64decode(message["data"]))
        assert stored == {f"totals.{key}": sums for key in KEYS}
        values = (await call("STATE.LIST"))["values"]
        assert [b64decode(each["value"]) for each in values] == [sums[-1]] * len(KEYS)
        [parked] = (await call("KEYS"))["keys"]
        assert (parked["key"], parked["state"]) == ("eve", "parked") and "lots" in parked["error"]
