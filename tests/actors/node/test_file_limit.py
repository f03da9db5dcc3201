"""A node under a real limit on open files."""

import asyncio
import socket
from contextlib import ExitStack

import psutil

from tests.actors.node.test_node import healthy, publish, running
from tests.support.resources import file_limit, no_free_descriptors
from tests.support.waiting import eventually


async def test_more_streams_than_descriptors_restart_and_serve(tmp_path, caplog):
    most = 260 + 2 * psutil.Process().num_fds()  # all the actors' sockets need half
    names = [f"S{number}" for number in range(most + 10)]
    with file_limit(most):
        async with running(tmp_path, 1, "actors: {stream_actors: 1}") as (cluster, js):
            await asyncio.gather(*(js.add_stream(name=name) for name in names))
            await asyncio.gather(*(js.publish(name, name.encode()) for name in names))
            await cluster.crash(0)
            await cluster.start(0)
            await healthy(cluster)
            assert await publish(js, names[0], "once reconnected") == 2
            acks = await asyncio.gather(*(js.publish(name, b"x") for name in names[1:]))
            assert {ack.seq for ack in acks} == {2}
            stored = await asyncio.gather(*(js.get_msg(name, 1) for name in names))
            assert [message.data.decode() for message in stored] == names
    assert "descriptors" not in caplog.text


async def test_a_replica_outlasts_a_time_without_descriptors(tmp_path, caplog):
    config = "replica: {retry: 10ms, store: {segment_bytes: 1}}"  # each write opens a file
    async with running(tmp_path, 1, config) as (cluster, js):
        await js.add_stream(name="S")
        await js.publish("S", b"before")
        with no_free_descriptors() as take_more:
            # Closing its other files is enough at first, but not once those are taken too.
            assert (await js.publish("S", b"meanwhile")).seq == 2
            assert "has run out of file descriptors" in caplog.text
            last = asyncio.create_task(publish(js, "S", "last"))
            [actor] = cluster.actors(0, "stream")

            def has_failed_often():
                actor.replicas.check_descriptors()
                take_more()
                return caplog.text.count("is reopening its files") > 5

            await eventually(has_failed_often, poll_s=0)
        assert await last == 3
        assert (await js.get_msg("S", 2)).data == b"meanwhile"


async def test_clients_are_refused_before_they_take_the_last_descriptors(tmp_path, caplog):
    loop, most = asyncio.get_running_loop(), 200 + 2 * psutil.Process().num_fds()

    async def connect(stack):
        sock = stack.enter_context(socket.socket())
        sock.setblocking(False)
        await loop.sock_connect(sock, ("127.0.0.1", cluster.ports[0]))
        await loop.sock_sendall(sock, b'CONNECT {"verbose":false}\r\nPING\r\n')
        received = b""
        while b"PONG" not in received and b"-ERR" not in received:
            received += await loop.sock_recv(sock, 4096)
        return received.splitlines()[1]

    async def is_let_in():
        with ExitStack() as stack:
            return await connect(stack) == b"PONG"

    async with running(tmp_path, 1) as (cluster, js):
        with file_limit(most):
            with ExitStack() as clients:
                while (answer := await connect(clients)) == b"PONG":
                    pass
                assert answer == b"-ERR 'maximum connections exceeded'"
                assert f"the limit of {most} open files is near" in caplog.text
                await js.add_stream(name="S")  # which needs new links
            await eventually(is_let_in)
