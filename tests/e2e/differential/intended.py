"""The differences that docs/compatibility.md explains. None of them changes what is stored."""

BAD_REQUEST = 10003
INVALID_JSON = 10025
STREAM_NOT_FOUND = 10059
NOT_CLUSTERED = 10074
FAILED_EXPECTATIONS = {10060, 10070, 10071, 10193}


def _code(reply):
    return reply.get("error", {}).get("err_code")


def words_bad_json_its_own_way(ours, theirs):
    return _code(ours) == _code(theirs) == INVALID_JSON


def finds_a_duplicate_before_judging_expectations(ours, theirs):
    return ours.get("duplicate") and _code(theirs) in FAILED_EXPECTATIONS


def misses_the_stream_before_reading_the_request(ours, theirs):
    return (_code(ours), _code(theirs)) == (STREAM_NOT_FOUND, BAD_REQUEST)


def is_always_a_cluster(ours, theirs):
    return _code(ours) and _code(theirs) == NOT_CLUSTERED


RULES = [
    is_always_a_cluster,
    misses_the_stream_before_reading_the_request,
    words_bad_json_its_own_way,
    finds_a_duplicate_before_judging_expectations,
]


def is_intended(ours, theirs):
    both = isinstance(ours, dict) and isinstance(theirs, dict)
    return both and any(rule(ours, theirs) for rule in RULES)
