"""Records which auth config a cluster starts with: its file's, or that of a later reload.

`jetray up` and the head keep this record in their data directory. A reload stays in force until the
auth settings in the configuration file change, so a restart never brings a revoked user back.
"""

import time
from hashlib import sha256
from pathlib import Path

from msgspec import Struct, field, json
from msgspec.structs import replace

from jetray.actors.data_dir import identity
from jetray.config.schema import Config, non_defaults
from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.auth.tls import server_context

FILE = "logins.json"


class AuthRecord(Struct, frozen=True):
    """The revision of a cluster's auth config, and any reload that overrides the file's."""

    format: int = field(name="format", default=identity.FORMAT)
    revision: int = field(name="revision", default=0)
    # The configuration file of `jetray up`. A head has none, since `ray up` overwrites its copy.
    file: str = field(name="file", default="")
    digest: str = field(name="digest", default="")  # of the file's last auth settings
    reloaded: AuthConfig | None = field(name="reloaded", default=None)  # overrides the file's
    reloaded_from: str = field(name="reloaded_from", default="")

    def applied_to(self, config: Config) -> Config:
        """Return `config` with any reloaded auth settings in place of its own."""
        return config.with_auth(self.reloaded) if self.reloaded else config


def read(data: Path) -> AuthRecord:
    return identity.read_json(data / FILE, AuthRecord) or AuthRecord()


def next_revision(*known: int) -> int:
    """Return a revision above all the known ones.

    Revisions follow the clock, so that a head that has lost its record still overtakes the nodes.
    """
    return max(time.time_ns() // 10**6, max(known) + 1)


def for_start(data: Path, config: Config) -> AuthRecord:
    """Return the record for a cluster that starts with `config`, without saving it."""
    old, digest = read(data), _digest(config.auth)
    if digest == old.digest:
        return old
    return AuthRecord(revision=next_revision(old.revision), digest=digest)


def record_start(data: Path, config: Config, file: Path | None) -> AuthRecord:
    """Save and return the record for a cluster that starts with `config`."""
    record = replace(for_start(data, config), file=str(file.resolve()) if file else "")
    if record != read(data):
        identity.write_json(data / FILE, record)
    return record


def record_reload(data: Path, auth: AuthConfig, revision: int, file: Path) -> None:
    """Save a reload from `file`, unless a later one is saved already."""
    record, path = read(data), str(file.resolve())
    if revision <= record.revision:
        return
    if path == record.file:
        record = AuthRecord(revision=revision, file=path, digest=_digest(auth))
    else:
        record = replace(record, revision=revision, reloaded=auth, reloaded_from=path)
    identity.write_json(data / FILE, record)


def explain(data: Path, record: AuthRecord) -> list[str]:
    """Return the lines that tell an operator that a reload overrides the configuration file."""
    if record.reloaded is None:
        return []
    return [
        f"The logins and certificates are still those reloaded from {record.reloaded_from}."
        f" To drop them, reload another file, or delete {data / FILE} and start again."
    ]


def check_certificates(data: Path, record: AuthRecord) -> None:
    """Raise `DataDirError` if the certificates of the reload that is in force have gone."""
    try:
        if record.reloaded is not None:
            server_context(record.reloaded.tls)
    except ValueError as error:
        raise identity.DataDirError(" ".join([f"{error}.", *explain(data, record)])) from None


def _digest(auth: AuthConfig) -> str:
    """Hash an auth config without its defaults, so that a release may add a key."""
    return sha256(json.encode(non_defaults(auth), order="sorted")).hexdigest()
