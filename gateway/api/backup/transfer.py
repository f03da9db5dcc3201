"""What sending a backup and taking one have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

from jetray.gateway.api.advisories import advise
from jetray.gateway.api.context import ClientCall
from jetray.gateway.api.leader_client import Fields, LeaderClient


class BackupTransfer(ABC):
    kind: ClassVar[str]  # as the types of its response and its advisories name it

    def __init__(self, leaders: LeaderClient, call: ClientCall, stream: str, id_: str) -> None:
        self._leaders = leaders
        self._context = leaders.context
        self._call = call
        self._stream = stream
        self._id = id_
        self._group = ""  # the stream's, once it has begun

    @abstractmethod
    async def begin(self) -> Fields:
        """The response to the request. Raises `ApiError` to refuse it."""

    @abstractmethod
    async def run(self) -> None:
        """The exchange of chunks that follows the response."""

    def _publish_advisory(self, event: str, fields: Fields) -> None:
        account, kind = self._call.account, f"{self.kind}_{event.lower()}"
        fields = {"stream": self._stream, "client": {"acc": account}, **fields}
        advise(self._context, account, f"STREAM.{kind.upper()}.{self._stream}", kind, fields)
