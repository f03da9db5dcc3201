"""Sizes and timing on a stream's side of its consumers."""

TURN_SESSIONS = 128  # consumers that are sent news in one loop turn
FEW_CONSUMERS = 8  # up to this many, trying each one's filters beats looking subjects up
BODY_MESSAGES = 4096  # sent to a consumer in one letter
PLACEMENT_RETRY_S = 0.5
SWEEP_WAIT_S = 2.0  # the longest that a reply waits for the messages it frees to be removed
EPHEMERAL_CHECK_S = 1.0  # between looks for ephemeral consumers whose actor has gone
