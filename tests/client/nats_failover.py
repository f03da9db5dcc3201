"""The crash of test_failover.py on nats-server, whose elections take too long for `make test`.

Run it with `pytest tests/client/nats_failover.py`.
"""

from loadtest.brokers import NatsServer
from tests.client.test_failover import check_crash
from tests.support import tools
from tests.support.servers import Server


async def test_a_crash_of_nats_servers_leader_loses_and_repeats_nothing(tmp_path, monkeypatch):
    async def crash(node):
        broker.processes[node].kill()

    tools.pinned("nats-server")
    with NatsServer(tmp_path, nodes=3) as broker:
        async with Server(broker, is_jetray=False) as server:
            await check_crash(server, crash, monkeypatch)
