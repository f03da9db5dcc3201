"""The obvious stream: it takes one write at a time, and searches all its messages for each rule."""

from collections import Counter
from typing import NamedTuple

from jetray.protocol.headers import lookup
from jetray.protocol.subjects import matches

ID, ROLLUP = "Nats-Msg-Id", "Nats-Rollup"
LAST_SEQ = "Nats-Expected-Last-Sequence"
SUBJECT_SEQ = "Nats-Expected-Last-Subject-Sequence"
SUBJECT = "Nats-Expected-Last-Subject-Sequence-Subject"


class Message(NamedTuple):
    subject: bytes
    header: bytes
    payload: bytes

    def field(self, name):
        return lookup(self.header, name.encode()) if self.header else None

    @property
    def size_bytes(self):
        """What it counts for in a file stream."""
        return 30 + len(self.subject + self.header + self.payload) + 4 * bool(self.header)


class Model(NamedTuple):
    """A stream's state. A write is a list of messages, and `limits` is the stream's config."""

    messages: dict  # by sequence, the oldest first
    last_seq: int

    def refusal(self, write, limits):
        """Return the description of the error that a write gets, or None if it is stored."""
        for message in write:
            if (expected := message.field(SUBJECT_SEQ)) is not None:
                last_seq = max(self.matching(message.field(SUBJECT) or message.subject), default=0)
                if int(expected) != last_seq:
                    return f"wrong last sequence: {last_seq}"
            if (expected := message.field(LAST_SEQ)) is not None and int(expected) != self.last_seq:
                return f"wrong last sequence: {self.last_seq}"
        return self._why_full(write, limits) if limits.get("discard") == "new" else None

    def after(self, write, limits):
        """Return the state once a write is stored, and what it replaces and evicts is gone."""
        new = dict(enumerate(write, self.last_seq + 1))
        model = Model(self.messages | new, max(new))
        for seq, message in new.items():
            if kind := message.field(ROLLUP):
                rolled_up = model.matching(message.subject if kind == b"sub" else b">")
                model._remove([each for each in rolled_up if each < seq])
        if most := limits.get("max_msgs_per_subject"):
            for message in write:
                model._remove(model.matching(message.subject)[:-most])
        while limits.get("discard") != "new" and _excess(model.messages.values(), limits):
            model._remove([min(model.messages)])
        return model

    def matching(self, wanted):
        if wanted[-1:] not in b"*>":
            return [seq for seq, each in self.messages.items() if each.subject == wanted]
        return [seq for seq, each in self.messages.items() if matches(wanted, each.subject)]

    def _remove(self, seqs):
        for seq in seqs:
            del self.messages[seq]

    def _why_full(self, write, limits):
        """What `max_msgs_per_subject` would evict makes room for a write. A rollup does not."""
        kept, most = dict(self.messages), limits.get("max_msgs_per_subject")
        rollups = {each.subject: each.field(ROLLUP) for each in write if each.field(ROLLUP)}
        by_subject = limits.get("discard_new_per_subject") and b"all" not in rollups.values()
        for subject, count in Counter(each.subject for each in write).items() if most else ():
            stored = self.matching(subject)
            for seq in stored[: max(len(stored) + count - most, 0)]:
                del kept[seq]
            if by_subject and count + (0 if subject in rollups else len(stored)) > most:
                return "maximum messages per subject exceeded"
        return _excess([*kept.values(), *write], limits)


def _excess(messages, limits):
    if "max_msgs" in limits and len(messages) > limits["max_msgs"]:
        return "maximum messages exceeded"
    if "max_bytes" in limits and sum(each.size_bytes for each in messages) > limits["max_bytes"]:
        return "maximum bytes exceeded"
    return None
