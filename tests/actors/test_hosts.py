"""The parts of a deployment that need no hosts. `make test-cluster` runs the whole."""

import shlex

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from jetray import config
from jetray.actors import identity, layout
from jetray.actors.hosts import site
from jetray.actors.hosts.plan import Host, Plan, make_plan
from jetray.actors.hosts.warden import RayCommand
from jetray.protocol.operator_api import ClusterView, NodeView
from loadtest.brokers import ROOT

THREE = [Host(name, name, node=name, running=True) for name in "abc"]
BLANK = Host("d", "d")
FOURTH = Host("d", "d", node="d", running=True)


def view(wanted=(), **changes):
    """Nodes a, b and c are active and online, but for `changes`: (state, health, replicas)."""
    nodes = dict.fromkeys("abc", ("active", "online", 1)) | changes
    views = [
        NodeView(n, n, state, health, (), "", held) for n, (state, health, held) in nodes.items()
    ]
    return ClusterView("a", [], views, 0, [], list(wanted))


def plan(hosts, seen, absent=()):
    return make_plan(hosts, seen, 3, absent)


def test_a_host_gets_no_node_until_one_is_wanted():
    assert plan([*THREE, BLANK], view()) == Plan(hosts=3)
    assert plan([*THREE, BLANK], view([()])) == Plan(start=[BLANK], hosts=4)


def test_a_shortage_asks_for_one_host_and_waits_for_its_node_to_join():
    assert plan(THREE, view([()])) == Plan(hosts=4)
    assert plan([*THREE, FOURTH, Host("e", "e")], view([()])) == Plan(hosts=4)


def test_tags_that_no_host_could_bring_ask_for_none():
    assert plan([*THREE, BLANK], view([("ssd",)])) == Plan(hosts=3)
    assert plan([*THREE, BLANK], view([("ssd",)]), absent=[("ssd", "big")]) == Plan(hosts=5)
    tagged = Host("e", "e", ("ssd", "big"))
    assert plan([*THREE, BLANK, tagged], view([("ssd",)])).start == [tagged]


def test_a_disk_with_a_node_is_started_even_without_meta():
    rebooted = Host("a", "a", node="a")
    assert plan([rebooted, BLANK], None).start == [rebooted]


def test_a_host_that_is_away_is_kept_until_it_is_lost():
    assert plan([*THREE[:2], BLANK], view(c=("active", "offline", 1))) == Plan(hosts=3)
    assert plan([*THREE[:2], BLANK], view(c=("active", "lost", 1))) == Plan([BLANK], hosts=3)


def test_a_replaced_disk_gets_a_node_at_once():
    emptied = Host("c", "c")
    assert plan([*THREE[:2], emptied], view(c=("active", "offline", 1))) == Plan([emptied], hosts=3)


def test_a_host_is_let_go_only_when_drained_replaced_and_empty():
    hosts, active = [*THREE, FOURTH], ("active", "online", 1)
    assert plan(THREE, view(a=("drained", "online", 0))) == Plan(hosts=4)
    assert plan(hosts, view(a=("draining", "online", 1), d=active)) == Plan(hosts=4)
    assert plan(hosts, view(a=("drained", "online", 0), d=active)) == Plan(remove=["a"], hosts=4)
    assert plan(hosts, view(a=("removed", "online", 1), d=active)) == Plan(hosts=3)
    assert plan(hosts, view(a=("removed", "online", 0), d=active)) == Plan(
        release=[THREE[0]], hosts=3
    )


def test_retiring_a_node_never_deletes_a_replica(tmp_path, monkeypatch):
    monkeypatch.setenv(site.MARK, str(tmp_path))
    charter = layout.new_charter()
    first = site.establish(charter).node
    (tmp_path / "node/replicas/S1-0.1").mkdir(parents=True)
    assert site.retire(first).node is None
    second = site.establish(charter).node
    with pytest.raises(identity.DataError):
        site.retire(first)
    site.retire(second)
    assert [path.name for path in tmp_path.iterdir()] == [f"removed-{first}"]


def test_a_damaged_copy_of_the_charter_does_not_keep_a_node_from_starting(tmp_path, monkeypatch):
    monkeypatch.setenv(site.MARK, str(tmp_path))
    node = site.establish(layout.new_charter()).node
    (tmp_path / layout.CLUSTER_FILE).write_text('{"form')
    assert (site.survey().node, site.survey().charter) == (node, None)


def test_a_hosts_sockets_are_not_on_its_data_disk(tmp_path, monkeypatch):
    monkeypatch.setenv(site.MARK, str(tmp_path / "disk"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert site.survey().run == str(tmp_path / "home/.jetray")


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-aws.yaml"])
def test_the_cluster_files_meet_rays_schema(name):
    cluster = yaml.safe_load((ROOT / name).read_text())
    validate_config(prepare_config(cluster))
    assert all((ROOT / path).exists() for path in cluster["file_mounts"].values())
    words = shlex.split(cluster["head_start_ray_commands"][0])
    command = RayCommand(words[words.index("--") + 1 :])
    assert command.is_head and command.option("--port") == "6379"


def test_aws_volumes_outlive_their_instances():
    kinds = yaml.safe_load((ROOT / "cluster-aws.yaml").read_text())["available_node_types"]
    volumes = [
        each for kind in kinds.values() for each in kind["node_config"]["BlockDeviceMappings"]
    ]
    assert [volume["Ebs"]["DeleteOnTermination"] for volume in volumes] == [False, False]


def test_the_example_settings_are_the_defaults():
    assert config.load(ROOT / "jetray.yaml") == config.Config()
