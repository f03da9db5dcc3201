"""These tests share one broker of each kind, and each test starts without streams."""

from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from jetray.testing import Broker
from loadtest.brokers import NatsServer
from tests.data.files.launcher import Launcher
from tests.support import schemas, tools
from tests.support.servers import Server


@pytest.fixture(autouse=True)
def _own_home_and_directory(tmp_path, monkeypatch):
    """Imports keep their records under the home directory."""
    schemas.module()  # or Go would download it again, into the new home
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def launcher():
    with Launcher.open() as launcher:
        yield launcher


@pytest.fixture(scope="package")
def _shared_jetray():
    with Broker(nodes=1) as broker:
        yield SimpleNamespace(ports=[urlsplit(broker.url).port])


@pytest.fixture(scope="package")
def _shared_nats(tmp_path_factory):
    tools.pinned("nats-server")
    with NatsServer(tmp_path_factory.mktemp("nats")) as broker:
        yield broker


@pytest.fixture
async def jetray_server(_shared_jetray):
    async with Server(_shared_jetray, is_jetray=True) as server:
        yield server
        await server.delete_streams()


@pytest.fixture
async def nats_server(_shared_nats):
    async with Server(_shared_nats, is_jetray=False) as server:
        yield server
        await server.delete_streams()
