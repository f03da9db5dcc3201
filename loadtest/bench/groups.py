"""Order per key, with loadtest/clients/groups: a group on jetray, partitions on nats-server."""

import msgspec

from loadtest.bench.case import Case, Sample, go_client
from loadtest.brokers import Broker, JetrayUp

# Partitions have one message in flight each, and would take minutes over as many as a group does.
PARTITION_MESSAGES = 10_000
POISON_SLOWDOWN = 1.1
POISON_TURNS = 3  # with the poisoned key and without it, since one run is short
POISON_JOB = {"keys": 200, "members": 8, "batch": 2, "handler": "5ms"}


class Outcome(msgspec.Struct):
    """The JSON that loadtest/clients/groups prints."""

    messages: int
    seconds: float
    reordered: int

    @property
    def per_s(self) -> float:
        return self.messages / self.seconds


def _drain(broker: Broker, case: Case, mode: str, **flags: object) -> Outcome:
    flags = {"mode": mode, "messages": case.messages} | flags
    output = go_client("groups", broker.urls[0], case, **flags)
    return msgspec.json.decode(output, type=Outcome)


def _median(outcomes: list[Outcome]) -> Outcome:
    return sorted(outcomes, key=lambda each: each.seconds)[len(outcomes) // 2]


def _order_faults(*outcomes: Outcome) -> tuple[str, ...]:
    reordered = any(each.reordered for each in outcomes)
    return ("a key's messages were out of order",) if reordered else ()


def keyed(broker: Broker, case: Case) -> Sample:
    if not isinstance(broker, JetrayUp):
        count = min(case.messages, PARTITION_MESSAGES)
        outcome = _drain(broker, case, "partitions", messages=count)
        return Sample(outcome.per_s, note="8 partitions", faults=_order_faults(outcome))
    outcome, plain = _drain(broker, case, "group"), _drain(broker, case, "plain")
    return Sample(outcome.per_s, faults=_order_faults(outcome), plain_per_s=plain.per_s)


def poisoned(broker: Broker, case: Case) -> Sample:
    if not isinstance(broker, JetrayUp):
        outcome = _drain(broker, case, "partitions", **POISON_JOB)
        return Sample(outcome.per_s, note="8 partitions, and no poison: it would stop one of them")
    turns = [False, True] * POISON_TURNS
    outcomes = [_drain(broker, case, "group", **POISON_JOB, poison=poison) for poison in turns]
    clean, outcome = _median(outcomes[::2]), _median(outcomes[1::2])
    slowdown = outcome.seconds / clean.seconds
    faults = ("a poisoned key held up the others",) if slowdown > POISON_SLOWDOWN else ()
    note = f"{slowdown:.2f} of the time without the poisoned key"
    return Sample(outcome.per_s, note=note, faults=faults + _order_faults(*outcomes))
