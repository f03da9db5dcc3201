"""Each handler in docs/guides/workers.md does what the page says."""

import re

from loadtest.brokers import ROOT
from tests.support.waiting import eventually
from tests.workers.rig import Rig

PAGE = (ROOT / "docs/guides/workers.md").read_text()
MODULES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))


def load(module, name, **names):
    exec(MODULES[module], names)
    return names[name]


def test_every_example_is_run_here():
    assert list(MODULES) == ["billing", "shapes", "charges", "totals", "scores"]
    assert PAGE.count("```python") == len(MODULES)


async def test_billing_and_scores_reject_only_what_is_empty(jetray_server):
    rig = await Rig.create(jetray_server)
    for handler, batch in (load("billing", "handle"), 0), (load("scores", "score"), 2):
        await rig.js.publish("s.a", b"event")
        await rig.js.publish("s.b", b"")
        async with rig.pool(handler, batch=batch):
            await eventually(rig.is_drained)
    reasons = [each.headers["Jetray-Reason"] for each in await rig.stored("DEAD")]
    assert reasons == ["terminated: empty event", "terminated: empty"]


async def test_the_class_is_set_up_and_torn_down(jetray_server, caplog):
    rig = await Rig.create(jetray_server)
    await rig.publish("a")
    async with rig.pool(load("shapes", "Model")):
        await eventually(rig.is_drained)
    assert not await rig.stored("DEAD") and "failed" not in caplog.text


async def test_a_charge_waits_for_the_bank(jetray_server):
    rig = await Rig.create(jetray_server, max_deliver=1)
    await rig.publish("a")

    def charge(data):
        raise ConnectionError("refused")

    async def delayed_key():
        return [each for each in (await rig.ask("KEYS"))["keys"] if each["state"] == "delayed"]

    async with rig.pool(load("charges", "handle", charge=charge)):
        (key,) = await eventually(delayed_key)
    assert key["error"] == "Retry: the bank is down: refused"


async def test_the_totals_run_on(jetray_server):
    rig = await Rig.create(jetray_server, "state")
    await rig.publish("a", count=4)
    async with rig.pool(load("totals", "total")):
        await eventually(rig.is_drained)
    assert await rig.outputs() == {"a": [b"0", b"1", b"3", b"6"]}
