"""The requests that a seed stands for.

Steps are plain data and never depend on an answer, so any part of a list of them can be played.
Names and numbers come from small sets, so that they collide. No timer is short enough to fire.
"""

import random

HOUR_NS = 3600 * 10**9
STREAM = "S"
SUBJECTS = ["s.a.x", "s.a.y", "s.b.x", "s.b.y", "s.c"]
FILTERS = ["s.a.*", "s.b.*", "s.c", "s.*.x", "s.a.x", "s.b.y", "s.>"]
CONSUMERS = ["A", "B", "C"]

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
}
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
    {"deliver_policy": "by_start_time", "opt_start_time": "2001-01-01T00:00:00Z"},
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


class Author:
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

    def some(self, fields):
        return {
            name: self.random.choice(values)
            for name, (chance, values) in fields.items()
            if self.random.random() < chance
        }

    def rarely(self, oddities):
        return self.random.choice(oddities) if self.random.random() < 0.3 else {}

    def sequence(self):
        return self.random.randint(0, self.published + 1)

    def create_stream(self):
        config = self.stream | self.some(STREAM_FIELDS) | self.rarely(ODD_STREAM_FIELDS)
        return "api", f"STREAM.CREATE.{STREAM}", config

    def update_stream(self):
        config = self.create_stream()[2]
        # jetray lets these fall below what existing consumers have.
        config.pop("consumer_limits", None)
        if self.starts_late:
            # On a change to interest, only jetray removes what lies before every consumer's start.
            config["retention"] = self.stream["retention"]
        return "api", f"STREAM.UPDATE.{STREAM}", config

    def create_consumer(self):
        name = self.random.choice(CONSUMERS)
        base = {"durable_name": name, "ack_policy": "explicit", "ack_wait": HOUR_NS}
        config = base | self.some(CONSUMER_FIELDS) | self.rarely(ODD_CONSUMER_FIELDS)
        if self.purges_by_filter and name in self.consumers:
            config = _without_filters(config) | _filters(self.consumers[name])
        if name in self.filtered and not _has_filter(config):
            # nats-server goes on counting and retaining by a filter that an update has removed.
            config["filter_subject"] = "s.>"
        if _has_filter(config):
            self.filtered.add(name)
        self.starts_late |= "deliver_policy" in config
        self.consumers[name] = config
        action = self.some({"action": (0.2, ["create", "create", "update"])})
        request = {"stream_name": STREAM, "config": config, **action}
        return "api", f"CONSUMER.CREATE.{STREAM}.{name}", request

    def consumer(self):
        return self.random.choice(list(self.consumers) or CONSUMERS)

    def delete_consumer(self):
        return "api", f"CONSUMER.DELETE.{STREAM}.{self.consumer()}", None

    def publish(self):
        self.published += 1
        body = str(self.published).ljust(self.random.choice([1, 1, 10, 60]), ".")
        return "publish", self.random.choice(SUBJECTS), body, self.some(HEADERS)

    def pull(self):
        request = {"batch": self.random.choice([1, 1, 2, 3, 10])}
        return "pull", self.consumer(), request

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
        if self.random.random() < 0.3:
            return "direct", self.some(fields)
        return "api", f"STREAM.MSG.GET.{STREAM}", self.some(fields)

    def look(self):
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


WEIGHTS = {
    Author.publish: 36,
    Author.pull: 16,
    Author.ack: 18,
    Author.create_consumer: 8,
    Author.get: 6,
    Author.delete_message: 4,
    Author.update_stream: 4,
    Author.look: 3,
    Author.purge: 2,
    Author.delete_consumer: 2,
    Author.create_stream: 1,
}


def steps_of(seed, count=80):
    author = Author(seed)
    # The second create stands in for a first that was refused.
    opening = [Author.create_stream, Author.create_stream, Author.create_consumer]
    rest = author.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    return [write(author) for write in opening + rest]
