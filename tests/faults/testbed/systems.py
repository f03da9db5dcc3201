"""What runs on the hosts: jetray on Ray, jetray's actors without Ray, or nats-server."""

import json
import secrets
import sys

import yaml
from msgspec.structs import replace

from jetray.actors import logs
from jetray.actors.data_dir import bootstrap, identity
from jetray.actors.hosts.head_state import HEAD_ID_VARIABLE, HeadState
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.spec import NodeSpec, save_spec
from jetray.config import config_file
from jetray.link.directory import Endpoint
from loadtest.brokers import ROOT, TOOLS
from tests.deploy.hosts import HOME
from tests.faults.testbed.hosts import DATA, SHIFTED_CLOCK, Host

NODES = 5
PORT = 4222
TOKEN = "faults"
RESERVE_BYTES = 8 << 20
RAY_TOKEN = secrets.token_hex(16)
PROFILE = f"""
export PATH={sys.prefix}/bin:$PATH RAY_AUTH_TOKEN={RAY_TOKEN}
{SHIFTED_CLOCK}
"""

# Small segments, so that a light load brings checkpoints, reclaiming and snapshots.
SETTINGS = {
    "token": TOKEN,
    "monitor_port_offset": 0,
    "actors": {"stream_actors": 1, "consumer_actors": 1, "spares": 1, "spare_wait": 1},
    "replica": {
        "scrub": 1,
        "store": {
            "segment_bytes": 256 << 10,
            "checkpoint_entries": 200,
            "keep_log_bytes": 32 << 10,
            "zero_ahead_bytes": 64 << 10,
            "reserve_bytes": RESERVE_BYTES,
        },
    },
}


class System:
    """A broker on the test hosts. Faults and scenarios may need one of its `capabilities`."""

    capabilities = frozenset()
    head = None

    def __init__(self, network):
        self.nodes = [Host(network, number) for number in range(1, NODES + 1)]

    @property
    def hosts(self):
        return [*filter(None, [self.head]), *self.nodes]

    def url(self, host):
        return f"nats://{TOKEN}@{host.address}:{PORT}"

    def start(self):
        for host in self.hosts:
            host.boot()
        self.prepare()
        for host in self.hosts:
            self.serve(host)

    def prepare(self):
        """Write what the broker needs. Called once, when the hosts have booted."""

    def serve(self, host):
        raise NotImplementedError

    def files(self, host, kind):
        patterns = self.patterns[kind]
        found = {path for pattern in patterns for path in host.data.path.glob(pattern)}
        return sorted(path for path in found if path.is_file())


class Jetray(System):
    """The settings and file patterns that both ways of running jetray share."""

    capabilities = frozenset({"jetray"})
    patterns = {  # noqa: RUF012
        "messages": ["node/replicas/*/*.log", "node/replicas/*/*.msg"],
        "snapshots": ["node/replicas/*/checkpoint.*", "node/replicas/*/*.part.*", "node/catalog.*"],
        "any": ["node/replicas/*/*", "node/catalog.*", "node/node.json", "cluster.json"],
    }

    def __init__(self, network):
        super().__init__(network)
        names = {host.address: {"name": host.name} for host in self.nodes}
        self.settings = yaml.safe_dump(SETTINGS | {"nodes": names})

    def keep_log_aside(self, host):
        """Link jetray's logs off the data disk, so that their last lines outlast a power cut."""
        (host.data.path / "node").mkdir(exist_ok=True)
        for link in host.data.path / "node" / logs.FILE, host.data.path / "host.log":
            link.unlink(missing_ok=True)
            link.symlink_to(f"/tmp/{host.log.name}")


class OnRay(Jetray):
    """jetray on Ray, as `ray up` leaves it. With no autoscaler, each host starts Ray itself."""

    capabilities = Jetray.capabilities | {"head"}

    def __init__(self, network):
        super().__init__(network)
        self.head = Host(network, NODES + 1)

    def prepare(self):
        cluster = {"available_node_types": {"host": {"min_workers": NODES}}}
        (self.head.home / "jetray.yaml").write_text(self.settings)
        # With this file present, Ray does not look for a cloud metadata service either.
        (self.head.home / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(cluster))
        # The autoscaler would pass this id to each host, whose certificates derive from it.
        self._head_id = HeadState(HostDir(self.head.data.path)).create(self.head.address, RAY_TOKEN)

    def serve(self, host):
        self.keep_log_aside(host)
        if host is self.head:
            start = (
                "--config jetray.yaml -- ray start --head --port=6379 --num-cpus=0 --no-monitor"
                " --autoscaling-config=$HOME/ray_bootstrap_config.yaml --include-dashboard=false"
            )
        else:
            start = f"-- ray start --address={self.head.address}:6379"
        host.serve(
            f"{HEAD_ID_VARIABLE}={self._head_id}"
            f" jetray host start {start} --node-ip-address={host.address} --disable-usage-stats"
            f" && while test -e {DATA}/host.pid; do sleep 1; done"
        )


class Forked(Jetray):
    """jetray's actors as forked processes without Ray, optionally with a planted bug."""

    def __init__(self, network, bug=None):
        super().__init__(network)
        self._bug = bug
        self._cluster_identity = bootstrap.new_cluster_identity(beyond_loopback=True)

    def prepare(self):
        cluster = self._cluster_identity
        ids = [
            identity.load_or_create(host.data.path / "node", cluster.id).id for host in self.nodes
        ]
        self._cluster_identity = replace(cluster, founders=bootstrap.choose_founders(ids))

    def serve(self, host):
        config = config_file.parse(self.settings)
        spec = NodeSpec(
            name=host.name,
            data_dir=f"{DATA}/node",
            run_dir=f"{HOME}/.jetray/node",
            credentials=self._cluster_identity.credentials(config),
            config=config,
            founders=self._cluster_identity.founders,
            seeds=tuple(Endpoint(each.address, config.hosts.link_port) for each in self.nodes),
            link_host=host.address,
            link_port=config.hosts.link_port,
            client_host=host.address,
            client_port=PORT,
        )
        save_spec(host.disk / "node.spec", spec)
        self.keep_log_aside(host)
        node = "python -m tests.faults.testbed.forked /tmp/node.spec"
        if self._bug:  # a compiled class cannot be patched
            node = f"JETRAY_COMPILED=0 {node} {self._bug}"
        host.serve(f"cd {ROOT}; {node}")


class NatsServer(System):
    """A nats-server cluster, for comparison."""

    patterns = {  # noqa: RUF012
        "messages": ["jetstream/$G/streams/*/msgs/*.blk"],
        "snapshots": ["jetstream/$SYS/_js_/*/snapshots/*"],
        "any": ["jetstream/**/*"],
    }

    def __init__(self, network, sync_always=False):
        super().__init__(network)
        self._sync = {"sync_interval": "always"} if sync_always else {}

    def serve(self, host):
        settings = {
            "server_name": host.name,
            "listen": f"{host.address}:{PORT}",
            "authorization": {"token": TOKEN},
            "jetstream": {"store_dir": DATA, **self._sync},
            "cluster": {
                "name": "reference",
                "listen": f"{host.address}:6222",
                "routes": [f"nats://{each.address}:6222" for each in self.nodes],
            },
        }
        (host.home / "nats.conf").write_text(json.dumps(settings))
        host.serve(f"{TOOLS / 'nats-server'} -c nats.conf")
