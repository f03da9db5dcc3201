"""How `jetray up` chooses and holds its ports."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from click import ClickException

from jetray.actors.ports import reserve_port
from jetray.cli.deploy import ports

HOST = "127.0.0.1"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def unused_port():
    """A port that is free, as are the next two."""
    with ExitStack() as held:
        return ports.reserve_for_nodes(HOST, 0, 3, 0, held)[0][0]


def test_free_ports_avoid_listeners_and_a_cluster_that_is_still_starting(stack, monkeypatch):
    first = unused_port()
    monkeypatch.setattr(ports, "FREE_PORTS", range(first, first + 3))
    stack.enter_context(socket.create_server((HOST, first + 1)))
    chosen = {ports.reserve_for_nodes(HOST, 0, 1, 0, stack)[0][0] for _ in range(2)}
    assert chosen == {first, first + 2}
    with pytest.raises(ClickException, match="found no free ports"):
        ports.reserve_for_nodes(HOST, 0, 1, 0, stack)


@pytest.mark.parametrize("offset", [4000, 50_000])
def test_free_ports_have_free_monitoring_ports_that_nodes_can_bind(stack, offset):
    chosen, notes = ports.reserve_for_nodes(HOST, 0, 3, offset, stack)
    assert len(chosen) == 3 and notes == []
    for port in [*chosen, *(each + offset for each in chosen)]:
        assert ports.try_to_reserve(HOST, port, stack) == "is in use"
        socket.create_server((HOST, port)).close()


def test_a_busy_monitoring_port_is_named_and_stops_nothing(stack):
    first = unused_port()
    stack.enter_context(socket.create_server((HOST, first + 1)))
    chosen, [note] = ports.reserve_for_nodes(HOST, first, 1, 1, stack)
    assert list(chosen) == [first] and f"no monitoring, since port {first + 1} is in use" in note


@pytest.mark.parametrize(
    ("host", "first", "offset", "message"),
    [
        ("192.0.2.1", 4222, 4000, "this machine has no such address"),
        (HOST, 65534, 0, "past port 65535"),
        (HOST, 4222, 2, "would be another's client port"),
        (HOST, 0, 65535, "found no free ports"),
    ],
)
def test_ports_that_cannot_be_had_are_refused(stack, host, first, offset, message):
    with pytest.raises(ClickException, match=message):
        ports.reserve_for_nodes(host, first, 3, offset, stack)


def test_outside_linux_a_port_is_checked_and_nothing_stays_bound_to_it(stack, monkeypatch):
    monkeypatch.setattr("jetray.actors.ports.sys", SimpleNamespace(platform="darwin"))
    port = reserve_port(HOST, 0, stack)
    with socket.socket() as listener:  # with no option to share, any holder would keep it out
        listener.bind((HOST, port))
        listener.listen()
        assert ports.try_to_reserve(HOST, port, stack) == "is in use"
