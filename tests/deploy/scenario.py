"""Operates a cluster under load, from `ray up` to `jetray down`. Nothing acked may be lost."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from loadtest import retrying
from loadtest.__main__ import LOCUST
from loadtest.brokers import ROOT
from loadtest.scenarios.streams import EVENTS
from tests.deploy import life_cycle, pools
from tests.deploy.deployment import LINK_SECRET, PASSWORD, TOKENS, Deployment, runs_ray
from tests.deploy.steps import CLIENT_PORT, STEP_TIMEOUT_S, admits, until
from tests.deploy.wiretap import Wiretap
from tests.support.modes import is_open_to_others

SHORT_STEPS = ["grow_and_move", "drain", "lose_the_head", "reboot"]
LIFE_CYCLE = {step.__name__: step for step in life_cycle.STEPS}
STEPS = [*SHORT_STEPS, "burst", "deploy_a_pool", "restart", "replace_a_disk", *LIFE_CYCLE]
SSH_PORT, LINK_PORT, RAY_PORT = 22, 6222, 6379
# Enough to keep every path busy, and to leave two cores time for six hosts.
LOAD = ["--headless", "--only-summary", "--users=8", "--spawn-rate=8", "--pause=0.1"]
LOAD_NICENESS = 12
HEAD_NICENESS = -10
FLOW_MESSAGES = 100
BURST_MESSAGES_PER_KEY = 600
HANDLER = """
import asyncio
from pathlib import Path


async def handle(message):
    (Path.home() / "handled").touch()
    await asyncio.sleep(1)
"""


def set_niceness(pid, niceness):
    """Set the niceness of a process group and of its session.

    Test hosts share cores, as real ones do not, and a raylet that is kept from starting for 15 s
    aborts. Where Linux shares the CPU among sessions, it is the session's niceness that counts.
    """
    os.setpriority(os.PRIO_PGRP, pid, niceness)
    with suppress(FileNotFoundError):
        Path(f"/proc/{pid}/autogroup").write_text(str(niceness))


def host_agent_on(host):
    agents = (pid for pid, line in host.commands().items() if "jetray.cli host run" in line)
    return next(agents, None)


class Scenario:
    """Runs steps under Locust's load. Each names a method, or a function of `life_cycle`."""

    def __init__(self, directory, log, head_outage_s, host_outage_s, short):
        self.directory = directory
        self.log = log
        self.head_outage_s = head_outage_s
        self.host_outage_s = host_outage_s
        self.short = short
        self.deployment = Deployment(directory, installs=not short)
        self.client = None

    async def run(self, steps):
        self.log("ray up")
        wiretap = Wiretap()
        await self.deployment.up()
        environment = await self.deployment.environment()
        urls, token = environment["NATS_URL"], environment["NATS_TOKEN"]
        self.client = await retrying.connect(urls.split(","), token)

        audit = self.directory / "audit.json"
        # A request that is in flight when its host loses power fails, and breaks no promise.
        options = [f"--host={urls}", f"--audit={audit}", "--exit-code-on-error=0"]
        locust = subprocess.Popen(
            [*LOCUST, *LOAD, *options],
            cwd=ROOT,
            env=os.environ | environment,
            start_new_session=True,
        )
        set_niceness(locust.pid, LOAD_NICENESS)
        await self.wait_for_traffic()
        for step in steps:
            await (LIFE_CYCLE[step](self) if step in LIFE_CYCLE else getattr(self, step)())
            await self.wait_for_traffic()
            await self.check_logins()

        locust.terminate()
        assert await asyncio.to_thread(locust.wait) == 0, "the audit failed"
        counts = json.loads(audit.read_text())
        assert counts["received"] >= counts["acked"] > 0, counts
        js = self.client.jetstream(timeout=STEP_TIMEOUT_S)  # Locust has deleted its own streams
        await js.add_stream(name="KEPT", num_replicas=3)
        await js.publish("KEPT", b"kept")
        await self.client.close()

        await self.check_secrets(wiretap, token)

        self.log("jetray down")
        await self.deployment.down()
        await until(lambda: not any(map(runs_ray, self.deployment.hosts)))
        if not self.short:
            await self.come_back(token)
        self.log(f"done: {counts}")

    async def check_secrets(self, wiretap, token):
        self.log("look for secrets on the wire, in processes' arguments and in the hosts' files")
        head, workers = self.deployment.head, self.deployment.workers.values()
        assert "Active:" in await asyncio.to_thread(head.run, "ray status")
        wiretap.stop()
        cluster_identity = json.loads((head.home / "jetray-data/cluster.json").read_text())
        secrets = [
            PASSWORD,
            LINK_SECRET,
            cluster_identity["secret"],
            cluster_identity["certificate"].split("\n")[2],
        ]
        secrets.append((head.home / ".ray/auth_token").read_text().strip())
        assert [wiretap.ports_with(secret) for secret in secrets] == [set()] * len(secrets)
        # These clients send their token themselves, since the settings have no `tls`.
        assert wiretap.ports_with(token) == {CLIENT_PORT}
        assert wiretap.ports(with_tls=False) == {SSH_PORT, CLIENT_PORT}
        assert wiretap.ports(with_tls=True) >= {LINK_PORT, RAY_PORT}

        assert not any(path for host in workers for path in host.home.glob("jetray.yaml*"))
        started = [host for host in workers if (host.home / "jetray-data").exists()]
        assert len(started) >= 3  # a spare that no step has started has no files
        for host in [head, *started]:
            commands = " ".join(host.commands().values())
            assert not any(secret in commands for secret in [*secrets, token]), host.name
            places = ["jetray.yaml", ".jetray/**/*", "jetray-data/**/*", "../ray/*/logs/*.err"]
            paths = [path for place in places for path in host.home.glob(place)]
            assert paths, host.name
            assert list(filter(is_open_to_others, paths)) == [], paths

    async def check_logins(self):
        nodes = await self.deployment.nodes()
        for address in (address for address, node in nodes.items() if node["up"]):
            admitted = [each for each in TOKENS if await asyncio.to_thread(admits, address, each)]
            assert admitted == self.deployment.tokens, (address, admitted)
            assert not nodes[address]["logins_behind"]

    async def events(self):
        return await retrying.api(self.client, f"STREAM.INFO.{EVENTS}")

    async def wait_for_traffic(self):
        async def stored():
            return (await self.events())["state"]["last_seq"]

        async def grown():
            return await stored() >= goal

        goal = await stored() + FLOW_MESSAGES
        await until(grown)

    async def stable_peers(self):
        """The nodes of the events stream, leader first, once all are current and none is moving."""

        async def peers():
            cluster = (await self.events())["cluster"]
            others = cluster.get("replicas", [])
            if "desired" not in cluster and [peer["current"] for peer in others] == [True, True]:
                return [cluster["leader"], *(peer["name"] for peer in others)]
            return None

        return await until(peers)

    async def grow_and_move(self):
        self.log("ask for four replicas on three nodes, so that the autoscaler adds one")
        assert await self.deployment.revoke_by_reload() == "Reloaded 3 of 3 nodes\n"
        before = await self.stable_peers()
        [spare] = self.deployment.workers.keys() - before
        assert not runs_ray(self.deployment.workers[spare])

        async def placed():
            config = json.dumps({"name": "WIDE", "num_replicas": 4}).encode()
            reply = await self.client.request("$JS.API.STREAM.CREATE.WIDE", config, STEP_TIMEOUT_S)
            return "error" not in json.loads(reply.data)

        await until(placed)
        await retrying.api(self.client, "STREAM.DELETE.WIDE")

        self.log(f"move the stream from {before[0]} onto {spare}")
        evacuate = f"STREAM.PEER.EVACUATE.{EVENTS}"
        await retrying.api(self.client, evacuate, {"peer": before[0]})

        async def moved():
            return set(await self.stable_peers()) == {spare, *before[1:]}

        await until(moved)

    async def drain(self):
        [leader, *_] = await self.stable_peers()
        self.log(f"drain {leader}, and wait until its host is released")
        await self.deployment.jetray("node", "drain", leader)
        assert leader not in await self.stable_peers()
        await until(lambda: not runs_ray(self.deployment.workers[leader]))

    async def lose_the_head(self):
        async def actors():
            nodes = (await self.deployment.nodes()).values()
            return {(node["name"], actor["pid"]) for node in nodes for actor in node["actors"]}

        self.log(f"cut the head's power for {self.head_outage_s} s")
        before = await actors()
        self.deployment.head.cut_power()
        back = time.monotonic() + self.head_outage_s
        while time.monotonic() < back:
            await self.wait_for_traffic()

        self.log("ray up again")
        self.deployment.head.boot()
        coming_up = asyncio.create_task(self.deployment.up())
        set_niceness(await until(lambda: host_agent_on(self.deployment.head)), HEAD_NICENESS)
        await coming_up
        assert before <= await actors(), "actors were restarted with the head"
        commands = "\n".join(self.deployment.head.commands().values())
        assert "--minimal" in commands and "ray.util.client.server" not in commands, commands

    async def reboot(self):
        peers = await self.stable_peers()
        self.log(f"reboot {peers[0]}, which leads the stream")
        host = self.deployment.workers[peers[0]]
        identity = (await self.deployment.nodes())[host.address]["id"]
        host.cut_power()
        assert "Reloaded 2 of" in await self.deployment.revoke_by_reload()
        await self.wait_for_traffic()
        host.boot()

        async def rejoined():
            node = (await self.deployment.nodes()).get(host.address)
            return runs_ray(host) and node and node["ready"] and node

        assert (await until(rejoined))["id"] == identity
        assert set(await self.stable_peers()) == set(peers)

    async def burst(self):
        self.log("send a burst that takes a worker on every host, the spare one too")
        hosts, head = self.deployment.workers.values(), self.deployment.head
        [spare] = [host for host in hosts if not runs_ray(host)]
        await retrying.api(
            self.client, "STREAM.CREATE.BURST", {"name": "BURST", "subjects": ["burst.*"]}
        )
        config = {
            "durable_name": "G",
            "ack_policy": "explicit",
            "metadata": {"jetray.group.key": "subject"},
        }
        await retrying.api(
            self.client, "CONSUMER.CREATE.BURST.G", {"stream_name": "BURST", "config": config}
        )
        (head.home / "pool").mkdir()
        (head.home / "pool" / "slow.py").write_text(HANDLER)
        pool = head.start(
            "echo $$ > pool.pid && exec jetray worker run slow:handle --stream BURST --group G"
            f" --max {len(hosts)} --concurrency 1 --resource jetray_host=1 --idle 5s"
            " --ray auto --working-dir pool"
        )
        for number in range(len(hosts) * BURST_MESSAGES_PER_KEY):
            await self.client.publish(f"burst.{number % len(hosts)}", b"work")
        await until(lambda: all((host.home / "handled").exists() for host in hosts))

        self.log(f"end the burst, and wait until {spare.address} is released")
        await retrying.api(self.client, "STREAM.PURGE.BURST")
        await until(lambda: not runs_ray(spare))
        assert pool.poll() is None, "the pool has ended"
        await asyncio.to_thread(head.run, "kill $(cat pool.pid)")
        assert await asyncio.to_thread(pool.wait) == 0
        await retrying.api(self.client, "STREAM.DELETE.BURST")

    async def deploy_a_pool(self):
        await pools.deploy_a_pool(self)

    async def restart(self):
        self.log("ray up on the running cluster, and a rolling restart")
        before = await self.deployment.nodes()
        revoked = self.deployment.tokens.pop()
        await self.deployment.up()
        await until(lambda: not any(admits(at, revoked) for at in before if before[at]["up"]))
        await self.deployment.jetray("restart")
        incarnations = {
            name: node["life"] for name, node in (await self.deployment.nodes()).items()
        }
        assert incarnations == {name: node["life"] + 1 for name, node in before.items()}

    async def replace_a_disk(self):
        peers = await self.stable_peers()
        self.log(f"give {peers[0]} an empty disk")
        host = self.deployment.workers[peers[0]]
        old = (await self.deployment.nodes())[host.address]["id"]
        host.cut_power()
        shutil.rmtree(host.home / "jetray-data")
        host.boot()

        async def rebuilt():
            status = json.loads(await self.deployment.jetray("status", "--json"))
            [gone] = [node for node in status["nodes"] if node["id"] == old]
            groups = [status["meta"], *status["streams"]]
            intact = [[peer["whole"] for peer in group["replicas"]] for group in groups]
            return not gone["up"] and all(each == [True] * 3 for each in intact)

        await until(rebuilt)
        await self.deployment.jetray("node", "remove", old)
        assert set(await self.stable_peers()) == set(peers)

    async def come_back(self, token):
        self.log("ray up after jetray down")
        await self.deployment.up()
        urls = (await self.deployment.environment())["NATS_URL"].split(",")
        self.client = await retrying.connect(urls, token)
        assert (await retrying.api(self.client, "STREAM.INFO.KEPT"))["state"]["messages"] == 1
        await self.check_logins()
        await self.client.close()
