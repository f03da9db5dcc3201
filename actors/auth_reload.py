"""Keeps every gateway on the latest auth config: token, accounts, mappings, domain and TLS.

Each version of it has a revision. Two actors that find their revisions to differ both end up with
the higher one, so a reload that reached one node reaches all that are or will be linked to it.
"""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct, field

from jetray.actors import control
from jetray.actors.control import AuthRevision, AuthUpdate, ReloadRequest, ReloadResult
from jetray.actors.data_dir import auth_record, identity
from jetray.actors.spec import NodeSpec
from jetray.config.schema import changed_keys
from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.auth.tls import server_context
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address

_log = logging.getLogger(__name__)


class _SavedAuth(Struct):
    format: int = field(name="format")
    auth: AuthConfig = field(name="admission")
    revision: int = field(name="revision", default=0)


def exchange_auth(
    transport: LinkTransport, own: AuthUpdate, theirs: AuthRevision, sender: Address
) -> None:
    """Send our auth config to an actor whose revision is lower, or ask for its higher one."""
    if theirs.revision < own.revision:
        control.send(transport, own, sender)
    elif theirs.revision > own.revision:
        control.send(transport, AuthRevision(own.revision), sender)


class AuthReloader:
    """Holds a node actor's auth config, and keeps it in step with other actors'.

    It saves each reload for the next node actor, which may start with no other node to ask.
    """

    def __init__(
        self, spec: NodeSpec, transport: LinkTransport, on_changed: Callable[[], None]
    ) -> None:
        self.current = AuthUpdate(spec.config.auth, spec.auth_revision)
        self._level_with: set[Address] = set()  # the actors known to have no later revision
        self._spec = spec
        self._transport = transport
        self._on_changed = on_changed
        self._file = Path(spec.run_dir, "reloaded.json")
        try:
            saved = identity.read_json(self._file, _SavedAuth)
        except identity.DataDirError as error:
            _log.error(
                "cannot read the last config reload, so another node must send it: %s", error
            )
        else:
            if saved is not None and saved.revision > self.current.revision:
                self.current = AuthUpdate(saved.auth, saved.revision)

    def announce(self, *actors: Address) -> None:
        """Send our revision to these actors, so that whichever side is behind catches up."""
        control.send(self._transport, AuthRevision(self.current.revision), *actors)

    def is_level_with(self, actors: Iterable[Address]) -> bool:
        """Whether each of these actors has shown that it has no later revision than ours."""
        return self._level_with.issuperset(actors)

    def on_link_down(self, actor: Address) -> None:
        self._level_with.discard(actor)

    def on_message(self, message: AuthRevision | AuthUpdate, sender: Address) -> None:
        if isinstance(message, AuthRevision):
            exchange_auth(self._transport, self.current, message, sender)
        elif message.revision > self.current.revision:
            self._apply(message)
        if message.revision <= self.current.revision:
            self._level_with.add(sender)

    def handle_reload(self, reload: ReloadRequest) -> ReloadResult:
        """Check an operator's reload, and apply it unless it is refused, old or a dry run."""
        auth = reload.config.auth
        refusal = self._refusal(auth)
        if not (refusal or reload.dry_run) and reload.revision > self.current.revision:
            self._apply(AuthUpdate(auth, reload.revision))
        running = self._spec.config.with_hashed_link_secret().with_auth(auth)
        unapplied = changed_keys(running, reload.config)
        return ReloadResult(refusal, self.current.revision, unapplied)

    def _refusal(self, auth: AuthConfig) -> str:
        """Return why an auth config cannot be applied, or "" if it can."""
        if self.current.auth.auth_required and not auth.auth_required:
            return (
                "the file has no token and no users, which would let anyone in. To allow that,"
                f" stop `jetray up`, delete {auth_record.FILE} from its data directory, and start"
                " it with no logins in its configuration"
            )
        try:
            server_context(auth.tls)
        except ValueError as error:
            return str(error)
        return ""

    def _apply(self, update: AuthUpdate) -> None:
        self.current = update
        _log.info("node %s has reloaded its users and certificates", self._spec.name)
        try:
            saved = _SavedAuth(identity.FORMAT, update.auth, update.revision)
            identity.write_json(self._file, saved)
        except OSError as error:  # a full disk must not keep a revoked user in
            _log.error("cannot save the config reload for this node's next start: %s", error)
        self._on_changed()
