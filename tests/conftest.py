"""Fixtures for every test: both brokers, the `nats` CLI and the Go clients."""

import asyncio
import inspect
import os

import hypothesis
import pytest
from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.js import JetStreamContext

from jetray import compiled
from jetray.gateway import gateway
from jetray.gateway.api.context import ApiContext
from jetray.wire.gateway import Replies
from loadtest.brokers import NatsServer
from tests.support import interpreted, raw, schemas, tools
from tests.support.clouds import _no_cloud  # noqa: F401
from tests.support.servers import Server

# Every run tries the same examples. `--hypothesis-profile wide` tries many new ones.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    print_blob=True,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "wide", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
hypothesis.settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests of real servers spend much of their time waiting."""
    return os.cpu_count() + 1


@pytest.fixture(autouse=True)
def _patches_take_effect(request):
    """Keeps a test from patching compiled code, which would ignore the patch."""
    if not compiled.in_use():
        yield
    elif request.node.get_closest_marker("interpreted"):
        pytest.skip("needs JETRAY_COMPILED=0, as in the second pass of `make test`")
    else:
        with interpreted.refusing_ignored_patches():
            yield


@pytest.fixture(scope="session", autouse=True)
def _stock_client_waits_as_long_as_the_raw_one():
    """Raises nats-py's default timeouts of a second or less, which a busy machine exceeds."""
    with pytest.MonkeyPatch.context() as patch:
        for method in (
            Client.request,
            Subscription.next_msg,
            JetStreamContext.PushSubscription.next_msg,
        ):
            defaults = [
                raw.TIMEOUT_S if name == "timeout" else parameter.default
                for name, parameter in inspect.signature(method).parameters.items()
                if parameter.default is not parameter.empty
            ]
            patch.setattr(method, "__defaults__", tuple(defaults))
        yield


@pytest.fixture(scope="session")
def _audit():
    return schemas.Audit()


@pytest.fixture(autouse=True)
def _replies_fit_their_schemas(_audit):
    """Holds every API reply and ack of this process's gateways to NATS's schemas."""
    decode, publish = gateway._decode_to_gateway, ApiContext.publish

    def audited_decode(data):
        if isinstance(message := decode(data), Replies):
            _audit.record(message.payloads)
        return message

    def audited_publish(self, account, subject, payload, header=b"", reply=b""):
        _audit.record([payload])
        publish(self, account, subject, payload, header, reply)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gateway, "_decode_to_gateway", audited_decode)
        patch.setattr(ApiContext, "publish", audited_publish)
        yield
    _audit.check()


@pytest.fixture
async def nats_server(tmp_path_factory):
    """A new nats-server."""
    tools.pinned("nats-server")
    with NatsServer(tmp_path_factory.mktemp("nats")) as broker:
        async with Server(broker, is_jetray=False) as server:
            yield server


@pytest.fixture(scope="session")
def _shared_nats_cluster(tmp_path_factory):
    tools.pinned("nats-server")
    with NatsServer(tmp_path_factory.mktemp("nats"), nodes=3) as broker:
        yield broker


@pytest.fixture
async def nats_cluster(_shared_nats_cluster):
    """Three nats-servers without streams. Tests share them, since an election takes seconds."""
    async with Server(_shared_nats_cluster, is_jetray=False) as server:
        yield server
        await server.delete_streams()


@pytest.fixture
async def jetray_server(tmp_path_factory):
    """A new jetray node in this process."""
    from tests.cluster import Cluster

    async with (
        Cluster(tmp_path_factory.mktemp("jetray"), nodes=1) as broker,
        Server(broker, is_jetray=True) as server,
    ):
        yield server


@pytest.fixture
async def jetray_with_users(tmp_path_factory):
    """A new node with two users who are not operators, and whose tokens are their names.

    `ordinary` has no limits within its account. `restricted` may not subscribe to `s.secret`.
    """
    from tests.cluster import Cluster

    config = """
    accounts:
      APP:
        users:
          ordinary: {token: ordinary}
          restricted: {token: restricted, permissions: {subscribe: {deny: [s.secret]}}}
    """
    async with (
        Cluster(tmp_path_factory.mktemp("jetray"), 1, config) as broker,
        Server(broker, is_jetray=True) as server,
    ):
        yield server


@pytest.fixture
async def jetray_cluster(tmp_path_factory):
    """Three new jetray nodes in this process."""
    from tests.cluster import Cluster

    async with (
        Cluster(tmp_path_factory.mktemp("jetray"), nodes=3) as broker,
        Server(broker, is_jetray=True) as server,
    ):
        yield server


@pytest.fixture(params=["nats_server", "jetray_server"])
def server(request):
    """Runs a test twice, on one node of each broker."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["nats_cluster", "jetray_cluster"])
def clustered_server(request):
    """Runs a test twice, on three nodes of each broker."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def go():
    """`await go(name, *arguments)` runs the program in tests/interop/<name> for its output."""
    tools.require_program("go")

    async def run(name, *arguments):
        program = await asyncio.to_thread(tools.build_go, name)
        return (await tools.run(program, *arguments)).stdout

    return run


@pytest.fixture
def nats_cli(tmp_path_factory):
    """`await nats_cli(url, *arguments)` gives the output of the CLI, run with no saved context."""
    program, home = tools.pinned("nats"), tmp_path_factory.mktemp("home")
    env = {"HOME": str(home), "PATH": os.environ["PATH"]}

    async def run(url, *arguments, **options):
        done = await tools.run(program, "--server", url, *arguments, env=env, **options)
        return done.stdout + done.stderr

    return run
