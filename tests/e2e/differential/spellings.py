"""Other ways to write a request, all of which Go reads as the same one."""

import re

# For each kind of request, the zero value of fields that it may leave out. Go's clients send these.
_STREAM = {
    "description": "",
    "max_msgs": 0,
    "max_bytes": 0,
    "max_age": 0,
    "max_msg_size": 0,
    "first_seq": 0,
    "no_ack": False,
    "sealed": False,
    "placement": {"cluster": ""},
    "consumer_limits": {"max_ack_pending": 0},
    "metadata": {},
}
_CONSUMER = {
    "name": "",
    "durable_name": "",
    "opt_start_seq": 0,
    "filter_subject": "",
    "max_deliver": 0,
    "sample_freq": "",
    "deliver_subject": "",
    "num_replicas": 0,
    "metadata": {},
}
_SOURCE = {"opt_start_seq": 0, "filter_subject": ""}
_GET = {"seq": 0, "last_by_subj": "", "next_by_subj": "", "batch": 0, "multi_last": []}
_ZEROS = {
    "STREAM.CREATE": _STREAM,
    "STREAM.UPDATE": _STREAM,
    "STREAM.INFO": {"offset": 0, "subjects_filter": "", "deleted_details": False},
    "STREAM.NAMES": {"offset": 0, "subject": ""},
    "STREAM.LIST": {"offset": 0, "subject": ""},
    "STREAM.PURGE": {"seq": 0, "filter": "", "keep": 0},
    "STREAM.MSG.GET": _GET,
    "DIRECT.GET": _GET,
    "CONSUMER.NAMES": {"offset": 0},
    "CONSUMER.CREATE": {"pedantic": False},
    "CONSUMER.MSG.NEXT": {"max_bytes": 0, "expires": 0, "idle_heartbeat": 0, "group": ""},
    "config": _CONSUMER,
    "mirror": _SOURCE,
    "sources": _SOURCE,
}
# nats-server takes `null` for no body only where a body is optional.
_OPTIONAL_BODY = ("STREAM.INFO", "STREAM.NAMES", "STREAM.LIST", "STREAM.PURGE", "CONSUMER.NAMES")

SPELLINGS = ["upper case", "title case", "zeros", "nulls"]


def spelled(subject, request, spelling):
    """The body to send for `request` to `$JS.API.<subject>`."""
    if not spelling or (request is None and not subject.startswith(_OPTIONAL_BODY)):
        return request
    if request is None and spelling == "nulls":
        return "null"
    action = re.match(r"(STREAM|CONSUMER|DIRECT)\.(MSG\.)?\w+", subject)[0]
    return _respell(request or {}, action, spelling)


def _respell(value, place, spelling):
    if isinstance(value, list):
        return [_respell(item, place, spelling) for item in value]
    recase = {"upper case": str.upper, "title case": str.title}.get(spelling, str)
    if place == "discard":
        return recase(value)
    if not isinstance(value, dict) or place == "metadata":
        return value
    zeros = _ZEROS.get(place, {})
    added = {"zeros": zeros, "nulls": dict.fromkeys(zeros)}.get(spelling, {})
    return added | {recase(key): _respell(item, key, spelling) for key, item in value.items()}
