"""Boots a real systemd in namespaces, and installs and operates the unit as the manual says."""

import atexit
import os
import signal
import time
from pathlib import Path

import psutil

from loadtest.brokers import ROOT
from tests.containers.client import Publisher, assert_refused, connect, exports, node_ids, until
from tests.containers.container import Container, Mount, Spec
from tests.containers.files import UNIT, shell_blocks
from tests.containers.network import Sandbox

NAME = "broker.test"
MAX_EXPOSURE = 20  # as `systemd-analyze security` counts it, out of 100
POWER_OFF = signal.SIGRTMIN + 4
# systemd must see only a cgroup of its own, and must not change the kernel's settings.
CONFINE = "mount -t cgroup2 none sys/fs/cgroup && mount --bind -o ro proc/sys proc/sys"


def new_cgroup():
    """Makes a cgroup below this process's own. It is emptied and removed at exit."""
    top = next(p.mountpoint for p in psutil.disk_partitions(all=True) if p.fstype == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    cgroup = Path(top, own, f"jetray-test-{os.urandom(4).hex()}")
    cgroup.mkdir()

    @atexit.register
    def remove():
        (cgroup / "cgroup.kill").write_text("1")
        while "populated 1" in (cgroup / "cgroup.events").read_text():
            time.sleep(0.05)
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)

    return cgroup


class SystemdScenario:
    """Each step names a method."""

    SHORT_STEPS = ("first_start", "restart")
    STEPS = (*SHORT_STEPS, "kill_the_service", "reboot", "cut_the_power", "change_the_settings")

    def __init__(self, directory, network, images):
        self.directory = directory
        self.network = network
        self.publisher = Publisher()
        image = images["machine"]
        mounts = [
            Mount("/run", None, "exec,mode=755"),
            Mount("/src/deploy", UNIT.parent, "ro"),
            Mount("/src/jetray.yaml", ROOT / "jetray.yaml", "ro"),
        ]
        env = {"PATH": image.env["PATH"], "container": "jetray-test"}
        self.spec = Spec(image.root, ["/lib/systemd/systemd"], env, None, mounts, None, CONFINE)
        _, self.add_service, self.print_env = shell_blocks("systemd", "First start")

    async def boot(self):
        """Boots on the same disk as before, with a new address and a new host name."""
        sandbox = Sandbox(self.network, f"machine-{os.urandom(3).hex()}")
        self.network.set_address(NAME, sandbox.address)
        self.machine = Container(self.spec, sandbox, self.directory / "machine.log")
        enter = 'echo $$ >"$0/cgroup.procs" && exec unshare --cgroup "$@"'
        await self.machine.start(["sh", "-c", enter, new_cgroup()])

        async def has_booted():
            assert self.machine.exit_code is None, self.machine.log.read_text()
            _, state = await self.machine.execute("systemctl", "is-system-running")
            return state.startswith(("running", "degraded"))

        await until(has_booted)

    async def shell(self, commands):
        return await self.machine.run("bash", "-ec", f"cd /src\n{commands}")

    async def show(self, name):
        return (await self.shell(f"systemctl show jetray --value --property {name}")).strip()

    async def node_ids(self):
        return node_ids(await self.shell(self.print_env.replace(" env ", " status --json ")))

    async def check(self):
        assert await self.show("ActiveState") == "active"
        await self.publisher.check()
        assert await self.node_ids() == self.ids

    async def first_start(self):
        await self.boot()
        await self.shell(self.add_service)
        env = exports(await self.shell(self.print_env))
        assert env["NATS_URL"] == f"nats://{self.machine.sandbox.address}:4222"
        await self.publisher.start(env | {"NATS_URL": f"nats://{NAME}:4222"}, replicas=1)
        self.token, self.ids = env["NATS_TOKEN"], await self.node_ids()
        assert {each.uids().real for each in self.machine.processes("ray::")}.isdisjoint({0})

        assert await self.shell("systemd-analyze verify jetray.service 2>&1") == ""
        await self.shell(f"systemd-analyze security --threshold={MAX_EXPOSURE} jetray.service")
        [gateway] = self.machine.processes("jetray.gateway")
        assert "Seccomp:\t2" in Path(f"/proc/{gateway.pid}/status").read_text()
        assert os.statvfs(f"/proc/{gateway.pid}/root/var").f_flag & os.ST_RDONLY

    async def restart(self):
        await self.shell(f"echo JETRAY_ADVERTISE={NAME} >/etc/jetray/environment")
        await self.shell("systemctl stop jetray")
        assert (await self.show("Result"), await self.show("ExecMainStatus")) == ("success", "0")
        assert not self.machine.processes("/opt/jetray") + self.machine.processes("ray::")
        await self.shell("systemctl start jetray")
        await self.check()
        assert exports(await self.shell(self.print_env))["NATS_URL"] == f"nats://{NAME}:4222"

    async def kill_the_service(self):
        await self.shell("systemctl kill --kill-whom=main --signal=KILL jetray")

        async def is_back():
            return await self.show("NRestarts") == "1" and await self.show("SubState") == "running"

        await until(is_back)
        await self.check()

    async def reboot(self):
        await self.machine.stop(60, POWER_OFF)
        self.machine.sandbox.remove()
        await self.boot()
        await self.check()

    async def cut_the_power(self):
        self.machine.sandbox.unplug()
        await self.machine.kill()
        self.machine.sandbox.remove()
        await self.boot()
        await self.check()

    async def change_the_settings(self):
        """A mistake fails a reload and a start, and says why. A new token needs no restart."""
        await self.shell("echo 'tokn: mine' >/etc/jetray/jetray.yaml")
        assert (await self.machine.execute("systemctl", "reload", "jetray"))[0] != 0
        await self.check()
        assert (await self.machine.execute("systemctl", "restart", "jetray"))[0] != 0
        assert "tokn" in await self.shell("journalctl --unit jetray --lines 10")

        await self.shell("echo >/etc/jetray/jetray.yaml; systemctl restart jetray")
        await self.check()
        pid = await self.show("MainPID")
        await self.shell("echo 'token: mine' >/etc/jetray/jetray.yaml; systemctl reload jetray")
        await assert_refused(f"nats://{NAME}:4222", self.token)
        await (await connect(f"nats://{NAME}:4222", "mine")).close()
        assert await self.show("MainPID") == pid

    async def close(self):
        await self.publisher.close()
        await self.machine.stop(60, POWER_OFF)
        self.machine.sandbox.remove()
