"""Steps for the days after the first: upgrades that work and fail, and hosts that come and go.

Each takes the running `Scenario`, whose hosts have installed jetray themselves.
"""

import asyncio
import shutil
import time

from loadtest import retrying
from tests.deploy import checkout
from tests.deploy.deployment import add_to_profile, remove_from_profile, runs_ray
from tests.deploy.steps import admits, takes_clients, until

UPGRADE = "jetray upgrade cluster.yaml"
NO_WHEELS = "export PIP_FIND_LINKS=/nonexistent"
OLD_MODULE = "jetray/only_in_one_version.py"
# Only a node actor calls this function, so the install's own check passes.
FAILING_NODE = """

async def run_node(*_):
    raise RuntimeError("planted")
"""


def edit(deployment, path, text="# edited\n"):
    with (deployment.checkout / path).open("a") as file:
        file.write(text)


async def versions(deployment):
    return {node["version"] for node in (await deployment.serving()).values()}


async def processes(deployment):
    """The node actor's incarnation and the gateways' process ids, by node."""
    return {
        name: (node["life"], [actor["pid"] for actor in node["actors"] if "gateway" in actor])
        for name, node in (await deployment.serving()).items()
    }


async def upgrade(scenario):
    deployment = scenario.deployment
    scenario.log("ray up with changed source, which restarts nothing")
    [old], before = await versions(deployment), await processes(deployment)
    edit(deployment, OLD_MODULE)
    await deployment.up()
    assert (await versions(deployment), await processes(deployment)) == ({old}, before)

    scenario.log("kill a node actor, which comes back on the version that it had")
    [name, *_] = before
    actors = (await deployment.serving())[name]["actors"]
    [pid] = [actor["pid"] for actor in actors if actor["kind"] == "node"]
    deployment.workers[name].run(f"kill -9 {pid}")

    async def is_back():
        return (await deployment.serving()).get(name, {}).get("life", 0) > before[name][0]

    await until(is_back)
    assert await versions(deployment) == {old}

    scenario.log("jetray upgrade")
    output = await deployment.launch(UPGRADE)
    [new] = await versions(deployment)
    assert new != old and output.count(f"is back, on jetray {new}") == len(before)
    assert (await deployment.jetray("status")).count(new) == len(before)

    scenario.log("jetray upgrade to source that has lost that file, which is the first version")
    (deployment.checkout / OLD_MODULE).unlink()
    await deployment.launch(UPGRADE)
    assert await versions(deployment) == {old}


async def fail_an_install(scenario):
    deployment = scenario.deployment
    old, before = await versions(deployment), await processes(deployment)
    scenario.log("jetray upgrade to source that does not import")
    original = (deployment.checkout / "jetray/files.py").read_text()
    edit(deployment, "jetray/files.py", "def (\n")
    output = await deployment.launch(UPGRADE, succeeds=False)
    assert "SyntaxError" in output and "no node was restarted" in output
    assert await processes(deployment) == before

    scenario.log("restart the head, with changed source that pip cannot install on the others")
    (deployment.checkout / "jetray/files.py").write_text(original + "# edited\n")
    for host in deployment.workers.values():
        add_to_profile(host, NO_WHEELS)
    deployment.head.cut_power()
    deployment.head.boot()
    output = await deployment.launch(UPGRADE, succeeds=False)
    assert all(f"{name}: its setup failed: jetray was not installed" in output for name in before)
    assert await processes(deployment) == before

    [name, *_] = before
    scenario.log(f"reboot {name}, which still cannot install, and must start what it had")
    deployment.workers[name].cut_power()
    deployment.workers[name].boot()

    async def is_back():
        return (await processes(deployment)).get(name, (0,))[0] > before[name][0]

    await until(is_back)
    assert await versions(deployment) == old

    scenario.log("repair the hosts, and upgrade again")
    for host in deployment.workers.values():
        remove_from_profile(host, NO_WHEELS)
    await deployment.launch(UPGRADE)
    [new] = await versions(deployment)
    assert {new} != old


async def roll_back(scenario):
    deployment = scenario.deployment
    old, before = await versions(deployment), await processes(deployment)
    scenario.log("jetray upgrade to a version whose nodes do not start")
    path = deployment.checkout / "actors/node/node.py"
    original = path.read_text()
    path.write_text(original + FAILING_NODE)
    output = await deployment.launch(f"{UPGRADE} --wait 45s", succeeds=False)
    left = await processes(deployment)
    [failed] = before.keys() - left.keys()
    assert f"{failed} has not started again. Not restarted: " in output
    assert all(before[name] == left[name] for name in left)
    await scenario.wait_for_traffic()

    scenario.log("go back, with jetray upgrade on the earlier source")
    path.write_text(original)
    await deployment.launch(UPGRADE)
    assert (await processes(deployment)).keys() == before.keys()
    assert await versions(deployment) == old


async def keep_a_host_away(scenario):
    deployment = scenario.deployment
    scenario.log("shorten meta.node_grace")
    deployment.more_settings = {"meta": {"node_grace": "90s"}}
    await deployment.launch(UPGRADE)
    [away, *others] = await scenario.stable_peers()
    identity = (await deployment.serving())[away]["id"]
    scenario.log(f"cut the power of {away} for {scenario.host_outage_s} s, until a spare is in use")
    deployment.workers[away].cut_power()
    back_s = time.monotonic() + scenario.host_outage_s

    async def replaced():
        return len(await deployment.serving()) == 3 and away not in await scenario.stable_peers()

    await until(lambda: sum(runs_ray(at) for at in deployment.workers.values() if at.is_on) == 3)
    await until(replaced)
    assert set(others) < set(await scenario.stable_peers())
    scenario.log("ray up meanwhile, which names that host and succeeds")
    assert f"{away}: ssh cannot reach it" in await deployment.up()
    while time.monotonic() < back_s:
        await scenario.wait_for_traffic()

    scenario.log(f"boot {away}, which is started again with no command")
    deployment.workers[away].boot()

    async def is_back():
        return (await deployment.serving()).get(away, {}).get("id") == identity

    await until(is_back)
    await deployment.jetray("node", "drain", away)
    await until(lambda: not runs_ray(deployment.workers[away]))


async def edit_worker_ips(scenario):
    deployment = scenario.deployment
    [leaving, *staying] = await scenario.stable_peers()
    new = deployment.add_host()
    deployment.workers[new.address] = new
    scenario.log(f"replace {leaving} and the spare by {new.address} in worker_ips")
    before, deployment.listed = await processes(deployment), [*staying, new.address]
    assert f"{leaving}: it is not in worker_ips, but holds a node" in await deployment.up()
    assert await processes(deployment) == before
    await deployment.jetray("node", "drain", leaving)
    assert set(await scenario.stable_peers()) == set(deployment.listed)
    await until(lambda: not runs_ray(deployment.workers[leaving]))
    deployment.listed = list(deployment.workers)


async def change_operator(scenario):
    deployment = scenario.deployment
    scenario.log("ray exec and ray up from a second machine, with a token of its own")
    first, before = deployment.launcher, await processes(deployment)
    deployment.launcher = deployment.add_launcher()
    checkout.copy_source(deployment.checkout, first.home / "checkout")
    assert "nodes are up" in await deployment.launch("ray exec cluster.yaml 'jetray status'")
    revoked = deployment.tokens.pop()
    await deployment.up()
    tokens = [(host.home / ".ray/auth_token").read_text() for host in (first, deployment.launcher)]
    assert tokens[0] != tokens[1]
    await until(lambda: not any(admits(name, revoked) for name in before))  # the supervisor works
    assert await processes(deployment) == before
    assert "Active:" in await deployment.launch("ray exec cluster.yaml 'ray status'")


async def _move_to_a_new_head(scenario, before):
    deployment, js = scenario.deployment, scenario.client.jetstream(timeout=30)
    await js.add_stream(name="CACHE", storage="memory")
    await js.publish("CACHE", b"only in one node's memory")
    coming_up, fewest = asyncio.create_task(deployment.up()), len(before)
    while not coming_up.done():
        open_ports = [await asyncio.to_thread(takes_clients, name) for name in before]
        fewest = min(fewest, sum(open_ports))
        await asyncio.sleep(0.5)
    await coming_up

    async def all_serve():  # `ray up` does not wait long for the last node of a cluster that works
        nodes = await deployment.serving()
        return len(nodes) == len(before) and nodes

    after = await until(all_serve)
    assert fewest == len(before) - 1, f"{fewest} nodes served at the worst time"
    assert {at: node["id"] for at, node in after.items()} == {
        at: node["id"] for at, node in before.items()
    }
    assert all(after[name]["life"] > before[name]["life"] for name in before)
    assert (await js.get_msg("CACHE", 1)).data == b"only in one node's memory"
    await retrying.api(scenario.client, "STREAM.DELETE.CACHE")


async def reinstall_the_head(scenario):
    scenario.log("reinstall the head, with nothing left on its disk, and ray up")
    head, before = scenario.deployment.head, await scenario.deployment.serving()
    head.cut_power()
    shutil.rmtree(head.disk)
    head.install_system()
    head.boot()
    await _move_to_a_new_head(scenario, before)


async def replace_the_head(scenario):
    deployment, before = scenario.deployment, await scenario.deployment.serving()
    deployment.head.cut_power()
    old, deployment.head = deployment.head, deployment.add_host()
    deployment.hosts.remove(old)
    scenario.log(f"lose the head for good, and ray up with {deployment.head.address} as head_ip")
    await _move_to_a_new_head(scenario, before)


STEPS = [
    upgrade,
    fail_an_install,
    roll_back,
    change_operator,
    edit_worker_ips,
    reinstall_the_head,
    replace_the_head,
    keep_a_host_away,
]
