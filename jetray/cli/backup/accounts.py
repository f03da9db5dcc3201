"""Which accounts a backup command can reach, and a connection to each.

An account other than the login's own is reached only with a token signed with the cluster's secret,
which is in the cluster's directory.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec import Struct

from jetray.backup.client.client import BackupClient
from jetray.cli.backup.output import failure
from jetray.cli.target import RequestFailed, Target
from jetray.gateway.auth.config import DEFAULT_ACCOUNT

HOW_TO_REACH = (
    "Run this where the cluster was started, without --server and with --data if need be, or log"
    " in as a user of each account"
)


class ReachableAccounts(Struct, frozen=True):
    """The accounts that a command's login, or the cluster's directory, lets it reach."""

    target: Target
    own: str = ""  # the login's; empty if it was not asked for, or the server is not jetray
    stream_counts: dict[str, int] = {}  # of every account; empty for a user of just one
    has_login: bool = True  # or the cluster's directory is the only way in

    @classmethod
    async def find(cls, target: Target) -> "ReachableAccounts":
        try:
            own, counts = await _list_accounts(target)
        except RequestFailed:
            if not is_owner(target):
                raise
            own, counts = await _list_accounts(target.logged_in_to(DEFAULT_ACCOUNT))
            return cls(target, own, counts or {}, has_login=False)
        if counts is None and is_owner(target):  # it was let in as the anonymous user
            _, counts = await _list_accounts(target.logged_in_to(DEFAULT_ACCOUNT))
        return cls(target, own, counts or {})

    def check(self, accounts: list[str]) -> None:
        """Raise an error that names the accounts that cannot be reached, or do not exist."""
        others = [name for name in accounts if name != self.own]
        if others and not (self.target.access and self.stream_counts):
            raise failure(f"this login cannot reach {_listed(others)}. {HOW_TO_REACH}")
        if unknown := [name for name in others if name not in self.stream_counts]:
            raise failure(f"the cluster's configuration lacks {_listed(unknown)}")

    @asynccontextmanager
    async def connect(self, account: str) -> AsyncIterator[BackupClient]:
        by_login = account == self.own and self.has_login
        target = self.target if by_login else self.target.logged_in_to(account)
        async with AsyncExitStack() as stack:
            try:
                session = await stack.enter_async_context(target.connect())
            except RequestFailed as error:
                raise error if by_login else failure(f"account {account}: {error}") from None
            yield BackupClient(session.client, target.timeout_s, account)

    def title(self, account: str, stream: str) -> str:
        return stream if account == self.own else f"{stream} in account {account}"


def is_owner(target: Target) -> bool:
    """Whether the cluster was found through its directory, and no particular user was named."""
    login = target.login
    if target.access is None or login.user or login.nkey:
        return False
    return target.token == target.access.token if target.token else not login.tlscert


async def _list_accounts(target: Target) -> tuple[str, dict[str, int] | None]:
    async with target.connect() as session:
        return await BackupClient(session.client, target.timeout_s).accounts()


def _listed(accounts: list[str]) -> str:
    return f"account{'s' * (len(accounts) > 1)} {', '.join(accounts)}"
