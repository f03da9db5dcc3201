"""Fills a cluster with a stream or a consumer for each setting and each kind of stored state."""

import json
import time
from base64 import b64encode

from jetray.protocol.api.api_json import format_time
from tests.support.waiting import eventually

CENTURY_NS = 100 * 365 * 86400 * 10**9
DUE_S = 40  # longer than a fixture takes to make, so that these timers fire only once it is opened
_YEARS = "800000h"

STREAMS = {
    "LIMITED": {
        "description": "every limit",
        "subjects": ["limited.*", "limited"],
        "retention": "interest",
        "num_replicas": 3,
        "max_consumers": 7,
        "max_msgs": 100,
        "max_bytes": 100_000,
        "max_age": CENTURY_NS,
        "max_msgs_per_subject": 20,
        "max_msg_size": 1000,
        "discard": "new",
        "discard_new_per_subject": True,
        "first_seq": 11,
        "placement": {"cluster": "jetray", "tags": ["ssd"]},
        "subject_transform": {"src": "limited.*", "dest": "renamed.$1"},
        "republish": {"src": "renamed.*", "dest": "seen.$1", "headers_only": True},
        "allow_direct": True,
        "deny_delete": True,
        "deny_purge": True,
        "consumer_limits": {"inactive_threshold": CENTURY_NS, "max_ack_pending": 50},
        "metadata": {"owner": "Köln"},
    },
    "TIMED": {
        "subjects": ["timed.>"],
        "allow_msg_ttl": True,
        "subject_delete_marker_ttl": 10**9,
        "allow_msg_schedules": True,
        "allow_rollup_hdrs": True,
        "allow_batched": True,
    },
    "DUE": {"subjects": ["due.*"], "allow_msg_ttl": True, "allow_msg_schedules": True},
    "AGED": {"allow_msg_ttl": True, "max_age": DUE_S * 10**9},
    "COUNTS": {"subjects": ["counts.*"], "allow_msg_counter": True},
    "LOOSE": {"persist_mode": "async", "no_ack": True},
    "MEMORY": {"storage": "memory", "num_replicas": 3},
    "SEALED": {},
    "INBOUND": {"retention": "workqueue"},
    "TASKS": {"subjects": ["tasks.*"], "num_replicas": 3},
    "DEAD": {},
    "LEDGER": {"subjects": ["ledger.*"], "num_replicas": 3},
    "TOTALS": {"discard": "new", "max_msgs": 4},
    "DIRECT": {"mirror": {"name": "LIMITED", "opt_start_time": "2001-02-03T04:05:06.000Z"}},
    "GATHERED": {
        "sources": [
            {"name": "ORDERS", "opt_start_seq": 25, "filter_subject": "orders.a"},
            {
                "name": "TASKS",
                "opt_start_time": "2001-02-03T05:05:06+01:00",
                "subject_transforms": [{"src": "tasks.*", "dest": "copied.$1"}],
            },
            {"name": "INBOUND"},
            {"name": "FAR", "external": {"api": "$JS.away.API"}},
        ]
    },
}
# What a later release may refuse to create, and must still open.
ONCE_ACCEPTED = {
    "UNKNOWN_KEY": {"metadata": {"jetray.unheard_of": "kept"}},
    "HUGE": {"max_bytes": 100 * 2**40},
    "HUGE_MEMORY": {"max_bytes": 2**40, "storage": "memory"},
}
_GROUP = {"jetray.group.key": "header:Key", "jetray.dead_letter": "nowhere"}
CONSUMERS = {
    "LIMITED.slow": {},
    "TASKS.pushed": {
        "description": "every setting of a push consumer",
        "deliver_subject": "pushed",
        "deliver_group": "pushers",
        "deliver_policy": "by_start_time",
        "opt_start_time": "2001-02-03T04:05:06Z",
        "ack_policy": "all",
        "replay_policy": "original",
        "rate_limit_bps": 1_000_000,
        "sample_freq": "50%",
        "flow_control": True,
        "idle_heartbeat": 10**9,
        "headers_only": True,
        "filter_subject": "tasks.a",
        "pause_until": "2200-01-01T00:00:00Z",
        "inactive_threshold": CENTURY_NS,
        "num_replicas": 1,
    },
    "TASKS.pinned": {
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": 3,
        "filter_subjects": ["tasks.a", "tasks.b"],
        "max_deliver": 3,
        "backoff": [CENTURY_NS, CENTURY_NS],
        "max_waiting": 9,
        "max_batch": 10,
        "max_expires": 60 * 10**9,
        "max_bytes": 10_000,
        "mem_storage": True,
        "priority_groups": ["first"],
        "priority_policy": "pinned_client",
        "priority_timeout": 30 * 10**9,
    },
    "TASKS.retried": {"max_deliver": 2},
    "TASKS.replayed": {"metadata": {"jetray.dead_letter": "DEAD"}},
    "TASKS.keyed": {"metadata": _GROUP | {"jetray.group.on_dead": "continue"}},
    "LEDGER.totals": {"metadata": {"jetray.group.key": "tokens:2", "jetray.group.state": "true"}},
}


async def fill(raw):
    for name, config in STREAMS.items():
        await _ok(raw, f"STREAM.CREATE.{name}", {"name": name, **config})
    for name, config in ONCE_ACCEPTED.items():
        await raw.api(f"STREAM.CREATE.{name}", {"name": name, **config})
    for path, config in CONSUMERS.items():
        await _ok(raw, *_consumer_request(path, config))
    # Its subjects have no third token, so a later release may refuse it too.
    await raw.api(
        *_consumer_request("TASKS.keyless", {"metadata": {"jetray.group.key": "tokens:3"}})
    )
    await _publish(raw)
    await _consume(raw)
    await _replay(raw)
    await _commit(raw)
    await _ok(raw, "STREAM.UPDATE.SEALED", {"name": "SEALED", "sealed": True})
    await _ok(raw, "STREAM.PURGE.TIMED", {"filter": "timed.purged"})

    async def gathered():
        return (await raw.api("STREAM.INFO.GATHERED"))["state"]["messages"] == 3 + 12 + 2

    async def finished():
        return not (await raw.api("STREAM.INFO.INBOUND"))["state"]["messages"]

    await eventually(gathered)
    await eventually(finished)


async def _publish(raw):
    due = format_time(time.time_ns() + DUE_S * 10**9)
    messages = [
        *((f"limited.{'ab'[n % 2]}", {"Nats-Msg-Id": n}) for n in range(9)),
        *((f"tasks.{'ab'[n % 2]}", {"Key": f"key {n % 4}"}) for n in range(12)),
        ("timed.replaced", {}),
        ("timed.first", {"Nats-Rollup": "all"}),
        ("timed.key", {}),
        ("timed.key", {"Nats-Rollup": "sub"}),
        ("timed.purged", {}),
        ("timed.long", {"Nats-TTL": _YEARS}),
        ("timed.never", {"Nats-TTL": "never"}),
        ("timed.once", _schedule("@at 2200-01-01T00:00:00Z", "timed.fired")),
        ("timed.often", _schedule(f"@every {_YEARS}", "timed.fired")),
        ("due.expires", {"Nats-TTL": DUE_S}),
        ("due.once", _schedule(f"@at {due}", "due.fired")),
        ("due.often", _schedule(f"@every {DUE_S}s", "due.repeated")),
        *[("due.stays", {})] * 8,  # so that the timers are in a checkpoint
        ("AGED", {"Nats-TTL": "never"}),
        *[("AGED", {})] * 8,
        ("SEALED", {}),
        *[("INBOUND", {})] * 2,
    ]
    for subject, headers in messages:
        ack = (await raw.request(subject, f"to {subject}", headers=headers)).json()
        assert "error" not in ack, (subject, ack)
    for amount in "+5", "-2":
        assert "val" in (await raw.request("counts.a", headers={"Nats-Incr": amount})).json()
    await raw.pub("LOOSE", "not acknowledged")
    inbox = await raw.sub("fast.>")
    await raw.pub("timed.fast", "ingested", reply="fast.batch.10.ok.1.0.$FI")
    await raw.next_msg(inbox)


async def _consume(raw):
    """Leaves messages acknowledged out of order, retried, delayed, exhausted and terminated."""
    delay = f'-NAK {{"delay": {CENTURY_NS}}}'
    answers = {
        "LIMITED.slow": ["+WPI", "+ACK", "+WPI", "+ACK"],
        "TASKS.retried": ["-NAK", "-NAK", "-NAK", "+WPI", delay, "+ACK", "+WPI"],
        "TASKS.keyed": ["+ACK", "+TERM out of stock", delay, "+WPI"],
    }
    for path, verbs in answers.items():
        for verb in verbs:
            message = await raw.request(f"$JS.API.CONSUMER.MSG.NEXT.{path}", {"batch": 1})
            # A dead letter that no stream stores is never confirmed.
            await (raw.pub if verb.startswith("+TERM") else raw.request)(message.reply, verb)


async def _replay(raw):
    """Leaves one replay delivered, and one waiting."""
    pull = "$JS.API.CONSUMER.MSG.NEXT.TASKS.replayed"
    for _ in range(2):
        await raw.request((await raw.request(pull)).reply, "+TERM")

    async def stored():
        return (await raw.api("STREAM.INFO.DEAD"))["state"]["messages"] == 2

    await eventually(stored)
    assert (await raw.request("$JETRAY.GROUP.REPLAY.TASKS.replayed")).json()["replayed"] == 2
    assert (await raw.request(pull)).headers["Jetray-Replay"] == "true"


async def _commit(raw):
    """Leaves values that are replaced, deleted and expiring, two waiting outputs, and an error."""
    pull = "$JS.API.CONSUMER.MSG.NEXT.LEDGER.totals"
    values = [("a", b"1"), ("b", b"2"), ("a", b"3"), ("b", None), ("c", b"5"), ("d", b"6")]
    for number, (key, value) in enumerate(values, 1):
        await raw.request(f"ledger.{key}", b"")
        commit = {
            "state": value and b64encode(value).decode(),
            "ttl": {"c": CENTURY_NS, "d": DUE_S * 10**9}.get(key, 0),
            "outputs": [{"subject": "TOTALS", "data": b64encode(b"%d" % number).decode()}],
        }
        reply = await raw.request((await raw.request(pull)).reply, f"+COMMIT {json.dumps(commit)}")
        assert reply.json() == {"outcome": "committed"}
    await raw.request("ledger.failed", b"")
    nak = {"delay": CENTURY_NS, "jetray_error": "KeyError: 'x'"}
    await raw.request((await raw.request(pull)).reply, f"-NAK {json.dumps(nak)}")

    async def waiting():
        return (await raw.request("$JETRAY.GROUP.INFO.LEDGER.totals")).json()["outputs"] == 2

    await eventually(waiting)


def _schedule(when, target):
    return {"Nats-Schedule": when, "Nats-Schedule-Target": target}


def _consumer_request(path, config):
    stream, name = path.split(".")
    config = {"durable_name": name, "ack_policy": "explicit", "ack_wait": CENTURY_NS, **config}
    return f"CONSUMER.CREATE.{path}", {"stream_name": stream, "config": config}


async def _ok(raw, subject, request):
    reply = await raw.api(subject, request)
    assert "error" not in reply, (subject, reply)
