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

from jetray.protocol import group_api
from jetray.workers import Settings, member
from jetray.workers.logs import log_as

LEASE_S = 2.0
SLOW_S = 1.5 * LEASE_S
FOREVER_S = 60


def write(message):
    with open(os.environ["WRITES"], "a") as writes:
        print(f"{message.key.decode()}{message.data.decode()}/{message.deliveries}", file=writes)


def is_first(message):
    return message.sequence == message.deliveries == 1


async def blocks_its_loop(message):
    time.sleep(SLOW_S * is_first(message))
    write(message)


def holds_the_gil(message):
    ctypes.PyDLL(None).sleep(int(SLOW_S) * is_first(message))
    write(message)


def hangs(message):
    time.sleep(FOREVER_S * is_first(message))
    write(message)


async def blocks_its_loop_for_good(message):
    hangs(message)


async def hangs_in_a_thread(message):
    await asyncio.to_thread(hangs, message)


def hangs_in_a_child(message):
    if is_first(message):
        child = subprocess.Popen(["sleep", str(FOREVER_S)], start_new_session=True)
        Path(os.environ["WRITES"]).with_name("child").write_text(str(child.pid))
        child.wait()
    write(message)


def starts_and_hangs(message):
    write(message)
    time.sleep(FOREVER_S * is_first(message))


async def one_key_crashes(message):
    await asyncio.sleep(0.05 if message.key == b"x" else 0.1)
    if message.key == b"x":
        os._exit(1)
    write(message)


async def main(handler, settings, name):
    group_api.MIN_SUPERVISED_LEASE_S, member.GRACE_S = LEASE_S, 0.5
    log_as(name)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, stop.set)
    async with member.join(
        globals()[handler], json.decode(settings, type=Settings), name
    ) as joined:
        await joined.run(stop)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
