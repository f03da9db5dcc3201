"""Stands in for the machines of a Kubernetes cluster: their kubelets, volumes, DNS and proxy."""

import asyncio
import os
import traceback

from tests.containers.control_plane import NAMESPACE
from tests.containers.network import forward
from tests.containers.pod import Pod

MACHINES = 4
POLL_S = 0.5
SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"


class Kubelet:
    def __init__(self, directory, network, api, images):
        """`images` has each image by its name."""
        self.directory = directory
        self.claims = directory / "claims"
        self.network = network
        self.api = api
        self.images = images
        self.pods = {}  # every pod that there has been, by name
        self._endpoints = {}  # by service and port: the addresses and ports of the ready pods
        self._servers = {}
        self._tasks = set()

    def spawn(self, coroutine):
        """Runs a task. If it fails, the whole run ends."""

        def done(task):
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                traceback.print_exception(task.exception())
                os._exit(1)

        task = asyncio.create_task(coroutine)
        task.add_done_callback(done)
        self._tasks.add(task)
        return task

    async def start(self):
        room = {"cpu": "8", "memory": "32Gi", "pods": "10"}
        for name in (f"machine-{number}" for number in range(MACHINES)):
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            status = {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
            await self.api.request(
                "POST", "/api/v1/nodes", {"metadata": metadata, "status": status}
            )
            volume = {
                "capacity": {"storage": "1Ti"},
                "accessModes": ["ReadWriteOnce"],
                "hostPath": {"path": "/unused"},  # a claim's files are kept under its name
            }
            body = {"metadata": {"name": name}, "spec": volume}
            await self.api.request("POST", "/api/v1/persistentvolumes", body)
        self.spawn(self._reconcile())

    async def _reconcile(self):
        while True:
            await self._update_pods()
            await self._update_services()
            await asyncio.sleep(POLL_S)

    async def _update_pods(self):
        for resource in await self.api.items("pods"):
            name = resource["metadata"]["name"]
            if name not in self.pods and "nodeName" in resource["spec"]:
                self.pods[name] = Pod(self, resource)
            pod = self.pods.get(name)
            if pod and "deletionTimestamp" in resource["metadata"] and not pod.terminating:
                self.spawn(pod.terminate())

    async def _update_services(self):
        slices = await self.api.items(SLICES)
        for service in await self.api.items("services"):
            name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
            ready = [
                (endpoint["addresses"][0], {port["name"]: port["port"] for port in each["ports"]})
                for each in slices
                if each["metadata"]["labels"]["kubernetes.io/service-name"] == name
                for endpoint in each["endpoints"] or ()
                if endpoint["conditions"]["ready"]
            ]
            if address == "None":  # a headless service's name resolves to its pod
                address = ready[0][0] if ready else None
            else:
                for port in service["spec"]["ports"]:
                    key = address, port["port"]
                    self._endpoints[key] = [(host, ports[port["name"]]) for host, ports in ready]
                    if key not in self._servers:
                        self.network.add_address(address)
                        self._servers[key] = await forward(*key, lambda k=key: self._endpoints[k])
            for suffix in "", ".cluster.local":
                self.network.set_address(f"{name}.{NAMESPACE}.svc{suffix}", address)

    async def close(self):
        for task in self._tasks:
            task.cancel()
        for server in self._servers.values():
            server.close()
