import socket
import sys

from loadtest.brokers import NatsServer
from tests.cluster import Cluster
from tests.gateway.keys import Authority, new_nkey
from tests.support import tools
from tests.support.waiting import eventually


async def test_an_outage_shows_as_failures_and_the_user_recovers(remote, tmp_path):
    tools.pinned("nats-server")
    broker = NatsServer(tmp_path)
    [url] = broker.urls
    await remote(f"client = client_for({url!r}, timeout_s=60)")
    down = f"CannotConnect: cannot connect to {url}: Connection refused"

    assert await remote("client.publish_core('a'), client.fetch('S', 'C')") == [False, []]
    assert remote.rows == [("core", "a", down), ("fetch", "S.C", down)]
    assert {each.ms for each in remote.reported} == {None}

    with broker:
        assert await remote("""
            client.connection.run(lambda nats: nats.subscribe("unanswered"))
            pending = gevent.spawn(client.request, "unanswered")
            client.publish_core("a")
        """)
        broker.processes[0].kill()
        await remote("pending.join(); client.publish_core('a')")
    [(_, _, lost), refused] = remote.rows
    assert lost.startswith("ConnectionError: lost the connection")
    assert refused == ("core", "a", down)

    with broker:
        assert await remote("client.publish_core('a')")


async def test_a_server_that_says_nothing_is_a_timeout(remote):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"nats://127.0.0.1:{silent.getsockname()[1]}"
        assert not await remote(f"client_for({url!r}, timeout_s=0.05).publish('a')")
    [(_, _, error)] = remote.rows
    assert error.startswith(f"CannotConnect: cannot connect to {url}: no answer")


async def test_users_take_the_urls_in_turn_and_leave_a_dead_server(jetray_cluster, remote):
    urls = jetray_cluster.urls
    await remote(f"""
        class Spread(NatsUser):
            host = {", ".join(urls)!r}

        clients = [Spread(Environment(events=events)).client for _ in range(6)]
        clients.append(client_for({urls[0]!r}))
        [each.publish_core("a") for each in clients]
    """)
    servers = [each.name for each in remote.reported if each.kind == "connect"]
    assert sorted(servers) == sorted([*urls, *urls, urls[0]])

    await jetray_cluster.broker.crash(0)

    await remote("[each.publish_core('a') for each in clients]")
    assert await remote("[each.publish_core('a') for each in clients]") == [True] * 7


async def test_logins_and_tls_come_from_the_variables_and_no_secret_is_reported(remote, tmp_path):
    Authority(tmp_path).issue("server", "localhost")
    seed, public_key = new_nkey()
    (tmp_path / "seed").write_text(seed)
    config = f"""
    tls: {{cert_file: {tmp_path}/server.pem, key_file: {tmp_path}/server.key}}
    accounts:
      APP:
        users:
          ann: {{password: SECRET-a}}
          bob: {{token: SECRET-b, permissions: {{publish: {{deny: [private.>]}}}}}}
          cat: {{nkey: {public_key}}}
    """

    async def publish(host, subject="a", **variables):
        await remote(f"""
            import os, unittest.mock
            with unittest.mock.patch.dict(os.environ, {variables!r}):
                client_for({host!r}, timeout_s=20).publish_core({subject!r})
        """)
        assert "SECRET" not in str(remote.reported)
        return remote.rows[0][2]

    async with Cluster(tmp_path, 1, config) as cluster:
        at, ca = f"localhost:{cluster.ports[0]}", {"NATS_CA": str(tmp_path / "ca.pem")}
        assert await publish(at, NATS_USER="ann", NATS_PASSWORD="SECRET-a", **ca) is None
        assert await publish(None, NATS_URL=at, NATS_TOKEN="SECRET-b", **ca) is None
        assert await publish(at, NATS_NKEY=str(tmp_path / "seed"), **ca) is None
        assert await publish(f"tls://ann:SECRET-a@{at}", **ca) is None

        assert "Authorization Violation" in await publish(f"nats://ann:SECRET-x@{at}", **ca)
        assert "certificate verify failed" in await publish(at, NATS_TOKEN="SECRET-b")
        assert "permissions violation" in await publish(f"SECRET-b@{at}", "private.1", **ca)
        assert "malformed" in await publish(f"nats://ann:SECRET,a@{at}", **ca)


async def test_a_thousand_users_work_and_close_their_connections(nats_server, remote):
    await (await nats_server.raw()).api("STREAM.CREATE.S", {"name": "S", "storage": "memory"})
    await remote(f"""
        import psutil, resource
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))
        sequences = []

        def connections():
            found = psutil.Process().net_connections()
            return sum(each.raddr[1:] == ({nats_server.port},) for each in found)

        class Many(NatsUser):
            host, timeout_s, wait_time = {nats_server.url!r}, 60, constant(600)

            @task
            def publish(self):
                sequences.append(self.client.publish("S").seq)

            def on_stop(self):
                self.client.publish("S", name="last")

        runner = Environment(user_classes=[Many], events=events).create_local_runner()
        runner.spawn_users({{"Many": 1000}})
    """)
    await eventually(lambda: remote("len(sequences) == 1000"), 60)
    assert await remote("connections()") == 1000

    await remote("runner.quit()")

    assert remote.rows == [("publish", "last", None)] * 1000
    await eventually(lambda: remote("connections() == 0"))


async def test_ray_is_not_imported(remote):
    assert await remote("import sys; 'ray' in sys.modules") is False


async def test_without_locust_the_error_names_the_extra():
    code = "import sys; sys.modules['locust'] = None; import jetray.locust"
    done = await tools.run(sys.executable, "-c", code, check=False)
    assert "pip install 'jetray[locust]'" in done.stderr
