"""A worker as a plain process, and the handlers that need one. It stops when its input closes.

The handlers append to the file that `WRITES` names, which stands for a user's database.
"""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from msgspec import json

from jetray.protocol.api import group_api
from jetray.workers import Settings, group_client, member, puller
from jetray.workers.logs import log_as

SHORTEST_LEASE_S = 0.6  # so renewals are frequent, however long `ack_wait` makes a lease
FOREVER_S = 300


def write(message):
    with open(os.environ["WRITES"], "a") as writes:
        print(f"{message.key.decode()}{message.data.decode()}/{message.deliveries}", file=writes)


def is_first(message):
    return message.sequence == message.deliveries == 1


def file_named(name):
    return Path(os.environ["WRITES"]).with_name(name)


def block_until_released(system):
    """A single call into C, which returns when the test opens the named pipe."""
    file_named("blocked").touch()
    system.open(os.fsencode(file_named("release")), os.O_RDONLY)


async def blocks_its_loop(message):
    if is_first(message):
        block_until_released(ctypes.CDLL(None))
    write(message)


def holds_the_gil(message):
    if is_first(message):
        block_until_released(ctypes.PyDLL(None))
    write(message)


def hangs(message):
    time.sleep(FOREVER_S * is_first(message))
    write(message)


async def blocks_its_loop_for_good(message):
    hangs(message)


async def hangs_in_a_thread(message):
    await asyncio.shield(asyncio.to_thread(hangs, message))  # it starts, however soon it times out


def hangs_in_a_child(message):
    if is_first(message):
        child = subprocess.Popen(["sleep", str(FOREVER_S)], start_new_session=True)
        file_named("child").write_text(str(child.pid))
        child.wait()
    write(message)


def starts_and_hangs(message):
    write(message)
    time.sleep(FOREVER_S)


async def one_key_crashes(message):
    """The other keys are still running at the first crash."""
    if message.key == b"x":
        file_named("crashed").touch()
        os._exit(1)
    if not file_named("crashed").exists():
        await asyncio.sleep(FOREVER_S)
    write(message)


def die_on_receipt(client, sid, subject, *rest, process=group_client._Client._process_msg):
    """As a worker does that runs out of memory."""
    if subject == b"s.fatal":
        os._exit(1)
    return process(client, sid, subject, *rest)


async def main(handler, settings, name):
    group_api.MIN_SUPERVISED_LEASE_S, member.GRACE_S = SHORTEST_LEASE_S, 0.05
    group_client._Client._process_msg = die_on_receipt
    puller.PULL_S = FOREVER_S  # so that a pull outlasts any pause
    log_as(name)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
    async with member.join(
        globals()[handler], json.decode(settings, type=Settings), name
    ) as joined:
        await joined.run(stop)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
