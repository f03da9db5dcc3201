"""The broker in a test's process: what it serves, and what it leaves behind."""

import asyncio
import gc
import os
import socket
import sys
import tempfile
import threading

import nats
import psutil
import pytest
from nats.js.errors import NotFoundError

from jetray.actors.actor import Actor
from jetray.config.config_file import ConfigError
from jetray.testing import Broker
from tests.support import tools


def test_a_blocking_client_is_served(jetray_broker):
    host, port = jetray_broker.url.removeprefix("nats://").split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(b"CONNECT {}\r\nPING\r\n")
        with connection.makefile("rb") as lines:
            assert lines.readline().startswith(b"INFO ")
            assert b"PONG\r\n" in (lines.readline() for _ in range(3))


async def test_replies_do_not_wait_for_the_clients_tcp_acks(jetray_broker, client):
    port = int(jetray_broker.url.rpartition(":")[2])
    [accepted] = (
        each
        for each in psutil.Process().net_connections()
        if each.raddr and each.laddr.port == port
    )
    with socket.socket(fileno=os.dup(accepted.fd)) as sock:
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_the_nats_cli_makes_a_stream_with_three_replicas(jetray_broker, nats_cli):
    assert os.environ["NATS_URL"] == jetray_broker.url
    arguments = "stream", "add", "S", "--subjects", "s", "--replicas", "3", "--defaults"
    assert "Replicas: 3" in await nats_cli(jetray_broker.urls[2], *arguments)


async def test_two_brokers_share_nothing(js):
    await js.add_stream(name="S")
    with Broker(nodes=1) as other:
        async with await nats.connect(other.url) as client:
            with pytest.raises(NotFoundError):
                await client.jetstream().stream_info("S")


def test_it_leaves_no_thread_file_or_descriptor(tmp_path, monkeypatch):
    async def use(broker):
        async with await nats.connect(broker.url) as client:
            await client.jetstream().add_stream(name="S", num_replicas=3)
            await client.jetstream().add_consumer("S", durable_name="C")
            await client.jetstream().publish("S")
        await broker.drain(lambda message: None, stream="S", group="C")

    def held():
        threads = {each for each in threading.enumerate() if "handler" not in each.name}
        return psutil.Process().num_fds(), threads, os.listdir(scratch)

    (scratch := tmp_path / ("too long for a socket" * 5)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    gc.collect()
    gc.disable()
    try:
        descriptors, threads, _ = held()
        with Broker() as broker:
            asyncio.run(use(broker))
        after = held()
    finally:
        gc.enable()
    assert (after[0] <= descriptors, after[1] - threads, after[2]) == (True, set(), [])


async def test_it_takes_a_config_as_text_or_as_a_file(tmp_path):
    (tmp_path / "jetray.yaml").write_text("token: secret")
    for config in "token: secret", tmp_path / "jetray.yaml":
        with Broker(nodes=1, config=config) as broker:
            with pytest.raises(nats.errors.Error, match="Authorization"):
                await nats.connect(broker.url, allow_reconnect=False)
            async with await nats.connect(broker.url, token="secret") as client:
                await client.jetstream().add_stream(name="S")
                await client.jetstream().add_consumer("S", durable_name="C")
                await client.jetstream().publish("S")
            assert (await broker.drain(print, stream="S", group="C")).handled == 1


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="nodes must be from 1 to 5"):
        Broker(nodes=0)
    with pytest.raises(ConfigError, match="tokn"):
        Broker(config="tokn: x")
    with pytest.raises(ConfigError, match=r"as a pathlib\.Path"):
        Broker(config="jetray.yaml")
    with pytest.raises(RuntimeError, match="not running"):
        _ = Broker().url


def test_an_actor_that_fails_fails_the_test(monkeypatch):
    async def fail(self):
        await asyncio.to_thread(go.wait)
        raise ZeroDivisionError

    go = threading.Event()
    monkeypatch.setattr(Actor, "_report_health", fail)
    with pytest.raises(ZeroDivisionError), Broker(nodes=1) as broker:
        go.set()
        for _ in range(20):
            asyncio.run(broker.advance(0))


async def test_ray_is_never_imported_and_the_broker_only_when_it_is_used(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_first():\n"
        "    assert 'nats' not in sys.modules and 'jetray.testing' not in sys.modules\n"
        "def test_second(jetray_broker):\n"
        "    assert 'ray' not in sys.modules and jetray_broker.url\n"
        "    assert 'pytest' not in repr(sys.modules['jetray.actors.actor'].__loader__)\n"
    )
    command = sys.executable, "-m", "pytest", "-W", "error", "-p", "no:locust", "-p", "no:asyncio"
    assert "2 passed" in (await tools.run(*command, cwd=tmp_path)).stdout
