"""When a consumer holds its messages back, and when it has been unused for too long."""

from math import inf

from jetray.consumer.errands import Errands
from jetray.consumer.limits import FIRST_INFO_WAIT_S, INACTIVE_GRACE_S
from jetray.consumer.tenure import Tenure
from jetray.protocol.api_json import NO_TIME
from jetray.stream.feed_letters import Retire

_CLOCK_CHECK_S = 30.0  # the longest sleep towards a time on the wall clock, which may jump


class Lifetime:
    def __init__(self, tenure: Tenure, errands: Errands) -> None:
        self._tenure = tenure
        self._port = tenure.port
        self._errands = errands
        self._pause_until_ns = 0
        self._paused = False
        self._shown_by_s = -inf
        self._used_s = tenure.port.now.mono_s
        self._creator_waits_s = -inf  # until when its creator may be waiting for its first info
        self._in_use = False
        self._retirement = 0

    @property
    def held(self) -> bool:
        return self._paused or self._port.now.mono_s < self._shown_by_s

    def configured(self, news: bool) -> None:
        """Without `news`, a former leader has told of the pause that the config has."""
        until_ns = self._tenure.config.pause_until_ns
        changed, self._pause_until_ns = until_ns != self._pause_until_ns, until_ns
        self._paused = until_ns > self._port.now.wall_ns
        if changed and news:
            self._advise()
        self.used()

    def hold_until_shown(self) -> None:
        """Clients take the counts in the answer to a create or a reset to be the starting ones."""
        self._shown_by_s = self._port.now.mono_s + FIRST_INFO_WAIT_S

    def keep_until_shown(self) -> None:
        """Keep a new consumer, however short its threshold, until its create is answered."""
        self._creator_waits_s = self._port.now.mono_s + FIRST_INFO_WAIT_S

    def shown(self) -> None:
        if self._port.now.mono_s < self._creator_waits_s:
            self.used()
        self._shown_by_s = self._creator_waits_s = -inf

    def used(self) -> None:
        self._used_s = self._port.now.mono_s
        if self._retirement:
            self._errands.cancel(self._retirement)
            self._retirement = 0

    def tick(self) -> None:
        port = self._port
        if port.now.mono_s < self._shown_by_s:
            port.wake(self._shown_by_s)
        if self._paused:
            self.used()
            left_s = (self._pause_until_ns - port.now.wall_ns) / 1e9
            if left_s > 0:
                port.wake(port.now.mono_s + min(left_s + 1e-6, _CLOCK_CHECK_S))
            else:
                self._paused = False
                self._advise()

    def check_use(self, in_use: bool, kept_until_s: float) -> None:
        """Have the consumer deleted once unused for its threshold, counted from `kept_until_s`."""
        if in_use or self._in_use:
            self.used()
        self._in_use = in_use
        if in_use or self._paused or self._retirement:
            return
        threshold_ns = self._tenure.config.inactive_threshold
        since_s = max(self._used_s, self._creator_waits_s, kept_until_s)
        end_s = since_s + threshold_ns / 1e9 + INACTIVE_GRACE_S
        if self._port.now.mono_s >= end_s:
            self._retirement = self._errands.send(Retire(threshold_ns), lambda position: None)
        else:
            self._port.wake(end_s)

    def _advise(self) -> None:
        until = self._tenure.config.pause_until or NO_TIME
        fields = {"paused": self._paused, "pause_until": until}
        self._tenure.advise("ADVISORY.CONSUMER.PAUSE", "advisory.v1.consumer_pause", fields)
