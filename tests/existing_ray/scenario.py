"""Operates jetray on someone else's Ray, under load. Nothing acked may be lost."""

import json
import shlex
import shutil
import tempfile
import time
from contextlib import suppress

import psutil
import yaml

from loadtest.brokers import ROOT
from tests.deploy.hosts import HOME
from tests.deploy.wiretap import Wiretap
from tests.existing_ray.publisher import Publisher
from tests.existing_ray.stock_ray import BARE_LABEL, LABEL, StockRay
from tests.support.modes import is_open_to_others
from tests.support.waiting import eventually

STEPS = [
    "mistakes",
    "deploy_again",
    "change_settings",
    "move_a_host",
    "move_every_host",
    "copy_a_disk",
    "add_and_retire",
    "new_head",
    "undeploy",
]
STEP_TIMEOUT_S = 300
POLL_S = 1
DATA = f"{HOME}/volume/data"
SSH_PORT, CLIENT_PORT = 22, 4222
PASSWORD = "planted-password"
KILL_SUPERVISOR = "import ray; ray.init('auto'); ray.kill(ray.get_actor('supervisor', 'jetray'))"


async def until(condition):
    return await eventually(condition, STEP_TIMEOUT_S, POLL_S)


def jetray_processes(host):
    found = []
    for process in host.processes():
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(("ray::jetray.", "ray::JetraySupervisor")):
                found.append(process)
    return found


class Scenario:
    """Runs the steps. Each names a method."""

    def __init__(self, directory, steps):
        self.steps = steps
        self.started = time.monotonic()
        self.ray = StockRay(directory)
        self.head = self.ray.head
        self.settings = {}
        self.publisher = None
        self.names = {}  # of the first three nodes, by id
        self.owner_calls = 0

    def log(self, text):
        print(f"{time.monotonic() - self.started:4.0f} s  {text}", flush=True)

    async def run(self):
        self.log("ray start, on five hosts")
        wiretap = Wiretap()
        await self.ray.start()
        await self.check_owner()
        if "mistakes" in self.steps:
            await self.mistakes()

        self.log("jetray deploy")
        output = await self.deploy()
        words = shlex.split(await self.head.output("jetray env"))
        token = dict(word.split("=", 1) for word in words if "=" in word)["NATS_TOKEN"]
        assert "ready, on 3 nodes" in output and token not in output, output
        self.log("ready")
        self.publisher = Publisher(self.storage_addresses, token)
        await self.publisher.start()
        self.names = {node["id"]: node["name"] for node in await self.nodes()}
        assert sorted(self.names.values()) == ["n1", "n2", "n3"]
        self.check_placement()
        assert set((await self.check_owner())["dead"]) <= {self.ray.spare.address}

        for step in (each for each in self.steps if each != "mistakes"):
            await getattr(self, step)()
            await self.publisher.wait_for_traffic()
        await self.check_owner()
        self.check_secrets(wiretap, token)
        self.log(f"done: {await self.publisher.stop_and_audit()}")

    def storage_addresses(self):
        return [host.address for host in self.ray.storage if host.is_on]

    def deploy_command(self, label=LABEL, data=DATA, more=""):
        (self.head.home / "jetray.yaml").write_text(yaml.safe_dump(self.settings))
        options = f"--ray {self.ray.address} --label {label} --data {data} --config jetray.yaml"
        return f"jetray deploy {options} {more}"

    async def deploy(self, more=""):
        code, output = await self.head.attempt(self.deploy_command(more=more))
        assert code == 0, output
        return output

    async def refused(self, command, *expected, host=None):
        code, output = await (host or self.head).attempt(command)
        assert code == 1 and "Traceback" not in output, output
        assert all(each in output for each in expected), output

    async def nodes(self):
        """The nodes, as `jetray status` on a storage host shows them. It may show none."""
        host = next(host for host in self.ray.storage if host.is_on)
        code, output = await host.attempt(f"jetray status --json --data {DATA}")
        return json.loads(output)["nodes"] if code == 0 else []

    async def wait_for_nodes(self):
        """Waits until the first three nodes are ready, with their names, at the new addresses."""

        async def back():
            ready = [
                each for each in await self.nodes() if each["ready"] and each["id"] in self.names
            ]
            urls = {f"{address}:{CLIENT_PORT}" for address in self.storage_addresses()}
            return {node["url"] for node in ready} == urls and ready

        assert {node["id"]: node["name"] for node in await until(back)} == self.names

    def check_placement(self):
        assert not jetray_processes(self.head) and not jetray_processes(self.ray.bare)
        for host in self.ray.storage:
            processes = jetray_processes(host)
            assert processes and {each.nice() for each in processes} == {psutil.Process().nice()}

    async def check_owner(self):
        """The owner's actor has kept its state, and the request to the autoscaler stands."""
        view = await self.ray.owners_view()
        self.owner_calls += 1
        assert view["calls"] == self.owner_calls and view["niceness"] >= 15, view
        assert view["all_free"], view

        async def is_requested():  # the autoscaler takes a few seconds to show a new request
            return "{'owned': 1}: 7" in await self.head.output("ray status")

        await until(is_requested)
        assert {actor["namespace"] for actor in view["actors"]} <= {"owner", "jetray"}
        return view

    def check_secrets(self, wiretap, token):
        self.log("look for secrets on the wire, and in Ray's files")
        wiretap.stop()
        data = [host.home / "volume/data" for host in self.ray.storage]
        cluster = json.loads((data[0] / "cluster.json").read_text())
        secrets = [PASSWORD, cluster["secret"], cluster["certificate"].split("\n")[2]]
        assert [wiretap.ports_with(secret) for secret in secrets] == [set()] * len(secrets)
        assert wiretap.ports_with(token) == {CLIENT_PORT}  # the clients here use no TLS
        assert wiretap.ports_with(DATA), "Ray's own traffic should be readable"
        for host in self.ray.hosts:
            for path in filter(lambda path: path.is_file(), host.disk.glob("ray/session_2*/**/*")):
                text = path.read_bytes()
                assert not any(each.encode() in text for each in [*secrets, token]), path
        assert not [path for each in data for path in each.glob("**/*") if is_open_to_others(path)]

    async def mistakes(self):
        self.log("deploy with a wrong label, no jetray, a busy port, and unusable directories")
        addresses = self.storage_addresses()
        await self.refused(
            self.deploy_command(label="storage=jetry"),
            "no Ray node has the label storage=jetry. The values of storage are jetray",
        )
        await self.refused(
            self.deploy_command(label=BARE_LABEL),
            f"{self.ray.bare.address}: jetray is not installed",
        )
        await self.refused(
            self.deploy_command(data=ROOT / "no-data"), *addresses, "Read-only file system"
        )
        self.settings = {"hosts": {"port": SSH_PORT}}
        await self.refused(self.deploy_command(), "Address already in use. Set hosts.port")
        self.settings = {}
        with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:  # which every host sees
            await self.refused(self.deploy_command(data=shared), "is also the data directory of")

        self.log("deploy from a machine outside Ray, and on a machine with two Ray nodes")
        spare = self.ray.spare
        spare.boot()
        outside = f"jetray deploy --ray {self.ray.address} --label {LABEL} --data {DATA}"
        await self.refused(outside, "on a machine of the Ray cluster", host=spare)
        for _ in range(2):
            await self.ray.start_raylet(spare, "twice=yes")
        twice = self.deploy_command(label="twice=yes")
        await self.refused(twice, f"is also the data directory of the Ray node on {spare.address}")
        spare.cut_power()
        shutil.rmtree(spare.home / "volume")
        assert [each["name"] for each in (await self.check_owner())["actors"]] == ["counter@home"]

    async def deploy_again(self):
        self.log("deploy again, which restarts nothing; and with another directory or label")
        before = {node["id"]: node["life"] for node in await self.nodes()}
        assert "Restarting" not in await self.deploy()
        await self.refused(self.deploy_command(data=f"{HOME}/other"), "To change the directory")
        await self.refused(self.deploy_command(label=BARE_LABEL), "To change the label")
        await self.refused(f"jetray config reload jetray.yaml --data {DATA}", "jetray deploy")
        assert {node["id"]: node["life"] for node in await self.nodes()} == before

    async def change_settings(self):
        self.log("deploy with a new login and a tag, and then `jetray restart n2`")
        words = shlex.split(await self.head.output("jetray env"))
        [token] = [word.removeprefix("NATS_TOKEN=") for word in words if "NATS_TOKEN" in word]
        self.settings = {
            "token": token,
            "accounts": {"A": {"users": {"planted": {"password": PASSWORD}}}},
            "nodes": {"n1": {"tags": ["ssd"]}},
        }
        before = {node["name"]: node["life"] for node in await self.nodes()}
        assert "to apply nodes.n1" in await self.deploy()
        await self.head.output("jetray restart n2")
        nodes = {node["name"]: node for node in await self.nodes()}
        assert {name: nodes[name]["life"] - before[name] for name in before} == {
            "n1": 1,
            "n2": 2,
            "n3": 1,
        }
        assert nodes["n1"]["tags"] == ["ssd"]
        self.settings["hosts"] = {"link_port": 7222}
        await self.refused(
            self.deploy_command(), "to change hosts.link_port, run `jetray undeploy`"
        )
        del self.settings["hosts"]

    def supervisors_host(self):
        [host] = [
            host
            for host in self.ray.storage
            if any("Supervisor" in " ".join(each.cmdline()) for each in jetray_processes(host))
        ]
        return host

    async def move_a_host(self):
        host = self.supervisors_host()
        self.log(f"cut the power of {host.address}, the supervisor's, and boot it at a new address")
        host.cut_power()
        await self.publisher.wait_for_traffic()
        await self.ray.join(host, 20)
        await self.wait_for_nodes()
        self.log("it is back")

    async def move_every_host(self):
        self.log("cut the power of every storage host, and boot each at another's address or a new")
        numbers = [int(address.rpartition(".")[2]) for address in self.storage_addresses()]
        for host in self.ray.storage:
            host.cut_power()
        for host, number in zip(self.ray.storage, [*numbers[1:], 30], strict=True):
            await self.ray.join(host, number)
        await self.wait_for_nodes()
        self.log("they are back")
        assert "3 of 3 nodes are up" in await self.head.output("jetray status")
        if self.settings:
            assert {node["name"]: node["tags"] for node in await self.nodes()}["n1"] == ["ssd"]

    async def copy_a_disk(self):
        self.log("add a host with a copy of another's disk")
        original, spare = self.ray.storage[0], self.ray.spare
        skipped = shutil.ignore_patterns("replicas", "reserve", "*.new")
        shutil.copytree(original.home / "volume", spare.home / "volume", ignore=skipped)
        await self.ray.join(spare)
        await self.refused(self.deploy_command(), f"{spare.address} gets no node", "is a copy")
        assert not any("jetray." in " ".join(each.cmdline()) for each in jetray_processes(spare))
        spare.cut_power()
        shutil.rmtree(spare.home / "volume")

    async def add_and_retire(self):
        self.log("add an empty host at an old address, which becomes n4; drain and remove it")
        spare, taken = self.ray.spare, self.storage_addresses()
        first = next((n for n in (3, 4, 5) if not any(at.endswith(f".{n}") for at in taken)), 40)
        await self.ray.join(spare, first)

        async def joined():
            return [node for node in await self.nodes() if node["ready"] and node["name"] == "n4"]

        [node] = await until(joined)
        assert node["id"] not in self.names and node["host"] == spare.address
        assert "n4 is empty" in await self.head.output("jetray node drain n4")
        assert "n4 has stopped" in await spare.output(f"jetray node stop --data {DATA}")
        spare.cut_power()
        await self.head.output("jetray node remove n4")

        self.log("stop a node by hand, and deploy to start it again")
        stop = f"jetray node stop --data {DATA}"
        assert "has stopped" in await self.ray.storage[1].output(stop)
        code, output = await self.ray.storage[2].attempt(f"{stop} --wait 2s")
        assert code == 1 and "would lose its quorum" in output, output
        await self.publisher.wait_for_traffic()
        await self.deploy()
        await self.wait_for_nodes()

    async def new_head(self):
        self.log("replace the head with an empty one, and give every host a new address")
        for host in self.ray.hosts:
            if host.is_on:
                host.cut_power()
        for state in self.head.disk / "ray", self.head.home / ".jetray":
            shutil.rmtree(state)
        await self.ray.start([51, 52, 53, 54, 55])
        self.owner_calls = 0
        await self.check_owner()
        self.log("jetray deploy")
        await self.deploy("--nodes 3")
        await self.wait_for_nodes()
        self.log("ready")

    async def undeploy(self):
        self.log("undeploy, which a memory stream holds up until it is forced")
        async with await self.publisher.connect() as client:
            js = client.jetstream(timeout=STEP_TIMEOUT_S)
            await js.add_stream(name="CACHE", storage="memory")
        undeploy = f"jetray undeploy --ray {self.ray.address} --yes"
        await self.refused(undeploy, "Stopping empties what is kept in memory", "CACHE", "--force")
        await self.publisher.wait_for_traffic()

        self.log("without its supervisor, undeploy cannot tell what it would empty")
        await self.head.output(f"python -c {shlex.quote(KILL_SUPERVISOR)}")
        await self.refused(undeploy, *self.storage_addresses(), "could not list them")
        await self.refused("jetray status", "run `jetray deploy` again")
        await self.deploy()
        assert "killed" not in await self.head.output(f"{undeploy} --force")
        await until(lambda: not any(map(jetray_processes, self.ray.storage)))
        assert [each["name"] for each in (await self.check_owner())["actors"]] == ["counter@home"]
        assert "not deployed" in await self.head.output(undeploy)

        self.log("deploy again")
        await self.deploy()
        await self.wait_for_nodes()
        self.check_placement()
