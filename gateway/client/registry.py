"""All of a gateway's connections, and the limits that apply to them together.

Work on every connection is spread over loop turns, so that no turn grows with their number.
"""

from collections import Counter
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from typing import Protocol

from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.client.context import ClientContext
from jetray.gateway.client.session import Session
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.limits import TURN_CONNECTIONS


class RegisteredConnection(Protocol):
    """What the registry needs of a `Connection`."""

    id: int
    writer: ClientWriter
    session: Session | None
    wants_info: bool

    def send_info(self) -> None: ...
    def on_auth_changed(self) -> None: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...


class ClientRegistry:
    """Admits connections, finds them by id, and acts on all of them."""

    def __init__(self, context: ClientContext) -> None:
        self.limits = context.limits
        self.ids = count(1)
        self.connections: dict[int, RegisteredConnection] = {}
        self.account_connections: Counter[str] = Counter()
        self.totals = context.totals
        self._resolver = context.resolver
        self._scheduler = context.runtime.scheduler
        self._backlogged: dict[ClientWriter, None] = {}  # those over their stream's high-water mark
        self._awaiting_info: list[RegisteredConnection] = []
        context.authenticator.listeners.append(self._on_auth_changed)
        if context.resolver.listeners is not context.authenticator.listeners:
            context.resolver.listeners.append(self._on_auth_changed)

    def session(self, client_id: int) -> Session | None:
        connection = self.connections.get(client_id)
        return connection.session if connection else None

    def sessions(self) -> list[Session]:
        return [each.session for each in self.connections.values() if each.session]

    def add(self, connection: RegisteredConnection) -> bool:
        """Register a new connection. Returns False if the gateway has too many."""
        if len(self.connections) >= self.limits.max_connections:
            return False
        self.connections[connection.id] = connection
        self.totals.total_connections += 1
        return True

    def remove(self, connection: RegisteredConnection) -> None:
        self.connections.pop(connection.id, None)
        self._backlogged.pop(connection.writer, None)

    def join_account(self, identity: Identity) -> bool:
        """Count a login. Returns False if the account has too many connections.

        An account token is always let in, so that a full account can still be backed up.
        """
        account = self._resolver.find(identity.account)
        most = 0 if account is None else account.max_connections
        if (
            0 <= most <= self.account_connections[identity.account]
            and not identity.by_account_token
        ):
            return False
        self.account_connections[identity.account] += 1
        return True

    def leave_account(self, identity: Identity) -> None:
        self.account_connections[identity.account] -= 1

    def on_backlog(self, writer: ClientWriter) -> None:
        writer.start_deadline()
        self._backlogged[writer] = None

    def on_caught_up(self, writer: ClientWriter) -> None:
        self._backlogged.pop(writer, None)
        writer.stall_bytes = self.limits.max_pending // 2

    def broadcast_info(self) -> None:
        """Send a new `INFO` to every client that takes one. This replaces an unfinished round."""
        self._awaiting_info.clear()
        self._awaiting_info = [each for each in self.connections.values() if each.wants_info]
        self._in_slices(self._awaiting_info, lambda each: each.send_info())

    def tick(self) -> None:
        """Cut off clients past their write deadline, and the furthest behind if memory is short."""
        total_bytes, most = 0, self.limits.max_total_pending
        share_bytes = min(self.limits.max_pending, most // max(len(self._backlogged), 1))
        for writer in sorted(self._backlogged, key=attrgetter("pending_bytes")):
            writer.stall_bytes = share_bytes // 2
            total_bytes += writer.pending_bytes
            if total_bytes > most:
                writer.on_slow_consumer(
                    f"over {most:,} bytes were waiting for all clients together"
                )
            else:
                writer.check_deadline()

    def _on_auth_changed(self) -> None:
        self._in_slices(list(self.connections.values()), lambda each: each.on_auth_changed())

    def _in_slices(
        self,
        connections: list[RegisteredConnection],
        action: Callable[[RegisteredConnection], None],
    ) -> None:
        """Pop each connection and act on it, `TURN_CONNECTIONS` in each loop turn."""
        for _ in range(min(len(connections), TURN_CONNECTIONS)):
            action(connections.pop())
        if connections:
            self._scheduler.call_soon(self._in_slices, connections, action)
