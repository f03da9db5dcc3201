"""Checks a message group's order while members join, leave and die, and leaders change.

`python -m tests.e2e.consumers.group_churn` runs it on Ray for longer, with kill -9 of the leading
actors.
"""

import argparse
import asyncio
import logging
import random
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

import nats
import psutil

from jetray.workers import Reject, Settings
from loadtest.brokers import JetrayUp
from loadtest.processes import actors_of
from loadtest.retrying import api, retry
from tests.support.waiting import eventually
from tests.workers.rig import TaskWorker

KEYS = 16
MEMBERS = 3
REJECT_EVERY, FAIL_EVERY = 23, 7
TIMEOUT_S = 60


class Churn:
    """Publishes to a message group, disturbs it, and checks the order in which each key is handled.

    Message n belongs to key n % KEYS, and its payload is n.
    """

    def __init__(self, client, urls, seed):
        self.events = Counter()
        self.published = 0
        self._client = client
        self._urls = urls
        self._random = random.Random(seed)
        self._violations = []
        self._busy = set()
        self._finished = set()  # acked or rejected by some handler
        self._members = {}
        self._names = count()

    async def run(self, kill_leader, changes):
        """`await kill_leader(kind, node)` ends the stream or consumer actor of the named node."""
        await self._create()
        leader_changes = cycle(
            [("consumer", True), ("stream", True), ("consumer", False), ("stream", False)]
        )
        async with asyncio.TaskGroup() as tasks:
            self._tasks, self._stopping = tasks, False
            for _ in range(MEMBERS):
                self._join()
            publisher = tasks.create_task(self._publish())
            for _ in range(changes):
                for kill in (False, True):
                    await self._replace_member(kill)
                kind, kill = next(leader_changes)
                await self._change_leader(kind, kill_leader if kill else None)
                await self._progress()
            self._stopping = True
            await publisher
            await eventually(self._is_drained, TIMEOUT_S)
            for member in self._members.values():
                member.stop()
        await self._check()

    async def _create(self):
        for name, fields in {"S": {"retention": "workqueue"}, "DEAD": {}}.items():
            config = {"name": name, "subjects": [f"{name}.*"], "num_replicas": 3, **fields}
            await api(self._client, f"STREAM.CREATE.{name}", config)
        config = {"durable_name": "G", "ack_policy": "explicit", "ack_wait": 2 * 10**9}
        config["max_deliver"] = 1000
        config["metadata"] = {"jetray.group.key": "tokens:2", "jetray.dead_letter": "DEAD.x"}
        await api(self._client, "CONSUMER.CREATE.S.G", {"stream_name": "S", "config": config})

    async def _publish(self):
        js = self._client.jetstream(timeout=1)

        async def send(n):
            headers = {"Nats-Msg-Id": str(n)}
            await retry(lambda: js.publish(f"S.{n % KEYS}", b"%d" % n, headers=headers))

        while not self._stopping:
            await asyncio.gather(*map(send, range(self.published, self.published + KEYS)))
            self.published += KEYS
            await eventually(
                lambda: self._stopping or self.published - len(self._finished) < 20 * KEYS,
                TIMEOUT_S,
            )

    async def _handle(self, message):
        n = int(message.data)
        if message.key in self._busy:
            self._violations.append(f"{n} is handled while another handler has its key")
        if n >= KEYS and n - KEYS not in self._finished:
            self._violations.append(f"{n} overtakes {n - KEYS}")
        self._busy.add(message.key)
        try:
            await asyncio.sleep(self._random.uniform(0, 0.01))
        finally:
            self._busy.discard(message.key)
        if n % FAIL_EVERY == 0 and message.deliveries == 1:
            raise RuntimeError("a planned failure")
        self._finished.add(n)
        if n % REJECT_EVERY == 0:
            raise Reject("a planned rejection")

    def _join(self):
        name, run = f"m{next(self._names)}", self._random.choice([1, 4])
        servers = [self._random.choice(self._urls)]
        settings = Settings(
            stream="S", group="G", servers=servers, concurrency=4, run=run, retry_s=0.01
        )
        self._members[name] = TaskWorker(self._handle, settings, name)
        self.events["joined"] += 1

    async def _replace_member(self, kill):
        """Stop or kill the oldest member, and start a new one.

        A killed member is not evicted, so its leases have to expire.
        """
        await self._progress()
        member = self._members.pop(next(iter(self._members)))
        member.task.cancel() if kill else member.stop()
        self._tasks.create_task(member.ended())
        self.events["killed" if kill else "left"] += 1
        self._join()

    async def _change_leader(self, kind, kill_leader):
        names = "S.G" if kind == "consumer" else "S"
        leader = (await api(self._client, f"{kind.upper()}.INFO.{names}"))["cluster"]["leader"]
        if kill_leader:
            await kill_leader(kind, leader)
        else:
            await api(self._client, f"{kind.upper()}.LEADER.STEPDOWN.{names}")
        self.events[f"{kind} leader {'killed' if kill_leader else 'stepped down'}"] += 1

    async def _progress(self):
        goal = len(self._finished) + 2 * KEYS
        await eventually(lambda: len(self._finished) >= goal, TIMEOUT_S)

    async def _is_drained(self):
        return not (await api(self._client, "STREAM.INFO.S"))["state"]["messages"]

    async def _check(self):
        await asyncio.wait([member.task for member in self._members.values()])
        assert not self._violations, self._violations
        assert self._finished == set(range(self.published))
        js, dead = self._client.jetstream(), []
        for seq in range(1, (await js.stream_info("DEAD")).state.last_seq + 1):
            dead.append(int((await js.get_msg("DEAD", seq)).data))
        assert sorted(dead) == list(range(0, self.published, REJECT_EVERY))
        self.events["dead letters"] = len(dead)


async def _on_ray(broker, options):
    async def kill_leader(kind, node):
        for actor in await asyncio.to_thread(actors_of, broker, node):
            if actor["kind"] == kind and actor.get("replicas"):
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(actor["pid"]).kill()

    async with await nats.connect(broker.urls) as client:
        churn = Churn(client, broker.urls, options.seed)
        await churn.run(kill_leader, options.changes)
    print(f"{churn.published} messages were finished in order, through {dict(churn.events)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", type=int, default=12, help="of leader")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("jetray.workers").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch, JetrayUp(Path(scratch)) as broker:
        asyncio.run(_on_ray(broker, options))
