"""Keeps every gateway on the latest logins: the token, accounts, mappings, domain and certificates.

Each version of them has a revision. Two actors that find their revisions to differ both end up
with the higher one, so a reload that reached one node reaches all that are or will be linked to it.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, field

from jetray.actors import control, identity
from jetray.actors.control import Admit, HasLogins, Reload, ReloadAnswer
from jetray.actors.spec import NodeSpec
from jetray.config import changed_keys
from jetray.gateway.access import Admission
from jetray.gateway.tls import server_context
from jetray.link.post import LinkPost
from jetray.protocol.letters import Address

_log = logging.getLogger(__name__)


class _Reloaded(Struct):
    format: int = field(name="format")
    admission: Admission = field(name="admission")
    revision: int = field(name="revision", default=0)


def reconcile(post: LinkPost, own: Admit, theirs: HasLogins, sender: Address) -> None:
    """Send later logins to an actor that lacks them, or ask for them from one that has them."""
    if theirs.revision < own.revision:
        control.tell(post, own, sender)
    elif theirs.revision > own.revision:
        control.tell(post, HasLogins(own.revision), sender)


class Reloading:
    """A node actor's part. It saves the logins for the next node actor, which may be alone."""

    def __init__(self, spec: NodeSpec, post: LinkPost, adopted: Callable[[], None]) -> None:
        self.logins = Admit(spec.config.admission, spec.logins_revision)
        self.compared: set[Address] = set()  # actors that had no later logins than these
        self._spec = spec
        self._post = post
        self._adopted = adopted
        self._file = Path(spec.run, "reloaded.json")
        try:
            saved = identity.read_file(self._file, _Reloaded)
        except identity.DataError as error:
            _log.error("the logins of the last reload must come from another node: %s", error)
        else:
            if saved is not None and saved.revision > self.logins.revision:
                self.logins = Admit(saved.admission, saved.revision)

    def announce(self, *actors: Address) -> None:
        control.tell(self._post, HasLogins(self.logins.revision), *actors)

    def hear(self, message: HasLogins | Admit, sender: Address) -> None:
        if isinstance(message, HasLogins):
            reconcile(self._post, self.logins, message, sender)
        elif message.revision > self.logins.revision:
            self._adopt(message)
        if message.revision <= self.logins.revision:
            self.compared.add(sender)

    def take(self, reload: Reload) -> ReloadAnswer:
        admission = reload.config.admission
        refusal = self._refusal(admission)
        if not (refusal or reload.trial) and reload.revision > self.logins.revision:
            self._adopt(Admit(admission, reload.revision))
        running = self._spec.config.with_hashed_link_secret().with_admission(admission)
        unapplied = changed_keys(running, reload.config)
        return ReloadAnswer(refusal, self.logins.revision, unapplied)

    def _refusal(self, admission: Admission) -> str:
        if self.logins.admission.needs_login and not admission.needs_login:
            return "it has no token and no users, which would let anyone in; that takes a restart"
        try:
            server_context(admission.tls)
        except ValueError as error:
            return str(error)
        return ""

    def _adopt(self, logins: Admit) -> None:
        self.logins = logins
        _log.info("node %s has reloaded its users and certificates", self._spec.name)
        try:
            saved = _Reloaded(identity.FORMAT, logins.admission, logins.revision)
            identity.write_file(self._file, saved)
        except OSError as error:  # a full disk must not keep a revoked user in
            _log.error("cannot save the logins for this node's next start: %s", error)
        self._adopted()
