"""What must change when a stream is restored under another name, perhaps beside the original.

An isolated copy acts on nothing outside itself, and each change made for that is reported.
"""

from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from jetray.backup.format.archive import ArchivedConsumer
from jetray.backup.format.group_records import GroupRecords
from jetray.backup.restore.consumers import is_source_consumer
from jetray.protocol.api.consumer_api import DEAD_LETTER
from jetray.wire.batch import StoredBatch

PAUSED_UNTIL = "2100-01-01T00:00:00Z"

Fields = dict[str, Any]

# Settings by which a stream reads, answers for or publishes to something outside itself.
_OUTWARD = ("mirror", "mirror_direct", "sources", "republish")
# How the names of a bucket's stream begin, and how its subjects do.
_BUCKETS = {"KV_": "$KV.", "OBJ_": "$O."}


def isolated(
    config: Fields, consumers: dict[str, ArchivedConsumer]
) -> tuple[Fields, dict[str, ArchivedConsumer], list[str]]:
    """The config and consumers of a copy that acts on nothing else, and a note for each change."""
    notes = [f"left out its {key} setting" for key in _OUTWARD if config.get(key)]
    kept = {}
    for name, consumer in consumers.items():
        own = dict(consumer.config)
        # An interest stream needs even these, or it would delete the messages that they keep.
        if config.get("retention") != "interest" and (is_source_consumer(own) or _is_a_watch(own)):
            notes.append(f"left out consumer {name}, which serves a reader of the original")
            continue
        if own.get("deliver_subject"):
            own["pause_until"] = PAUSED_UNTIL
            notes.append(f"paused consumer {name}, which pushes to {own['deliver_subject']}")
        if isinstance(own.get("metadata"), dict) and DEAD_LETTER in own["metadata"]:
            own["metadata"] = dict(own["metadata"])
            subject = own["metadata"].pop(DEAD_LETTER)
            notes.append(f"left out consumer {name}'s dead-letter subject, {subject}")
        state = consumer.state
        if (keyed := state.jetray_keyed) is not None:
            for stream, count in keyed.outputs.items():
                if count:
                    notes.append(f"left out group {name}'s outputs for {stream}: {count:,} waited")
            state = replace(state, jetray_keyed=replace(keyed, outputs={}))
        kept[name] = ArchivedConsumer(own, state)
    return {key: value for key, value in config.items() if key not in _OUTWARD}, kept, notes


def with_target_renamed(consumer: ArchivedConsumer, old: str, new: str) -> ArchivedConsumer:
    """Return a consumer whose outputs for the stream `old` are counted for `new`."""
    keyed = consumer.state.jetray_keyed
    if keyed is None or old not in keyed.outputs:
        return consumer
    outputs = dict(keyed.outputs)
    outputs[new] = outputs.pop(old) + outputs.get(new, 0)
    state = replace(consumer.state, jetray_keyed=replace(keyed, outputs=outputs))
    return replace(consumer, state=state)


def _is_a_watch(config: Fields) -> bool:
    """Whether a config is a client's ordered consumer, which a pause would keep from expiring."""
    unacked = config.get("ack_policy", "none") == "none"
    return bool(config.get("deliver_subject") and unacked and not config.get("durable_name"))


class BucketRename(Struct, frozen=True):
    """Renames a key-value or object bucket within its subjects, consumers and messages.

    A bucket's name is part of each of its subjects, and clients look only under their own.
    """

    prefix: str
    old: str
    new: str

    @classmethod
    def between(cls, old_stream: str, new_stream: str) -> "BucketRename | None":
        """Return the rename, if both streams are key-value buckets or both are object stores."""
        for start, prefix in _BUCKETS.items():
            if old_stream.startswith(start) and new_stream.startswith(start):
                return cls(prefix, old_stream.removeprefix(start), new_stream.removeprefix(start))
        return None

    def config(self, config: Fields) -> Fields:
        return config | {"subjects": list(map(self._text, config.get("subjects") or ()))}

    def consumer(self, consumer: ArchivedConsumer) -> ArchivedConsumer:
        config = dict(consumer.config)
        if isinstance(config.get("filter_subject"), str):
            config["filter_subject"] = self._text(config["filter_subject"])
        if isinstance(config.get("filter_subjects"), list):
            config["filter_subjects"] = [self._text(str(one)) for one in config["filter_subjects"]]
        parked = {
            seq: replace(each, key=self._subject(each.key))
            for seq, each in (consumer.state.jetray_parked or {}).items()
        }
        return ArchivedConsumer(config, replace(consumer.state, jetray_parked=parked or None))

    def messages(self, batch: StoredBatch) -> StoredBatch:
        descriptions = f"$O.{self.old}.M.".encode()
        payloads = [
            self._description(payload) if subject.startswith(descriptions) else payload
            for subject, payload in zip(batch.subjects, batch.payloads, strict=True)
        ]
        return replace(batch, subjects=list(map(self._subject, batch.subjects)), payloads=payloads)

    def records(self, records: GroupRecords) -> GroupRecords:
        values = [replace(each, key=self._subject(each.key)) for each in records.values]
        outputs = [replace(each, subject=self._subject(each.subject)) for each in records.outputs]
        return GroupRecords(records.group, values, outputs)

    def _subject(self, subject: bytes) -> bytes:
        old, new = (f"{self.prefix}{name}.".encode() for name in (self.old, self.new))
        return new + subject[len(old) :] if subject.startswith(old) else subject

    def _text(self, subject: str) -> str:
        return self._subject(subject.encode()).decode()

    def _description(self, payload: bytes) -> bytes:
        """Rename the bucket in an object's description, and in a link within the bucket."""
        with suppress(DecodeError, UnicodeError, RecursionError):  # no client could read it either
            fields = json.decode(payload, type=Fields)
            options = fields.get("options")
            for part in (fields, options.get("link") if isinstance(options, dict) else None):
                if isinstance(part, dict) and part.get("bucket") == self.old:
                    part["bucket"] = self.new
            return json.encode(fields)
        return payload
