"""Pipelined traffic, restarts and failovers, against the obvious one-at-a-time stream."""

from random import Random

import pytest

from jetray.protocol.subjects import matches
from jetray.stream.limits import Limits
from tests.stream.rig import (
    ID,
    LAST,
    LAST_ID,
    LAST_SUBJECT,
    LAST_SUBJECT_SEQ,
    ROLLUP,
    StreamRig,
    batch,
    block,
    code,
    message,
)
from tests.stream.test_recovery import OFTEN

SUBJECTS = [f"s.{a}.{b}" for a in "123" for b in "xyz"]
FILTERS = [*SUBJECTS, "s.1.*", "s.*.x", "s.>"]


class Model:
    def __init__(self, rig):
        self.rig = rig
        self.stored = {}  # sequence: subject, bytes
        self.last = 0
        self.ids = {}
        self.last_id = None

    def matching(self, text):
        return [s for s, (name, _) in self.stored.items() if matches(text.encode(), name.encode())]

    def size(self):
        return sum(size for _, size in self.stored.values())

    def write(self, messages):
        """The ack's sequence, or an error code."""
        config, before = self.rig.config, dict(self.stored)
        for subject, _, headers, _ in messages:
            if headers.get(ID) in self.ids:
                return self.ids[headers[ID]]
            last = max(self.matching(headers.get(LAST_SUBJECT, subject)), default=0)
            if (
                headers.get(LAST, self.last) != self.last
                or headers.get(LAST_SUBJECT_SEQ, last) != last
            ):
                return 10071
            if headers.get(LAST_ID, self.last_id) != self.last_id:
                return 10070
        for seq, (subject, payload, headers, _) in enumerate(messages, self.last + 1):
            size = 30 + len(subject) + len(payload) + (len(block(headers)) + 4 if headers else 0)
            self.stored[seq] = subject, size
        if config.discard == "new" and self.overflows(before, messages):
            self.stored = before
            return 10077
        for subject, _, headers, _ in messages:
            self.last, self.last_id = self.last + 1, headers.get(ID)
            if ID in headers:
                self.ids[headers[ID]] = self.last
            if ROLLUP in headers:
                replaced = self.matching(subject if headers[ROLLUP] == "sub" else ">")
                self.remove([seq for seq in replaced if seq < self.last])
        self.trim()
        return self.last

    def overflows(self, before, messages):
        config, kept = self.rig.config, dict(self.stored)
        for subject in SUBJECTS if config.max_msgs_per_subject > 0 else ():
            for seq in self.matching(subject)[: -config.max_msgs_per_subject]:
                if config.discard_new_per_subject and ROLLUP not in messages[0][2]:
                    return True
                if seq in before:
                    del kept[seq]
        size = sum(size for _, size in kept.values())
        return 0 < config.max_msgs < len(kept) or 0 < config.max_bytes < size

    def remove(self, seqs):
        for seq in seqs:
            del self.stored[seq]
        return len(seqs)

    def trim(self):
        config = self.rig.config
        for subject in SUBJECTS if config.max_msgs_per_subject > 0 else ():
            self.remove(self.matching(subject)[: -config.max_msgs_per_subject])
        if config.discard == "new":
            return
        while 0 < config.max_msgs < len(self.stored) or 0 < config.max_bytes < self.size():
            self.remove([min(self.stored)])


def some_limits(random):
    discard, per_subject = random.choice(["old", "old", "new"]), random.choice([-1, -1, 1, 3])
    return {
        "max_msgs": random.choice([-1, -1, 5, 20]),
        "max_bytes": random.choice([-1, -1, 700, 3000]),
        "max_msgs_per_subject": per_subject,
        "discard": discard,
        "discard_new_per_subject": discard == "new" and per_subject > 0 and random.random() < 0.5,
    }


def some_message(random, model, plain, alone):
    subject, headers = random.choice(SUBJECTS), {}
    if plain == "ids":
        headers = {"Other": 1, ID: str(random.randrange(300))}
    if not plain and random.random() < 0.4:
        headers[LAST_SUBJECT] = random.choice(FILTERS)
        headers[LAST_SUBJECT_SEQ] = max(model.matching(headers[LAST_SUBJECT]), default=0) + (
            random.random() < 0.1
        )
    if not plain and alone:
        for name, value in (
            (ID, str(random.randrange(30))),
            (LAST, model.last + (random.random() < 0.2)),
            (LAST_ID, model.last_id or "none"),
            (ROLLUP, random.choice(["sub", "sub", "sub", "all"])),
        ):
            if random.random() < 0.1:
                headers[name] = value
    return message(subject, bytes(random.randrange(60)), headers)


def send_frame(random, rig, model):
    plain, frame, expected = random.choice([False, False, True, "ids"]), [], []
    evicts = rig.config.discard == "old" and max(rig.config.max_msgs, rig.config.max_bytes) > 0
    replaces = rig.config.max_msgs_per_subject > 0
    for _ in range(random.randint(1, 8)):
        if not plain and random.random() < 0.2:
            count = random.randint(1, 6)
            write = batch(*(some_message(random, model, False, False) for _ in range(count)))
        else:
            write = [some_message(random, model, plain, True)]
        frame += write
        expected.append(model.write(write))
        if evicts and (replaces or ROLLUP in write[0][2]):
            # A frame replaces before it evicts, so it may keep what one at a time would not.
            rig.send(*frame[: -len(write)])
            rig.send(*write)
            frame = []
    rig.send(*frame)
    return expected


def send_purge(random, rig, model):
    text, keep = random.choice([*FILTERS, ">"]), random.choice([0, 0, 2])
    seq = 0 if keep else random.choice([0, random.randint(1, model.last + 1)])
    rig.send_request("PURGE", filter=text, keep=keep, seq=seq)
    return model.remove([s for s in model.matching(text)[: -keep or None] if not seq or s < seq])


@pytest.mark.parametrize("seed", range(40))
def test_a_stream_does_what_one_message_at_a_time_would(seed, monkeypatch):
    monkeypatch.setattr("jetray.stream.state.subjects.table.PACKED_SEQS", 2)
    monkeypatch.setattr("jetray.stream.state.subjects.table.SUBJECT_CHUNK", 4)
    random = Random(seed)
    rig = StreamRig(
        random.choice([1, 3]),
        Limits(slice_size=random.choice([3, 12, 1024]), entry_bytes=300, bucket_ids=3),
        driver_limits=OFTEN,
        seed=seed,
        allow_atomic=True,
        allow_rollup_hdrs=True,
        duplicate_window=10**15,
        **some_limits(random),
    )
    model = Model(rig)
    for _ in range(25):
        acks, purged = [], []
        for _ in range(random.randint(1, 5)):
            if random.random() < 0.1:
                purged.append(send_purge(random, rig, model))
            else:
                acks += send_frame(random, rig, model)
        assert [code(answer) or answer["seq"] for answer in rig.answers()] == acks
        assert [response["purged"] for response in rig.responses()] == purged
        event = random.random()
        if event < 0.15:
            rig.update(**some_limits(random))
            model.trim()
        elif event < 0.3:
            rig.fail_over() if rig.replicas > 1 and event < 0.25 else rig.restart_all()
        state = rig.state(subjects_filter=">")
        counts = {name: len(seqs) for name in SUBJECTS if (seqs := model.matching(name))}
        assert (state["bytes"], state["last_seq"]) == (model.size(), model.last)
        assert state.get("subjects", {}) == counts
        assert rig.live() == list(model.stored)
