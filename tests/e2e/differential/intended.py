"""The intended differences from nats-server, which docs/reference/compatibility/ explains.

Each function is named for what jetray does. After one of `RULES` the brokers' states are still
equal. After one of `DIVERGENCES` they are not, so the rest of that seed is not run.
"""

import re

BAD_REQUEST = 10003
NAME_MISMATCH = 10017
CONSUMER_NOT_CREATED = 10012
INVALID_JSON = 10025
STREAM_NOT_FOUND = 10059
NOT_CLUSTERED = 10074
STREAM_FULL = 10077
SHARED_WORK = 10099
FILTERS_OVERLAP = 10100
FAILED_EXPECTATIONS = {10060, 10070, 10071, 10193}


def _code(reply):
    return reply.get("error", {}).get("err_code")


def _is_rollup(step):
    return step[0] == "publish" and "Nats-Rollup" in step[3]


def _changes_a_filter(steps):
    configs = [(step[1], step[2]["config"]) for step in steps if "CONSUMER.CREATE." in str(step[1])]
    return len({(name, each.get("filter_subject")) for name, each in configs}) > len(dict(configs))


def words_bad_json_its_own_way(ours, theirs):
    return _code(ours) == _code(theirs) == INVALID_JSON


def finds_a_duplicate_before_judging_expectations(ours, theirs):
    return ours.get("duplicate") and _code(theirs) in FAILED_EXPECTATIONS


def misses_the_stream_before_reading_the_request(ours, theirs):
    return _code(ours) == STREAM_NOT_FOUND and _code(theirs) in (BAD_REQUEST, NAME_MISMATCH)


def is_always_a_cluster(ours, theirs):
    return _code(ours) and _code(theirs) == NOT_CLUSTERED


def finds_a_forbidden_update_before_an_overlap(ours, theirs):
    return _code(ours) == CONSUMER_NOT_CREATED and _code(theirs) in (SHARED_WORK, FILTERS_OVERLAP)


RULES = [
    finds_a_forbidden_update_before_an_overlap,
    is_always_a_cluster,
    misses_the_stream_before_reading_the_request,
    words_bad_json_its_own_way,
    finds_a_duplicate_before_judging_expectations,
]


def is_intended(ours, theirs):
    both = isinstance(ours, dict) and isinstance(theirs, dict)
    return both and any(rule(ours, theirs) for rule in RULES)


def refuses_an_update_that_would_share_work(steps, mismatches):
    [(path, ours, _), *_] = mismatches
    return path == "reply.error" and isinstance(ours, dict) and ours["err_code"] == SHARED_WORK


def awaits_no_ack_for_a_removed_message(steps, mismatches):
    verb, subject, *_ = steps[-1]
    removers = ("STREAM.PURGE.", "STREAM.UPDATE.", "CONSUMER.CREATE.", "CONSUMER.DELETE.")
    # After a change of filter, nats-server also misses a delete and another consumer's ack.
    missed = (verb == "ack" or subject == "STREAM.MSG.DELETE.S") and _changes_a_filter(steps)
    removes = missed or verb == "publish" or (verb == "api" and subject.startswith(removers))
    fewer = any(
        at.endswith(".num_ack_pending") and ours < theirs for at, ours, theirs in mismatches
    )
    return removes and fewer and not any(at.startswith("state.stream") for at, *_ in mismatches)


def keeps_the_floor_below_an_unacked_message(steps, mismatches):
    lower = all(".ack_floor." in at and ours < theirs for at, ours, theirs in mismatches)
    return (steps[-1][1] == "STREAM.PURGE.S" or _is_rollup(steps[-1])) and lower


def raises_the_floor_past_every_purged_delivery(steps, mismatches):
    [(path, ours, theirs), *others] = mismatches
    higher = path.endswith(".ack_floor.consumer_seq") and ours > theirs and not others
    answered = any(step[0] == "ack" for step in steps)
    return steps[-1][1] == "STREAM.PURGE.S" and answered and higher


def keeps_nothing_for_a_consumer_that_starts_later(steps, mismatches):
    fewer = any(at.endswith(".state.messages") and ours < theirs for at, ours, theirs in mismatches)
    return fewer and all(word in str(steps) for word in ["interest", "by_start_sequence"])


def recounts_pending_after_a_purge_by_filter(steps, mismatches):
    fewer = all(at.endswith(".num_pending") and ours < theirs for at, ours, theirs in mismatches)
    return steps[-1][1] == "STREAM.PURGE.S" and "filter" in (steps[-1][2] or {}) and fewer


def recounts_pending_after_a_rollup(steps, mismatches):
    fewer = all(at.endswith(".num_pending") and ours < theirs for at, ours, theirs in mismatches)
    return _is_rollup(steps[-1]) and fewer


def rolls_up_before_it_evicts(steps, mismatches):
    limited = re.search(r"'max_(msgs|bytes)': [1-9]", str(steps))
    older = any(at.endswith(".first_seq") and ours < theirs for at, ours, theirs in mismatches)
    return _is_rollup(steps[-1]) and limited and older


def counts_a_given_up_message_as_redelivered(steps, mismatches):
    more = all(at.endswith(".num_redelivered") and ours > theirs for at, ours, theirs in mismatches)
    return (
        more and "CONSUMER.CREATE." in str(steps[-1][1]) and "max_deliver" in steps[-1][2]["config"]
    )


def refuses_what_a_full_interest_stream_would_drop(steps, mismatches):
    [(path, ours, theirs), *_] = mismatches
    full = path == "reply.error" and isinstance(ours, dict) and ours["err_code"] == STREAM_FULL
    return full and not isinstance(theirs, dict) and steps[0][2].get("retention") == "interest"


def keeps_nothing_that_a_filter_has_passed(steps, mismatches):
    fewer = any(at.endswith(".state.messages") and ours < theirs for at, ours, theirs in mismatches)
    to_interest = steps[-1][1] == "STREAM.UPDATE.S" and steps[-1][2].get("retention") == "interest"
    return fewer and to_interest and "'limits'" in str(steps) and "filter_subject" in str(steps)


def trims_subjects_before_the_stream(steps, mismatches):
    more = any(at.endswith(".state.messages") and ours > theirs for at, ours, theirs in mismatches)
    limits = steps[-1][2].keys() if steps[-1][1] == "STREAM.UPDATE.S" else ()
    return more and "max_msgs_per_subject" in limits and limits & {"max_msgs", "max_bytes"}


def counts_the_room_that_a_replaced_message_frees(steps, mismatches):
    [(path, ours, theirs), *_] = mismatches
    full = path == "reply.error" and "maximum bytes exceeded" in str(theirs)
    return full and not isinstance(ours, dict) and "max_msgs_per_subject" in str(steps)


def moves_the_first_sequence_of_an_emptied_stream(steps, mismatches):
    [(path, ours, theirs), *others] = mismatches
    later = path == "state.stream.state.first_seq" and ours > theirs and not others
    return later and steps[-1][1] == "STREAM.PURGE.S" and "interest" in str(steps)


def refuses_a_replacement_while_over_a_lowered_limit(steps, mismatches):
    [(path, ours, theirs), *_] = mismatches
    full = path == "reply.error" and "maximum messages exceeded" in str(ours)
    updates = [step[2] for step in steps if step[1] == "STREAM.UPDATE.S"]
    lowered = any({"max_msgs", "max_msgs_per_subject"} <= each.keys() for each in updates)
    return full and not isinstance(theirs, dict) and lowered


def keeps_a_nak_through_a_purge(steps, mismatches):
    again = any(re.match(r"\$JS\.ACK\.S\.\w\.[2-9]", str(ours)) for _, ours, _ in mismatches)
    after_a_nak = str(steps).partition("-NAK")[2]
    return again and "STREAM.PURGE.S" in after_a_nak and "filter_subject" in str(steps)


def takes_no_delete_for_an_ack_of_all(steps, mismatches):
    more = any(at.endswith(".num_ack_pending") and ours > theirs for at, ours, theirs in mismatches)
    return more and steps[-1][1] == "STREAM.MSG.DELETE.S" and "'ack_policy': 'all'" in str(steps)


def counts_later_messages_after_the_last_per_subject(steps, mismatches):
    more = all(at.endswith(".num_pending") and ours > theirs for at, ours, theirs in mismatches)
    return more and steps[-1][1] == "STREAM.PURGE.S" and "last_per_subject" in str(steps)


def finishes_a_job_that_was_delivered_under_an_earlier_filter(steps, mismatches):
    fewer = any(
        at.endswith(".state.messages") and ours == theirs - 1 for at, ours, theirs in mismatches
    )
    return (
        fewer and steps[-1][0] == "ack" and "workqueue" in str(steps) and _changes_a_filter(steps)
    )


DIVERGENCES = [
    counts_later_messages_after_the_last_per_subject,
    finishes_a_job_that_was_delivered_under_an_earlier_filter,
    refuses_a_replacement_while_over_a_lowered_limit,
    keeps_a_nak_through_a_purge,
    takes_no_delete_for_an_ack_of_all,
    keeps_nothing_that_a_filter_has_passed,
    trims_subjects_before_the_stream,
    counts_the_room_that_a_replaced_message_frees,
    moves_the_first_sequence_of_an_emptied_stream,
    raises_the_floor_past_every_purged_delivery,
    refuses_what_a_full_interest_stream_would_drop,
    counts_a_given_up_message_as_redelivered,
    rolls_up_before_it_evicts,
    recounts_pending_after_a_rollup,
    recounts_pending_after_a_purge_by_filter,
    keeps_nothing_for_a_consumer_that_starts_later,
    refuses_an_update_that_would_share_work,
    awaits_no_ack_for_a_removed_message,
    keeps_the_floor_below_an_unacked_message,
]


def is_divergence(steps, mismatches):
    return any(rule(steps, mismatches) for rule in DIVERGENCES)
