"""Runs the image as the Compose file says, and as `docker run` does, through stops and faults."""

import json
import os
import re
import shlex
import signal
import ssl
from pathlib import Path

import trustme

from tests.containers.client import (
    STREAM,
    Publisher,
    assert_refused,
    connect,
    exports,
    node_ids,
    until,
)
from tests.containers.container import Container, Mount, Spec, new_volume
from tests.containers.files import COMPOSE_FILE, run, shell_blocks, tool
from tests.containers.network import Sandbox, forward
from tests.support.waiting import eventually

DOCKER_GRACE_S = 10  # of `docker stop`, by default
OTHER_USER = (23456, 23456)  # which the image's /etc/passwd does not have


def compose_service():
    """The service as Compose itself reads it, which also checks the file against its schema."""
    command = [tool("docker-compose"), "--file", COMPOSE_FILE, "config", "--format=json"]
    [service] = json.loads(run(*command, env={}))["services"].values()
    return service


class DockerScenario:
    """Each step names a method."""

    SHORT_STEPS = ("first_start", "stop_and_recreate", "kill_and_restart")
    STEPS = (
        *SHORT_STEPS,
        "freeze_the_gateway",
        "kill_the_actors",
        "fill_tmp",
        "kill_ray",
        "stop_while_starting",
        "start_twice_on_one_volume",
        "change_the_settings",
        "docker_run_as_another_user",
    )

    def __init__(self, directory, network, images):
        self.directory = directory
        self.network = network
        self.image = images["jetray"]
        self.publisher = Publisher()
        self.service = compose_service()
        self.grace_s = int(self.service["stop_grace_period"].removesuffix("s"))
        self.settings = directory / "jetray.yaml"
        self.spec = self._compose_spec()
        self.container = None
        self.servers = []

    def _compose_spec(self):
        service, config = self.service, self.image.config
        assert service["read_only"] and service["cap_drop"] == ["ALL"]  # as every `Container` is
        mounts = []
        for entry in service["tmpfs"]:
            target, options = entry.split(":")
            mounts.append(Mount(target, None, options))
        for volume in service["volumes"]:
            target = volume["target"]
            if volume["type"] == "volume":
                source = new_volume(self.directory / volume["source"], self.image, target)
            else:
                source = self.directory / Path(volume["source"]).name
                run("cp", "--archive", volume["source"], source)
            mounts.append(Mount(target, source, "ro" if volume.get("read_only") else "rw"))
        return Spec(
            self.image.root,
            config["Entrypoint"] + (service["command"] or config["Cmd"]),
            self.image.env | service.get("environment", {}),
            tuple(map(int, config["User"].split(":"))),
            mounts,
            service["ulimits"]["nofile"],
        )

    async def launch(self):
        """Starts a container with a new address and a new host name."""
        sandbox = Sandbox(self.network, os.urandom(6).hex())
        container = Container(self.spec, sandbox, self.directory / f"{sandbox.hostname}.log")
        await container.start()
        return container

    async def recreate(self):
        self.container.sandbox.remove()
        self.container = await self.launch()

    async def is_healthy(self):
        assert self.container.exit_code is None, self.container.log.read_text()
        check = self.image.config["Healthcheck"]
        kind, *command = check["Test"]
        assert kind == "CMD"
        code, _ = await self.container.execute(*command, timeout_s=check["Timeout"] / 1e9)
        return code == 0

    async def is_unhealthy(self):
        return not await self.is_healthy()

    async def check(self):
        await until(self.is_healthy)
        await self.publisher.check()
        assert node_ids(await self.container.run("jetray", "status", "--json")) == self.ids
        assert exports(await self.container.run("jetray", "env")) == self.env

    async def first_start(self):
        self.container = await self.launch()
        for port in self.service["ports"]:
            self.servers.append(
                await forward(
                    port["host_ip"],
                    port["published"],
                    lambda port=port: [(self.container.sandbox.address, port["target"])],
                )
            )
        assert await self.is_unhealthy()
        await until(self.is_healthy)
        init = self.container.processes()[0]
        assert "up" in init.cmdline() and init.uids().effective != 0
        assert "Read-only" in (await self.container.execute("touch", "/var/tmp/file"))[1]
        self.env = exports(await self.container.run("jetray", "env"))
        await self.publisher.start(self.env, replicas=1)
        self.ids = node_ids(await self.container.run("jetray", "status", "--json"))
        assert self.env["NATS_TOKEN"] not in self.container.log.read_text()

    async def stop_and_recreate(self):
        assert await self.container.stop(self.grace_s) == 0
        await self.recreate()
        await self.check()

    async def kill_and_restart(self):
        """The locks and the run directory's name are left behind, and pids start from 1 again."""
        await self.container.kill()
        await self.container.start()
        await self.check()

    async def freeze_the_gateway(self):
        [gateway] = self.container.processes("jetray.gateway")
        gateway.suspend()
        assert await self.is_unhealthy()
        gateway.resume()
        await self.check()

    async def kill_the_actors(self):
        """Process 1 must also reap a process that it inherits, as from a `docker exec`."""
        actors = self.container.processes("ray::jetray")
        assert len(actors) >= 3
        for actor in actors:
            actor.kill()
        await self.container.run("sh", "-c", "sleep 0.1 &")
        await self.check()
        await until(lambda: not self.container.zombies(), 20)

    async def fill_tmp(self):
        """With no room for Ray's logs, the node still serves."""
        _, output = await self.container.execute(
            "dd", "if=/dev/zero", "of=/tmp/full", "bs=1M", "count=300"
        )
        assert "No space left" in output
        await self.check()
        await self.container.run("rm", "/tmp/full")

    async def kill_ray(self):
        """The container must end with an error, for its restart policy to start it again."""
        [raylet] = self.container.processes("raylet/raylet")
        raylet.kill()
        assert await self.container.wait(self.grace_s) == 1
        await self.container.start()
        await self.check()

    async def stop_while_starting(self):
        """Process 1 ignores a signal that it has no handler for, even SIGTERM."""
        assert await self.container.stop(self.grace_s, signal.SIGINT) == 0
        await self.recreate()
        await eventually(lambda: "psutil" in self.container.path("/proc/1/maps").read_text())
        assert await self.container.stop(self.grace_s) in (0, 128 + signal.SIGTERM), "in an import"
        for name in "gcs_server", "raylet/raylet", "ray::jetray":
            await self.recreate()
            await until(lambda name=name: self.container.processes(name))
            assert await self.container.stop(self.grace_s) == 0, f"with {name} just started"
        await self.recreate()
        await self.check()

    async def start_twice_on_one_volume(self):
        second = await self.launch()
        assert await second.wait(60) == 1
        [line] = second.log.read_text().splitlines()
        assert "in use" in line, line
        second.sandbox.remove()
        await self.check()

    async def change_the_settings(self):
        """After a mistake, it gets a token of the user's own, and TLS."""
        await self.publisher.close()
        assert await self.container.stop(self.grace_s) == 0
        self.settings.write_text("tokn: mine\n")
        await self.recreate()
        assert await self.container.wait(60) == 1
        assert "tokn" in self.container.log.read_text()

        authority, pem = trustme.CA(), self.directory / "server.pem"
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        self.spec.mounts.append(Mount("/etc/jetray/server.pem", pem, "ro"))
        files = "{cert_file: /etc/jetray/server.pem, key_file: /etc/jetray/server.pem}"
        self.settings.write_text(f"token: mine\ntls: {files}\n")
        await self.recreate()
        await until(self.is_healthy)
        context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        client = await connect(self.env["NATS_URL"], "mine", tls=context)
        info = await client.jetstream(timeout=60).stream_info(STREAM)
        assert info.state.last_seq >= max(self.publisher.acked)
        await client.close()

    async def docker_run_as_another_user(self):
        """The manual's `docker run`, with `--user`, and a directory in place of the volume."""
        await self.publisher.close()
        assert await self.container.stop(self.grace_s) == 0
        manual = shell_blocks("Docker", "Without Compose")[0].replace("\\\n", "")
        [words] = map(shlex.split, re.findall(r"^docker run .*", manual, re.M))
        assert words[-1] == self.service["image"] and "--read-only" in words
        volume = self.directory / "directory"
        volume.mkdir()
        os.chown(volume, *OTHER_USER)
        mounts = [
            Mount(words[words.index("--tmpfs") + 1], None, "mode=1777"),
            Mount(words[words.index("--volume") + 1].split(":")[1], volume),
        ]
        command = self.image.config["Entrypoint"] + self.image.config["Cmd"]
        env = self.image.env | exports(words[words.index("--env") + 1])
        self.spec = Spec(self.image.root, command, env, OTHER_USER, mounts)
        await self.recreate()
        await until(self.is_healthy)
        old_token = self.env["NATS_TOKEN"]
        self.env = exports(await self.container.run("jetray", "env"))
        await assert_refused(self.env["NATS_URL"], old_token)
        self.publisher = Publisher()
        await self.publisher.start(self.env, replicas=1)
        self.ids = node_ids(await self.container.run("jetray", "status", "--json"))
        assert await self.container.stop(DOCKER_GRACE_S) == 0
        await self.recreate()
        await self.check()

    async def close(self):
        await self.publisher.close()
        assert await self.container.stop(self.grace_s) == 0
        self.container.sandbox.remove()
        for server in self.servers:
            server.close()
