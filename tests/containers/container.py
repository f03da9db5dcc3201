"""Runs an image's command as process 1 of new namespaces, as a container runtime would.

The root is the image's, read-only. The process has no capabilities, and can gain none. There is no
seccomp filter, and no limit on its memory or CPU.
"""

import asyncio
import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.containers.files import run
from tests.support.waiting import eventually

DEVICES = ["null", "zero", "full", "random", "urandom", "tty"]
KILLED = 128 + signal.SIGKILL
SHM = "size=64m,mode=1777"  # what Docker and containerd give a container


@dataclass
class Mount:
    target: str
    source: Path | None = None  # None for a tmpfs
    options: str = "rw"


@dataclass
class Spec:
    root: Path
    command: list
    env: dict
    user: tuple | None  # the uid, the gid and any more groups. None is root, with its capabilities.
    mounts: list = field(default_factory=list)
    open_files: int | None = None
    before_pivot: str = ""  # shell commands, run in the new root


class Container:
    def __init__(self, spec, sandbox, log):
        self.spec = spec
        self.sandbox = sandbox
        self.log = log
        self._parent = self._init = self._mounts = None

    async def start(self, launcher=()):
        """Returns once the mounts are made. `launcher` is a command to start it all with."""
        self._killed = False
        own_pids = [] if self.sandbox.shares_pids else ["--pid", "--kill-child"]
        namespaces = ["unshare", "--mount", *own_pids]
        with self.log.open("ab") as log:
            self._parent = subprocess.Popen(
                [*launcher, *self.sandbox.enter, *namespaces, "bash", "-euc", self._script()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        def entered():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._parent.pid).children():
                    self._init = child
                    return "pivot_root" not in " ".join(child.cmdline())
            return self.exit_code is not None

        await eventually(entered)
        if self.sandbox.shares_pids:
            self._mounts = os.open(f"/proc/{self._init.pid}/ns/mnt", os.O_RDONLY)

    def _script(self):
        spec, quote = self.spec, shlex.quote
        scratch = self.log.with_suffix(".root")  # has what is written to the root, if it can be
        mounts = [
            Mount("/dev/shm", None, SHM),
            Mount("/etc/hosts", self.sandbox.network.hosts_file, "ro"),
            Mount("/etc/resolv.conf", Path("/dev/null"), "ro"),
            *spec.mounts,
        ]
        lines = [
            f"mkdir -p {scratch}/{{upper,work,root}} && cd {scratch}",
            f"mount -t overlay none -o lowerdir={spec.root},upperdir=upper,workdir=work root",
            "cd root && mount -t proc none proc && mount -t sysfs -o ro none sys",
            "mount -t tmpfs -o mode=755 none dev && ln -s /proc/self/fd dev/fd",
            "mkdir dev/pts && mount -t devpts none dev/pts && ln -s pts/ptmx dev/ptmx",
            *(f"touch dev/{name} && mount --bind /dev/{name} dev/{name}" for name in DEVICES),
        ]
        for mount in mounts:
            target = quote(f".{mount.target}")
            if mount.source is None:
                options = f"nosuid,nodev,noexec,{mount.options}"
                lines.append(f"mkdir -p {target} && mount -t tmpfs -o {options} none {target}")
            else:
                make = "mkdir -p" if mount.source.is_dir() else "install -D /dev/null"
                lines.append(f"[ -e {target} ] || {make} {target}")
                lines.append(f"mount --bind -o {mount.options} {quote(str(mount.source))} {target}")
        lines += [spec.before_pivot, "pivot_root . mnt && cd / && umount --lazy /mnt"]
        if spec.user:
            lines.append("mount -o remount,bind,ro /")
        if spec.open_files:  # root may lack the right to raise the hard limit
            lines.append(f"ulimit -n {spec.open_files} 2>/dev/null || ulimit -n hard")
        return "\n".join([*lines, f"exec {shlex.join(self._as_user(spec.command))}"])

    def _as_user(self, command):
        env = {"HOSTNAME": self.sandbox.hostname} | self.spec.env
        command = ["/usr/bin/env", "-i", *(f"{k}={v}" for k, v in env.items()), *command]
        if not self.spec.user:
            return command
        uid, *groups = self.spec.user
        ids = [f"--reuid={uid}", f"--regid={groups[0]}", f"--groups={','.join(map(str, groups))}"]
        return ["/usr/bin/setpriv", *ids, "--bounding-set=-all", "--no-new-privs", *command]

    @property
    def exit_code(self):
        """None while it runs. As with Docker, a death by a signal is 128 plus its number."""
        code = self._parent.poll()
        if code and self._killed:  # some versions of unshare cannot pass SIGKILL on
            return KILLED
        return 128 - code if code and code < 0 else code

    async def execute(self, *command, timeout_s=300):
        """Runs a command inside, as `docker exec` does. Returns its exit code and its output."""
        enter = ["nsenter", f"--target={self._init.pid}", "--all", "--root", "--wd"]
        limit = ["/usr/bin/timeout", "--signal=KILL", str(timeout_s)]
        done = await asyncio.to_thread(
            subprocess.run,
            [*enter, *limit, *self._as_user(command)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout + (done.stderr if done.returncode else "")

    async def run(self, *command):
        code, output = await self.execute(*command)
        assert code == 0, f"{shlex.join(command)} exited with {code}:\n{output}"
        return output

    async def wait(self, timeout_s):
        """Returns the exit code, or None if it still runs after that time."""
        deadline = time.monotonic() + timeout_s
        while self.exit_code is None and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.exit_code is not None and self._mounts:
            self._kill_leftovers()
        return self.exit_code

    def _kill_leftovers(self):
        """Ends what outlives the main process, which is possible if that was not process 1."""
        for process in psutil.process_iter():
            with suppress(OSError, psutil.NoSuchProcess):
                if os.path.samestat(os.stat(f"/proc/{process.pid}/ns/mnt"), os.fstat(self._mounts)):
                    process.kill()
        os.close(self._mounts)
        self._mounts = None

    async def stop(self, grace_s, number=signal.SIGTERM):
        """Signals process 1, and kills it after the grace period. Returns the exit code."""
        with suppress(psutil.NoSuchProcess):
            self._init.send_signal(number)
        if await self.wait(grace_s) is None:
            await self.kill()
        return self.exit_code

    async def kill(self):
        self._killed = self._killed or self.exit_code is None
        with suppress(psutil.NoSuchProcess):
            self._init.kill()
        assert await self.wait(60) is not None

    def processes(self, name=""):
        """The processes whose command lines have `name` in them, from process 1 on."""
        found = []
        for process in [self._init, *self._init.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE and name in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def zombies(self):
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() == psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def path(self, inside):
        """The path by which this process reaches a file in the container."""
        return Path(f"/proc/{self._init.pid}/root{inside}")


def new_volume(directory, image, target):
    """Makes a named volume as Docker does: a copy of what the image has at that path."""
    run("cp", "--archive", f"{image.root}{target}", directory)
    return directory
