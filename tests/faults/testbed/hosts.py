"""A test host whose power, disk, clock and cables can be tampered with."""

import os
import re
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.deploy import hosts
from tests.faults.testbed.disk import Disk

DATA = f"{hosts.HOME}/jetray-data"
SHIFTED_CLOCK = f"export PYTHONPATH={Path(__file__).with_name('site')}"
_NOWHERE = "02:00:00:00:ff:ff"
_BROKER = re.compile(r"(?:ray::)?jetray\.(\w+)|(nats-server)")


class Host(hosts.Host):
    """A test host with a data disk of its own, a shiftable clock, and links that can be cut."""

    def __init__(self, network, number):
        super().__init__(network, number)
        self.data = Disk()
        self.log = self.disk / "broker.log"
        self._blocked = []  # hosts that get nothing from this one, once for each reason
        self._service = None
        (self.home / "jetray-data").mkdir()
        (self.disk / "clock").write_bytes(bytes(8))

    def __repr__(self):
        return self.name

    @property
    def on(self):
        return self.data.path is not None

    def boot(self):
        super().boot()
        inside = Path(f"/proc/{self._init.pid}/root{DATA}")
        self.data.mount(inside, lambda mount: self.run(f"{mount} {DATA}"))
        for other in self._blocked:
            self._set_neighbour(other)

    def serve(self, command):
        """Runs a command, and again whenever it ends, until the power is cut."""
        with self.log.open("ab") as log:
            loop = f"while :; do {command}; sleep 0.5; done"
            self._service = self.start(loop, stdout=log, stderr=subprocess.STDOUT)

    def unplug(self):
        """The first half of a power cut, which is quick enough to do to several hosts at once."""
        subprocess.run(["ip", "link", "set", self.name, "down"], check=True)

    def cut_power(self):
        self.unplug()
        for _, process in self.brokers():
            with suppress(psutil.NoSuchProcess):
                process.suspend()  # or it would live to see its disk fail
        self.data.cut_power()
        super().cut_power()
        if self._service is not None:
            self._service.wait()
        self._service = None

    def processes(self):
        if not self.on:
            return []
        served = psutil.Process(self._service.pid).children(recursive=True) if self._service else []
        return super().processes() + served

    def brokers(self, pattern=_BROKER):
        """The broker's processes, each with its kind: an actor's, or `nats-server`."""
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess, IndexError):
                if match := pattern.match(process.name()) or pattern.match(process.cmdline()[0]):
                    found.append((match[match.lastindex], process))
        return sorted(found, key=lambda each: (each[0], each[1].pid))

    def shift_clock(self, seconds):
        with (self.disk / "clock").open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack("q", int(seconds * 1e9)), 0)

    def drop_to(self, other):
        """Drop what this host sends to the other, with no error at either end."""
        self._blocked.append(other)
        self._set_neighbour(other)

    def restore_to(self, other):
        self._blocked.remove(other)
        self._set_neighbour(other)

    def _set_neighbour(self, other):
        if self.on:
            mac = _NOWHERE if other in self._blocked else other._mac
            enter = ["nsenter", f"--target={self._init.pid}", "--net"]
            entry = [other.address, "lladdr", mac, "dev", "eth0", "nud", "permanent"]
            subprocess.run([*enter, "ip", "neighbour", "replace", *entry], check=True)
