"""Runs one pod as a kubelet does: its volumes, containers, probes, restarts and hooks.

A field of a container that is not carried out here is an error, so that none is quietly ignored.
"""

import asyncio
import base64
import os
import re
import time

import aiohttp

from tests.containers.client import POLL_S
from tests.containers.container import Container, Mount, Spec
from tests.containers.network import Sandbox

CARRIED_OUT = {
    *("name", "image", "command", "args", "env", "envFrom", "volumeMounts", "securityContext"),
    *("ports", "readinessProbe", "livenessProbe", "lifecycle"),
}
WITHOUT_EFFECT = {
    "resources",
    "imagePullPolicy",
    "terminationMessagePath",
    "terminationMessagePolicy",
}
RESTART_DELAY_S = 2


def expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), text)


class Pod:
    def __init__(self, kubelet, resource):
        self.kubelet = kubelet
        self.resource = resource
        self.spec = resource["spec"]
        self.name = resource["metadata"]["name"]
        self.group = resource["metadata"]["labels"]["ray.io/group"]
        self.directory = kubelet.directory / self.name
        self.directory.mkdir()
        self.sandbox = Sandbox(kubelet.network, self.name, self.spec.get("shareProcessNamespace"))
        self.specs = {each["name"]: each for each in self.spec["containers"]}
        self.containers = {}
        self.ready = dict.fromkeys(self.specs, False)
        self.terminating = False
        self.stop_results = {}  # by container: the exit codes of its preStop hook and of itself
        self._running = kubelet.spawn(self._run())

    @property
    def is_ready(self):
        return all(self.ready.values()) and not self.terminating

    async def _run(self):
        await self._report("Pending")
        self._volumes = {each["name"]: await self._volume(each) for each in self.spec["volumes"]}
        for spec in self.spec.get("initContainers", ()):
            container = await self._start(spec)
            assert await container.wait(600) == 0, container.log.read_text()
            del self.containers[spec["name"]]
        await self._report("Running")
        await asyncio.gather(*map(self._keep_running, self.specs.values()))

    async def _report(self, phase="Running"):
        condition = {"type": "Ready", "status": str(self.is_ready)}
        address = self.sandbox.address
        status = {"phase": phase, "podIP": address, "podIPs": [{"ip": address}]}
        body = {"status": status | {"conditions": [condition]}}
        await self.kubelet.api.request("PATCH", f"pods/{self.name}/status", body)

    async def _volume(self, volume):
        """Returns the volume's directory, or None for a tmpfs."""
        directory = self.directory / volume["name"]
        if claim := volume.get("persistentVolumeClaim"):
            directory, mode = self.kubelet.claims / claim["claimName"], 0o2775
            (directory / "lost+found").mkdir(0o700, parents=True, exist_ok=True)
        elif source := volume.get("configMap"):
            directory.mkdir()
            mode = 0o2755
            config_map = await self.kubelet.api.request("GET", f"configmaps/{source['name']}")
            for name, text in config_map["data"].items():
                (directory / name).write_text(text)
        elif volume["emptyDir"].get("medium") == "Memory":
            return None
        else:
            directory.mkdir()
            mode = 0o2777
        os.chown(directory, 0, self.spec["securityContext"]["fsGroup"])
        directory.chmod(mode)
        return directory

    async def _secret(self, name):
        secret = await self.kubelet.api.request("GET", f"secrets/{name}")
        return secret and {k: base64.b64decode(v).decode() for k, v in secret["data"].items()}

    async def _env(self, spec):
        env, metadata = {}, self.resource["metadata"]
        fields = {f"metadata.labels['{key}']": value for key, value in metadata["labels"].items()}
        fields |= {f"metadata.{key}": metadata[key] for key in ("name", "namespace")}
        fields["status.podIP"] = self.sandbox.address
        for source in (each["secretRef"] for each in spec.get("envFrom", ())):
            values = await self._secret(source["name"])
            assert values or source["optional"]
            env |= values or {}
        for entry in spec["env"]:
            match entry.get("valueFrom"):
                case None:
                    env[entry["name"]] = expand(entry.get("value", ""), env)
                case {"fieldRef": {"fieldPath": path}}:
                    env[entry["name"]] = fields[path]
                case source:
                    source = source["secretKeyRef"]
                    env[entry["name"]] = (await self._secret(source["name"]))[source["key"]]
        return env

    async def _start(self, spec):
        assert spec.keys() <= CARRIED_OUT | WITHOUT_EFFECT, spec.keys()
        assert spec["securityContext"]["readOnlyRootFilesystem"]
        image, env = self.kubelet.images[spec["image"]], await self._env(spec)
        command = [expand(word, env) for word in spec["command"] + spec["args"]]
        security = self.spec["securityContext"]
        user = security["runAsUser"], security["runAsGroup"], security["fsGroup"]
        mounts = []
        for mount in spec["volumeMounts"]:
            source = self._volumes[mount["name"]]
            options = "mode=1777" if source is None else "ro" if mount.get("readOnly") else "rw"
            mounts.append(Mount(mount["mountPath"], source, options))
        container = self.containers[spec["name"]] = Container(
            Spec(image.root, command, image.env | env, user, mounts),
            self.sandbox,
            self.directory / f"{spec['name']}.log",
        )
        await container.start()
        return container

    async def _keep_running(self, spec):
        while True:
            container = await self._start(spec)
            async with asyncio.TaskGroup() as probes:
                watchers = [
                    probes.create_task(self._watch(spec, kind))
                    for kind in ("readinessProbe", "livenessProbe")
                    if kind in spec
                ]
                await container.wait(float("inf"))
                for watcher in watchers:
                    watcher.cancel()
            await self._set_ready(spec, False)
            await asyncio.sleep(RESTART_DELAY_S)

    async def _set_ready(self, spec, ready):
        if self.ready[spec["name"]] != ready:
            self.ready[spec["name"]] = ready
            await self._report()

    async def _watch(self, spec, kind):
        probe, failures = spec[kind], 0
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        while True:
            failures = 0 if await self.probe(kind, spec["name"]) else failures + 1
            has_failed = failures >= probe["failureThreshold"]
            if kind == "livenessProbe" and has_failed:
                await self._stop(spec)
            elif kind == "readinessProbe" and (has_failed or not failures):
                await self._set_ready(spec, not has_failed)
            await asyncio.sleep(probe["periodSeconds"])

    async def probe(self, kind, name="ray"):
        """Makes one of a container's probes once, and returns whether it passed."""
        spec = self.specs[name]
        probe, timeout_s = spec[kind], spec[kind]["timeoutSeconds"]
        if "exec" in probe:
            command = probe["exec"]["command"]
            return (await self.containers[name].execute(*command, timeout_s=timeout_s))[0] == 0
        get = probe["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
        host = f"{self.sandbox.address}:{ports.get(get['port'], get['port'])}"
        url = f"{get['scheme'].lower()}://{host}{get['path']}"
        try:
            timeout = aiohttp.ClientTimeout(timeout_s)
            async with aiohttp.request("GET", url, timeout=timeout) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def _stop(self, spec):
        """Runs the preStop hook and then sends SIGTERM, both within the grace period."""
        container, hook_code = self.containers.get(spec["name"]), None
        if container is None or container.exit_code is not None:
            return
        grace_s = self.spec["terminationGracePeriodSeconds"]
        deadline = time.monotonic() + grace_s
        if "lifecycle" in spec:
            [(event, hook)] = spec["lifecycle"].items()
            assert event == "preStop"
            hook_code, output = await container.execute(*hook["exec"]["command"], timeout_s=grace_s)
            (self.directory / "preStop.log").write_text(output)
        code = await container.stop(deadline - time.monotonic())
        self.stop_results[spec["name"]] = hook_code, code

    async def terminate(self):
        """Stops the pod, which has been deleted, and tells the API server that it is gone."""
        self.terminating = True
        self._running.cancel()
        await asyncio.sleep(POLL_S)
        await asyncio.gather(*map(self._stop, self.specs.values()))
        await self.remove()

    async def remove(self):
        """Ends the pod at once, as if its machine had lost power, and deletes it by force."""
        self.terminating = True
        self._running.cancel()
        self.sandbox.unplug()
        for container in self.containers.values():
            await container.kill()
        self.sandbox.remove()
        await self.kubelet.api.request("DELETE", f"pods/{self.name}?gracePeriodSeconds=0")
