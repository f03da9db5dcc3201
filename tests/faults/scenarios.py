"""Faults in a set order, and the storm, which draws them from the seed."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from itertools import count
from random import Random

from jetray.protocol.api.group_api import MIN_SUPERVISED_LEASE_S
from tests.faults import faults
from tests.faults.admin import TOTALS_WINDOW_S, Failed

SCENARIOS = {}  # each with the capability that it needs of the system
EVERY_FILE = 10**6
# On Ray a reboot takes as long as a dozen other faults.
REBOOTS_ON_RAY = 0.3


def scenario(needs=""):
    def register(run):
        SCENARIOS[run.__name__] = run, needs
        return run

    return register


async def _damage_a_follower(trial, damages, files):
    """Damage a follower's files in each way in turn, and then ask that replica to lead."""
    for damage in damages:
        await trial.wait_until_fully_replicated()
        host = (await trial.peers("LOG"))[-1]
        async with trial.fault(damage, host, files=files, count=EVERY_FILE):
            pass
        with suppress(Failed):
            await trial.admin.until(lambda host=host: trial.admin.lead_from(host, "LOG"), 10)
        await trial.must_serve("recovers", "after damage")


@scenario()
async def damaged_messages(trial):
    """A flipped bit, then a truncation, in each of a minority's message files."""
    await _damage_a_follower(trial, [faults.flip_bits, faults.truncate_files], "messages")


@scenario()
async def damaged_snapshots(trial):
    """The same in every copy of a minority's snapshots, checkpoints and catalog."""
    # nats-server writes its snapshots as it stops.
    for host in trial.system.nodes if not trial.admin.is_jetray else []:
        for _, process in host.brokers():
            process.terminate()
            await asyncio.to_thread(process.wait)
        await trial.wait_until_fully_replicated()
    await _damage_a_follower(trial, [faults.flip_bits, faults.truncate_files], "snapshots")


@scenario()
async def power_loss_everywhere(trial):
    """Every node loses power at once."""
    async with trial.fault(faults.power_loss_on_many, None, count=len(trial.system.nodes)):
        pass


@scenario()
async def power_loss_while_paused(trial):
    """Two replicas take writes. One loses power, and returns to meet only the third."""
    leader, witness, behind, *_ = await trial.peers("LOG")
    async with AsyncExitStack() as paused:
        await paused.enter_async_context(trial.fault(faults.pause, behind, kinds="all"))
        await asyncio.sleep(4)
        async with trial.fault(faults.pause, witness, kinds="all"):
            async with trial.fault(faults.power_loss, leader):
                await paused.aclose()
            with suppress(Failed):
                await trial.admin.until(lambda: trial.admin.peers("LOG"), 20)
            await asyncio.sleep(2)


@scenario()
async def peer_removal(trial):
    """Peers are removed, one after another, during kills and partitions."""
    for _ in range(2):
        leader, second, third, *_ = await trial.peers("LOG")
        async with (
            trial.fault(faults.partition, third),
            trial.fault(faults.remove_peer, second, stream="LOG"),
            trial.fault(faults.kill, leader, kinds="all"),
            trial.fault(faults.remove_peer, leader, stream="LOG"),
        ):
            await asyncio.sleep(2)
        await trial.must_serve("recovers", "after a peer was removed")


@scenario("jetray")
async def moves_with_a_node_down(trial):
    """With one replica down, a working one is removed, and the stream is scaled."""
    leader, down, *_ = await trial.peers("JOBS")
    async with trial.fault(faults.pause, down, kinds="all"):
        await trial.must_serve("recovers", "with one node down")

        async def move(fault, **options):
            async with trial.fault(fault, leader, stream="JOBS", **options) as accepted:
                if accepted:
                    await asyncio.sleep(1)
                    await trial.must_serve("movable", f"after {fault.name} with a peer down")
                return accepted

        await trial.retry(lambda: move(faults.remove_peer))
        await trial.retry(lambda: move(faults.scale, replicas=4))
        await trial.retry(lambda: move(faults.scale, replicas=3))


@scenario("jetray")
async def deaths_on_a_failed_disk(trial):
    """A host's disk fails, and then its gateway and spares die. It must take clients again."""
    await trial.wait_until_fully_replicated()
    [host, *_] = await trial.peers("LOG")
    async with trial.fault(faults.failing_sync, host):
        await trial.must_serve("recovers", "with a failed disk")
        async with trial.fault(faults.kill, host, kinds=["gateway", "spare"]):
            await trial.retry(lambda: trial.admin.request("$JS.API.STREAM.INFO.LOG", host=host))


@scenario("jetray")
async def without_meta(trial):
    """Every meta actor is paused, and a stream's leader is killed."""
    [leader, *_] = await trial.peers("LOG")
    async with AsyncExitStack() as paused:
        for host in trial.system.nodes:
            await paused.enter_async_context(trial.fault(faults.pause, host, kinds=["meta"]))
        async with trial.fault(faults.kill, leader, kinds=["stream"]):
            await trial.must_serve("independent", "without meta")


def _kill_replicas(trial, host, kind):
    """Kill a host's actor of a kind. If it has none, the replicas are guests, so kill them all."""
    kinds = [each for each, _ in host.brokers()]
    assert kinds, f"no actor is found on {host}"
    return trial.fault(faults.kill, host, kinds=[kind] if kind in kinds else "all")


@scenario("jetray")
async def worker_crashes(trial):
    """A worker stalls past its leases. Then workers are killed, each with its group's leader."""
    async with trial.fault(faults.pause_worker, None):
        await asyncio.sleep(MIN_SUPERVISED_LEASE_S + 2)
    for _ in range(4):
        [leader, *_] = await trial.peers("PAYMENTS", "LEDGER")
        async with (
            trial.fault(faults.kill_worker, None),
            _kill_replicas(trial, leader, "consumer"),
        ):
            await trial.must_serve("recovers", "after a worker and its group's leader were killed")


@scenario("jetray")
async def target_away(trial):
    """The ledger's target stores outputs but cannot say so, for ten times its `duplicate_window`.

    It and the ledger's leader are then killed, so a new leader sends those outputs again.
    """

    async def only_replica():
        await trial.admin.scale("TOTALS", 1)
        hosts = await trial.admin.peers("TOTALS")
        return len(hosts) == 1 and hosts[0]

    target = await trial.retry(only_replica)
    leader = next(each for each in await trial.peers("PAYMENTS", "LEDGER") if each is not target)
    await trial.retry(lambda: trial.admin.lead_from(leader, "PAYMENTS", "LEDGER"))
    await trial.must_serve("recovers", "with one replica of the target")
    async with trial.fault(faults.one_way_partition, target, mute=True):
        await asyncio.sleep(10 * TOTALS_WINDOW_S)
        async with (
            _kill_replicas(trial, target, "stream"),
            _kill_replicas(trial, leader, "consumer"),
            trial.fault(faults.kill_worker, None),
        ):
            pass
    await trial.must_serve("recovers", "once the target was back")
    await trial.retry(lambda: trial.admin.scale("TOTALS", 3))


@scenario("head")
async def without_the_head(trial):
    """Ray's head loses power, and a stream's leader is killed."""
    [leader, *_] = await trial.peers("LOG")
    async with (
        trial.fault(faults.head_loss, None),
        trial.fault(faults.kill, leader, kinds=["stream"]),
    ):
        await trial.must_serve("independent", "without Ray's head")


@scenario()
async def storm(trial):
    """Rounds of overlapping faults, each followed by proof that every workload goes on."""
    for round_number in count():
        if trial.count >= trial.goal or time.monotonic() > trial.deadline_s:
            return
        random = Random(f"{trial.seed} {round_number}")
        chosen = _draw(trial.system, random)
        if any(fault.destroys for fault in chosen) and not await trial.is_fully_replicated():
            chosen = [fault for fault in chosen if not fault.destroys]
        hosts = random.sample(trial.system.nodes, len(trial.system.nodes))
        stream = random.choice(trial.admin.streams)
        if random.random() < 0.5:
            [leader, *_] = await trial.peers(stream)
            hosts.sort(key=lambda host: host is not leader)
        async with asyncio.TaskGroup() as tasks:
            unused = iter(hosts)
            for fault in chosen:
                shared = hosts[0] if random.random() < 0.4 else random.choice(hosts)
                host = shared if fault in _SHARING else next(unused, None)
                if host is None:
                    continue
                delay_s, hold_s = random.uniform(0, 1.5), random.uniform(0.2, 4)
                own = Random(random.random())
                tasks.create_task(_inject(trial, fault, host, own, delay_s, hold_s))
        await trial.must_serve("recovers", "once the faults had healed")


def _draw(system, random):
    """Up to eight faults, of which one at most destroys data or cuts the head's power."""
    offered = [
        fault for fault in faults.FAULTS.values() if fault.needs in {"", *system.capabilities}
    ]
    rebooting = REBOOTS_ON_RAY if system.head else 1
    weights = [fault.weight * (rebooting if fault.reboots else 1) for fault in offered]
    chosen = []
    for fault in random.choices(offered, weights, k=random.randint(3, 8)):
        if fault is faults.power_loss_on_many and fault not in chosen:  # or it would seldom fit
            chosen = [other for other in chosen if _compatible(fault, other)]
        if all(_compatible(fault, other) for other in chosen):
            chosen.append(fault)
    return chosen


def _compatible(one, other):
    pair = {one, other}
    if faults.power_loss_on_many in pair:  # it takes hosts that others have been given
        return len(pair) == 2 and all(
            fault is faults.power_loss_on_many or fault in _SHARING for fault in pair
        )
    if pair <= {faults.scale, faults.scale_down} or pair == {faults.head_loss}:
        return False
    return not (one.destroys and other.destroys)


# These can be injected on a host whatever else is being done to it.
_SHARING = {
    faults.kill,
    faults.kill_worker,
    faults.pause_worker,
    faults.partition,
    faults.one_way_partition,
    faults.clock_jump,
    faults.head_partition,
    faults.scale,
    faults.remove_peer,
}


async def _inject(trial, fault, host, random, delay_s, hold_s):
    await asyncio.sleep(delay_s)
    async with trial.fault(fault, host, random):
        await asyncio.sleep(hold_s)
