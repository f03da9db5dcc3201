"""What sending a snapshot and receiving a restore have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

from jetray.gateway.api.context import ApiContext, ClientCall
from jetray.wire.api_call import Fields


class BackupTransfer(ABC):
    """One snapshot or restore: a response to its request, and then an exchange of chunks."""

    kind: ClassVar[str]  # as the types of its advisories name it

    def __init__(self, api: ApiContext, call: ClientCall, id_: str) -> None:
        self._api, self._call, self._id = api, call, id_
        self._account, self._stream = call.account, call.names[0]
        self._raft_group = ""  # the stream's, once the transfer has begun

    @abstractmethod
    async def begin(self) -> Fields:
        """Return the response to the request, or raise `ApiError` to refuse it."""

    @abstractmethod
    async def run(self) -> None:
        """Exchange the chunks that follow the response."""

    @abstractmethod
    def on_message(self, message: ClientCall) -> None:
        """Handle the client's next ack or chunk."""

    def _send_advisory(self, event: str, **fields: object) -> None:
        kind = f"{self.kind}_{event}"
        fields = {"stream": self._stream, "client": {"acc": self._account}, **fields}
        self._api.send_advisory(
            self._account, f"STREAM.{kind.upper()}.{self._stream}", kind, fields
        )
