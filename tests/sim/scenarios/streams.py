"""The real stream: acks, retries with message ids, guarded writes, limits and config updates."""

from collections import Counter
from functools import partial

from msgspec import json

from jetray.protocol.api.stream_api import decode_create
from jetray.protocol.headers import lookup
from jetray.stream.limits import Limits
from jetray.stream.machine import Stream
from jetray.wire.stream_spec import StreamSpec, encode_spec
from tests.sim.checks.transcript import Transcript
from tests.sim.fakes.gateway import ACCOUNT
from tests.sim.fakes.process import START_NS
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.replication import Replication
from tests.sim.workload.stream_clients import GUARD, GuardedWriter, Writer

_YEAR_NS = 365 * 86400 * 10**9  # longer than any jump of a clock


class Streams(Replication):
    reading_share = 0  # it concerns Raft alone

    def machines(self):
        random = self.random
        self.compression = "s2" if self.world.chance(0.25) and not self.in_memory else "none"
        self.stream_limits = Limits(
            entry_bytes=self.entry_bytes(),
            slice_size=random.choice([2, 8, 1024]),
            bucket_ids=random.choice([10, 8192]),
            batch_idle_s=2.0,
        )
        return {"stream": partial(Stream, limits=self.stream_limits)}

    def entry_bytes(self):
        return self.random.choice([1, 300, 1 << 20])

    def begin(self):
        self.configs = [self.pick_config()]
        self.transcript = Transcript(self.cluster, self.stream)
        super().begin()

    def pick_config(self):
        random = self.random
        return random.choice(
            [
                {},
                {},
                {"max_msgs": random.choice([5, 60])},
                {"max_msgs": 60, "discard": "new"},
                {"max_msgs_per_subject": random.choice([1, 10])},
                {"max_age": 2 * 10**9, "duplicate_window": 10**9},
            ]
        )

    def spec(self):
        return self.spec_of(self.stream.name, ["s.>"], self.configs[-1])

    def spec_of(self, name, subjects, fields):
        config = decode_create(name, json.encode(self.config_of(name, subjects, fields)))
        return encode_spec(StreamSpec(ACCOUNT, config, START_NS))

    def config_of(self, name, subjects, fields):
        config = {
            "name": name,
            "subjects": subjects,
            "storage": "memory" if self.in_memory else "file",
            "duplicate_window": _YEAR_NS,
            "compression": self.compression,
        }
        return config | fields

    def start_clients(self):
        super().start_clients()
        self.forgets_ids = "duplicate_window" in self.configs[0]
        for gateway in self.gateways[:2]:
            retries = not self.forgets_ids
            self.clients.append(Writer(gateway, self.stream, self.pause_s, True, retries))
            self.clients.append(GuardedWriter(gateway, self.stream, self.pause_s))

    def extra_faults(self):
        return super().extra_faults() | {self.update: 1}

    def update(self):
        config = self.pick_config()
        if self.forgets_ids or "duplicate_window" not in config:
            self.world.reach("config updated", config)
            self.configs.append(config)
            self.meta.configure(self.stream.group, self.spec())

    def require_writes(self, gateways, within_s):
        if self.configs[-1].get("discard") == "new":  # it may be full
            self.configs.append({})
            self.meta.configure(self.stream.group, self.spec())
        super().require_writes(gateways, within_s)

    def state_of(self, stream):
        contents = stream.contents
        subjects = {subject: contents.table.count(subject) for subject in self._subjects()}
        return stream.snapshot().state, contents.count, contents.size_bytes, subjects

    def check(self):
        self.world.advance(self.configs[-1].get("max_age", 0) * 1.5e-9)
        history, since_s, stored = self.stream.history, self.epoch_began_s(), self.stored()
        shown = self.shown()
        history.check(shown, since_s, removals=False)
        history.check(stored, since_s, may_be_gone=self.may_be_gone(shown))
        self.check_guards(shown)
        config, counts = self.configs[-1], Counter(stored.subjects)
        if config.get("discard") != "new" and len(stored.seqs) > config.get("max_msgs", 1e9):
            raise Violation(f"{len(stored.seqs)} messages are kept under {config}")
        if max(counts.values(), default=0) > config.get("max_msgs_per_subject", 1e9):
            raise Violation(f"{counts} are kept under {config}")
        if "max_age" in config and stored.seqs and not self.world.reached["clock jump"]:
            raise Violation(f"{stored.seqs} have outlived {config}")

    def shown(self):
        group = self.stream.group
        return self.transcript.messages(
            self.cluster.leader(group).replica(group).driver.context.epoch
        )

    def may_be_gone(self, shown):
        """Whether some config of this run could have pushed a write out."""

        def least(limit):
            return min(config.get(limit, 1e9) for config in self.configs)

        newer, on_subject = {}, Counter()
        for seq, subject in zip(shown.seqs[::-1], shown.subjects[::-1], strict=True):
            newer[seq] = len(newer), on_subject[subject]
            on_subject[subject] += 1
        return lambda write: (
            any("max_age" in config for config in self.configs)
            or newer[write.seq][0] >= least("max_msgs")
            or newer[write.seq][1] >= least("max_msgs_per_subject")
        )

    def check_guards(self, shown):
        """Whatever was stored under a guard came right after the sequence that it named."""
        for seq, header in zip(shown.seqs, shown.headers, strict=True):
            if header and (expected := lookup(header, GUARD.encode())) is not None:
                self.world.reach("guarded write stored")
                if int(expected) != seq - 1:
                    raise Violation(f"sequence {seq} expected to follow {int(expected)}")

    def _subjects(self):
        return sorted({write.subject for write in self.stream.history.writes.values()})
