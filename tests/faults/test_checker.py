"""A valid history passes, and each way of falsifying it breaks the promise that it should."""

import pytest
from msgspec.structs import replace

from tests.faults import checker, programs
from tests.faults.history import STUCK_KEY, Event, History
from tests.support.tools import require_program


def at(start_s, op, stream, id="", seq=0, **fields):
    return Event(op, stream=stream, start_s=start_s, end_s=start_s + 0.1, id=id, seq=seq, **fields)


def held(stream, messages):
    for node in "a", "b":
        yield at(99, "replica", stream, client=node)
        for seq, (key, id) in messages.items():
            yield at(99, "stored", stream, id, seq, key=key, client=node)


def order(start_s, op, seq, count=1, **fields):
    key = STUCK_KEY if seq == 1 else "orders.k"
    return at(start_s, op, "ORDERS", f"o{seq}", seq, key=key, count=count, **fields)


LOG = dict(enumerate([("log", id) for id in ["p1", "b/0", "b/1", "u/0", "u/1", "p2"]], start=1))
PAYMENTS = {1: ("payments.x", "p-5"), 2: ("payments.y", "p-6"), 3: ("payments.x", "p-7")}
TOTALS = {1: ("totals.x", "p-5=5"), 2: ("totals.x", "p-7=12"), 3: ("totals.y", "p-6=6")}
VALID = [
    at(1, "publish", "LOG", "p1", 1),
    at(2, "get", "LOG", "p1", 1),
    at(2, "batch", "LOG", "b", 3, count=2),
    at(3, "batch", "LOG", "u", count=2, outcome="unknown"),
    at(3, "batch", "LOG", "v", count=2, outcome="unknown"),
    at(4, "publish", "LOG", "p2", outcome="unknown"),
    at(4, "publish", "LOG", "p3", outcome="refused"),
    at(5, "see", "LOG", "p2", 6),
    *held("LOG", LOG),
    *held("COPY", LOG),
    at(1, "publish", "JOBS", "j1", 1),
    at(2, "deliver", "JOBS", "j1", 1, count=1),
    at(3, "ack", "JOBS", "j1", 1, count=1),
    at(4, "get", "JOBS", seq=1),
    *held("JOBS", {}),
    *(at(99, "position", "JOBS", "[1, 1, 0]", client=node) for node in "ab"),
    *(order(1, "publish", seq) for seq in (1, 2, 3)),
    order(2, "deliver", 1),
    order(2, "deliver", 2),  # and left to time out
    order(6, "deliver", 2, count=2),
    order(7, "ack", 2, count=2),
    order(8, "deliver", 3),
    order(9, "ack", 3),
    *held("ORDERS", {1: (STUCK_KEY, "o1"), 2: ("orders.k", "o2"), 3: ("orders.k", "o3")}),
    at(1, "read", "KV_STATE", key="k"),
    at(2, "swap", "KV_STATE", "x", key="k"),
    at(3, "swap", "KV_STATE", "y", key="k", outcome="refused"),
    at(4, "swap", "KV_STATE", "z", key="k", expected="x", outcome="unknown"),
    at(4, "swap", "KV_STATE", "w", key="k", expected="x", outcome="unknown"),
    at(5, "read", "KV_STATE", "x", key="k"),  # a swap without an answer may take effect late
    at(6, "read", "KV_STATE", "z", key="k"),
    *held("KV_STATE", {2: ("$KV.STATE.k", "z")}),
    *(at(1, "publish", "PAYMENTS", id, seq) for seq, (_, id) in PAYMENTS.items()),
    at(2, "see", "TOTALS", "p-5=5", 1),
    *held("PAYMENTS", PAYMENTS),
    *held("TOTALS", TOTALS),
    at(99, "position", "PAYMENTS", "[3, 3, 0]", client="a"),
    at(99, "value", "PAYMENTS", "12", key="x", client="a"),
    at(99, "value", "PAYMENTS", "6", key="y", client="a"),
    Event("must_serve", start_s=0, end_s=10, key="independent"),
]


def _matches(event, fields):
    return all(getattr(event, name) == value for name, value in fields.items())


def without(**fields):
    return [event for event in VALID if not _matches(event, fields)]


def changed(fields, **changes):
    return [replace(event, **changes) if _matches(event, fields) else event for event in VALID]


def plus(*events):
    return [*VALID, *events]


FALSIFIED = {
    "an acked message is gone": ("durable", without(op="stored", id="p1")),
    "an acked batch is gone": ("durable", without(op="stored", id="b/1")),
    "a message that a reader saw is gone": ("durable", without(op="stored", id="p2")),
    "a message has moved": ("durable", changed({"op": "stored", "id": "p1"}, seq=9)),
    "a refused message is stored": ("durable", plus(*held("LOG", {7: ("log", "p3")}))),
    "a retry is stored twice": ("durable", plus(*held("LOG", {7: ("log", "p2")}))),
    "a payload is damaged": ("durable", changed({"op": "stored", "id": "u/0"}, id="damaged")),
    "a stream is gone": ("durable", [e for e in VALID if e.stream != "LOG" or e.start_s < 99]),
    "a job reaches no worker": ("durable", without(op="deliver", id="j1")),
    "half a batch is stored": ("atomic", without(op="stored", id="u/1")),
    "a batch is split": ("atomic", changed({"op": "stored", "id": "u/1"}, seq=7)),
    "a reader saw a void batch": ("atomic", plus(at(5, "see", "LOG", "v/0", 7))),
    "a message overtakes": ("ordered", changed({"op": "ack", "id": "o2"}, start_s=8.5)),
    "a lease is cut short": (
        "ordered",
        changed({"op": "deliver", "id": "o2", "count": 2}, start_s=3, end_s=3.1),
    ),
    "a fencing token repeats": ("ordered", changed({"id": "o2", "count": 2}, count=1)),
    "a key starves": ("ordered", [e for e in VALID if e.id != "o3" or e.op == "publish"]),
    "a payment is gone": ("durable", without(op="stored", id="p-6")),
    "a payment is added twice": ("exact", changed({"id": "p-7=12"}, id="p-7=19")),
    "an output is missing": ("exact", without(id="p-6=6")),
    "an output is stored twice": ("exact", plus(*held("TOTALS", {4: TOTALS[3]}))),
    "an output overtakes": ("exact", changed({"id": "p-5=5"}, seq=4)),
    "an output that a reader saw has moved": ("exact", plus(at(3, "see", "TOTALS", "p-6=6", 2))),
    "a total is stale": ("exact", changed({"op": "value", "key": "x"}, id="5")),
    "a total is gone": ("exact", without(op="value", key="y")),
    "an acked job is still there": ("visible", changed({"op": "get", "stream": "JOBS"}, id="j1")),
    "an acked job stays for good": ("visible", plus(*held("JOBS", {1: ("jobs", "j1")}))),
    "an acked job returns": ("visible", plus(at(5, "deliver", "JOBS", "j1", 1, count=2))),
    "a write cannot be read": ("visible", changed({"op": "get", "stream": "LOG"}, id="")),
    "nothing is served without meta": ("independent", changed({"op": "must_serve"}, start_s=8)),
    "a move stops writes": ("movable", changed({"op": "must_serve"}, start_s=1.5, key="movable")),
    "a read is stale": ("linearizable", plus(at(7, "read", "KV_STATE", "x", key="k"))),
    "two swaps win": ("linearizable", changed({"op": "swap", "id": "y"}, outcome="ok")),
    "a swap is refused for nothing": ("linearizable", changed({"id": "y"}, expected="x")),
    "a value is rolled back": ("linearizable", changed({"op": "stored", "id": "z"}, id="x")),
    "a key is gone": ("linearizable", without(op="stored", id="z")),
    "a source skips": ("copied", without(op="stored", stream="COPY", seq=2)),
    "a source reorders": ("copied", changed({"op": "stored", "stream": "COPY", "seq": 1}, seq=9)),
    "one replica lacks a message": ("replicas agree", without(op="stored", client="b", id="p2")),
    "a replica does not answer": (
        "replicas agree",
        plus(at(99, "replica", "LOG", outcome="unknown")),
    ),
    "consumers differ": ("replicas agree", changed({"op": "position", "client": "b"}, id="[0]")),
}


@pytest.fixture(scope="module")
def linearize():
    require_program("go")
    return programs.build("./linearize") / "linearize"


def test_a_valid_history_passes(linearize):
    assert checker.check(History(VALID), linearize) == {}


@pytest.mark.parametrize("name", FALSIFIED)
def test_a_falsified_history_breaks_its_promise(name, linearize):
    promise, events = FALSIFIED[name]
    assert promise in checker.check(History(events), linearize)
