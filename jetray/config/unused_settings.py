"""Finds the settings of a valid configuration that have no effect, and words a line for each.

These are warnings only: nothing here refuses a configuration.
"""

from collections.abc import Collection, Iterator

from jetray.config.schema import Config
from jetray.gateway.auth.config import DEFAULT_ACCOUNT, RemoteServer, ResponsePermission, TlsConfig


def anywhere(config: Config) -> Iterator[str]:
    """Yield a line for each setting that another setting, or the lack of one, leaves unused."""
    if not config.tls.cert_file and config.tls != TlsConfig():
        yield _line("tls.timeout", "there is no tls.cert_file")
    for name, account in config.accounts.items():
        if not account.users and name != DEFAULT_ACCOUNT:
            yield _line(f"accounts.{name}", "it has no users")
        for user_name, user in account.users.items():
            responses = user.permissions.responses
            if not responses.max and responses != ResponsePermission():
                key = f"accounts.{name}.users.{user_name}.permissions.responses.expires"
                yield _line(key, "there is no responses.max")
        for remote_name, remote in account.remotes.items():
            yield from _of_remote(f"accounts.{name}.remotes.{remote_name}", remote)


def on_one_machine(config: Config, written: Collection[str], nodes: list[str]) -> Iterator[str]:
    """Yield a line for each setting that is unused under `jetray up`.

    `written` has the keys that the file gives, since some are unused even at their default values.
    """
    yield from anywhere(config)
    for key in written:
        if key.startswith("hosts."):
            yield _line(key, "it is for `ray up`, and `jetray up` has --listen and --port")
    yield from _of_nodes(config, nodes)
    default = config.accounts.get(DEFAULT_ACCOUNT)
    is_reachable = config.token or not config.auth.auth_required or (default and default.users)
    if config.mappings and not is_reachable:
        yield _line("mappings", f"no login is of the account {DEFAULT_ACCOUNT}")


def on_hosts(config: Config, addresses: list[str] | None) -> Iterator[str]:
    """Yield a line for each setting that is unused under `ray up`.

    `addresses` is None where a cloud chooses them.
    """
    yield from anywhere(config)
    if addresses is not None:
        yield from _of_nodes(config, addresses)


def _of_nodes(config: Config, nodes: list[str]) -> Iterator[str]:
    for key in config.nodes:
        if key not in nodes:
            yield _line(f"nodes.{key}", f"the nodes are {', '.join(nodes)}")


def _of_remote(key: str, remote: RemoteServer) -> Iterator[str]:
    if remote.credentials_file:  # a token or a password is sent beside it, and a user is not
        if remote.user:
            yield _line(f"{key}.user", "credentials_file is the login")
    elif remote.user and remote.password:
        if remote.token:
            yield _line(f"{key}.token", "user and password are the login")
    elif remote.user or remote.password:
        yield _line(f"{key}.{'user' if remote.user else 'password'}", "it takes user and password")


def _line(key: str, reason: str) -> str:
    return f"{key} has no effect: {reason}"
