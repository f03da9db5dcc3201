"""The faults. Each is a context manager that injects on entry and heals on exit.

A fault is given the trial, a random source of its own, and a host to itself. It yields a
description of what it did. If it finds no target it yields a false value, and is not counted.
"""

import re
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import psutil

from tests.faults.admin import Failed
from tests.faults.testbed import disk
from tests.faults.testbed.systems import RESERVE_BYTES

REQUEST_RETRY_S = 2


@dataclass(frozen=True)
class Fault:
    """One kind of fault: how to inject it, how often the storm draws it, and what it needs."""

    name: str
    inject: object
    weight: float
    needs: str  # one of the system's capabilities
    destroys: bool  # it may cost a replica, so it waits until no other is missing
    reboots: bool


FAULTS = {}


def fault(weight, needs="", destroys=False, reboots=False):
    def register(inject):
        name = inject.__name__
        FAULTS[name] = Fault(name, asynccontextmanager(inject), weight, needs, destroys, reboots)
        return FAULTS[name]

    return register


def _signal(processes, action):
    for _, process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _choose_processes(host, random, kinds):
    """The host's broker processes of these kinds. Without `kinds`, a random one or all."""
    found = host.brokers()
    if kinds is not None:
        return [each for each in found if kinds == "all" or each[0] in kinds]
    working = [each for each in found if each[0] != "spare"]
    return [random.choice(working)] if working and random.random() < 0.7 else found


def _names(processes, host):
    return processes and f"{', '.join(kind for kind, _ in processes)} on {host}"


# Processes


@fault(12)
async def kill(trial, random, host, kinds=None):
    processes = _choose_processes(host, random, kinds)
    _signal(processes, psutil.Process.kill)
    yield _names(processes, host)


@fault(10)
async def pause(trial, random, host, kinds=None):
    processes = _choose_processes(host, random, kinds)
    _signal(processes, psutil.Process.suspend)
    yield _names(processes, host)
    _signal(processes, psutil.Process.resume)


@fault(6, needs="jetray")
async def clock_jump(trial, random, host):
    seconds = random.choice([-1, 1]) * round(10 ** random.uniform(0, 3.5))
    host.shift_clock(seconds)
    yield f"{seconds:+} s on {host}"
    if random.random() < 0.7:
        host.shift_clock(0)


# Workers


@fault(6, needs="jetray")
async def kill_worker(trial, random, host):
    """A worker dies with its watchdog, as with its machine, or dies alone."""
    name, processes = trial.workers.choose(random)
    _signal(processes[: random.choice([1, None])], psutil.Process.kill)
    yield name


@fault(3, needs="jetray")
async def pause_worker(trial, random, host):
    """A worker stalls with its watchdog, so that nothing renews its leases."""
    name, processes = trial.workers.choose(random)
    _signal(processes, psutil.Process.suspend)
    yield name
    _signal(processes, psutil.Process.resume)


# The network


@asynccontextmanager
async def _dropping(pairs):
    for sender, receiver in pairs:
        sender.drop_to(receiver)
    yield
    for sender, receiver in pairs:
        sender.restore_to(receiver)


def _both_ways(side, others):
    return [pair for one in side for other in others for pair in [(one, other), (other, one)]]


@fault(10)
async def partition(trial, random, host):
    """One or two hosts are cut off. Another may still reach both sides."""
    others = random.sample([each for each in trial.system.nodes if each is not host], 4)
    side = [host, *[others.pop() for _ in range(random.randrange(2))]]
    if random.random() < 0.3:
        others.pop()
    async with _dropping(_both_ways(side, others)):
        yield f"{side} from {others}"


@fault(7)
async def one_way_partition(trial, random, host, mute=False):
    """Some hosts do not hear one host, or it does not hear them. With `mute`, none hears it."""
    others, outbound = [each for each in trial.system.nodes if each is not host], True
    if not mute:
        others, outbound = random.sample(others, random.randint(2, 4)), random.random() < 0.5
    async with _dropping([(host, other) if outbound else (other, host) for other in others]):
        yield f"{host} to {others}" if outbound else f"{others} to {host}"


# Power and disks


@asynccontextmanager
async def _powered_off(trial, hosts):
    for host in hosts:
        host.unplug()
    for host in hosts:
        host.cut_power()
    yield
    for host in hosts:
        host.boot()
        trial.system.serve(host)


@fault(5, reboots=True)
async def power_loss(trial, random, host):
    async with _powered_off(trial, [host]):
        yield host.name


@fault(2, reboots=True)
async def power_loss_on_many(trial, random, host, count=None):
    hosts = random.sample(trial.system.nodes, count or random.randint(2, 5))
    async with _powered_off(trial, hosts):
        yield str(hosts)


@asynccontextmanager
async def _damaging(trial, random, host, damage, files, count):
    """Damage some of a host's files, and restart its broker on exit.

    The restart keeps undetected damage from adding to a later fault's.
    """
    if stopped := random.random() < 0.5:
        _signal(host.brokers(), psutil.Process.suspend)
    paths = trial.system.files(host, files or random.choice(["messages", "snapshots", "any"]))
    chosen = random.sample(paths, min(len(paths), count or random.randint(1, 8)))
    done = [what for path in chosen if (what := damage(path, random))]
    yield done and f"on {host}, {'stopped' if stopped else 'running'}: {'; '.join(done)}"
    _signal(host.brokers(), psutil.Process.kill)


@fault(4, destroys=True)
async def flip_bits(trial, random, host, files=None, count=None):
    async with _damaging(trial, random, host, disk.flip_bit, files, count) as done:
        yield done


@fault(4, destroys=True)
async def truncate_files(trial, random, host, files=None, count=None):
    async with _damaging(trial, random, host, disk.truncate, files, count) as done:
        yield done


@fault(2, destroys=True, reboots=True)
async def wipe_disk(trial, random, host):
    async with _powered_off(trial, [host]):
        host.data.wipe()
        yield host.name


@fault(2, destroys=True, reboots=True)
async def failing_sync(trial, random, host):
    host.data.fail()
    yield host.name
    async with _powered_off(trial, [host]):
        pass


@fault(5)
async def full_disk(trial, random, host):
    left_bytes = random.choice([0, 0, RESERVE_BYTES // 2])
    host.data.fill(left_bytes)
    yield f"{left_bytes} bytes left on {host}"
    host.data.free()


# Ray


@fault(2, needs="head", reboots=True)
async def kill_ray(trial, random, host):
    """A node's raylet, which takes its actors along, or the head's GCS."""
    host, name = random.choice([(host, "raylet"), (trial.system.head, "gcs_server")])
    processes = host.brokers(re.compile(f"({name})"))
    _signal(processes, psutil.Process.kill)
    yield _names(processes, host)


@fault(1.5, needs="head", reboots=True)
async def head_loss(trial, random, host):
    async with _powered_off(trial, [trial.system.head]):
        yield "its power is cut"


@fault(3, needs="head")
async def head_partition(trial, random, host):
    async with _dropping(_both_ways([trial.system.head], trial.system.nodes)):
        yield "from every node"


# The operator


async def _try_request(trial, request, *arguments):
    """Retry an admin request briefly. Returns None if other faults keep it from succeeding."""
    with suppress(Failed):
        return await trial.admin.until(lambda: request(*arguments), REQUEST_RETRY_S)
    return None


@fault(4)
async def scale(trial, random, host, stream=None, replicas=None):
    admin = trial.admin
    stream = stream or random.choice(admin.streams)
    replicas = replicas or random.choice([n for n in (3, 4, 5) if n != admin.replicas[stream]])
    done = await _try_request(trial, admin.scale, stream, replicas)
    yield done and f"{stream} to {replicas}"
    await trial.retry(lambda: admin.scale(stream, admin.replicas[stream] if done else 3))


@fault(2, destroys=True)
async def scale_down(trial, random, host):
    admin = trial.admin
    stream, replicas = random.choice(admin.streams), random.randint(1, 2)
    done = await _try_request(trial, admin.scale, stream, replicas)
    yield done and f"{stream} to {replicas}, and back to 3"
    await trial.retry(lambda: admin.scale(stream, 3))


@fault(6)
async def remove_peer(trial, random, host, stream=None):
    async def remove():
        name = stream or random.choice(trial.admin.streams)
        await trial.admin.api(f"STREAM.PEER.REMOVE.{name}", {"peer": host.name})
        return f"{host} from {name}"

    yield await _try_request(trial, remove)


@fault(2, needs="jetray")
async def drain_node(trial, random, host):
    request, node = trial.admin.request, {"node": host.name}
    yield await _try_request(trial, request, "$JETRAY.NODE.DRAIN", node) and host.name
    await trial.retry(lambda: request("$JETRAY.NODE.RESUME", node))


@fault(1.5, needs="jetray", destroys=True, reboots=True)
async def remove_node(trial, random, host):
    """Remove a node from the cluster. The node runs on, and later returns with a new disk."""
    done = await _try_request(
        trial, trial.admin.request, "$JETRAY.NODE.REMOVE", {"node": host.name}
    )
    yield done and host.name
    async with _powered_off(trial, [host]):
        host.data.wipe()
