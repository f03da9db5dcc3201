"""One run: start a system, load it, run scenarios, let it drain, and read every replica."""

import asyncio
import re
import signal
import subprocess
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from random import Random

from msgspec import json
from msgspec.structs import replace

from tests.faults import checker
from tests.faults.admin import CONSUMERS, POLL_S, Admin, Failed
from tests.faults.history import Event, History, parse
from tests.faults.scenarios import SCENARIOS
from tests.faults.workers import Workers

WARM_UP_MESSAGES = 300
MAX_DEGRADED_ROUNDS = 3
SLOW_S = 8  # a longer wait is mentioned
_CRASH = re.compile(r"^.* error .*\n    Traceback.*\n(?:    .*\n)+", re.MULTILINE)


class Trial:
    """Runs scenarios on a system under load, and records the history for the checker."""

    def __init__(self, system, directory, programs, seed, goal, storm_s, patience_s):
        """The storm ends at `goal` faults or after `storm_s`. A recovery may take `patience_s`."""
        self.system = system
        self.admin = Admin(system)
        self.workers = Workers(system, self.admin, directory / "workers.log")
        self.history = History()
        self.random = Random(seed)
        self.goal = goal
        self.deadline_s = 0
        self.seed = seed
        self._storm_s = storm_s
        self._patience_s = patience_s
        self._directory = directory
        self._programs = programs
        self._started_s = time.monotonic()
        self._stuck = []
        self._degraded_rounds = 0
        self._file = None

    @property
    def count(self):
        return len(self.history.of("fault"))

    def log(self, text):
        clock = time.strftime("%H:%M:%S", time.gmtime())  # as in the brokers' logs
        print(f"{clock} {time.monotonic() - self._started_s:5.1f} s  {text}", flush=True)

    async def run(self, scenarios):
        """Run the named scenarios, and return the violations by promise."""
        self.system.start()
        await self.admin.until(self.admin.check_nodes_ready, 3 * self._patience_s)
        for name in self.admin.streams:
            await self.retry(lambda name=name: self.admin.create(name))
        async with self._load() as clients, self.workers.running():
            await self._wait(lambda: len(self.history.of("see", "LOG")) > WARM_UP_MESSAGES)
            try:
                for name in scenarios:
                    await self.wait_until_fully_replicated()
                    self.log(f"--- {name}")
                    self.deadline_s = time.monotonic() + self._storm_s
                    await SCENARIOS[name][0](self)
                    await self.must_serve("recovers", f"after {name}")
                await self.wait_until_fully_replicated()
            except* Failed as failures:
                self._stuck += map(str, failures.exceptions)
                self.log(f"stuck: {self._stuck}")
            self.log("draining")
            clients.send_signal(signal.SIGUSR1)
            with suppress(Failed):  # the checker says what is left
                await self.admin.until(self._is_drained, self._patience_s)
        self.log("reading the replicas")
        await asyncio.gather(*map(self._read, self.admin.streams))
        for host in self.system.hosts:
            if host.on:
                host.cut_power()
        return self._find_violations()

    # For scenarios.

    @asynccontextmanager
    async def fault(self, fault, host, random=None, **options):
        start_s = time.monotonic()
        async with fault.inject(self, random or self.random, host, **options) as done:
            if done:
                self.log(f"{fault.name}: {done}"[:300])
                self.history.extend([Event("fault", start_s=start_s, key=fault.name, id=done)])
            yield bool(done)

    async def must_serve(self, promise, when):
        """Wait until every workload succeeds, and record the wait under `promise`."""
        start_s, workloads = time.monotonic(), checker.workloads(self.admin.is_jetray)
        last = []

        def all_serve():
            idle = self.history.idle(workloads, start_s, time.monotonic())
            last[:] = idle or last
            return not idle

        served = await self._wait(all_serve)
        if (waited_s := time.monotonic() - start_s) > SLOW_S:
            self.log(f"waited {waited_s:.0f} s for {last}")
        window = Event("must_serve", start_s=start_s, end_s=time.monotonic(), key=promise, id=when)
        self.history.extend([window])
        if not served and promise == "recovers":
            raise Failed(f"it does not serve {when}")

    async def wait_until_fully_replicated(self):
        await self.retry(self.admin.check_fully_replicated)

    async def is_fully_replicated(self):
        """Whether every Raft group has all its replicas.

        After `MAX_DEGRADED_ROUNDS` false answers in a row, this waits until they have.
        """
        try:
            await self.admin.check_fully_replicated()
        except Failed as error:
            self._degraded_rounds += 1
            if self._degraded_rounds < MAX_DEGRADED_ROUNDS:
                return False
            self.log(str(error)[:600])
            await self.wait_until_fully_replicated()
        self._degraded_rounds = 0
        return True

    async def peers(self, stream, consumer=None):
        return await self.retry(lambda: self.admin.peers(stream, consumer))

    async def retry(self, attempt):
        return await self.admin.until(attempt, self._patience_s)

    # The clients.

    def _clients(self, *options):
        urls = ",".join(map(self.system.url, self.system.nodes))
        jetray = self.admin.is_jetray
        common = [f"-servers={urls}", f"-groups={jetray}", f"-direct={jetray}"]
        return [self._programs / "clients", *common, *options]

    @asynccontextmanager
    async def _load(self):
        path = self._directory / "clients.jsonl"
        with path.open("wb") as output, path.open("rb") as self._file:
            clients = subprocess.Popen(self._clients(f"-seed={self.seed}"), stdout=output)
            try:
                yield clients
            finally:
                clients.terminate()
                status = await asyncio.to_thread(clients.wait)
            assert status == 0, "the clients have failed"
            self._read_new_events()

    def _read_new_events(self):
        lines, newline, rest = self._file.read().rpartition(b"\n")
        self._file.seek(-len(rest), 1)
        self.history.extend(parse(lines + newline))

    async def _wait(self, condition):
        deadline_s = time.monotonic() + self._patience_s
        while time.monotonic() < deadline_s:
            self._read_new_events()
            if condition():
                return True
            await asyncio.sleep(POLL_S / 2)
        return False

    async def _is_drained(self):
        self._read_new_events()
        names = "JOBS", "LOG", "COPY"
        jobs, log, copy = [(await self.admin.info(name))["state"]["messages"] for name in names]
        writes = [e for e in self.history if e.op in ("publish", "batch", "swap")]
        return (
            time.monotonic() - max(event.end_s for event in writes) > 2.5  # or one is in flight
            and not jobs
            and copy >= log
            and (not self.admin.is_jetray or await self._has_every_total())
            and not checker.unfinished_orders(self.history)
        )

    async def _has_every_total(self):
        payments, totals = [await self.admin.info(name) for name in ("PAYMENTS", "TOTALS")]
        return totals["state"]["messages"] >= payments["state"]["messages"]

    # The end.

    async def _read(self, stream):
        """Each replica is made the leader in turn, and read as any client would read it."""
        consumer = CONSUMERS.get(stream, {}).get("durable_name")
        for op, read, name in [
            ("replica", self._dump, None),
            ("position", self._read_position, consumer),
        ]:
            if op == "position" and not consumer:
                continue
            hosts = [None]
            with suppress(Failed):
                hosts = await self.admin.until(lambda n=name: self.admin.peers(stream, n), 15)
            for host in hosts:
                event = Event(op, host.name if host else "any node", stream, key=name or "")
                try:
                    if host is None:
                        raise Failed("it has no leader")
                    events = await self.admin.until(lambda h=host, e=event, r=read: r(h, e), 30)
                except Failed as error:
                    events = [replace(event, outcome="unknown", error=str(error))]
                self.history.extend(events)

    async def _dump(self, host, event):
        await self.admin.lead_from(host, event.stream)
        command = self._clients(f"-dump={event.stream}")
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
        if done.returncode:
            raise Failed(done.stderr.decode()[:200])
        await self.admin.lead_from(host, event.stream)
        return [event, *(replace(each, client=host.name) for each in parse(done.stdout))]

    async def _read_position(self, host, event):
        await self.admin.lead_from(host, event.stream, event.key)
        info = await self.admin.info(event.stream, event.key)
        position = [info["delivered"]["stream_seq"], info["ack_floor"]["stream_seq"]]
        values = await self.admin.values() if event.stream == "PAYMENTS" else {}
        return [
            replace(event, id=str([*position, info["num_ack_pending"]])),
            *(replace(event, op="value", key=key, id=value) for key, value in values.items()),
        ]

    def _find_violations(self):
        events = sorted(self.history, key=lambda event: event.start_s)
        (self._directory / "history.jsonl").write_bytes(json.Encoder().encode_lines(events))
        violations = checker.check(self.history, self._programs / "linearize")
        if self._stuck:
            violations.setdefault("recovers", []).extend(self._stuck)
        if self.workers.crashes:
            violations.setdefault("no crash", []).extend(self.workers.crashes)
        for host in self.system.nodes:
            for trace in _CRASH.findall(host.log.read_text(errors="replace")):
                lines = trace.splitlines()
                violations.setdefault("no crash", []).append(
                    f"{host}: {lines[0]}: {lines[-1].strip()}"
                )
        return violations

    def summary(self):
        kinds = Counter(event.key for event in self.history.of("fault"))
        done = Counter(event.op for event in self.history if event.outcome == "ok")
        waits = sorted(event.end_s - event.start_s for event in self.history.of("must_serve"))
        operations = ["publish", "batch", "read", "swap", "ack", "see", "replica"]
        outputs = max(map(len, self.history.replicas("TOTALS").values()), default=0)
        ledger = f"the ledger: {outputs} outputs, from {self.workers.started} worker processes"
        return "\n".join(
            [
                f"{self.count} faults: {', '.join(f'{n} {k}' for k, n in sorted(kinds.items()))}",
                f"succeeded: {', '.join(f'{done[op]} {op}' for op in operations)}",
                *[ledger] * self.admin.is_jetray,
                *(
                    f"every workload served again within {each[len(each) // 2]:.1f} s at the"
                    f" median, and {each[-1]:.1f} s at most"
                    for each in filter(None, [waits])
                ),
            ]
        )
