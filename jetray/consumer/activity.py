"""When a consumer's deliveries are suspended, and when it has been inactive for too long.

Only the stream deletes a consumer: the leader asks for that, and stops asking if a client returns.
"""

from math import inf

from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.stream_rpc import StreamRpc
from jetray.consumer.limits import FIRST_INFO_WAIT_S, IDLE_S, INACTIVE_GRACE_S
from jetray.protocol.api.api_json import NO_TIME
from jetray.wire.consumer_feed import DeleteInactive

_CLOCK_CHECK_S = 30.0  # the longest sleep towards a time on the wall clock, which may jump


class Activity:
    """Tracks a consumer's pause and its `inactive_threshold`."""

    def __init__(self, context: LeaderContext, rpc: StreamRpc) -> None:
        self._context = context
        self._replica = context.replica
        self._rpc = rpc
        self._pause_until_ns = 0
        self._paused = False
        self._suspended_until_s = -inf
        self._active_s = context.now_s
        self._creator_waits_s = -inf  # until when its creator may be waiting for its first info
        self._in_use = False
        self._delete_call = 0

    @property
    def suspended(self) -> bool:
        """Whether deliveries must wait: for a pause to end, or for the next info request."""
        return self._paused or self._replica.now.mono_s < self._suspended_until_s

    @property
    def is_idle(self) -> bool:
        return self._replica.now.mono_s - self._active_s >= IDLE_S

    def on_configured(self, announce: bool) -> None:
        """Follow the config's `pause_until`, and raise the advisory if `announce` is set.

        A new leader does not announce the pause that it finds, since a former one has done so.
        """
        until_ns = self._context.config.pause_until_ns
        changed, self._pause_until_ns = until_ns != self._pause_until_ns, until_ns
        self._paused = until_ns > self._replica.now.wall_ns
        if changed and announce:
            self._advise()
        self.mark_active()

    def suspend_until_info(self) -> None:
        """Deliver nothing until the next info request, or for a second at most.

        Clients take the counts in the response to a create or a reset to be the starting ones.
        """
        self._suspended_until_s = self._replica.now.mono_s + FIRST_INFO_WAIT_S

    def keep_until_info(self) -> None:
        """Keep a new consumer, however short its threshold, until its create is answered."""
        self._creator_waits_s = self._replica.now.mono_s + FIRST_INFO_WAIT_S

    def on_info(self) -> None:
        if self._replica.now.mono_s < self._creator_waits_s:
            self.mark_active()
        self._suspended_until_s = self._creator_waits_s = -inf

    def mark_active(self) -> None:
        """Restart the inactivity timer, and stop asking for the consumer's deletion."""
        self._active_s = self._replica.now.mono_s
        if self._delete_call:
            self._rpc.cancel(self._delete_call)
            self._delete_call = 0

    def tick(self) -> None:
        replica = self._replica
        if replica.now.mono_s < self._suspended_until_s:
            replica.schedule_tick(self._suspended_until_s)
        if self._paused:
            self.mark_active()
            left_s = (self._pause_until_ns - replica.now.wall_ns) / 1e9
            if left_s > 0:
                replica.schedule_tick(replica.now.mono_s + min(left_s + 1e-6, _CLOCK_CHECK_S))
            else:
                self._paused = False
                self._advise()

    def delete_if_inactive(self, in_use: bool, kept_until_s: float) -> None:
        """Ask the stream to delete the consumer once it has been inactive for its threshold.

        The threshold is counted from `kept_until_s` at the earliest.
        """
        if in_use or self._in_use:
            self.mark_active()
        self._in_use = in_use
        if in_use or self._paused or self._delete_call:
            return
        threshold_ns = self._context.config.inactive_threshold
        since_s = max(self._active_s, self._creator_waits_s, kept_until_s)
        end_s = since_s + threshold_ns / 1e9 + INACTIVE_GRACE_S
        if self._replica.now.mono_s >= end_s:
            self._delete_call = self._rpc.send(DeleteInactive(threshold_ns), lambda position: None)
        else:
            self._replica.schedule_tick(end_s)

    def _advise(self) -> None:
        until = self._context.config.pause_until or NO_TIME
        fields = {"paused": self._paused, "pause_until": until}
        self._context.advise("PAUSE", "consumer_pause", fields)
