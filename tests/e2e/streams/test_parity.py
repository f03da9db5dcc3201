"""The same requests to jetray and to nats-server get the same answers, clocks apart."""

import json
import re

import pytest

from tests.e2e.differential.compare import mismatches

TIME = re.compile(rb"20\d\d-\d\d-\d\dT[\d:.]+Z")
ID = "Nats-Msg-Id"
STREAM = "Nats-Expected-Stream"
LAST = "Nats-Expected-Last-Sequence"
LAST_ID = "Nats-Expected-Last-Msg-Id"
GUARD = "Nats-Expected-Last-Subject-Sequence"
GUARDED = "Nats-Expected-Last-Subject-Sequence-Subject"
ROLLUP = "Nats-Rollup"
INCR = "Nats-Incr"
LEVEL = "Nats-Required-Api-Level"


def api(action, **body):
    return "api", f"STREAM.{action}.S", body or None


def create(**config):
    return api("CREATE", **{"name": "S", "subjects": ["s.>"], **config})


def update(**config):
    return api("UPDATE", **{"name": "S", "subjects": ["s.>"], **config})


def pub(subject="s.a", headers=None, body="", reply="to"):
    return "pub", subject, body, headers, reply


def part(seq, headers=None, commit=None, subject="s.a", batch="b", body=""):
    batch_headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": seq, **(headers or {})}
    return pub(subject, batch_headers | ({"Nats-Batch-Commit": commit} if commit else {}), body)


def pair(first, second, subjects=("s.a", "s.b")):
    return [part(1, first, subject=subjects[0]), part(2, second, 1, subjects[1])]


def fast(seq, operation, gaps="fail", headers=None, batch="f", flow=2):
    return pub("s.a", headers, reply=f"{batch}.{flow}.{gaps}.{seq}.{operation}.$FI")


def direct(subject="", **body):
    return pub(f"$JS.API.DIRECT.GET.S{subject}", body=json.dumps(body) if body else "")


def schedule(pattern="@yearly", **more):
    headers = {
        f"Nats-Schedule-{name}": value for name, value in {"Target": "s.out", **more}.items()
    }
    return pub("s.plan", {"Nats-Schedule": pattern, **headers})


BAD_PATTERNS = ["x", "@at now", "@every 1ms", "* * * * *", "0 0 25 * * *", "0 0 0 30 2 *"]
BAD_ORIGINS = [
    {"name": "a.b"},
    {"filter_subject": "a", "subject_transforms": [{"src": "a", "dest": "b"}]},
    {"subject_transforms": [{"src": "a..b", "dest": "b"}]},
    {"subject_transforms": [{"src": "a.*", "dest": "b.{{wildcard(2)}}"}]},
    {"subject_transforms": [{"src": "a.*", "dest": ""}, {"src": "a.b", "dest": ""}]},
]
BAD_MIRRORS = [
    {"subjects": ["s"]},
    {"sources": [{"name": "P"}]},
    {"first_seq": 5},
    {"subject_delete_marker_ttl": 10**9},
    *({f"allow_{each}": True} for each in ("msg_counter", "atomic", "batched", "msg_schedules")),
]
INFO = api("INFO", subjects_filter=">", deleted_details=True)
SOME = [pub(f"s.{'abc'[n % 3]}", {"N": n} if n % 2 else None, "x" * n) for n in range(9)]
BAD_CONFIGS = [
    {"name": "T"},
    {"unknown": 1},
    {"description": "x" * 4097},
    {"metadata": {"k": "v" * 131_072}},
    {"num_replicas": -1},
    {"max_age": -1},
    {"max_age": 1000},
    {"max_age": 10**9, "duplicate_window": 2 * 10**9},
    {"max_age": 10**9, "pedantic": True},
    {"max_msgs": -2, "pedantic": True},
    {"duplicate_window": -1},
    {"duplicate_window": 1000},
    {"deny_purge": True, "allow_rollup_hdrs": True},
    {"allow_msg_counter": True, "discard": "new"},
    {"allow_msg_counter": True, "retention": "interest"},
    {"discard_new_per_subject": True},
    {"discard_new_per_subject": True, "discard": "new"},
    {"sealed": True},
    {"mirror_direct": True},
    {"placement": {"preferred": "n1"}},
    *({"subjects": each.split()} for each in ("a..b", ">", "$JS.API.>", "$SYS.>", "*.*")),
    *({"subjects": each.split()} for each in ("a a", "a.b a.*", "a.* x a.b", "a.>.b")),
]

SCENARIOS = {
    "bad configs": [create(**config) for config in BAD_CONFIGS],
    "defaults": [
        api("CREATE", name="S", max_msgs=-5, placement={}, metadata={"a": "b", "_nats.ver": "1"}),
        api("UPDATE", name="S", max_age=10**10, allow_atomic=True, description="d"),
        api("UPDATE", name="S", allow_batched=True, consumer_limits={"max_ack_pending": 5}),
        api("UPDATE", name="S", subjects=["$JS.EVENT.X"], persist_mode="default"),
        update(),
        pub(),
    ],
    "updates": [
        create(deny_delete=True),
        *SOME,
        update(),
        update(deny_delete=True, storage="memory"),
        update(deny_delete=True, retention="workqueue"),
        update(deny_delete=True, allow_msg_counter=True),
        update(deny_delete=True, deny_purge=True),
        update(deny_delete=True),
        api("MSG.DELETE", seq=1),
        api("PURGE"),
        update(deny_delete=True, deny_purge=True, sealed=True),
        pub(),
        api("MSG.DELETE", seq=1),
        api("PURGE"),
        update(deny_delete=True, deny_purge=True),
    ],
    "expectations": [
        create(max_msg_size=200),
        *(pub("s.a", {ID: each}) for each in "112"),
        *(pub("s.a", {LAST_ID: each}) for each in "122"),
        *(pub("s.a", {STREAM: each}) for each in "TS"),
        *(pub("s.a", {LAST: each}) for each in (0, "x", -1, 4, "")),
        *(pub("s.b", {GUARD: each}) for each in (1, 0, 0, 7)),
        *(pub("s.c", {GUARD: each, GUARDED: "s.*"}) for each in (0, 8)),
        pub("s.c", {GUARD: 0, GUARDED: "t.>"}),
        pub("s.c", {GUARDED: "s.a", LAST: 0}),
        pub("s.a", {GUARD: 0, LAST: 0}),
        pub("s.a", {ID: "1", STREAM: "T"}),
        pub("s.a", {"nats-msg-id": "1"}),
        *(pub("s.a", {name: "1"}) for name in (INCR, ROLLUP, "Nats-TTL", "Nats-Stream-Source")),
        pub("s.a", {"Nats-Schedule": "@every 1s"}),
        pub("s.a", {"Nats-Batch-Id": "b"}),
        fast(1, 0),
        pub("s.a", body="x" * 201),
        pub("s.a", {"A": "b"}, "x" * 190),
        pub("s.d", b"NATS/1.0 503\r\n\r\n"),
        pub("s.e", b"NATS/1.0 100 Idle\r\nA: b\r\n\r\n"),
        *(api("MSG.GET", last_by_subj=each) for each in ("s.d", "s.e")),
    ],
    "long headers": [create(), pub("s.a", {"A": "b" * 65_536}), pub()],
    **{
        f"limits {config}": [create(**config), *SOME, INFO, *SOME[::-1]]
        for config in (
            {"max_msgs": 4},
            {"max_bytes": 200},
            {"max_bytes": 40},
            {"max_bytes": 100, "storage": "memory"},
            {"max_msgs_per_subject": 2, "max_msgs": 5},
            {"discard": "new", "max_msgs": 4},
            {"discard": "new", "max_bytes": 200},
            {"discard": "new", "max_msgs_per_subject": 2},
            {"discard": "new", "max_msgs_per_subject": 1, "max_msgs": 2},
            {"discard": "new", "max_msgs_per_subject": 2, "discard_new_per_subject": True},
            {
                "discard": "new",
                "max_bytes": 140,
                "max_msgs_per_subject": 1,
                "discard_new_per_subject": True,
            },
            {"first_seq": 1000},
        )
    },
    "tighter limits": [
        create(),
        *SOME,
        update(max_msgs_per_subject=2, discard="new"),
        update(max_msgs=5, max_bytes=200, discard="new"),
        pub(),
        update(max_msgs=5),
        update(max_bytes=150),
    ],
    "rollups": [
        create(allow_rollup_hdrs=True),
        *SOME,
        *(step for each in ("x", "SUB", "all") for step in (pub("s.b", {ROLLUP: each}), INFO)),
        *SOME,
        pub("s.a.x"),
        pub("s.*", {ROLLUP: "sub"}),
    ],
    **{
        f"purge {body}": [create(), *SOME, api("PURGE", **body), INFO, pub()]
        for body in (
            {},
            {"seq": 1},
            {"seq": 5},
            {"seq": 50},
            {"keep": 2},
            {"keep": 20},
            {"seq": 2, "keep": 2},
            {"filter": "s.b"},
            {"filter": "s.*", "seq": 50},
            {"filter": "s.b", "keep": 1},
            {"filter": "s.b", "seq": 5},
            {"filter": "t"},
        )
    },
    **{
        f"an unused {storage} stream": [
            create(storage=storage),
            *(api("MSG.DELETE", seq=seq) for seq in (0, 1)),
            *(
                step
                for body in ({"keep": 1}, {"filter": "s.a"}, {"seq": 1}, {})
                for step in (api("PURGE", **body), api("INFO"))
            ),
            *SOME,
            *(api("MSG.DELETE", seq=seq) for seq in (1, 1, 3, 3, 10)),
        ]
        for storage in ("file", "memory")
    },
    "the first sequence is 1": [create(first_seq=1), pub()],
    "get and delete": [
        create(),
        *SOME,
        *(api("MSG.DELETE", seq=seq) for seq in (1, 4, 9, 4, 1, 9, 10, 0)),
        api("MSG.DELETE"),
        api("MSG.DELETE", seq=5, no_erase=True),
        api("MSG.GET"),
        *(api("MSG.GET", seq=seq) for seq in (1, 2, 3, 10)),
        *(api("MSG.GET", last_by_subj=text) for text in ("s.a", "s.*", "t")),
        api("MSG.GET", next_by_subj="s.b", seq=3),
        api("MSG.GET", next_by_subj="s.>"),
        api("MSG.GET", start_time="2001-01-01T00:00:00+01:00"),
        api("MSG.GET", start_time="2201-01-01T00:00:00Z"),
        api("MSG.GET", seq=2, no_hdr=True),
        api("MSG.GET", seq=2, last_by_subj="s.a"),
        api("MSG.GET", seq=2, batch=2),
        api("INFO", subjects_filter="s.*", offset=1),
        api("INFO", subjects_filter="t"),
    ],
    "direct gets": [
        create(allow_direct=True),
        *SOME,
        api("MSG.DELETE", seq=4),
        direct(),
        *(direct(subject) for subject in (".s.b", ".s.z")),
        direct(".s.b", seq=1),
        *(direct(seq=seq) for seq in (1, 2, 4)),
        direct(seq=2, no_hdr=True),
        direct(seq=2, last_by_subj="s.a"),
        direct(seq="x"),
        *(pub("$JS.API.DIRECT.GET.S.s.b", {LEVEL: level}) for level in (2, 99)),
        direct(next_by_subj="s.a", seq=2),
        direct(seq=3, batch=3),
        direct(next_by_subj="s.b", batch=9),
        direct(next_by_subj="s.z", batch=9),
        direct(next_by_subj=">", batch=9, max_bytes=30),
        direct(multi_last=["s.a", "s.c"]),
        direct(multi_last=["s.*"], up_to_seq=5, batch=2),
        direct(multi_last=["s.*"], seq=8),
        direct(multi_last=["t"]),
        update(),
        direct(seq=1),
        direct(".s.b"),
    ],
    "atomic batches": [
        create(allow_atomic=True),
        *pair({}, {}),
        part(1, commit=1),
        *(part(1), part(2, {LEVEL: 2}), part(3, commit="eob")),
        *(api("MSG.GET", seq=seq) for seq in (2, 5)),
        part(1, commit="eob"),
        *(part(1), part(3), part(2)),
        *(part(1), part(1)),
        *(part(1), part(2, commit="yes"), part(2)),
        *(part(1), part(2, {LEVEL: 99}), part(2)),
        *(part(seq) for seq in ("x", 0, 1001)),
        part(1, batch="x" * 65),
        *(part(1, batch=f"open{number}") for number in range(51)),
    ],
    "expectations in batches": [
        create(allow_atomic=True, allow_rollup_hdrs=True),
        pub("s.a", {ID: "old"}),
        *pair({}, {STREAM: "T"}),
        *pair({LAST: 0}, {}),
        *pair({LAST: 0, GUARDED: "s.a"}, {}),
        *pair({}, {LAST: 1}),
        *pair({}, {LAST: 2}),
        *pair({LAST: 1}, {}),
        *pair({GUARD: 2}, {GUARD: 0}),
        *pair({GUARD: 3, GUARDED: "s.*"}, {GUARD: 3, GUARDED: "s.*"}),
        *pair({GUARDED: "s.*"}, {}),
        *pair({}, {LAST_ID: "old"}),
        *pair({ID: "x"}, {ID: "x"}),
        *pair({ID: "x"}, {ID: "old"}),
        *pair({ID: "x"}, {ID: "y"}),
        pub("s.a", {ID: "x"}),
        *pair({}, {ROLLUP: "all"}),
        *pair({}, {ROLLUP: "sub"}, ("s.a", "s.a")),
        *pair({ROLLUP: "sub"}, {ROLLUP: "sub"}),
        INFO,
        *pair({ROLLUP: "all"}, {}),
    ],
    "limits in batches": [
        create(allow_atomic=True, discard="new", max_msgs=3, max_msg_size=100),
        *pair({}, {}),
        *pair({}, {}),
        *(part(1), part(2, body="x" * 100), part(3, commit=1)),
        update(
            allow_atomic=True, discard="new", max_msgs_per_subject=1, discard_new_per_subject=True
        ),
        *pair({}, {}, ("s.c", "s.c")),
        *pair({}, {}, ("s.c", "s.d")),
    ],
    "counters": [
        create(allow_msg_counter=True, allow_atomic=True),
        *(pub("s.a", {INCR: each}) for each in ("+1", "-5", "7", "0", "1.5", "x", 10**40)),
        pub("s.a"),
        pub("s.a", {INCR: 1}, "body"),
        *(pub("s.a", {INCR: 1, name: "1"}) for name in (ROLLUP, STREAM, LAST, GUARD, LAST_ID)),
        *(pub("s.b", {INCR: 1, ID: "x"}) for _ in range(2)),
        *pair({INCR: 1}, {INCR: 2}, ("s.b", "s.b")),
        *pair({INCR: 1}, {}),
        api("MSG.GET", last_by_subj="s.b"),
    ],
    "fast ingest": [
        create(allow_batched=True),
        *(fast(1, 0), fast(2, 1), fast(3, 1), fast(3, 4), fast(4, 1), fast(5, 2), fast(6, 1)),
        *(fast(1, 0, flow="x"), fast(2, 3)),
        fast(1, 2),
        *(fast(*each) for each in ((2, 0), (1, 1), (1, 3), (1, 4), (1, 5), (0, 0), (1, 0, "no"))),
        fast(1, 0, batch="x" * 65),
        *(fast(1, 0), fast(2, 1, headers={LEVEL: 99}), fast(2, 1)),
    ],
    **{
        f"fast ingest, gaps {gaps}": [
            create(allow_batched=True),
            *(fast(1, 0, gaps), fast(4, 1, gaps), fast(5, 2, gaps)),
            *(fast(1, 0, gaps), fast(4, 4, gaps), fast(5, 3, gaps)),
            *(fast(1, 0, gaps), fast(2, 1, gaps), fast(2, 1, gaps)),
            *(fast(1, 0, gaps), fast(2, 1, gaps), fast(3, 1, gaps, {LAST: 0}), fast(4, 2, gaps)),
            *(fast(1, 0, gaps), fast(2, 2, gaps, {LAST: 0})),
            *(fast(1, 0, gaps, {ID: 1}), fast(2, 1, gaps, {ID: 1}), fast(3, 2, gaps, {ID: 1})),
        ]
        for gaps in ("ok", "fail")
    },
    "bad copies": [
        *(create(subjects=[], mirror={"name": "O"} | more) for more in BAD_ORIGINS),
        *(create(sources=[{"name": "O"} | more]) for more in BAD_ORIGINS),
        *(create(**{"subjects": [], "mirror": {"name": "O"}} | more) for more in BAD_MIRRORS),
        create(sources=[{"name": "O"}, {"name": "O"}]),
        create(sources=[{"name": "O"}], allow_msg_schedules=True),
        create(sources=[{"name": "S"}]),
        create(subject_transform={"src": "a..b", "dest": "x"}),
        create(subject_transform={"src": "s.>", "dest": "x"}),
        create(republish={"src": ">", "dest": "s.>"}),
        create(republish={"src": "s.>", "dest": "x"}),
        create(republish={"dest": "x.>"}, pedantic=True),
    ],
    **{
        f"renaming, headers only: {bare}": [
            create(
                subject_transform={"src": "s.*", "dest": "t.{{partition(2,1)}}.{{wildcard(1)}}"},
                republish={"src": "t.>", "dest": "in.again.>", "headers_only": bare},
                max_msgs_per_subject=1,
            ),
            *SOME[:5],
            pub("s.a", {GUARD: 4}),
            pub("s.x.y"),
        ]
        for bare in (False, True)
    },
    "lifetimes": [
        create(subject_delete_marker_ttl=1000),
        create(subject_delete_marker_ttl=60 * 10**9, pedantic=True),
        create(allow_msg_ttl=True, allow_msg_counter=True),
        create(subject_delete_marker_ttl=600 * 10**9, deny_purge=True),
        *(pub("s.a", {"Nats-TTL": each}) for each in ("0", "x", "10ms", "-5", "never", "1h", 90)),
        *(api("MSG.GET", seq=seq) for seq in (2, 3)),
        update(),
    ],
    "schedules": [
        create(allow_msg_schedules=True, discard="new"),
        create(allow_msg_schedules=True),
        *(schedule(each) for each in BAD_PATTERNS),
        *(schedule(Target=each) for each in ("", "t", "s.*", "s.plan")),
        *(schedule(Source=each) for each in ("t", "s.*", "s.plan", "s.out")),
        *(schedule(**more) for more in ({"TTL": "x"}, {"TTL": "1h"}, {"Rollup": "all"})),
        schedule(**{"Time-Zone": "Nowhere/Land"}),
        schedule("@every 1h", **{"Time-Zone": "UTC"}),
        schedule(**{"Time-Zone": "Asia/Tokyo"}),
        schedule("@at 2200-01-01T00:00:00Z"),
        api("MSG.GET", last_by_subj="s.plan"),
        pub("s.a", {"Nats-Scheduler": "s.plan"}),
        *(
            pub("s.a", {"Nats-Schedule-Next": "purge", "Nats-Scheduler": each})
            for each in ("s.a", "s.*", "s.plan", "s.plan")
        ),
        pub("s.b", {"Nats-Schedule-Next": "purge", "Nats-Scheduler": "s.a"}),
        update(),
    ],
    "async persistence": [
        create(persist_mode="async", storage="memory"),
        create(persist_mode="async", allow_atomic=True),
        create(persist_mode="async"),
        *SOME,
        update(),
    ],
    "fast ingest of one": [
        create(allow_batched=True),
        *(fast(1, 2, headers=headers) for headers in ({LAST: 5}, {ID: 1}, {ID: 1})),
    ],
}


def comparable(data):
    """JSON without what names a moment or a server."""
    if not data.startswith(b"{"):
        return data.decode()
    document = json.loads(TIME.sub(b"now", data))
    if "batch" in document:
        document.pop("val", None)  # only jetray gives a batch's ack the counter's total
    return {key: value for key, value in document.items() if key not in ("id", "cluster")}


async def answers(client, step):
    if step[0] == "api":
        return comparable((await client.request(f"$JS.API.{step[1]}", step[2])).data)
    _, subject, body, headers, reply = step
    await client.pub(subject, body, headers=headers, reply=f"in.{reply}")
    # The stream answers in order, so the answer to this comes after all those to the step.
    await client.request("s.last", headers={STREAM: "another"})
    return [
        {"head": TIME.sub(b"now", each.head).decode(), "data": comparable(each.data)}
        for each in sorted(await client.received(), key=lambda each: (each.sid, each.subject))
    ]


async def transcript(server, steps):
    client = await server.raw(pedantic=False)
    await client.sub("in.>")
    return [await answers(client, step) for step in steps]


async def watch_abandoned(server):
    watcher = await server.raw()
    await watcher.sub("$JS.EVENT.ADVISORY.STREAM.BATCH_ABANDONED.>")
    return watcher


@pytest.mark.parametrize("name", SCENARIOS)
async def test_answers_match_those_of_nats_server(name, jetray_server, nats_server):
    steps = [*SCENARIOS[name], INFO]
    watchers = await watch_abandoned(jetray_server), await watch_abandoned(nats_server)
    ours, theirs = await transcript(jetray_server, steps), await transcript(nats_server, steps)
    differences = [
        f"step {number} {str(step)[:150]}: {where}: jetray {mine!r}, nats-server {other!r}"
        for number, (step, *pair) in enumerate(zip(steps, ours, theirs, strict=True))
        for where, mine, other in mismatches("", *pair)
    ]
    assert not differences, "\n".join(differences)
    # nats-server's advisories keep their order among themselves, but not among its answers.
    for advisory in await watchers[0].received():
        assert comparable(advisory.data) == comparable((await watchers[1].next_msg()).data)
    assert not await watchers[1].received()
