"""Pull requests that tell an empty consumer from one that does not answer.

nats-py's `fetch` raises the same timeout for both, and for a pull that the consumer refuses.
"""

import asyncio
import json
from contextlib import suppress
from typing import Self

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import Header

_NO_CONSUMER = "503"
# Both mean that a `no_wait` pull found nothing. With the second, earlier pulls claim the backlog.
_NO_MESSAGES = {("404", "No Messages"), ("408", "Requests Pending")}
_EXPIRED = "408"


class PullRefused(nats.errors.Error):
    """A consumer answered a pull with an error status."""


class Pulls:
    """Makes the pulls of one connection. Each has an inbox to itself, which the next one reuses."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._idle: list[_Inbox] = []

    async def ready(self, stream: str, consumer: str, batch: int) -> list[Msg]:
        """Return up to `batch` of the messages that the consumer has now."""
        return await self._pull(stream, consumer, {"batch": batch, "no_wait": True})

    async def next(self, stream: str, consumer: str, wait_s: float) -> list[Msg]:
        """Return the next message, or none if it does not come within `wait_s`."""
        return await self._pull(stream, consumer, {"batch": 1, "expires": int(wait_s * 1e9)})

    async def _pull(self, stream: str, consumer: str, request: dict[str, int]) -> list[Msg]:
        inbox = self._idle.pop() if self._idle else await _Inbox.open(self._client)
        messages: list[Msg] = []
        try:
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
            await self._client.publish(subject, json.dumps(request).encode(), inbox.subject)
            # A status has no reply subject. A message that has a `Status` header does have one.
            while len(messages) < request["batch"] and (last := await inbox.replies.get()).reply:
                messages.append(last)
        except BaseException:
            await inbox.close()  # so that the server forgets the pull
            raise
        self._idle.append(inbox)
        if not messages:
            _check_is_empty(last, has_waited="expires" in request)
        return messages


class _Inbox:
    def __init__(self, subscription: Subscription, replies: asyncio.Queue[Msg]) -> None:
        self.subject = subscription.subject
        self.replies = replies
        self._subscription = subscription

    @classmethod
    async def open(cls, client: Client) -> Self:
        replies: asyncio.Queue[Msg] = asyncio.Queue()  # it holds one pull's batch at most
        subscription = await client.subscribe(
            client.new_inbox(), cb=replies.put, pending_msgs_limit=0, pending_bytes_limit=0
        )
        return cls(subscription, replies)

    async def close(self) -> None:
        with suppress(nats.errors.Error):
            await self._subscription.unsubscribe()


def _check_is_empty(status: Msg, *, has_waited: bool) -> None:
    headers = status.headers or {}
    code, text = headers.get(Header.STATUS, ""), headers.get(Header.DESCRIPTION, "")
    if code == _NO_CONSUMER:
        raise PullRefused("no such stream or consumer, or it has no leader")
    if (code, text) not in _NO_MESSAGES and not (has_waited and code == _EXPIRED):
        raise PullRefused(text or code)
