"""A leader's answers to API requests. Each sees every write that came before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct, msgpack
from pyroaring import BitMap64

from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_request, encode_response, is_empty_request
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import LARGEST_FIRST_SEQ, DeleteMessageRequest, PurgeRequest
from jetray.protocol.headers import status
from jetray.replica.machine import ReplicaContext
from jetray.replica.step_down import step_down
from jetray.stream.api import gets
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.info import stream_info
from jetray.stream.consumers.stream_consumers import StreamConsumers
from jetray.stream.jobs import BackgroundReads, ClientTraffic, Job, Sliced, Wait
from jetray.stream.limits import Limits
from jetray.stream.sources.fetcher import SourceFetcher
from jetray.stream.state import search
from jetray.stream.state.entries import EraseMessage, SkipSequences, removal
from jetray.stream.state.state import StreamState
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.writer import StreamWriter
from jetray.wire.api_bodies import LastGets
from jetray.wire.bitmaps import below, oldest
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Replies

Fields = dict[str, Any]

_decode_last_gets: Callable[[bytes], LastGets] = msgpack.Decoder(LastGets).decode


def no_responders(subject: bytes) -> bytes:
    return status(503, fields=[(b"Nats-Subject", subject)])


class _Action(Struct, frozen=True):
    handler: Callable[["StreamRequests", bytes], Sliced[Fields | EraseMessage]]
    response: str
    reads: bool = False  # runs beside later traffic, instead of holding it up


class StreamRequests:
    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        consumers: StreamConsumers,
        fetcher: SourceFetcher,
        pending: PendingWrites,
        writer: StreamWriter,
        limits: Limits,
    ) -> None:
        self._replica = replica
        self._contents = state.contents
        self._consumers = consumers
        self._fetcher = fetcher
        self._pending = pending
        self._writer = writer
        self.backups = BackupHandler(replica, state, consumers, pending, writer, limits)
        self.background = BackgroundReads(replica, limits)
        self._begun: set[tuple[Address, int]] = set()  # direct gets that have sent a part

    def handle(self, gateway: Address, request: ApiRequest) -> Job:
        action = _ACTIONS.get(request.action)
        if request.action == "DIRECT.LAST":
            self._read(self._last_gets(gateway, request), gateway, request)
        elif request.action.startswith("CONSUMER."):
            self._consumers.request(gateway, request)
        elif request.action.startswith("BACKUP."):
            yield from self.backups.take(gateway, request)
        elif request.action == "DIRECT.GET":
            self._read(self._direct_get(gateway, request), gateway, request)
        elif action is None:
            self.refuse(gateway, request, errors.BAD_REQUEST())
        elif action.reads:
            self._read(self._answer(gateway, request, action), gateway, request)
        else:
            yield from self._answer(gateway, request, action)

    def refuse(self, gateway: Address, request: ApiRequest, error: ApiError) -> None:
        action = _ACTIONS.get(request.action)
        if request.action == "DIRECT.GET":
            header = status(error.body.code, error.body.description.title().encode())
            self._send_direct(gateway, request, [header], [b""])
            body = b""
        else:
            body = error.response(action.response if action else "system_response")
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))

    def resign(self) -> list[ClientTraffic]:
        """Returns the long reads that may start over. For the others, that would repeat a part."""
        begun, again = self._begun.copy(), list[ClientTraffic]()
        for gateway, request in self.background.cancel_all():
            assert isinstance(request, ApiRequest)
            if (gateway, request.id) in begun:
                self._send_direct(gateway, request, [status(503)], [b""])
                self._replica.send_to_gateway(gateway, ApiResponse(request.id, b""))
            else:
                again.append((gateway, request))
        return again

    def _read(self, job: Job, gateway: Address, request: ApiRequest) -> None:
        def begin() -> None:
            if not self.background.submit(job, (gateway, request)):
                self.refuse(gateway, request, errors.TOO_MANY_REQUESTS())

        self._replica.read_index(
            begin, partial(self._replica.send_to_gateway, gateway, ApiResponse(request.id, None))
        )

    def _answer(self, gateway: Address, request: ApiRequest, action: _Action) -> Job:
        try:
            fields = yield from action.handler(self, request.body)
        except ApiError as error:
            self.refuse(gateway, request, error)
            return
        if isinstance(fields, EraseMessage):  # later traffic does not wait for the disks
            erased = partial(self._answer_erased, gateway, request, fields.seq)
            self._replica.after_erasure(fields.seq, erased)
        else:
            body = encode_response(action.response, fields)
            self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))

    def _answer_erased(
        self, gateway: Address, request: ApiRequest, seq: int, late: list[str]
    ) -> None:
        if late:
            why = f"message {seq} is deleted, and is still being erased on {', '.join(late)}"
            self.refuse(gateway, request, errors.MESSAGE_DELETE_FAILED(why))
        else:
            body = encode_response(_ACTIONS[request.action].response, {"success": True})
            self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))

    def _direct_get(self, gateway: Address, request: ApiRequest) -> Job:
        def send(headers: list[bytes], payloads: list[bytes]) -> None:
            self._begun.add((gateway, request.id))
            self._send_direct(gateway, request, headers, payloads)

        try:
            if self._contents.config.allow_direct:
                subject = ".".join(request.names[2:])
                yield from gets.direct_get(self._contents, subject, request.body, send)
            else:
                subject = ".".join(["$JS.API.DIRECT.GET", request.names[0], *request.names[2:]])
                send([no_responders(subject.encode())], [b""])
        finally:
            self._begun.discard((gateway, request.id))
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, b""))

    def _last_gets(self, gateway: Address, request: ApiRequest) -> Job:
        asked, send = (
            _decode_last_gets(request.body),
            partial(self._replica.send_to_gateway, gateway),
        )
        if self._contents.config.allow_direct:
            yield from gets.last_gets(self._contents, asked, send)
        else:
            prefix = f"$JS.API.DIRECT.GET.{request.names[0]}.".encode()
            headers = [no_responders(prefix + subject) for subject in asked.subjects]
            send(Replies(request.account, asked.replies, [b""] * len(headers), headers))
        send(ApiResponse(request.id, b""))

    def _send_direct(
        self, gateway: Address, request: ApiRequest, headers: list[bytes], payloads: list[bytes]
    ) -> None:
        to = [request.names[1].encode()] * len(headers)
        self._replica.send_to_gateway(gateway, Replies(request.account, to, payloads, headers))

    def _info(self, body: bytes) -> Sliced[Fields]:
        fields = yield from stream_info(
            self._replica, self._contents, self._consumers.consumer_count, body
        )
        return fields | self._fetcher.info()

    def _get(self, body: bytes) -> Sliced[Fields]:
        return gets.get_message(self._contents, body)

    def _purge(self, body: bytes) -> Sliced[Fields]:
        request, contents = decode_request(body, PurgeRequest), self._contents
        if (request.seq and request.keep) or request.seq > LARGEST_FIRST_SEQ:
            raise errors.BAD_REQUEST()
        yield Wait.APPLIED
        if contents.config.sealed:
            raise errors.STREAM_SEALED()
        if contents.config.deny_purge:
            raise errors.PURGE_FAILED("stream purge not permitted")
        seqs = yield from search.all_matches(contents, request.filter.encode())
        if request.seq:
            seqs = below(seqs, request.seq)
        elif request.keep:
            seqs = oldest(seqs, len(seqs) - request.keep)
        yield from self._writer.propose_removal(seqs)
        whole = request.filter in ("", ">") and not request.keep and request.seq != 1
        skips = request.seq - 1 > contents.last_seq or not contents.last_seq
        if whole and skips and not contents.config.mirror:  # its origin numbers its messages
            self._writer.propose_command(SkipSequences(max(request.seq - 1, 0)))
            yield Wait.APPLIED
            self._pending.last_seq = contents.last_seq
        return {"success": True, "purged": len(seqs)}

    def _delete(self, body: bytes) -> Sliced[Fields | EraseMessage]:
        """Returns the erasure, if the answer must wait for the message to leave the files."""
        request, contents = decode_request(body, DeleteMessageRequest), self._contents
        if is_empty_request(body):
            raise errors.BAD_REQUEST()
        yield Wait.APPLIED
        if contents.config.sealed:
            raise errors.STREAM_SEALED()
        if contents.config.deny_delete:
            raise errors.MESSAGE_DELETE_FAILED("message delete not permitted")
        within = contents.first_seq <= request.seq <= contents.last_seq
        if not within and contents.config.storage == "file":
            late = request.seq > contents.last_seq
            raise errors.MESSAGE_DELETE_FAILED("stream store EOF" if late else "no message found")
        if not within or request.seq not in contents.live:
            raise errors.SEQUENCE_NOT_FOUND(request.seq)
        erase = None if request.no_erase else EraseMessage(request.seq)
        self._writer.propose_command(erase or removal(BitMap64([request.seq])))
        yield Wait.APPLIED
        return erase if erase and contents.config.storage == "file" else {"success": True}

    def _step_down(self, body: bytes) -> Sliced[Fields]:
        yield Wait.APPLIED
        step_down(self._replica, body)
        return {"success": True}


_ACTIONS = {
    "STREAM.INFO": _Action(StreamRequests._info, "stream_info_response", reads=True),
    "STREAM.MSG.GET": _Action(StreamRequests._get, "stream_msg_get_response", reads=True),
    "STREAM.PURGE": _Action(StreamRequests._purge, "stream_purge_response"),
    "STREAM.MSG.DELETE": _Action(StreamRequests._delete, "stream_msg_delete_response"),
    "STREAM.LEADER.STEPDOWN": _Action(StreamRequests._step_down, "stream_leader_stepdown_response"),
}
