"""`STREAM.SNAPSHOT` and `STREAM.RESTORE`, and the exchanges of chunks that follow them.

A client's acks and chunks must come through the gateway that took its request.
"""

import secrets
from collections.abc import Awaitable, Coroutine

from msgspec import json

from jetray.backup.format.limits import CHUNKS_WAITING, MAX_TRANSFERS
from jetray.gateway.api.backup.restore import RestoreTransfer
from jetray.gateway.api.backup.snapshot import SnapshotTransfer
from jetray.gateway.api.context import ClientCall, Query
from jetray.gateway.api.leader_client import Fields, LeaderClient
from jetray.gateway.auth.config import DEFAULT_ACCOUNT
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.backup_api import LIST_ACCOUNTS
from jetray.protocol.api.errors import ApiError

_SNAPSHOT, _RESTORE = "$JS.API.STREAM.SNAPSHOT.", "$JS.API.STREAM.RESTORE."
PREFIXES = (_SNAPSHOT, _RESTORE, "$JS.SNAPSHOT.")


class BackupTransfers:
    def __init__(self, leaders: LeaderClient) -> None:
        self._leaders = leaders
        self._context = leaders.context
        self._transfers: dict[
            tuple[str, str], SnapshotTransfer | RestoreTransfer
        ] = {}  # by account and id

    def handle(self, call: ClientCall) -> Coroutine[object, object, None] | None:
        subject = call.subject.decode(errors="replace")
        tokens = subject.split(".")
        if subject.startswith((_SNAPSHOT, _RESTORE)) and len(tokens) == 5:
            return self._run(call, tokens[4], subject.startswith(_SNAPSHOT))
        transfer = self._transfers.get((call.account, tokens[4] if len(tokens) > 4 else ""))
        if isinstance(transfer, SnapshotTransfer):
            transfer.on_ack()
        elif transfer is not None and transfer.chunks.qsize() < CHUNKS_WAITING:
            transfer.chunks.put_nowait(call)
        elif transfer is not None:
            transfer.overrun = True
        else:
            self._context.send_no_responders(call)
        return None

    async def with_accounts(
        self, call: ClientCall, names: Awaitable[Fields | bytes]
    ) -> Fields | bytes:
        """The answer to `STREAM.NAMES`, with the accounts if the request has `LIST_ACCOUNTS`."""
        page = await names
        authenticator = self._context.auth.authenticator
        if isinstance(page, bytes) or not headers.lookup(call.header, LIST_ACCOUNTS.encode()):
            return page
        page["jetray_account"] = call.account
        caller = self._context.clients.session(call.client)
        if caller and authenticator.is_operator(caller.identity):
            counts = (await self._leaders.meta(Query("ACCOUNT.NAMES", "", [])))["accounts"]
            configured = [DEFAULT_ACCOUNT, *authenticator.account_names]
            page["jetray_accounts"] = dict.fromkeys(configured, 0) | counts
        return page

    async def _run(self, call: ClientCall, stream: str, snapshot: bool) -> None:
        key = call.account, secrets.token_hex(11)
        transfer = (SnapshotTransfer if snapshot else RestoreTransfer)(
            self._leaders, call, stream, key[1]
        )
        kind = f"io.nats.jetstream.api.v1.stream_{transfer.kind}_response"
        self._transfers[key] = transfer
        try:
            try:
                if len(self._transfers) > MAX_TRANSFERS:
                    raise errors.TOO_MANY_REQUESTS()
                fields = await transfer.begin()
            except ApiError as error:
                fields = {"error": error.body}
            self._context.publish(call.account, call.reply, json.encode({"type": kind, **fields}))
            if "error" not in fields:
                await transfer.run()
        finally:
            del self._transfers[key]
