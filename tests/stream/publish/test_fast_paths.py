"""Every shortcut through admission answers and stores what one message at a time would."""

from collections import Counter
from itertools import chain
from random import Random

import pytest

from jetray.stream.limits import FEW_MESSAGES
from jetray.stream.publish import handler
from jetray.stream.publish.atomic import AtomicBatches
from jetray.stream.publish.fast_ingest import FastIngest
from jetray.stream.sources import ingest
from jetray.stream.write import header_rules
from jetray.stream.write.admission import JUDGED, Admission
from tests.stream.rig import (
    ID,
    LAST_ID,
    LAST_SUBJECT,
    LAST_SUBJECT_SEQ,
    ROLLUP,
    StreamRig,
    batch,
    code,
    message,
)

SEEDS = range(50)
SUBJECTS = [f"s.{number}" for number in range(40)]


def some_config(random):
    discard, per_subject = random.choice(["old", "new"]), random.choice([-1, 1, 1, 4])
    return {
        "discard": discard,
        "allow_rollup_hdrs": True,
        "max_msgs": random.choice([-1, -1, 60]),
        "max_bytes": random.choice([-1, -1, 6000]),
        "max_msg_size": random.choice([-1, -1, 130]),
        "max_msgs_per_subject": per_subject,
        "discard_new_per_subject": discard == "new" and per_subject > 0 and random.random() < 0.7,
    }


def some_messages(random, headers=dict):
    """Mostly small, so that a whole frame often passes a size limit that one message may fail."""
    return [
        message(random.choice(SUBJECTS), bytes(random.choice([0, 9, 20] * 9 + [140])), headers())
        for _ in range(random.randint(1, 7) if random.random() < 0.8 else FEW_MESSAGES + 3)
    ]


def some_headers(random):
    """In any order, as a Go client writes them."""
    guard = {LAST_SUBJECT_SEQ: random.choice([0, 3]), LAST_SUBJECT: random.choice(["s.*", "s.1"])}
    parts = [{ID: random.randrange(200)}, {"traceparent": "00-1-01"}, {ROLLUP: "sub"}, guard]
    chosen = [
        part
        for part, odds in zip(parts, (0.6, 0.5, 0.1, 0.1), strict=True)
        if random.random() < odds
    ]
    random.shuffle(chosen)
    return {name: value for part in chosen for name, value in part.items()}


def some_frame(random, number):
    kinds = ["plain", "other header", "ids", "mixed", "last id", "atomic", *["fast ingest"] * 2]
    kind = random.choice(kinds)
    if kind == "mixed":
        return some_messages(random, lambda: some_headers(random))
    if kind == "other header":
        return some_messages(random, lambda: {"Other": 1})
    if kind == "ids":
        return some_messages(random, lambda: {ID: random.randrange(200)})
    if kind == "last id":  # its refusal shows the last id
        return [message(headers={LAST_ID: "other"})]
    messages = some_messages(random)
    if kind == "atomic":
        return batch(*messages, batch_id=f"b{number}")
    if kind == "fast ingest":
        operations = [0, *[1] * len(messages)]
        return [
            message(subject, payload, reply=f"r.f{number}.2.ok.{seq}.{operations[seq - 1]}.$FI")
            for seq, (subject, payload, _, _) in enumerate(messages, 1)
        ]
    return [
        message(subject, payload, reply=random.choice([None, None, ""]))
        for subject, payload, _, _ in messages
    ]


def stored(rig):
    """The messages, and all that later writes are judged by."""
    live, state = rig.live(), rig.machine.state
    read = state.contents.messages.read(live, 2**30)
    ids = [(record or b"")[:8] for record in (state.ids.get(b"%d" % n) for n in range(200))]
    assert read.times == sorted(set(read.times))
    totals = state.contents.size_bytes, state.contents.last_seq, state.last_id, state.fast_batches
    return live, read.subjects, read.headers, read.payloads, ids, totals


def publish_at_random(seed):
    random, history = Random(seed), []
    rig = StreamRig(1, seed=seed, allow_atomic=True, allow_batched=True, **some_config(random))
    for turn in range(15):
        for number in range(random.randint(1, 3)):  # later frames meet pending writes
            rig.send(*some_frame(random, 3 * turn + number))
        history.append((rig.answers(), stored(rig)))
        if random.random() < 0.3:
            rig.api("PURGE", keep=random.randrange(5))
    return history


def source_at_random(seed):
    random, history = Random(seed), []
    origin = StreamRig(1, seed=seed)
    config = some_config(random) | {"max_msg_size": -1}
    copy = StreamRig(1, beside=origin, name="C", subjects=[], sources=[{"name": "S"}], **config)
    for _ in range(10):
        origin.publish_all(*some_messages(random, lambda: {ID: random.randrange(200)}))
        origin.world.advance(2)
        history.append(stored(copy))
    return history


def count_successes(monkeypatch, owner, name, counts):
    real = getattr(owner, name)

    def counted(*args):
        result = real(*args)
        counts[name] += bool(result)
        return result

    monkeypatch.setattr(owner, name, counted)


@pytest.mark.interpreted
def test_publishes_by_column_equal_publishes_one_by_one(monkeypatch):
    counts = Counter()
    count_successes(monkeypatch, Admission, "admit_plain", counts)
    count_successes(monkeypatch, FastIngest, "_store_similar", counts)
    by_column = [publish_at_random(seed) for seed in SEEDS]
    assert counts["admit_plain"] > 5 * len(SEEDS)
    assert counts["_store_similar"] > len(SEEDS)

    monkeypatch.setattr(handler, "stage_plain_span", lambda frame, at, _: (at, False))
    monkeypatch.setattr(FastIngest, "_store_similar", lambda *args: 0)
    monkeypatch.setattr(AtomicBatches, "_end_of_similar", lambda batches, frame, at, seq: at + 1)
    for seed in SEEDS:
        assert publish_at_random(seed) == by_column[seed], f"seed {seed}"


@pytest.mark.parametrize("seed", range(60))
def test_gathered_publishes_equal_publishes_that_each_have_their_own_entry(seed):
    random = Random(seed)
    config = some_config(random) | {"max_msgs": random.choice([-1, 5]), "allow_atomic": True}
    config["max_bytes"] = random.choice([-1, 700])
    gathered, single = StreamRig(1, **config), StreamRig(1, **config)
    for turn in range(6):
        frames = []
        for number in range(random.randint(1, 4)):
            messages = some_messages(random, lambda: some_headers(random))
            messages = [(subject[:3], *rest) for subject, *rest in messages]  # so they repeat
            is_batch = random.random() < 0.2
            frames.append(batch(*messages, batch_id=f"b{turn}-{number}") if is_batch else messages)
        for frame in frames:
            gathered.send(*frame)
        answers = [answer for each in chain(*frames) for answer in single.publish_all(each)]
        assert gathered.answers() == answers
        assert stored(gathered) == stored(single)


@pytest.mark.interpreted
def test_a_retry_sends_only_itself_down_the_slow_path(monkeypatch):
    rig, counts = StreamRig(1), Counter()
    rig.publish(headers={ID: 5})
    count_successes(monkeypatch, Admission, "admit", counts)
    answers = rig.publish_all(*[message(headers={ID: n, "traceparent": n}) for n in range(10)])
    assert [each["seq"] for each in answers] == [2, 3, 4, 5, 6, 1, 7, 8, 9, 10]
    assert counts["admit"] == 1


@pytest.mark.interpreted
def test_sourcing_by_column_equals_sourcing_one_by_one(monkeypatch):
    counts = Counter()
    count_successes(monkeypatch, Admission, "all_fit", counts)
    by_column = [source_at_random(seed) for seed in SEEDS]
    assert counts["all_fit"] > 5 * len(SEEDS)

    monkeypatch.setattr(ingest, "needs_parsing", lambda *args: True)
    for seed in SEEDS:
        assert source_at_random(seed) == by_column[seed], f"seed {seed}"


@pytest.mark.interpreted
@pytest.mark.parametrize("name", sorted(JUDGED - {ID.encode()}))
def test_no_fast_path_takes_a_header_that_has_a_rule(name, monkeypatch):
    """This holds for a header as soon as it has a row in `header_rules`."""
    seen = []

    def see(rules, *args):
        seen.append(args)
        return b"s.a"

    monkeypatch.setattr(header_rules.HeaderRules, "check", see)
    monkeypatch.setattr(header_rules.HeaderRules, "rollup_subject", see)
    rig, ruled = StreamRig(1, allow_atomic=True), message(headers={name.decode(): "1"})
    answers = rig.publish_all(ruled, ruled) + rig.publish_all(*batch(ruled, ruled, ruled))
    assert list(map(code, answers)) == [None] * 3
    assert len(seen) == 5
