"""Operates the KubeRay manifest by the manual's commands, under a publisher, through faults."""

import asyncio
import json
import re
import shlex
import shutil
import time

import pytest

from loadtest.brokers import ROOT
from tests.containers.client import Publisher, assert_refused, exports, node_ids, until
from tests.containers.container import KILLED
from tests.containers.control_plane import NAMESPACE, ControlPlane
from tests.containers.files import MANIFEST, shell_blocks
from tests.containers.kubelet import Kubelet

HEAD = "headgroup"
STORAGE = ["storage-1", "storage-2", "storage-3"]
HEAD_OUTAGE_S = 75  # a raylet's default patience is 60 s
MAX_PAUSE_S = 30  # in acks, while a majority of the pods serves


def example(heading, index=0):
    return shell_blocks("Kubernetes", heading)[index]


class KubernetesScenario:
    """Each step names a method."""

    SHORT_STEPS = ("first_start", "drain_a_machine")
    STEPS = (
        *SHORT_STEPS,
        "freeze_a_pod",
        "kill_a_container",
        "lose_a_machine",
        "lose_the_head",
        "lose_everything",
        "change_the_settings",
        "stop_and_start",
        "lose_the_heads_volume",
        "upgrade",
    )

    def __init__(self, directory, network, images):
        self.directory = directory
        self.api = ControlPlane(directory)
        [self.image] = re.findall(r"image: &image (\S+)", MANIFEST.read_text())
        self.kubelet = Kubelet(directory, network, self.api, {self.image: images["jetray"]})
        self.publisher = Publisher()
        self.manifest = directory / MANIFEST.relative_to(ROOT)  # the user's copy
        self.manifest.parent.mkdir()
        self.manifest.write_text(MANIFEST.read_text())

    async def shell(self, commands):
        return await self.api.shell(commands, cwd=self.directory)

    def edit(self, old, new):
        text = self.manifest.read_text()
        assert text.count(old) == 1, old
        self.manifest.write_text(text.replace(old, new))

    @property
    def pods(self):
        return {pod.group: pod for pod in self.kubelet.pods.values() if not pod.terminating}

    def actors(self):
        pods = (self.pods[group] for group in STORAGE)
        return [pod.containers["ray"].processes("jetray.gateway") for pod in pods]

    async def identities(self):
        """The name and id of each node, and the identity on each volume."""
        status = await self.pods[STORAGE[0]].containers["ray"].run("jetray", "status", "--json")
        files = sorted(self.kubelet.claims.glob("*/data/node/node.json"))
        return node_ids(status), {file: json.loads(file.read_text())["id"] for file in files}

    async def wait_for_pods(self):
        await until(lambda: sum(pod.is_ready for pod in self.pods.values()) == 1 + len(STORAGE))

    async def check(self):
        await self.wait_for_pods()
        await self.publisher.check()
        assert await self.identities() == self.ids

        async def all_replicas_are_current():
            container = self.pods[STORAGE[0]].containers["ray"]
            status = json.loads(await container.run("jetray", "status", "--json"))
            [stream] = status["streams"]
            return [each["running"] and not each["problem"] for each in stream["replicas"]] == [
                True
            ] * 3

        await until(all_replicas_are_current)
        for pod in self.pods.values():
            for container in pod.containers.values():
                await until(lambda container=container: not container.zombies(), 20)

    async def environment(self):
        """Runs the manual's `kubectl exec`, which the API server would pass on to a kubelet."""
        script = example("First start", 1)
        printed = await self.shell(script.replace("kubectl exec", "printf '%q ' "))
        name, separator, *command = shlex.split(printed)
        assert separator == "--"
        return exports(
            await self.kubelet.pods[name.removeprefix("pod/")].containers["ray"].run(*command)
        )

    async def first_start(self):
        await self.api.start()
        await self.kubelet.start()
        # Any warning, such as of an unknown field, is an error.
        await self.shell(f"kubectl apply --dry-run=server --warnings-as-errors -f {MANIFEST}")
        await self.shell(example("First start"))
        assert len({self.pods[group].spec["nodeName"] for group in STORAGE}) == len(STORAGE)
        for pod in self.pods.values():
            container = pod.containers["ray"]
            assert "start" in container.processes()[0].cmdline(), "process 1 is not `ray start`"
            assert await pod.probe("livenessProbe")
        self.env = await self.environment()
        assert set(self.env["NATS_URL"].split(",")) == {f"nats://jetray.{NAMESPACE}.svc:4222"}
        await self.publisher.start(self.env, replicas=3)
        self.ids = await self.identities()
        assert sorted(self.ids[0].values()) == sorted(self.ids[1].values())
        await self.check()

    async def drain_a_machine(self):
        """The disruption budget lets one pod go, and no second one until the first is back."""
        first, second = self.pods[STORAGE[0]], self.pods[STORAGE[1]]
        await self.shell("kubectl wait --for jsonpath={.status.disruptionsAllowed}=1 pdb/jetray")
        drain = "kubectl drain --delete-emptydir-data --pod-selector jetray=storage"
        draining = asyncio.create_task(self.shell(f"{drain} {first.spec['nodeName']}"))
        await until(lambda: first.terminating)
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": second.name},
        }
        with pytest.raises(AssertionError, match="disruption budget"):
            await self.api.request("POST", f"pods/{second.name}/eviction", eviction)
        await draining
        self.assert_stopped_cleanly(first)
        await self.publisher.wait_for_acks(MAX_PAUSE_S)
        await self.check()
        await self.shell(f"kubectl uncordon {first.spec['nodeName']}")

    def assert_stopped_cleanly(self, pod):
        for name, (hook_code, code) in pod.stop_results.items():
            assert not hook_code, (pod.directory / "preStop.log").read_text()
            assert code != KILLED, f"{name} in {pod.name} outlasted its grace period"
        assert pod.stop_results.keys() == pod.specs.keys()

    async def freeze_a_pod(self):
        pod = self.pods[STORAGE[1]]
        processes = pod.containers["ray"].processes()
        for process in processes:
            process.suspend()
        assert not await pod.probe("livenessProbe")
        await until(lambda: not pod.is_ready)
        await self.publisher.wait_for_acks(MAX_PAUSE_S)
        for process in processes:
            process.resume()
        await self.check()

    async def kill_a_container(self):
        """It comes back with the same address, and with the sockets that it left in /tmp."""
        pod = self.pods[STORAGE[2]]
        await pod.containers["ray"].kill()
        await until(lambda: not pod.is_ready)
        await self.check()
        assert self.pods[STORAGE[2]] is pod

    async def lose_a_machine(self):
        """Takes the one with jetray's supervisor, which starts the nodes."""
        [pod] = [
            each for each in self.pods.values() if each.containers["ray"].processes("upervisor")
        ]
        await pod.remove()
        await self.publisher.wait_for_acks(MAX_PAUSE_S)
        await self.check()

    async def lose_the_head(self):
        """The nodes serve without it, and its successor at another address restarts none."""
        actors = self.actors()
        await self.shell("kubectl cordon --selector kubernetes.io/hostname")
        await self.pods[HEAD].remove()
        deadline = time.monotonic() + HEAD_OUTAGE_S
        while time.monotonic() < deadline:
            await self.publisher.wait_for_acks(MAX_PAUSE_S)
            probes = [self.pods[group].probe("livenessProbe") for group in STORAGE]
            assert all(await asyncio.gather(*probes)), "a pod would be restarted for want of a head"
        await self.shell("kubectl uncordon --selector kubernetes.io/hostname")
        await self.check()
        assert self.actors() == actors

    async def upgrade(self):
        old = self.pods.values()
        self.kubelet.images["jetray:next"] = self.kubelet.images[self.image]
        self.edit(self.image, "jetray:next")
        upgrading = asyncio.create_task(self.shell(example("Upgrading")))
        while not upgrading.done():
            assert sum(pod.is_ready for pod in self.pods.values() if pod.group != HEAD) >= 2
            await self.publisher.wait_for_acks(MAX_PAUSE_S)
        await upgrading
        for pod in old:
            self.assert_stopped_cleanly(pod)
        await self.check()
        assert {pod.specs["ray"]["image"] for pod in self.pods.values()} == {"jetray:next"}

    async def lose_everything(self):
        await asyncio.gather(*(pod.remove() for pod in self.pods.values()))
        await self.check()

    async def stop_and_start(self):
        old = self.pods.values()
        await self.shell(example("Stopping"))
        for pod in old:
            self.assert_stopped_cleanly(pod)
        await self.shell(example("First start"))
        await self.check()
        assert await self.environment() == self.env

    async def lose_the_heads_volume(self):
        """A head with no state ends every raylet. The storage pods' volumes are enough."""
        await self.shell("kubectl cordon --selector kubernetes.io/hostname")
        await self.pods[HEAD].remove()
        shutil.rmtree(self.kubelet.claims / "jetray-head")
        await self.shell("kubectl uncordon --selector kubernetes.io/hostname")
        await self.check()

    async def change_the_settings(self):
        """After a mistake, which stops nothing, the cluster gets a token from a Secret."""
        actors, comment = self.actors(), "# docs/reference/configuration.md lists every key."
        self.edit(comment, "token: ${JETRAY_TOKEN}")
        await self.shell(example("Settings"))

        def is_refused():
            container = HEAD in self.pods and self.pods[HEAD].containers.get("deploy")
            return container and container.exit_code and "JETRAY_TOKEN" in container.log.read_text()

        await until(is_refused)
        await self.publisher.check()

        await self.shell(f"TOKEN=mine\n{example('Settings', 1)}")
        await self.wait_for_pods()
        await assert_refused(self.env["NATS_URL"], self.env["NATS_TOKEN"])
        self.env["NATS_TOKEN"] = "mine"
        await self.publisher.close()
        await self.publisher.start(self.env, replicas=3)
        await self.check()
        assert self.actors() == actors

    async def close(self):
        await self.publisher.close()
        await self.kubelet.close()
        for pod in self.pods.values():
            await pod.remove()
        await self.api.close()
