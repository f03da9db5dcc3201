"""A node's side of `jetray config reload`: who its gateways admit, which may change as it runs."""

from hashlib import sha256
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import replace

from jetray.actors import identity
from jetray.actors.spec import NodeSpec
from jetray.gateway.access import Admission, is_loopback
from jetray.gateway.tls import server_context


class _Reloaded(Struct):
    format: int
    replaces: str  # a digest of what the node was started with
    admission: Admission


class Reloading:
    """A reload outlives the node actor, but not a start with another configuration."""

    def __init__(self, spec: NodeSpec) -> None:
        self.admission = spec.config.admission
        self._spec = spec
        self._file = Path(spec.run, "reloaded.json")
        self._started_with = sha256(json.encode(self.admission)).hexdigest()
        saved = identity.read_file(self._file, _Reloaded)
        if saved is not None and saved.replaces == self._started_with:
            self.admission = saved.admission

    def take(self, admission: Admission, trial: bool) -> str:
        """Returns why it is refused, or nothing. A trial changes nothing either way."""
        if not is_loopback(self._spec.client_host):
            # Such a node is never without a token, and the head logs in with it.
            if admission.token not in ("", self.admission.token):
                return "token: on hosts, it is changed by `ray up`"
            admission = replace(admission, token=self.admission.token)
        if self.admission.needs_login and not admission.needs_login:
            return "it has no token and no users, which would let anyone in; that takes a restart"
        try:
            server_context(admission.tls)
            if not trial:
                saved = _Reloaded(identity.FORMAT, self._started_with, admission)
                identity.write_file(self._file, saved)
                self.admission = admission
        except (ValueError, OSError) as error:
            return str(error)
        return ""
