"""Checks a history against docs/reference/guarantees.md. Each check yields what it finds wrong."""

import subprocess
from collections import Counter, defaultdict
from itertools import pairwise, zip_longest
from math import inf

from msgspec import json
from msgspec.structs import replace

from tests.faults.history import ACK_WAIT_S, STUCK_KEY


def workloads(groups):
    """The operations that show that a cluster serves."""
    always = [("publish", "LOG"), ("batch", "LOG"), ("swap", "KV_STATE"), ("ack", "JOBS")]
    return [*always, ("see", "LOG"), *[("ack", "ORDERS"), ("see", "TOTALS")] * groups]


def check(history, linearize):
    """The violations in a history, by promise. `linearize` is the path of that Go program."""
    found = {
        "durable": durable(history),
        "atomic": atomic(history),
        "ordered": ordered(history),
        "exact": exact(history),
        "visible": visible(history),
        "independent": served(history, "independent"),
        "movable": served(history, "movable"),
        "recovers": served(history, "recovers"),
        "linearizable": linearizable(history, linearize),
        "copied": copied(history),
        "replicas agree": replicas_agree(history),
    }
    return {promise: wrong for promise, each in found.items() if (wrong := list(each))}


def _acknowledged(history, stream):
    """The sequence and id of each message whose publish was acknowledged."""
    for event in history.ok("publish", stream):
        yield event.seq, event.id
    for event in history.ok("batch", stream):
        for number in range(event.count):
            yield event.seq - event.count + 1 + number, f"{event.id}/{number}"


def _may_be_stored(history, stream):
    ids = {event.id for event in history.of("publish", stream) if event.outcome != "refused"}
    return ids | {f"{e.id}/{n}" for e in history.of("batch", stream) for n in range(e.count)}


def durable(history):
    """What was acknowledged or shown is on every replica, once, and nothing else but what was
    sent. A job is the exception: it must have reached a worker."""
    for stream in "LOG", "ORDERS", "PAYMENTS":
        shown = [e for op in ("see", "deliver", "get") for e in history.ok(op, stream) if e.id]
        known = {(e.seq, e.id): "shown" for e in shown}
        known |= dict.fromkeys(_acknowledged(history, stream), "acknowledged")
        allowed = _may_be_stored(history, stream)
        replicas = history.replicas(stream)
        if known and not replicas:
            yield f"{stream} cannot be read at all"
        for node, messages in replicas.items():
            for (seq, id), how in sorted(known.items()):
                if seq not in messages or messages[seq].id != id:
                    yield f"{stream} on {node} has lost {id}, which was {how} as {seq}"
            for id, count in Counter(event.id for event in messages.values()).items():
                if id not in allowed:
                    yield f"{stream} on {node} has {id}, which was refused or never sent"
                if count > 1:
                    yield f"{stream} on {node} has {id} {count} times"
    delivered = {(event.seq, event.id) for event in history.ok("deliver", "JOBS")}
    for seq, id in _acknowledged(history, "JOBS"):
        if (seq, id) not in delivered:
            yield f"the job {id}, acknowledged as {seq}, reached no worker"
    allowed = _may_be_stored(history, "JOBS")
    for id, count in Counter(id for _, id in delivered).items():
        if id not in allowed or count > 1:
            yield f"the job {id} was refused or never sent, or is stored twice"


def atomic(history):
    """A batch has all its messages in a row, or none; and no reader saw part of another."""
    for node, messages in history.replicas("LOG").items():
        seq_by_id = {event.id: seq for seq, event in messages.items()}
        seen = {event.id for event in history.ok("see", "LOG")}
        for batch in history.of("batch", "LOG"):
            ids = [f"{batch.id}/{number}" for number in range(batch.count)]
            seqs = [seq_by_id[id] for id in ids if id in seq_by_id]
            if seqs and seqs != list(range(seqs[0], seqs[0] + batch.count)):
                yield f"of the {batch.count} messages of {batch.id}, {node} has {seqs}"
            elif not seqs and not seen.isdisjoint(ids):
                yield f"a reader saw part of {batch.id}, which {node} does not have"


def unfinished_orders(history):
    acked = {event.seq for event in history.of("ack", "ORDERS")}
    orders = history.ok("publish", "ORDERS")
    return [event for event in orders if event.key != STUCK_KEY and event.seq not in acked]


def ordered(history):
    """A key's messages go out in order, under one lease at a time, whatever other keys do."""
    acked_s, answered_s = defaultdict(lambda: inf), defaultdict(lambda: inf)
    for event in history.of("ack", "ORDERS") + history.of("nak", "ORDERS"):
        answered_s[event.seq, event.count, event.client] = event.start_s
        if event.op == "ack":
            acked_s[event.seq] = min(acked_s[event.seq], event.start_s)

    seqs_by_key, deliveries = defaultdict(set), defaultdict(list)
    for op in "publish", "stored", "deliver":
        for event in history.ok(op, "ORDERS"):
            seqs_by_key[event.key].add(event.seq)
    for event in history.ok("deliver", "ORDERS"):
        deliveries[event.key].append(event)
    for key, events in deliveries.items():
        before = {later: earlier for earlier, later in pairwise(sorted(seqs_by_key[key]))}
        events.sort(key=lambda event: (event.seq, event.count, event.end_s))
        for event in events:
            if event.seq in before and event.end_s < acked_s[before[event.seq]]:
                yield f"in {key}, {event.seq} went out before {before[event.seq]} was acked"
        for first, second in pairwise(events):
            # A lease begins after its pull was sent, so it lasts at least until then.
            answer_s = answered_s[first.seq, first.count, first.client]
            if second.end_s < min(answer_s, first.start_s + ACK_WAIT_S):
                yield f"{first.client} held {first.seq} of {key} when {second.seq} went out"
            if (first.seq, first.count) == (second.seq, second.count):
                yield f"two deliveries of {first.seq} in {key} have one fencing token"
    for event in unfinished_orders(history):
        yield f"{event.seq} of {event.key} was never delivered, or never again"


def exact(history):
    """Each payment adds to its account's total once and in order, and has one output that says so.

    The outputs are worked out here from the stored payments, as `ledger.py` should make them.
    """
    payments = next(iter(history.replicas("PAYMENTS").values()), {})
    totals, wanted = Counter(), defaultdict(list)
    for _, event in sorted(payments.items()):
        account = event.key.removeprefix("payments.")
        totals[account] += int(event.id.rpartition("-")[2])
        wanted[account].append(f"{event.id}={totals[account]}")
    replicas = history.replicas("TOTALS")
    if payments and not replicas:
        yield "TOTALS cannot be read at all"
    for node, messages in replicas.items():
        stored = defaultdict(list)
        for _, event in sorted(messages.items()):
            stored[event.key.removeprefix("totals.")].append(event.id)
        for account in sorted(wanted.keys() | stored.keys()):
            pairs = zip_longest(stored[account], wanted[account], fillvalue="nothing")
            for found, right in [pair for pair in pairs if pair[0] != pair[1]][:1]:
                yield f"for account {account}, TOTALS on {node} has {found} in place of {right}"
        for event in history.ok("see", "TOTALS"):
            if event.seq not in messages or messages[event.seq].id != event.id:
                yield f"TOTALS on {node} has lost {event.id}, which was shown as {event.seq}"
    for node in [event.client for event in history.ok("position", "PAYMENTS")]:
        values = {e.key: int(e.id) for e in history.of("value", "PAYMENTS") if e.client == node}
        if values != dict(totals):
            yield f"the ledger on {node} has {values}, and not {dict(totals)}"


def visible(history):
    """Whatever begins after a reply sees its effect."""
    for stream in "JOBS", "ORDERS":
        confirmed_s = defaultdict(lambda: inf)
        for event in history.ok("ack", stream):
            confirmed_s[event.seq] = min(confirmed_s[event.seq], event.end_s)
        for event in history.ok("deliver", stream):
            if event.start_s > confirmed_s[event.seq]:
                yield f"{event.seq} of {stream} was delivered after its ack was confirmed"
        if stream == "JOBS":
            for event in history.ok("get", stream) + history.of("stored", stream):
                if event.id and event.start_s > confirmed_s[event.seq]:
                    yield f"the job {event.seq} was still there after its ack was confirmed"
    published = {event.seq: event for event in history.ok("publish", "LOG")}
    for event in history.ok("get", "LOG"):
        if not event.id and event.seq in published and event.start_s > published[event.seq].end_s:
            yield f"{event.seq} of LOG could not be read after it was acknowledged"


def served(history, promise):
    """Every workload succeeded during each `must_serve` window of this promise."""
    wanted = workloads(groups=bool(history.of("publish", "ORDERS")))
    for window in history.of("must_serve"):
        if window.key == promise and (idle := history.idle(wanted, window.start_s, window.end_s)):
            names = ", ".join(f"{op} on {stream}" for op, stream in idle)
            yield f"{window.id}, for {window.end_s - window.start_s:.0f} s, there was no {names}"


def linearizable(history, linearize):
    """The key-value operations are linearizable, as Porcupine judges them.

    Every write is a swap, so one whose value nobody ever read did not take effect.
    """
    reads = history.ok("read", "KV_STATE") + [
        replace(event, op="read", key=event.key.rpartition(".")[2])
        for event in history.of("stored", "KV_STATE")
    ]
    read_s, keys = defaultdict(lambda: inf), defaultdict(list)
    for event in reads:
        read_s[event.id] = min(read_s[event.id], event.end_s)
        keys[event.key].append(event)
    for event in history.of("swap", "KV_STATE"):
        if event.outcome != "unknown":
            keys[event.key].append(event)
        elif event.id in read_s:
            keys[event.key].append(replace(event, end_s=max(event.start_s, read_s[event.id])))
    for key, events in keys.items():
        done = subprocess.run([linearize], input=json.encode(events), capture_output=True)
        if done.stdout != b"Ok":
            yield f"Porcupine on {key}: {(done.stdout + done.stderr).decode()}"
    for node, messages in history.replicas("KV_STATE").items():
        held = {event.key.rpartition(".")[2] for event in messages.values()}
        for key in {event.key for event in history.ok("swap", "KV_STATE")} - held:
            yield f"{node} has no value for {key}"


def copied(history):
    """A source has its origin's messages, each once and in order."""

    def ids(messages):
        return [messages[seq].id for seq in sorted(messages)]

    for origin in list(history.replicas("LOG").values())[:1]:
        for node, copy in history.replicas("COPY").items():
            if ids(copy) != ids(origin):
                missing = len(set(ids(origin)) - set(ids(copy)))
                yield f"COPY on {node} has {len(copy)} messages for {len(origin)}; {missing} lack"


def replicas_agree(history):
    for event in history:
        if event.op in ("replica", "position") and event.outcome != "ok":
            yield f"{event.stream} on {event.client} cannot be read: {event.error}"
    for stream in sorted({event.stream for event in history if event.op == "replica"}):
        contents = {
            node: {(seq, event.key, event.id) for seq, event in messages.items()}
            for node, messages in history.replicas(stream).items()
        }
        for (one, here), (other, there) in pairwise(contents.items()):
            if here != there:
                seqs = sorted({seq for seq, *_ in here ^ there})
                yield f"{stream} differs on {one} and {other} at {len(seqs)} places, from {seqs[0]}"
        for one, other in pairwise(history.ok("position", stream)):
            if one.id != other.id:
                yield f"{one.key} is at {one.id} on {one.client}, and {other.id} on {other.client}"
