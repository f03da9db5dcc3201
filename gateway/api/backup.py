"""`STREAM.SNAPSHOT` and `STREAM.RESTORE`, and the exchanges of chunks that follow them.

A client's acks and chunks must come through the gateway that took its request.
"""

import secrets
from collections.abc import Awaitable, Coroutine

from msgspec import json

from jetray.backup.limits import CHUNKS_WAITING, TRANSFERS
from jetray.gateway.access import DEFAULT_ACCOUNT
from jetray.gateway.api.backup_restore import Restore
from jetray.gateway.api.backup_snapshot import Snapshot
from jetray.gateway.api.groups import Fields, Groups
from jetray.gateway.desk import Call, Query
from jetray.protocol import errors, headers
from jetray.protocol.backup_api import LIST_ACCOUNTS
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

    async def with_accounts(self, call: Call, names: Awaitable[Fields | bytes]) -> Fields | bytes:
        """The answer to `STREAM.NAMES`, with the accounts if the request has `LIST_ACCOUNTS`."""
        page, clients = await names, self._desk.clients
        if isinstance(page, bytes) or not headers.lookup(call.header, LIST_ACCOUNTS.encode()):
            return page
        page["jetray_account"] = call.account
        caller = clients.connections.get(call.client)
        if caller and caller.identity and clients.logins.may_operate(caller.identity):
            counts = (await self._groups.meta(Query("ACCOUNT.NAMES", "", [])))["accounts"]
            configured = [DEFAULT_ACCOUNT, *clients.logins.account_names]
            page["jetray_accounts"] = dict.fromkeys(configured, 0) | counts
        return page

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
