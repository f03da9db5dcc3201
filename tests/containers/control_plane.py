"""A real Kubernetes control plane on loopback, with the real KubeRay operator and no kubelet."""

import asyncio
import json
import os
import secrets
import subprocess

import aiohttp
import trustme

from tests.containers.client import until
from tests.containers.files import TOOLS, run, tool
from tests.containers.network import GATEWAY, SERVICES

URL = "https://127.0.0.1:6443"
ETCD_URL = "http://127.0.0.1:2379"
NAMESPACE = "broker"
CONTROLLERS = "disruption,endpointslice,garbagecollector,persistentvolume-binder,serviceaccount"


class ControlPlane:
    def __init__(self, directory):
        self.directory = directory
        self._processes = []
        self._token = secrets.token_hex(16)
        config = directory / "kubeconfig"
        self.env = {
            "KUBECONFIG": str(config),
            "HOME": str(directory),
            "PATH": f"{tool('kubectl').parent}:{os.defpath}",
        }
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        cluster = {"server": URL, "insecure-skip-tls-verify": True}
        contents = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | contents))

    def _start(self, program, *arguments):
        with (self.directory / f"{program}.log").open("w") as log:
            process = subprocess.Popen(
                [tool(program), *arguments],
                cwd=self.directory,
                env=self.env,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)

    async def start(self):
        (self.directory / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        trustme.CA().private_key_pem.write_to_path(self.directory / "accounts.key")
        self._session = aiohttp.ClientSession(
            URL,
            headers={"Authorization": f"Bearer {self._token}"},
            connector=aiohttp.TCPConnector(ssl=False),
        )
        self._start("etcd", "--data-dir=etcd")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={ETCD_URL}",
            "--bind-address=127.0.0.1",
            f"--advertise-address={GATEWAY}",
            "--cert-dir=certificates",
            "--token-auth-file=tokens",
            f"--service-cluster-ip-range={SERVICES}",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection",
        )
        await until(lambda: self.succeeds("kubectl get --raw /readyz"))
        await self.shell(
            f"kubectl create namespace {NAMESPACE}\n"
            f"kubectl label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted\n"
            f"kubectl create --filename {TOOLS}/crds\n"
            "kubectl wait --for condition=Established crd --all"
        )
        alone = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-controller-manager", *alone, f"--controllers={CONTROLLERS}")
        self._start("kube-scheduler", *alone)
        self._start("ray-operator", "--enable-leader-election=false")
        await until(lambda: self.succeeds("kubectl get serviceaccount default"))

    async def shell(self, commands, **options):
        """Runs shell commands that use kubectl, and returns their output."""
        command = ["bash", "-ec", commands]
        return await asyncio.to_thread(run, *command, env=self.env, timeout=600, **options)

    async def succeeds(self, command):
        return (await self.shell(f"{command} >/dev/null 2>&1 && echo yes || true")) == "yes\n"

    async def request(self, method, path, body=None):
        """Returns the answer, or None if there is no such object.

        A path that does not start with a slash is in the core API, within the namespace.
        """
        path = path if path.startswith("/") else f"/api/v1/namespaces/{NAMESPACE}/{path}"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"data": json.dumps(body), "headers": {"Content-Type": kind}} if body else {}
        async with self._session.request(method, path, **options) as response:
            assert response.ok or response.status == 404, await response.text()
            return await response.json() if response.ok else None

    async def items(self, path):
        return (await self.request("GET", path))["items"]

    async def close(self):
        await self._session.close()
        for process in self._processes:
            process.kill()
            process.wait()
