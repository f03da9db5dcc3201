"""Measures `create` and `restore`, on a directory and on an S3 server on loopback.

    python -m tests.backup.storage.object_store.rates SERVER_URL DIRECTORY MEGABYTES

The server must have no stream S. The directory takes both backups, and is left empty.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nats

from tests.backup.storage.object_store.servers import BUCKET, S3Server, environment

PAYLOAD_BYTES = 10_000  # random, so that they do not compress


def timed(url, port, *arguments):
    """Run a backup command. Return its seconds, its CPU seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "jetray.cli", "backup", *arguments, "--server", url]
    start_s = time.monotonic()
    with subprocess.Popen(command, env=environment(port), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, (command, os.waitstatus_to_exitcode(status))
    return time.monotonic() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


async def measure(url, directory, megabytes):
    async with await nats.connect(url) as client:
        js = client.jetstream(timeout=60)
        await js.add_stream(name="S", subjects=["s"])
        for _ in range(megabytes):
            acks = [await js.publish_async("s", os.urandom(PAYLOAD_BYTES)) for _ in range(100)]
            await asyncio.gather(*acks)
        with S3Server(directory) as s3:
            await asyncio.to_thread(s3.wait)
            for place in str(directory / "local"), f"s3://{BUCKET}/a":
                for action in "create S", "create S --force", "restore":
                    if action == "restore":
                        await js.delete_stream("S")
                    run = asyncio.to_thread(timed, url, s3.port, *action.split(), place)
                    wall_s, cpu_s, peak_mb = await run
                    print(
                        f"{megabytes} MB, {'S3' if ':' in place else 'local'}, {action}:"
                        f" {megabytes / wall_s:.0f} MB/s, {cpu_s:.1f} s of CPU, {peak_mb:.0f} MB"
                    )
        await js.delete_stream("S")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        asyncio.run(measure(sys.argv[1], Path(scratch), int(sys.argv[3])))
