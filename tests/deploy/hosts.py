"""Test hosts on one machine, each with its own network, processes, /tmp, home and sshd.

The hosts share a bridge in a private network namespace, which has no route to anywhere else. A
host's /tmp, with its home in it, is its disk, and outlasts a power cut.
"""

import compileall
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from loadtest.brokers import ROOT

# Runs a command without the machine's network. Whatever it starts ends with it.
ISOLATE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
PROGRAMS = ["ip", "nsenter", "rsync", "ssh", "ssh-keygen", "sshd", "unshare"]
SUBNET = "10.77.0"
USER = "jetray"
HOME = "/tmp/home"
KEY = "/run/sshd/key"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

SSHD_CONFIG = f"""
HostKey /run/sshd/host_key
AuthorizedKeysFile {KEY}.pub
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes no
UsePAM no
PidFile none
"""


def _run(*command):
    subprocess.run([str(part) for part in command], check=True)


def isolate(module, programs=()):
    """Unless this is process 1 already, runs `python -m module` again under `ISOLATE`."""
    missing = [name for name in [*PROGRAMS, *programs] if not shutil.which(name, path=SYSTEM_PATH)]
    if missing or os.geteuid():
        sys.exit(f"this needs {', '.join(missing or ['root'])}")
    if os.getpid() != 1:
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, "-m", module, *sys.argv[1:]])


class Network:
    """The bridge that joins the test hosts, and the ssh keys and /etc files that they share."""

    def __init__(self, directory, profile=""):
        """`profile` is added to each host's ~/.bashrc."""
        connected = any(interface.isup for interface in psutil.net_if_stats().values())
        assert os.getpid() == 1 and not connected, f"run this under {' '.join(ISOLATE)}"
        for package in "jetray", "actors", "gateway":  # hosts cannot, and would at every start
            compileall.compile_dir(ROOT / package, quiet=1)
        self.directory = directory
        self.profile = profile
        self.etc = directory / "etc"
        self.etc.mkdir(parents=True)
        for name in "key", "host_key":
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.etc / name)
        files = {
            # ssh and sshd take the home from here, and not from $HOME.
            "passwd": f"{USER}:*:0:0::{HOME}:/bin/bash\nsshd:*:99:99::/run/sshd:/bin/false\n",
            "hosts": "127.0.0.1 localhost\n"
            + "".join(f"{SUBNET}.{n} host{n}\n" for n in range(1, 254)),
            "resolv.conf": "",
            "sshd_config": SSHD_CONFIG,
        }
        for name, text in files.items():
            (self.etc / name).write_text(text)
        _run("ip", "link", "set", "lo", "up")
        _run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        _run("ip", "address", "add", f"{SUBNET}.254/24", "dev", "bridge0")


class Host:
    """One test host: a set of namespaces with an sshd, which can boot and lose power."""

    def __init__(self, network, number):
        self.name = f"host{number}"
        self.address = f"{SUBNET}.{number}"
        self.disk = network.directory / self.name
        self.home = self.disk / Path(HOME).relative_to("/tmp")
        self._network = network
        self._mac = f"02:00:00:00:00:{number:02x}"
        self._parent = self._init = None
        self.install_system()

    @property
    def is_on(self):
        return self._parent is not None and self._parent.returncode is None

    def install_system(self):
        """Give an empty disk what a newly installed host has."""
        self.home.mkdir(parents=True)
        profile = f"export PATH={SYSTEM_PATH}\n{self._network.profile}\n"
        (self.home / ".bashrc").write_text(profile)

    def boot(self):
        script = Path(__file__).with_name("host_init.sh")
        shared = sorted({ROOT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()})
        self._parent = subprocess.Popen(
            [*ISOLATE, "--uts", script, self.name, self.disk, self._network.etc, *shared],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": SYSTEM_PATH},
        )
        first_line = self._parent.stdout.readline()
        assert first_line == b"ready\n", f"{self.name} did not boot: {first_line}"
        [self._init] = psutil.Process(self._parent.pid).children()
        inside = ["peer", "name", "eth0", "address", self._mac, "netns", self._init.pid]
        _run("ip", "link", "add", self.name, "type", "veth", *inside)
        _run("ip", "link", "set", self.name, "master", "bridge0", "up")
        self.run(f"ip address add {self.address}/24 dev eth0 && ip link set eth0 up")

    def cut_power(self):
        """Kill every process. The link goes down first, so that no peer sees a socket close."""
        _run("ip", "link", "delete", self.name)
        self._init.kill()
        self._parent.communicate()

    def processes(self):
        return self._init.children(recursive=True)

    def programs(self):
        """The names of the living processes."""
        names = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    names.append(process.name())
        return names

    def commands(self):
        """The command line of each process, by its id."""
        lines = {}
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                lines[process.pid] = " ".join(process.cmdline())
        return lines

    def start(self, command, **options):
        """Starts a shell command as a login would, in the home directory."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount", "--uts"]
        env = {"HOME": HOME, "USER": USER, "LANG": "C.UTF-8", "PATH": SYSTEM_PATH}
        shell = ["bash", "-c", f"cd && . ./.bashrc && {command}"]
        return subprocess.Popen([*enter, *shell], env=env, stdin=subprocess.DEVNULL, **options)

    def run(self, command, timeout_s=600):
        """Returns the output of a shell command, which must succeed."""
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = process.communicate(timeout=timeout_s)
        assert process.returncode == 0, f"on {self.name}: {command}\n{output}{errors}"
        return output
