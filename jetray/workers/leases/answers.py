"""Tells the server what became of a lease's messages: acks, commits, naks and terms.

A lease ends at its first failure or refused commit. Its later messages are then delivered again.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

import nats.errors
from msgspec import DecodeError, json

from jetray.protocol.api import commit_api
from jetray.protocol.api.commit_api import MAX_OUTPUTS, Commit, CommitReply
from jetray.terminal import plain
from jetray.workers.effects import COMMIT_FIELDS_BYTES, NoState
from jetray.workers.group_client import ANSWER_S, REQUEST_S, GroupClient, GroupConfig, Reply
from jetray.workers.handler import UnusableHandler, describe
from jetray.workers.leases.calls import HandlerCalls, OnError
from jetray.workers.leases.lease import Delivery, Lease, Outcome
from jetray.workers.logs import escape_traceback
from jetray.workers.message import Reject, Retry
from jetray.workers.settings import WorkerError

REASON_CHARACTERS = 1_000
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 1.0  # before a commit is sent again
STOPPING_S = 10.0  # for which a worker that is stopping goes on trying a commit
REPEAT_S = 10.0  # between warnings of one kind that every message could cause

# By the description in the status that confirms a nak.
_FATES = {
    "Retry": "is retried in {delay_s:g} s",
    "Dead Letter": "has used up its deliveries, and becomes a dead letter: {error}",
    "Parked": "has used up its deliveries, and is parked: {error}",
    "Dropped": "has used up its deliveries, and is not delivered again: {error}",
}

_log = logging.getLogger(__name__)
_log.addFilter(escape_traceback)


class AnswerSender:
    """Sends a member's answers, and counts and logs its handler's failures."""

    def __init__(
        self,
        group: GroupClient,
        config: GroupConfig,
        calls: HandlerCalls,
        is_stopping: Callable[[], bool],
        on_unusable: Callable[[UnusableHandler], None],
        on_error: OnError,
    ) -> None:
        self._group = group
        self._config = config
        self._calls = calls
        self._stats = calls.stats
        self._is_stopping = is_stopping
        self._on_unusable = on_unusable
        self._on_error = on_error
        self._warned_s: dict[str, float] = {}

    async def send(self, lease: Lease, outcome: Outcome) -> bool:
        """Answer for an outcome's messages in order. Returns False if a commit did not go in."""
        handled = outcome.handled
        self._stats.handled += len(handled)
        if handled and handled[0].effects:
            for last, commit in merge_commits(handled, self._group.client.max_payload):
                if not await self._commit(lease, last, commit):
                    lease.ended = True
                    return False
        else:
            for delivery in handled:
                await self._answer(delivery, b"+ACK")
        if outcome.failure:
            await self._fail(*outcome.failure)
        return True

    async def hand_back(self, delivery: Delivery, delay_ns: int = 0, error: str = "") -> None:
        """End a delivery's lease without using up one of the message's deliveries."""
        options = {"delay": delay_ns, "jetray_spare": True} | (
            {"jetray_error": error} if error else {}
        )
        await self._answer(delivery, b"-NAK " + json.encode(options))

    async def _fail(self, delivery: Delivery, error: BaseException) -> None:
        sequence = delivery.message.sequence
        if isinstance(error, Reject):
            self._stats.rejected += 1
            text = " ".join(self._calls.redact(str(error)).split())[:REASON_CHARACTERS]
            _log.warning("message %d was rejected: %s", sequence, plain(text))
            await self._answer(delivery, f"+TERM {text}".rstrip().encode(errors="replace"))
        elif isinstance(error, Retry):
            self._stats.postponed += 1
            text = describe(error, self._calls.redact)
            self._warn_rarely(
                "message %d is put off for %g s by %s",
                *(sequence, error.after_ns / 1e9, plain(text)),
            )
            await self.hand_back(delivery, error.after_ns, text)
        elif isinstance(error, UnusableHandler | NoState):
            self._on_unusable(UnusableHandler(str(error)))
            await self.hand_back(delivery, 10**9)
        else:
            await self._nak(delivery, error)

    async def _nak(self, delivery: Delivery, error: BaseException) -> None:
        """Log the error at once, and then its consequence, which only the server knows."""
        message = delivery.message
        self._stats.errors += 1
        self._on_error(error, f"while handling message {message.sequence} on {message.subject!r}")
        _log.error(
            "message %d on %r failed in delivery %d",
            *(message.sequence, message.subject, message.deliveries),
            exc_info=error,
        )
        delay_s = self._group.settings.retry_delay_s(message.deliveries)
        text = describe(error, self._calls.redact)
        options = {"delay": int(delay_s * 1e9), "jetray_error": text}
        response = await self._answer(delivery, b"-NAK " + json.encode(options))
        if response and (fate := _FATES.get(response.headers.get("Description", ""))):
            fate = fate.format(delay_s=delay_s, error=plain(text))
            _log.warning("message %d %s", message.sequence, fate)

    async def _answer(self, delivery: Delivery, answer: bytes) -> Reply | None:
        try:
            return (await self._group.answer(delivery.reply, answer, self._config.lease_s))[1]
        except TimeoutError:
            _log.warning("the answer to message %d was not confirmed", delivery.message.sequence)
            return None

    async def _commit(self, lease: Lease, last: Delivery, commit: Commit) -> bool:
        """Send a commit until the server decides. Returns whether it is known to be committed."""
        commit.delay = int(self._group.settings.retry_delay_s(last.message.deliveries) * 1e9)
        commit.delay = min(commit.delay, commit_api.MAX_TTL_NS)
        body, started_s = commit_api.encode_commit(commit), time.monotonic()
        wait_s, pause_s = ANSWER_S, FIRST_PAUSE_S
        while (reply := await self._try_commit(last.reply, body, wait_s)).outcome == "retry":
            waited_s, what = time.monotonic() - started_s, _name_of(last, commit)
            if waited_s > STOPPING_S and self._is_stopping():
                _log.warning("the worker stops without %s: %s", what, plain(reply.reason))
                return False
            if waited_s > ANSWER_S:
                self._warn_rarely("%s waits, and is sent again: %s", what, plain(reply.reason))
            self._calls.report(lease)  # or the watchdog would take the worker for stuck
            await asyncio.sleep(pause_s)
            wait_s, pause_s = min(2 * wait_s, REQUEST_S), min(2 * pause_s, LONGEST_PAUSE_S)
        if reply.outcome == "refused":
            self._stats.commits_refused += 1
            text = f"{_name_of(last, commit)} was refused: {plain(reply.reason)}"
            _log.error("%s", text)
            self._on_error(
                WorkerError(text), f"after handling a message on {last.message.subject!r}"
            )
        elif reply.outcome == "unknown":
            text = "%s may not have taken effect, and if so will be handled again: %s"
            _log.warning(text, _name_of(last, commit), plain(reply.reason))
        return reply.outcome == "committed"

    async def _try_commit(self, subject: str, body: bytes, wait_s: float) -> CommitReply:
        try:
            return commit_api.decode_reply((await self._group.request(subject, body, wait_s)).data)
        except (nats.errors.MaxPayloadError, DecodeError) as error:
            return CommitReply("unknown", str(error))
        except nats.errors.Error as error:
            return CommitReply("retry", f"the group does not answer: {error}")

    def _warn_rarely(self, text: str, *arguments: object) -> None:
        if (now_s := time.monotonic()) >= self._warned_s.get(text, -REPEAT_S) + REPEAT_S:
            self._warned_s[text] = now_s
            _log.warning(text, *arguments)


def merge_commits(handled: list[Delivery], max_payload: int) -> Iterator[tuple[Delivery, Commit]]:
    """Merge consecutive messages' effects into as few commits as fit, each with its last message.

    A commit has all its messages' outputs, and the last value that any of them wrote.
    """
    commit, last = Commit(count=0, outputs=[]), handled[0]
    room_bytes, value_bytes, output_bytes = max_payload - COMMIT_FIELDS_BYTES, 0, 0
    for delivery in handled:
        effects = delivery.effects
        assert effects, "all of a lease's messages are from one group"
        merged_bytes = output_bytes + effects.output_bytes
        merged_bytes += effects.value_bytes if effects.changed else value_bytes
        too_many = len(commit.outputs) + len(effects.outputs) > MAX_OUTPUTS
        if commit.count and (too_many or merged_bytes > room_bytes):
            yield last, commit
            commit, value_bytes, output_bytes = Commit(count=0, outputs=[]), 0, 0
        if effects.changed:
            commit.state, commit.ttl = effects.value, effects.ttl_ns
            value_bytes = effects.value_bytes
        commit.count += 1
        commit.outputs += effects.outputs
        last, output_bytes = delivery, output_bytes + effects.output_bytes
    yield last, commit


def _name_of(last: Delivery, commit: Commit) -> str:
    others = f" and the {commit.count - 1} before it in its key" if commit.count > 1 else ""
    return f"the commit of message {last.message.sequence}{others}"
