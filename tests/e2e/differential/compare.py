"""Finds the first step on which two brokers differ, and the fewest steps that show it."""

import asyncio
import json
import re
import time
from dataclasses import dataclass

from tests.e2e.differential.intended import is_divergence, is_intended
from tests.e2e.differential.runner import Runner
from tests.support.waiting import POLL_S

# nats-server answers some requests before their effect shows.
SETTLE_S = 5
ABSENT = "(absent)"


@dataclass
class Difference:
    """The steps that make two brokers differ, and the values that differ after the last step."""

    steps: list
    # Each is a path into the reply or the state, our value there, and theirs.
    mismatches: list

    @property
    def kind(self):
        """A label that is the same for differences that are likely to have one cause."""
        verb, subject, *_ = self.steps[-1]
        path, ours, theirs = self.mismatches[0]
        detail = re.sub(r"\b\d{1,2}\b", "N", f" {ours} {theirs}")[:90] if ".error" in path else ""
        where = re.sub(r"\.(\d+|[A-C])\b", ".*", path)
        return f"{subject.split('.S')[0] if verb == 'api' else verb}: {where}{detail}"

    def __str__(self):
        steps = [f"  {json.dumps(step)}" for step in self.steps]
        mismatches = [f"  {at}: jetray {a!r}, nats-server {b!r}" for at, a, b in self.mismatches]
        return "\n".join([self.kind, *steps, *mismatches])


def mismatches(path, ours, theirs):
    """Yield the path, our value and their value wherever two JSON documents differ."""
    if isinstance(ours, list) and isinstance(theirs, list):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if ("error" in ours) != ("error" in theirs):
            yield f"{path}.error", ours.get("error", ABSENT), theirs.get("error", ABSENT)
            return
        for key in ours | theirs:
            yield from mismatches(f"{path}.{key}", ours.get(key, ABSENT), theirs.get(key, ABSENT))
    elif ours != theirs:
        yield path, ours, theirs


class Comparison:
    """Runs the same steps on two brokers, and compares their replies and states after each."""

    def __init__(self, ours, theirs, *, replicas=1, ignore=None, settle_s=SETTLE_S):
        self.servers = ours, theirs
        self.replicas = replicas, 1
        self.ignore = re.compile(ignore or "^$")
        self.settle_s = settle_s

    def _mismatches(self, path, ours, theirs):
        if is_intended(ours, theirs):
            return []
        return [
            mismatch
            for mismatch in mismatches(path, ours, theirs)
            if not self.ignore.search(mismatch[0])
        ]

    async def first_difference(self, steps):
        ours, theirs = map(Runner, self.servers, self.replicas)
        async with ours, theirs:
            for count, step in enumerate(steps, 1):
                replies = await asyncio.gather(ours.run(step), theirs.run(step))
                found = self._mismatches("reply", *replies)
                if found := found or await self._compare_states([ours, theirs]):
                    done = steps[:count]
                    return None if is_divergence(done, found) else Difference(done, found)
            return None

    async def _compare_states(self, runners):
        """Poll both states until they agree or `settle_s` passes, and return the mismatches."""
        deadline = time.monotonic() + self.settle_s
        while True:
            states = await asyncio.gather(*(runner.state() for runner in runners))
            found = self._mismatches("state", *states)
            if not found or time.monotonic() > deadline:
                return found
            await asyncio.sleep(POLL_S)

    async def shrink(self, difference):
        """Drops runs of steps, then single fields, while the same kind of difference remains."""
        kind = difference.kind

        async def reproduces(steps):
            nonlocal difference
            found = await self.first_difference(steps)
            if found and found.kind == kind:
                difference = found
            return found is difference

        span = len(difference.steps) // 2
        while span:
            end = len(difference.steps) - 1
            while end > 0:
                start = max(0, end - span)
                await reproduces(difference.steps[:start] + difference.steps[end:])
                end = min(start, len(difference.steps) - 1)
            span //= 2
        for path in list(_optional_fields(difference.steps)):
            await reproduces(_without(difference.steps, path))
        return difference


def _optional_fields(value, path=()):
    needed = {
        "name",
        "subjects",
        "stream_name",
        "config",
        "durable_name",
        "ack_wait",
        "batch",
        "inactive_threshold",
        "sources",
        "mirror",
    }
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in needed:
                yield *path, key
            elif key == "config":
                yield from _optional_fields(item, (*path, key))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _optional_fields(item, (*path, position))


def _without(value, path):
    first, *rest = path
    if isinstance(value, dict):
        return {
            key: _without(item, rest) if key == first else item
            for key, item in value.items()
            if rest or key != first
        }
    return [_without(item, rest) if at == first else item for at, item in enumerate(value)]
