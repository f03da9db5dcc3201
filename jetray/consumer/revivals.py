"""Publishes dead letters back to the stream for a gateway's API, which cannot be replied to."""

from msgspec import msgpack

from jetray.consumer.limits import DEAD_LETTERS_IN_FLIGHT
from jetray.consumer.tenure import Tenure
from jetray.protocol.dead_letters import Revival
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Replies, Request, Response


class Revivals:
    def __init__(self, tenure: Tenure) -> None:
        self._port = tenure.port
        self._spec = tenure.spec
        self._open: dict[bytes, tuple[Address, int]] = {}  # by reply subject, oldest first

    def take(self, gateway: Address, request: Request) -> None:
        """The answer is the stream's own. If none comes, the gateway's time runs out."""
        spec, token = self._spec, self._port.random.getrandbits(64)
        message = msgpack.decode(request.body, type=Revival)
        reply = f"$JS.ACK.{spec.stream}.{spec.name}.back.{token:x}".encode()
        if len(self._open) >= DEAD_LETTERS_IN_FLIGHT:
            del self._open[next(iter(self._open))]
        self._open[reply] = gateway, request.id
        columns = [message.subject], [message.payload], [message.headers], [reply]
        self._port.answer(gateway, Replies(spec.account, *columns))

    def answered(self, subject: bytes, payload: bytes) -> None:
        if subject in self._open:
            gateway, number = self._open.pop(subject)
            self._port.answer(gateway, Response(number, payload))
