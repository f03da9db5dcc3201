"""The requests that a seed stands for.

Steps are plain data and never depend on an answer, so any part of a list of them can be run.
Names and numbers come from small sets, so that they collide. No timer is short enough to fire.
"""

import random

from tests.e2e.differential.spellings import SPELLINGS

HOUR_NS = 3600 * 10**9
STREAM = "S"
OTHER = "T"  # a second origin
COPY = "COPY"  # a mirror of STREAM, or a stream that sources both
SUBJECTS = ["s.a.x", "s.a.y", "s.b.x", "s.b.y", "s.c"]
FILTERS = ["s.a.*", "s.b.*", "s.c", "s.*.x", "s.a.x", "s.b.y", "s.>"]
CONSUMERS = ["A", "B", "C"]
ONE_TIME = ["2001-01-01T00:00:00Z", "2001-01-01T00:00:00.000Z", "2001-01-01T01:00:00+01:00"]
TRANSFORMS = [
    {"src": "s.a.*", "dest": "s.b.{{wildcard(1)}}"},
    {"src": "s.*.*", "dest": "s.$2.$1"},
    {"src": "s.>", "dest": "s.t.>"},
    {"dest": "s.t.>"},
    {"src": "", "dest": ""},
]
REPUBLISHES = [
    {"src": "s.>", "dest": "r.>"},
    {"src": "s.b.*", "dest": "r.$1"},
    {"dest": "r.>", "headers_only": True},
    {"src": "s.>", "dest": "s.r.>"},
]

# Each field with the chance that it is set, and the values to choose from.
STREAM_FIELDS = {
    "max_msgs": (0.25, [-1, 0, 3, 8]),
    "max_bytes": (0.15, [-1, 0, 200, 600]),
    "max_msgs_per_subject": (0.3, [-1, 0, 1, 2]),
    "max_msg_size": (0.1, [-1, 30, 100]),
    "max_consumers": (0.1, [-1, 1, 2]),
    "max_age": (0.1, [0, HOUR_NS]),
    "discard": (0.4, ["old", "new"]),
    "allow_rollup_hdrs": (0.3, [True]),
    "allow_direct": (0.5, [True, False]),
    "description": (0.1, ["one", "two"]),
    "metadata": (0.05, [{"owner": "me"}]),
    "subject_transform": (0.2, TRANSFORMS),
    "republish": (0.25, REPUBLISHES),
}
COPY_FIELDS = {
    "max_msgs": (0.15, [4]),
    "max_msgs_per_subject": (0.15, [2]),
    "subject_transform": (0.2, TRANSFORMS),
    "republish": (0.2, [{"src": "s.>", "dest": "c.>"}]),
}
COPY_REMOVALS = [{}, {"deny_purge": True}, {"allow_rollup_hdrs": True}]
ODD_STREAM_FIELDS = [
    {"discard_new_per_subject": True},
    {"discard_new_per_subject": True, "discard": "new", "max_msgs_per_subject": 1},
    {"discard_new_per_subject": True, "discard": "new", "max_msgs_per_subject": 2},
    {"deny_delete": True},
    {"deny_purge": True},
    {"sealed": True},
    {"first_seq": 5},
    {"subjects": ["s.a.*", "s.c"]},
    {"subjects": ["s.>", "s.c"]},
    {"subjects": ["s.c", "s.c"]},
    {"subjects": ["s..c"]},
    {"subjects": [">"]},
    {"subjects": ["$JS.API.>"]},
    {"name": "other"},
    {"retention": "limits"},
    {"retention": "interest"},
    {"retention": "workqueue"},
    {"retention": "forever"},
    {"storage": "memory"},
    {"num_replicas": -1},
    {"num_replicas": 6},
    {"max_age": -1},
    {"max_age": 1000},
    {"max_msgs": -2},
    {"max_msgs": "many"},
    {"duplicate_window": -1},
    {"duplicate_window": 2 * HOUR_NS, "max_age": HOUR_NS},
    {"consumer_limits": {"max_ack_pending": 3}},
]
CONSUMER_FIELDS = {
    "filter_subject": (0.6, FILTERS),
    "max_ack_pending": (0.2, [-1, 2, 5]),
    "max_deliver": (0.15, [-1, 1, 2]),
    "description": (0.1, ["one", "two"]),
    "headers_only": (0.05, [True]),
    "max_batch": (0.05, [2]),
}
ODD_CONSUMER_FIELDS = [
    {"ack_policy": "all"},
    {"ack_policy": "none"},
    {"ack_policy": "some"},
    {"deliver_policy": "last"},
    {"deliver_policy": "new"},
    {"deliver_policy": "last_per_subject"},
    {"deliver_policy": "by_start_sequence", "opt_start_seq": 3},
    {"deliver_policy": "by_start_sequence", "opt_start_seq": 12},
    {"deliver_policy": "by_start_sequence"},
    *({"deliver_policy": "by_start_time", "opt_start_time": time} for time in ONE_TIME),
    {"opt_start_seq": 3},
    {"filter_subject": "", "filter_subjects": ["s.a.*", "s.c"]},
    {"filter_subject": "", "filter_subjects": ["s.a.*", "s.*.z"]},
    {"filter_subject": "", "filter_subjects": ["s.a.*", "s.a.x"]},
    {"filter_subject": "", "filter_subjects": ["s.b.*", ""]},
    {"filter_subjects": ["s.c"]},
    {"filter_subject": "s..c"},
    {"filter_subject": "elsewhere"},
    {"backoff": [HOUR_NS, 2 * HOUR_NS]},
    {"max_waiting": 7},
    {"max_waiting": -1},
    {"max_batch": -1},
    {"max_expires": 1000},
    {"ack_wait": -1},
    {"idle_heartbeat": HOUR_NS},
    {"flow_control": True},
    {"rate_limit_bps": 1000},
    {"num_replicas": 4},
    {"mem_storage": True},
    {"durable_name": "other"},
]
HEADERS = {
    "Nats-Msg-Id": (0.25, ["1", "2", "3", "4"]),
    "Nats-Expected-Stream": (0.04, [STREAM, "other"]),
    "Nats-Expected-Last-Sequence": (0.05, range(8)),
    "Nats-Expected-Last-Subject-Sequence": (0.08, [0, 0, 0, 1, 2, 3, 4, 5]),
    "Nats-Expected-Last-Subject-Sequence-Subject": (0.03, FILTERS),
    "Nats-Expected-Last-Msg-Id": (0.03, ["1", "2"]),
    "Nats-Rollup": (0.04, ["sub", "sub", "all", "some"]),
    "Colour": (0.1, ["red"]),
}


def _has_filter(config):
    return config.get("filter_subject") or config.get("filter_subjects")


def _filters(config):
    return {key: value for key, value in config.items() if key.startswith("filter_")}


def _without_filters(config):
    return {key: value for key, value in config.items() if not key.startswith("filter_")}


def _without_durable(config):
    return {key: value for key, value in config.items() if key != "durable_name"}


class StepGenerator:
    """Draws random steps from a seed, avoiding those on which the brokers are known to differ."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.published = 0
        self.stream = {
            "name": STREAM,
            "subjects": ["s.>"],
            "retention": ["limits", "interest", "workqueue"][seed % 3],
            "storage": self.random.choice(["file", "file", "memory"]),
            "num_replicas": 1,
            "duplicate_window": HOUR_NS,
        }
        self.consumers = {}
        self.filtered = set()
        self.starts_late = False
        # nats-server's purge by filter loses naks, and moves consumers that later change their
        # filter. So a seed has either such purges, or naks and changes of filter.
        self.purges_by_filter = seed % 2
        # In a repeated create, nats-server tells an empty list from none. So a seed keeps to one.
        self.sends_empty_lists = self.random.random() < 0.3
        self.renamed = set()  # consumers that were asked for both with a durable name and without
        self.names_consumers = self.random.random() < 0.3
        # On other retentions a copy has a consumer on its origin, and the brokers' differ.
        self.copy = (
            self.random.choice([None, "mirror", "sources", "sources"]) if not seed % 3 else None
        )
        self.purges_by_filter |= bool(self.copy)  # a subject's rollup is such a purge
        self.copy_config = self.some(COPY_FIELDS) | self.random.choice(COPY_REMOVALS)
        self.source = self.some({"subject_transforms": (0.3, [[{"src": "s.>", "dest": "s.m.>"}]])})
        self.has_two_origins = self.copy == "sources" and self.random.random() < 0.6
        self.copies_from_a_time = self.random.random() < 0.5

    def some(self, fields):
        return {
            name: self.random.choice(values)
            for name, (chance, values) in fields.items()
            if self.random.random() < chance
        }

    def rarely(self, oddities):
        return self.random.choice(oddities) if self.random.random() < 0.3 else {}

    def empty(self, *names):
        return {name: [] for name in names if self.sends_empty_lists}

    def sequence(self):
        return self.random.randint(0, self.published + 1)

    def create_stream(self):
        config = (
            self.stream
            | self.empty("sources")
            | self.some(STREAM_FIELDS)
            | self.rarely(ODD_STREAM_FIELDS)
        )
        if self.copy:
            config |= {"retention": "limits", "allow_rollup_hdrs": True, "deny_purge": False}
            config.pop("consumer_limits", None)  # they would refuse nats-server's own consumer
        return "api", f"STREAM.CREATE.{STREAM}", config

    def create_other(self):
        config = {"name": OTHER, "subjects": ["t.*"], "num_replicas": 1, "allow_rollup_hdrs": True}
        return "api", f"STREAM.CREATE.{OTHER}", config

    def create_copy(self, action="CREATE"):
        source = {"name": STREAM, **self.empty("subject_transforms"), **self.source}
        if self.copies_from_a_time:
            # nats-server takes a mirror's time in another zone for another time.
            times = ONE_TIME[:2] if self.copy == "mirror" else ONE_TIME
            source["opt_start_time"] = self.random.choice(times)
        origins = (
            source if self.copy == "mirror" else [source, *[{"name": OTHER}] * self.has_two_origins]
        )
        config = {"name": COPY, "num_replicas": 1, self.copy: origins, **self.copy_config}
        return "api", f"STREAM.{action}.{COPY}", config

    def update_copy(self):
        """An update of the copy that changes only how its start time is spelled."""
        return self.create_copy("UPDATE") if self.copy else self.query()

    def update_stream(self):
        config = self.create_stream()[2]
        # jetray lets these fall below what existing consumers have.
        config.pop("consumer_limits", None)
        if config["storage"] == "memory" and {"max_msgs", "max_bytes"} & config.keys():
            # There, nats-server trims the stream before its subjects, and so may keep less.
            config.pop("max_msgs_per_subject", None)
        if self.starts_late:
            # On a change to interest, only jetray removes what lies before every consumer's start.
            config["retention"] = self.stream["retention"]
        return "api", f"STREAM.UPDATE.{STREAM}", config

    def create_consumer(self):
        name = self.random.choice(CONSUMERS)
        base = {"durable_name": name, "ack_policy": "explicit", "ack_wait": HOUR_NS}
        if self.names_consumers:
            named = {"name": name, "inactive_threshold": HOUR_NS}
            base = base | named if self.random.random() < 0.3 else _without_durable(base) | named
        base |= self.empty("filter_subjects", "backoff", "priority_groups")
        config = base | self.some(CONSUMER_FIELDS) | self.rarely(ODD_CONSUMER_FIELDS)
        if self.purges_by_filter and name in self.consumers:
            config = _without_filters(config) | _filters(self.consumers[name])
        if name in self.filtered and not _has_filter(config):
            # nats-server goes on counting and retaining by a filter that an update has removed.
            config["filter_subject"] = "s.>"
        if _has_filter(config):
            self.filtered.add(name)
        self.starts_late |= "deliver_policy" in config
        if ("durable_name" in config) != ("durable_name" in self.consumers.get(name, config)):
            self.renamed.add(name)
        self.consumers[name] = config
        # To jetray a durable is the same consumer without its durable name; to nats-server, not.
        actions = ["update"] if name in self.renamed else ["create", "create", "update"]
        action = self.some({"action": (0.2, actions)})
        request = {"stream_name": STREAM, "config": config, **action}
        return "api", f"CONSUMER.CREATE.{STREAM}.{name}", request

    def pulled_consumer(self):
        """Choose a consumer to pull from.

        A pull moves a filtered consumer past other messages, as a later start would.
        """
        name = self.consumer()
        self.starts_late |= name in self.filtered
        return name

    def consumer(self):
        return self.random.choice(list(self.consumers) or CONSUMERS)

    def delete_consumer(self):
        return "api", f"CONSUMER.DELETE.{STREAM}.{self.consumer()}", None

    def publish(self):
        self.published += 1
        body = str(self.published).ljust(self.random.choice([1, 1, 10, 60]), ".")
        headers = self.some(HEADERS)
        if not self.purges_by_filter and headers.get("Nats-Rollup") == "sub":
            headers["Nats-Rollup"] = "all"
        if self.copy:
            headers |= self.some({"Nats-Rollup": (0.12, ["sub", "sub", "all"])})
        rolls_up_all = (
            headers.get("Nats-Rollup") == "all" and "allow_rollup_hdrs" in self.copy_config
        )
        if self.has_two_origins and rolls_up_all:
            headers["Nats-Rollup"] = "sub"  # nats-server would erase the other source's messages
        if self.has_two_origins and self.random.random() < 0.25:
            return "publish", "t.x", body, headers
        return "publish", self.random.choice(SUBJECTS), body, headers

    def pull(self):
        request = {"batch": self.random.choice([1, 1, 2, 3, 10])}
        sender = self.random.choice(["subscriber", "subscriber", "another connection"])
        return "pull", self.pulled_consumer(), request, sender

    def wait(self):
        """A step that leaves a pull waiting, or a plain pull in a seed with naks.

        A nak's redelivery to a waiting pull cannot be awaited, so no seed has both.
        """
        if not self.purges_by_filter:
            return self.pull()
        return "wait", self.pulled_consumer(), self.random.choice(["literal", "wildcard", "queue"])

    def stop_waiting(self):
        return "stop_waiting", self.random.choice(["unsubscribe", "disconnect"])

    def ack(self):
        naks = [] if self.purges_by_filter else ["-NAK"] * 3
        verb = self.random.choice(["+ACK"] * 5 + ["", "+TERM", "+WPI", *naks])
        return "ack", self.random.choice([0, 0, 0, 1, 2, 5]), verb, self.random.random() < 0.1

    def purge(self):
        fields = {
            "filter": (0.8 * self.purges_by_filter, FILTERS),
            "seq": (0.3, [self.sequence()]),
            "keep": (0.3, [1, 3]),
        }
        return "api", f"STREAM.PURGE.{STREAM}", self.some(fields) or None

    def delete_message(self):
        request = {"seq": self.sequence(), "no_erase": self.random.random() < 0.7}
        return "api", f"STREAM.MSG.DELETE.{STREAM}", request

    def get(self):
        fields = {
            "seq": (0.6, [self.sequence()]),
            "last_by_subj": (0.3, FILTERS),
            "next_by_subj": (0.3, FILTERS),
        }
        # A mirror may answer nats-server's direct gets.
        if self.random.random() < 0.3 and self.copy != "mirror":
            return "direct", self.some(fields)
        return "api", f"STREAM.MSG.GET.{STREAM}", self.some(fields)

    def query(self):
        return "api", *self.random.choice(
            [
                (f"STREAM.INFO.{STREAM}", {"subjects_filter": self.random.choice(FILTERS)}),
                ("STREAM.NAMES", {"subject": self.random.choice([*FILTERS, "elsewhere"])}),
                ("STREAM.LIST", None),
                ("STREAM.INFO.other", None),
                (f"CONSUMER.NAMES.{STREAM}", None),
                (f"CONSUMER.INFO.{STREAM}.{self.consumer()}", None),
            ]
        )

    def spell(self, step):
        """The step, with a spelling for its request if it has one."""
        if step[0] not in ("api", "direct", "pull") or self.random.random() < 0.6:
            return step
        return *step, self.random.choice(SPELLINGS)


WEIGHTS = {
    StepGenerator.publish: 36,
    StepGenerator.pull: 16,
    StepGenerator.ack: 18,
    StepGenerator.create_consumer: 8,
    StepGenerator.get: 6,
    StepGenerator.delete_message: 4,
    StepGenerator.update_stream: 4,
    StepGenerator.query: 3,
    StepGenerator.wait: 5,
    StepGenerator.stop_waiting: 2,
    StepGenerator.update_copy: 1,
    StepGenerator.purge: 2,
    StepGenerator.delete_consumer: 2,
    StepGenerator.create_stream: 1,
}


def steps_of(seed, count=80):
    generator = StepGenerator(seed)
    # The second create stands in for a first that was refused.
    opening = [
        StepGenerator.create_stream,
        StepGenerator.create_stream,
        StepGenerator.create_consumer,
    ]
    if generator.copy:
        opening += [StepGenerator.create_other, StepGenerator.create_copy]
    rest = generator.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    return [generator.spell(write(generator)) for write in opening + rest]
