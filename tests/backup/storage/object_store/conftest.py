"""Gives each test a prefix of its own in a real bucket, and no way to any other host."""

import os
import secrets

import pytest

from jetray.backup.storage.object_store import limits
from tests.backup.storage.object_store.servers import BUCKET, environment, proxy_to
from tests.support import tools


class Prefix:
    """The objects below one prefix. `prefix / name` is a URL."""

    def __init__(self, server):
        self.server, self.key = server, secrets.token_hex(4)
        self.store = server.store(self.key)

    def __truediv__(self, name):
        return f"s3://{BUCKET}/{self.key}/{name}"

    def names(self):
        return sorted(each["path"] for each in self.store.list().collect())

    def read(self, name):
        return bytes(self.store.get(name).bytes())

    def download(self, name, directory):
        """Copy each object below `name` to the file of the same name, as `aws s3 sync` does."""
        for each in self.store.list(name).collect():
            file = directory / each["path"].removeprefix(f"{name}/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.read(each["path"]))
        return directory

    def upload(self, directory, name):
        for file in filter(os.path.isfile, directory.rglob("*")):
            self.store.put(f"{name}/{file.relative_to(directory)}", file)
        return self / name

    def has_unfinished_upload(self):
        return self.key in self.server.unfinished_uploads()


@pytest.fixture(scope="package")
def s3_server(started_s3_server):
    tools.seaweedfs()
    started_s3_server.wait()
    return started_s3_server


@pytest.fixture(autouse=True)
def _only_loopback(s3_server, monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name, value in environment(s3_server.port).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3(s3_server):
    prefix = Prefix(s3_server)
    yield prefix
    prefix.store.delete(prefix.names())


@pytest.fixture
def proxy(s3_server, monkeypatch, _only_loopback):
    """Leads jetray's requests through a proxy."""
    with proxy_to(s3_server.port) as proxy:
        for name, value in environment(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    """No request is tried again, and a lock expires at once."""
    for name in ("RETRY_S", "FIRST_RETRIES", "LOCK_EXPIRY_S"):
        monkeypatch.setattr(limits, name, 0)
    monkeypatch.setattr(limits, "LOCK_RENEW_S", 0.1)
