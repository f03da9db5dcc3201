"""Expiry, purges and schedules, which must keep up with writing and hold nobody up."""

import asyncio
import time
from collections.abc import Iterator
from itertools import cycle, islice, takewhile

from jetray.protocol.api.api_json import parse_time
from loadtest.scale.harness import Run, case

SECOND_NS = 10**9
WRITE_S = 20
LOOK_GAP_S = 0.5
PERIOD_S = 10
PERIODS = 3


def in_turn(subjects: int) -> Iterator[bytes]:
    return cycle([b"S.%d.%d" % (number % 2, number) for number in range(subjects)])


async def state_of(run: Run) -> dict[str, int]:
    """Return the stream's counts, and the time of its oldest message."""
    state = (await run.api("STREAM.INFO.S"))["state"]
    first_ns = parse_time(state["first_ts"]) if state["messages"] else time.time_ns()
    return {"messages": state["messages"], "last_seq": state["last_seq"], "first_ns": first_ns}


async def write_while_expiring(run: Run, header: bytes = b"", **config: object) -> None:
    """Publish at full speed on 200,000 subjects, and record how old the oldest message gets."""
    await run.create("S", "S.>", **config)
    await run.await_spares()
    end_s, before_s, ages_s = time.monotonic() + run.size(WRITE_S), run.cpu_s(), []
    subjects = takewhile(lambda _: time.monotonic() < end_s, in_turn(200_000))
    writing = asyncio.create_task(run.fill(subjects, header=header))
    while not writing.done():
        await asyncio.sleep(LOOK_GAP_S)
        asked_ns, state = time.time_ns(), await state_of(run)
        ages_s.append((asked_ns - state["first_ns"]) / SECOND_NS)
    await writing
    run.figures["the oldest message, at most, s"] = max(ages_s)
    run.figures["the oldest message, at the end, s"] = ages_s[-1]
    run.figures["messages a second"] = state["last_seq"] / run.size(WRITE_S)
    run.figures["a message, CPU µs"] = (run.cpu_s() - before_s) / state["last_seq"] * 1e6


@case()
async def max_age(run: Run) -> None:
    """A max_age of 2 s, at full speed for 20 s."""
    await write_while_expiring(run, max_age=2 * SECOND_NS)


@case()
async def message_ttl(run: Run) -> None:
    """A Nats-TTL of 2 s, at full speed for 20 s."""
    await write_while_expiring(run, b"NATS/1.0\r\nNats-TTL: 2s\r\n\r\n", allow_msg_ttl=True)


@case()
async def large_removals(run: Run) -> None:
    """A million messages on 200,000 subjects, and a purge or a lower limit that removes most."""
    subjects, kept = run.size(200_000), run.size(100_000)
    total = 5 * subjects
    removals: dict[str, tuple[str, dict[str, object]]] = {
        "purge with keep": ("PURGE", {"keep": kept}),
        "purge with seq": ("PURGE", {"seq": total - kept}),
        "purge with filter": ("PURGE", {"filter": "S.0.*"}),
        "lower max_msgs": ("UPDATE", {"max_msgs": kept}),
        "lower max_bytes": ("UPDATE", {"max_bytes": 40 * kept}),
        "lower max_msgs_per_subject": ("UPDATE", {"max_msgs_per_subject": 1}),
    }
    for name, (action, body) in removals.items():
        await run.create("S", "S.>")
        await run.fill(islice(in_turn(subjects), total))
        await run.await_spares()
        if action == "UPDATE":
            body = (await run.api("STREAM.INFO.S"))["config"] | body
        async with run.probing(f"{name}, a publish's wait", "S.probe"):
            with run.timed(name):
                await run.api(f"STREAM.{action}.S", body)
                left = (await state_of(run))["messages"]
        if not 0 < left < 0.6 * total:
            raise RuntimeError(f"{name} left {left} of {total} messages")
        await run.api("STREAM.DELETE.S")


@case()
async def many_schedules(run: Run) -> None:
    """50,000 schedules that each fire every 10 s."""
    count = run.size(50_000)
    header = b"NATS/1.0\r\nNats-Schedule: @every %ds\r\nNats-Schedule-Target: S.out\r\n\r\n"
    await run.create("S", "S.>", allow_msg_schedules=True)
    await run.await_spares()
    await run.fill((b"S.plan.%d" % number for number in range(count)), header=header % PERIOD_S)
    await asyncio.sleep(PERIOD_S / 2)
    first_seq, before_s = (await state_of(run))["last_seq"], run.cpu_s()
    await asyncio.sleep(PERIODS * PERIOD_S)
    fired = (await state_of(run))["last_seq"] - first_seq
    run.figures["a firing, CPU µs"] = (run.cpu_s() - before_s) / fired * 1e6
    run.figures["firings, % of those due"] = 100 * fired / (PERIODS * count)
    run.figures["added memory, MB"] = run.added_mb()
    async with run.probing("a publish's longest wait", "S.probe"):
        await asyncio.sleep(PERIOD_S)
