"""`jetray group outputs`, and how else an operator learns of outputs that wait."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.cli.doctor.test_cluster import doctor, through_data
from tests.cli.group.rig import Rig
from tests.gateway.api.test_cluster import running
from tests.gateway.monitor.test_http import get, monitor_of
from tests.support.waiting import eventually


async def test_the_oldest_output_is_dropped_after_a_question(jetray_server):
    rig = await Rig.create(jetray_server, "--state")
    assert await rig.cli("outputs") == "Outputs waiting: 0.\n"
    shown = await rig.hold_up(b"1", b"2", b"3")
    assert shown.splitlines()[-1].split()[:3] == ["OUT", "waiting", "3"]
    assert "await no decision" in await rig.cli("outputs", "--resume=OUT", exit_code=1)
    for wrong in ["--resume=OTHER"], ["--drop=OTHER"], ["--drop=OTHER", "--yes"]:
        assert "no outputs for stream OTHER" in await rig.cli("outputs", *wrong, exit_code=1)
    for wrong in ["--first"], ["--resume=OUT", "--drop=OUT"]:
        await rig.cli("outputs", *wrong, exit_code=2)
    assert "has 3 outputs" in await rig.cli("outputs", "--drop=OUT", answer="n\n", exit_code=1)

    assert "Dropped 1 output " in await rig.cli("outputs", "--drop=OUT", "--first", answer="y\n")
    await rig.client.api("STREAM.UPDATE.OUT", {"name": "OUT", "subjects": ["out.>"]})
    await rig.until_stored([b"filler", b"2", b"3"])
    await rig.until_shown("Outputs waiting: 0.")


async def test_blocked_outputs_are_dropped_and_later_ones_flow(jetray_server):
    rig = await Rig.create(jetray_server, "--state")
    await rig.hold_up(b"1", b"2")
    await rig.recreate_target()
    assert "Dropped 2 outputs" in await rig.cli("outputs", "--drop=OUT", "--yes")
    await rig.set(b"a", outputs=[b"3"])
    await rig.until_stored([b"3"])


async def test_blocked_outputs_show_everywhere_until_they_are_resumed(tmp_path):
    config = (
        "accounts: {APP: {users: {app: {token: app}}}}\ntoken: owner\nconsumer: {outbox_bytes: 100}"
    )
    async with running(tmp_path, 1, config) as (cluster, server), monitor_of(cluster) as (_, http):

        async def gauges(**expected):
            text = (await get(http, "/metrics", headers={"Authorization": "Bearer owner"}))[1]
            samples = [x for each in text_string_to_metric_families(text) for x in each.samples]
            found = {each.name.removeprefix("jetray_group_"): each.value for each in samples}
            return expected.items() <= found.items() and found

        async def finding(start):
            found = (await doctor(f"--server={server.url}", "--token=owner"))["", "outputs"]
            return found.startswith(start) and found

        rig = await Rig.create(server, "--state", token="app")
        events = await rig.client.sub("$JETRAY.EVENT.GROUP.OUTBOX_BLOCKED.IN.G")
        assert "waiting, full" in await rig.hold_up(b"1", b"2")
        found = await gauges(values=1, outputs_waiting=2, outputs_blocked=0, full_targets=1)
        assert 0 < found["output_age_seconds"] < 180
        assert await finding("warning: IN > G in account APP has 2 waiting outputs; stream OUT: ")

        assert "has been recreated" in await rig.recreate_target()
        assert json.loads((await rig.client.next_msg(events)).data)["target"] == "OUT"
        await eventually(lambda: gauges(outputs_blocked=2), poll_s=0.1)
        found = (await doctor(through_data(cluster)))["", "outputs"]
        assert found.startswith("failure: IN > G in account APP has 2 blocked outputs")

        assert "Resumed 2 outputs" in await rig.cli("outputs", "--resume=OUT")
        await rig.until_stored([b"1", b"2"])
        none = dict.fromkeys(["outputs_waiting", "full_targets", "output_age_seconds"], 0)
        await eventually(lambda: gauges(outputs_blocked=0, **none), poll_s=0.1)
        assert await finding("ok")
