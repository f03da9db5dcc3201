"""`STREAM.SNAPSHOT` and `STREAM.RESTORE`, and the exchanges of chunks that follow them.

A client's acks and chunks must come through the gateway that took its request.
"""

import secrets
from collections.abc import Coroutine

from msgspec import json

from jetray.backup.limits import CHUNKS_WAITING, TRANSFERS
from jetray.gateway.api.backup_restore import Restore
from jetray.gateway.api.backup_snapshot import Snapshot
from jetray.gateway.api.groups import Groups
from jetray.gateway.desk import Call
from jetray.protocol import errors
from jetray.protocol.errors import ApiError

_SNAPSHOT, _RESTORE = "$JS.API.STREAM.SNAPSHOT.", "$JS.API.STREAM.RESTORE."
PREFIXES = (_SNAPSHOT, _RESTORE, "$JS.SNAPSHOT.")


class Backups:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._desk = groups.desk
        self._transfers: dict[tuple[str, str], Snapshot | Restore] = {}  # by account and id

    def handle(self, call: Call) -> Coroutine[object, object, None] | None:
        subject = call.subject.decode(errors="replace")
        tokens = subject.split(".")
        if subject.startswith((_SNAPSHOT, _RESTORE)) and len(tokens) == 5:
            return self._run(call, tokens[4], subject.startswith(_SNAPSHOT))
        transfer = self._transfers.get((call.account, tokens[4] if len(tokens) > 4 else ""))
        if isinstance(transfer, Snapshot):
            transfer.acked()
        elif transfer is not None and transfer.chunks.qsize() < CHUNKS_WAITING:
            transfer.chunks.put_nowait(call)
        elif transfer is not None:
            transfer.overrun = True
        else:
            self._desk.no_responders(call)
        return None

    async def _run(self, call: Call, stream: str, snapshot: bool) -> None:
        key = call.account, secrets.token_hex(11)
        transfer = (Snapshot if snapshot else Restore)(self._groups, call, stream, key[1])
        kind = f"io.nats.jetstream.api.v1.stream_{transfer.kind}_response"
        self._transfers[key] = transfer
        try:
            try:
                if len(self._transfers) > TRANSFERS:
                    raise errors.TOO_MANY_REQUESTS()
                fields = await transfer.begin()
            except ApiError as error:
                fields = {"error": error.body}
            self._desk.publish(call.account, call.reply, json.encode({"type": kind, **fields}))
            if "error" not in fields:
                await transfer.run()
        finally:
            del self._transfers[key]
