"""Direct gets of keys, from many connections, while the keys are written."""

from functools import partial

from jetray.protocol.headers import lookup
from tests.sim.checks import convergence
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.rounds.base import Rounds
from tests.sim.workload.stream_clients import SUBJECTS


class Gets(Rounds):
    """A get returns what was stored for its key, and nothing older than any client has been shown.

    With `jetray.reads: local` it may be older, until the cluster has healed.
    """

    def begin(self):
        self._local = self.world.chance(0.4)
        self._shown = dict.fromkeys(SUBJECTS, 0)  # the newest sequence that any client has seen
        super().begin()

    def pick_config(self):
        config = self.random.choice([{}, {"max_msgs_per_subject": 1}])
        return config | ({"metadata": {"jetray.reads": "local"}} if self._local else {})

    def start_clients(self):
        super().start_clients()
        self._readers = [self.connect(gateway) for gateway in self.gateways]
        self._read_everywhere()

    def operation(self, publisher, done):
        def answered(attempt):
            for write in attempt.writes:
                self._shown[write.subject] = max(self._shown[write.subject], write.seq or 0)
            done()

        if self.world.chance(0.5):
            self._get(publisher, self.random.choice(SUBJECTS), done)
        else:
            super().operation(publisher, answered)

    def drain(self):
        """Every gateway comes to return the last value of each key."""
        self.settle()
        stored, got = self.stored(), {}
        last_seqs = dict.fromkeys(SUBJECTS, 0) | dict(
            zip(stored.subjects, stored.seqs, strict=True)
        )

        def obstacle():
            keys = [(reader, subject) for reader in self._readers for subject in SUBJECTS]
            behind = [key for key in keys if got.get(key, -1) < last_seqs[key[1]]]
            for key in behind:
                self._get(*key, partial(got.__setitem__, key))
            return behind and f"{behind[0][1]} is behind on {behind[0][0].gateway.node.id}"

        self.world.require("gets catch up", obstacle, convergence.RECOVERY_S)
        self.world.reach("local gets caught up" if self._local else "gets caught up")

    def _read_everywhere(self):
        """Also read on nodes that the crowd is not on, such as that of an isolated leader."""
        if not self.crowd.stopped:
            for reader in self._readers:
                self._get(reader, self.random.choice(SUBJECTS), lambda seq: None)
            self.world.after(self.world.spread(0.02, 0.4), self._read_everywhere)

    def _get(self, publisher, key, done):
        """`done` gets the sequence that is returned: 0 for none, and -1 for an error."""
        subject = b"$JS.API.DIRECT.GET.%b.%b" % (self.stream.name.encode(), key)
        publisher.connection.request(subject, b"", partial(self._got, key, self._shown[key], done))

    def _got(self, key, least_seq, done, subject, reply, header, payload):
        seq = int(lookup(header, b"Nats-Sequence") or 0)
        if not seq and not header.startswith(b"NATS/1.0 404"):
            return done(-1)
        if seq and not self.transcript.has(0, seq, key, payload):
            raise Violation(
                f"a get of {key} returns what was not stored for it at {seq}: {payload}"
            )
        if seq < least_seq and not self._local:
            raise Violation(
                f"a get of {key} is stale: it returns {seq} after {least_seq} was shown"
            )
        self.world.reach("local get" if self._local else "get")
        if seq < least_seq:
            self.world.reach("local get behind")
        self._shown[key] = max(self._shown[key], seq)
        done(seq)
