"""One server of each kind for all the tests here, since they need only a new stream each."""

import pytest
import pytest_asyncio

from jetray.client import api
from loadtest.brokers import NatsServer
from tests.client.proxy import Proxy
from tests.client.rig import Rig
from tests.cluster import Cluster
from tests.support import tools

DENIED = "['s.secret.>', '$JS.API.CONSUMER.>']"
JETRAY_USERS = f"""
accounts:
  APP:
    users:
      all: {{password: all}}
      limited: {{password: limited, permissions: {{publish: {{deny: {DENIED}}}}}}}
"""
NATS_USERS = f"""
no_auth_user: all
authorization {{users = [
  {{user: all, password: all}}
  {{user: limited, password: limited, permissions: {{publish: {{deny: {DENIED}}}}}}}
]}}
"""


@pytest_asyncio.fixture(scope="package", loop_scope="package", params=["nats_server", "jetray"])
async def broker(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("broker")
    if request.param == "jetray":
        async with Cluster(directory, 1, JETRAY_USERS) as cluster:
            yield cluster
    else:
        tools.pinned("nats-server")
        with NatsServer(directory, config=NATS_USERS) as server:
            yield server


@pytest_asyncio.fixture(loop_scope="package")
async def rig(broker, monkeypatch):
    monkeypatch.setattr(api, "_DENIAL_POLL_S", 0.005)
    async with Proxy(broker.ports[0]) as proxy, Rig(broker, proxy) as rig:
        yield rig


@pytest.fixture
def impatient(monkeypatch):
    """Has the client wait only briefly for its first reply. Later waits still double."""
    monkeypatch.setattr(api, "FIRST_WAIT_S", 0.03)
