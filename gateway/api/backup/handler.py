"""`STREAM.SNAPSHOT` and `STREAM.RESTORE`, and the exchanges of chunks that follow them.

A client's acks and chunks must come through the gateway that took its request.
"""

import secrets

from jetray.backup.format.limits import MAX_TRANSFERS
from jetray.gateway.api.backup.restore import RestoreTransfer
from jetray.gateway.api.backup.snapshot import SnapshotTransfer
from jetray.gateway.api.backup.transfer import BackupTransfer
from jetray.gateway.api.context import ApiContext, ClientCall, RemainingWork
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import decode_valid_fields, valid_part
from jetray.protocol.api.backup_api import RestoreRequest, SnapshotRequest
from jetray.protocol.api.stream_api import StreamConfig
from jetray.wire.api_call import ApiCall, Permission, Retry
from jetray.wire.api_effects import Effects, stream_config_effects


def _snapshot_effects(names: list[str], body: bytes) -> Effects:
    to = decode_valid_fields(body, SnapshotRequest).deliver_subject
    return Effects(delivers_to=to.encode(), reads=names[:1])


def _restore_effects(names: list[str], body: bytes) -> Effects:
    """The consumers come later, in the chunks. `RestoreTransfer` checks them there."""
    config = decode_valid_fields(body, RestoreRequest).config
    return stream_config_effects(names[0], valid_part(config, StreamConfig))


class BackupTransfers:
    """Starts transfers, and routes each client's acks and chunks to its transfer."""

    def __init__(self, api: ApiContext) -> None:
        self._api = api
        self._transfers: dict[tuple[str, str], BackupTransfer] = {}  # by account and id

    @ApiCall("$JS.API.STREAM.SNAPSHOT.<stream>", _snapshot_effects, Retry.NEVER)
    def snapshot(self, call: ClientCall) -> RemainingWork:
        return self._run(call, SnapshotTransfer)

    @ApiCall("$JS.API.STREAM.RESTORE.<stream>", _restore_effects, Retry.NEVER)
    def restore(self, call: ClientCall) -> RemainingWork:
        return self._run(call, RestoreTransfer)

    @ApiCall("$JS.SNAPSHOT.>", Permission.USER, Retry.NEVER, rate_limited=False)
    def ack_or_chunk(self, call: ClientCall) -> None:
        """The subject goes on with `ACK` or `RESTORE`, the stream, and the transfer's secret id."""
        id_ = call.names[2].partition(".")[0] if len(call.names) > 2 else ""
        if transfer := self._transfers.get((call.account, id_)):
            transfer.on_message(call)
        else:
            self._api.send_no_responders(call)

    async def _run(self, call: ClientCall, kind: type[BackupTransfer]) -> None:
        id_ = secrets.token_hex(11)
        transfer = self._transfers[call.account, id_] = kind(self._api, call, id_)
        try:
            if len(self._transfers) > MAX_TRANSFERS:
                raise errors.TOO_MANY_REQUESTS()
            fields = await transfer.begin()
        except errors.ApiError as error:
            self._api.respond(call, call.api_call.encode(error))
        else:
            self._api.respond(call, call.api_call.encode(fields))
            await transfer.run()
        finally:
            del self._transfers[call.account, id_]
