"""What the clients of a group with state were given and told, and whether that adds up.

The replies say which commits took effect. Everything else that clients saw must agree with them:
the values in deliveries and reads, the messages that were finished, and the stored outputs. So a
false reply shows as a contradiction, and no check looks inside the server.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count, pairwise
from math import inf
from operator import attrgetter
from typing import NamedTuple

from msgspec import UNSET

from jetray.protocol.api.commit_api import Commit
from tests.sim.fakes.world import Violation

_CLOCK_SLACK_S = 0.01


class Position(NamedTuple):
    """A delivery's place among all that its group has made."""

    starts: int  # rises with each reset
    number: int  # the consumer's sequence


@dataclass(eq=False)
class Delivery:
    position: Position
    seq: int
    reply: bytes
    payload: bytes
    commit: "SentCommit | None" = field(default=None, repr=False)  # the last that covers it
    may_be_finished: bool = False  # by a plain ack or a term, sent while its lease may have lived


@dataclass(eq=False)
class Lease:
    key: str
    value: bytes | None  # as delivered
    pulled_s: float
    arrived_s: float
    deliveries: list[Delivery]

    @property
    def position(self):
        return self.deliveries[0].position

    def __str__(self):
        return f"lease {tuple(self.position)} of {self.key}"


@dataclass(eq=False)
class SentCommit:
    name: str  # which its value and its outputs have in them
    lease: Lease
    deliveries: list[Delivery]
    body: Commit
    sent_s: float
    flaw: str  # "bad" or "late" if the server must refuse it
    open_sends: int = 0  # that were not answered with "retry"
    outcome: str = ""  # "committed" or "refused"
    known_s: float = inf  # when a client first learned that

    @property
    def position(self):
        return self.deliveries[-1].position

    def __str__(self):
        return f"commit {self.name} (sequences {[each.seq for each in self.deliveries]})"


@dataclass
class Read:
    kind: str
    key: str
    value: bytes | None
    sent_s: float
    answered_s: float

    def __str__(self):
        times = f"{self.sent_s:.4f} s to {self.answered_s:.4f} s"
        return f"{self.kind} of {self.key} from {times}, which shows {_shown(self.value)},"


class _Version(NamedTuple):
    """One state of a key. It began between the two times, if it has begun at all."""

    value: bytes | None
    position: Position  # of the commit that brought it about
    earliest_s: float
    latest_s: float


@dataclass
class CommitHistory:
    group: str
    leases: dict = field(default_factory=lambda: defaultdict(list))  # by key, as they arrived
    commits: list[SentCommit] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    on_sent: list = field(default_factory=list)  # called with each new commit

    def add(self, commit):
        self.commits.append(commit)
        for delivery in commit.deliveries:
            delivery.commit = commit
        for listener in self.on_sent:
            listener(commit)

    def answered(self, commit, reply, now_s):
        if reply.outcome == "retry":
            commit.open_sends -= 1
            return
        if reply.outcome == "unknown" or commit.outcome not in ("", reply.outcome):
            raise Violation(f"{commit} was {commit.outcome or 'unanswered'}, and now gets {reply}")
        if commit.flaw and reply.outcome == "committed":
            raise Violation(f"{commit} is {commit.flaw}, and is committed")
        commit.outcome, commit.known_s = reply.outcome, min(commit.known_s, now_s)

    def undecided(self):
        return [commit for commit in self.commits if not commit.outcome]

    def first_uncommitted(self):
        """The lowest sequence that is not known to have been committed."""
        seqs = {delivery.seq for commit in self._committed() for delivery in commit.deliveries}
        return next(seq for seq in count(1) if seq not in seqs)

    def check(self, seqs, clocks_are_true):
        """Check the history once every commit is decided. `seqs` are the group's messages."""
        self._check_once(seqs)
        by_key = defaultdict(list)
        for commit in self._committed():
            by_key[commit.lease.key].append(commit)
        for key in sorted({*self.leases, *(read.key for read in self.reads)}):
            _check_order(by_key[key])
            versions = _versions(by_key[key], clocks_are_true)
            for lease in self.leases[key]:
                _check_delivered(lease, versions)
            reads = [read for read in self.reads if read.key == key]
            _check_linearizable(reads, versions, clocks_are_true)

    def check_outputs(self, prefix, stored):
        """Check a stream's (subject, header, payload) rows against the outputs under `prefix`."""
        mine = [row for row in stored if row[2].startswith(f"{self.group}-".encode())]
        counts, owners, wanted = Counter(row[2] for row in mine), {}, defaultdict(list)
        for commit in sorted(self.commits, key=attrgetter("position")):
            for output in [each for each in commit.body.outputs if each.subject.startswith(prefix)]:
                times, owners[output.data] = counts.pop(output.data, 0), commit
                if times != (commit.outcome == "committed"):
                    told = f"an output of {commit}, which was {commit.outcome},"
                    raise Violation(f"{told} is stored {times} times")
                wanted[commit.lease.key] += [output] * times
        for payload in counts:
            raise Violation(f"no commit has the output {_shown(payload)} for {prefix}")
        for subject, header, payload in mine:
            output = wanted[owners[payload].lease.key].pop(0)
            if output.data != payload:
                raise Violation(f"the output {_shown(payload)} overtakes {_shown(output.data)}")
            lines = [f"{name}: {value}".encode() for name, value in (output.headers or {}).items()]
            if (subject.decode(), header.split(b"\r\n")[1:-2]) != (output.subject, lines):
                raise Violation(f"{output} is stored under {subject}, with {header}")

    def _committed(self):
        commits = [commit for commit in self.commits if commit.outcome == "committed"]
        return sorted(commits, key=attrgetter("position"))

    def _check_once(self, seqs):
        """A message's last delivery finishes it, and no other. A reset starts that afresh."""
        last = {}
        deliveries = [
            d for each in self.leases.values() for lease in each for d in lease.deliveries
        ]
        for delivery in sorted(deliveries, key=attrgetter("position")):
            last[delivery.position.starts, delivery.seq] = delivery
        finished = {delivery.seq for delivery in last.values() if delivery.may_be_finished}
        for commit in self._committed():
            if not commit.open_sends:
                raise Violation(f"{commit} was only ever told to retry, and has taken effect")
            for delivery in commit.deliveries:
                if last[delivery.position.starts, delivery.seq] is not delivery:
                    raise Violation(f"{commit} is committed, and {delivery.seq} has a later lease")
                finished.add(delivery.seq)
        for seq in sorted(set(seqs) - finished):
            raise Violation(f"sequence {seq} is finished without its effect")


def _shown(value):
    return "no value" if value is None else repr(value.rstrip(b". ").decode())


def _check_order(commits):
    for one, other in pairwise(delivery for commit in commits for delivery in commit.deliveries):
        if one.position.starts == other.position.starts and one.seq >= other.seq:
            raise Violation(f"sequence {other.seq} takes effect after {one.seq} of its key")


def _versions(commits, clocks_are_true):
    """Return a key's states in order. The end of a value's lifetime is a state of its own."""
    versions = [_Version(None, Position(0, 0), 0, 0)]
    for commit in [each for each in commits if each.body.state is not UNSET]:
        versions.append(_Version(commit.body.state, commit.position, commit.sent_s, commit.known_s))
        if ttl_s := commit.body.ttl / 1e9:
            times = commit.sent_s + ttl_s - _CLOCK_SLACK_S, commit.known_s + ttl_s + _CLOCK_SLACK_S
            times = times if clocks_are_true else (commit.sent_s, inf)
            versions.append(_Version(None, commit.position, *times))
    return versions


def _check_delivered(lease, versions):
    """A lease has the value of the last commit before it, unless that may have expired."""
    position = max(each.position for each in versions if each.position < lease.position)
    written, *expired = [each for each in versions if each.position == position]
    allowed = [] if expired and expired[0].latest_s < lease.pulled_s else [written.value]
    allowed += [None for each in expired if each.earliest_s <= lease.arrived_s]
    if lease.value not in allowed:
        wanted = " or ".join(map(_shown, allowed))
        raise Violation(f"{lease} is delivered with {_shown(lease.value)}, and not {wanted}")


def _check_linearizable(reads, versions, clocks_are_true):
    """Give each read the oldest state that it can have seen, which leaves later reads most room."""
    seen = [(version.latest_s, at) for at, version in enumerate(versions)]
    for read in sorted(reads, key=attrgetter("sent_s")):
        floor = max(at for time_s, at in seen if time_s <= read.sent_s)
        fitting = [
            at
            for at, version in enumerate(versions[floor:], floor)
            if version.value == read.value and version.earliest_s <= read.answered_s
        ]
        if not fitting:
            known = _shown(versions[floor].value)
            raise Violation(f"{read} is not linearizable: it began when the key had {known}")
        at = fitting[0]
        if not clocks_are_true and at and versions[at - 1].position == versions[at].position:
            at -= 1  # a new leader whose clock is behind may show an expired value again
        seen.append((read.answered_s, at))
