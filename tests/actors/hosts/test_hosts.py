"""The parts of a deployment that need no hosts. `make test-cluster` runs the whole."""

import os
import shlex
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from cryptography import x509
from ray.autoscaler._private.util import prepare_config, validate_config

from jetray.actors.data_dir import bootstrap, identity
from jetray.actors.hosts import host_dir, ray_tls
from jetray.actors.hosts.head_state import HeadState
from jetray.actors.hosts.host_agent import RayCommand
from jetray.actors.hosts.plan import HostPlan, HostView, make_plan
from jetray.actors.hosts.ray_client import RayNode
from jetray.actors.hosts.supervisor import Supervisor
from jetray.cli.deploy import host
from jetray.cli.main import main
from jetray.config import config_file
from jetray.config.schema import Config
from jetray.files import lock_across_hosts
from jetray.protocol.api.operator_api import ClusterView, NodeView
from loadtest.brokers import ROOT
from tests.support import tools

THREE = [HostView(name, name, node=name, running=True) for name in "abc"]
BLANK = HostView("d", "d")
FOURTH = HostView("d", "d", node="d", running=True)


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
    assert plan([*THREE, BLANK], view()) == HostPlan(hosts=3)
    assert plan([*THREE, BLANK], view([()])) == HostPlan(start=[BLANK], hosts=4)


def test_a_shortage_asks_for_one_host_and_waits_for_its_node_to_join():
    assert plan(THREE, view([()])) == HostPlan(hosts=4)
    assert plan([*THREE, FOURTH, HostView("e", "e")], view([()])) == HostPlan(hosts=4)


def test_tags_that_no_host_could_bring_ask_for_none():
    assert plan([*THREE, BLANK], view([("ssd",)])) == HostPlan(hosts=3)
    assert plan([*THREE, BLANK], view([("ssd",)]), absent=[("ssd", "big")]) == HostPlan(hosts=5)
    tagged = HostView("e", "e", ("ssd", "big"))
    assert plan([*THREE, BLANK, tagged], view([("ssd",)])).start == [tagged]


def test_a_disk_with_a_node_is_started_even_without_meta():
    rebooted = HostView("a", "a", node="a")
    assert plan([rebooted, BLANK], None).start == [rebooted]


def test_a_host_that_is_away_is_kept_until_it_is_lost():
    assert plan([*THREE[:2], BLANK], view(c=("active", "offline", 1))) == HostPlan(hosts=3)
    assert plan([*THREE[:2], BLANK], view(c=("active", "lost", 1))) == HostPlan([BLANK], hosts=3)


def test_a_replaced_disk_gets_a_node_at_once():
    emptied = HostView("c", "c")
    assert plan([*THREE[:2], emptied], view(c=("active", "offline", 1))) == HostPlan(
        [emptied], hosts=3
    )


def test_a_host_is_let_go_only_when_drained_replaced_and_empty():
    hosts, active = [*THREE, FOURTH], ("active", "online", 1)
    assert plan(THREE, view(a=("drained", "online", 0))) == HostPlan(hosts=4)
    assert plan(hosts, view(a=("draining", "online", 1), d=active)) == HostPlan(hosts=4)
    assert plan(hosts, view(a=("drained", "online", 0), d=active)) == HostPlan(
        remove=["a"], hosts=4
    )
    assert plan(hosts, view(a=("removed", "online", 1), d=active)) == HostPlan(hosts=3)
    assert plan(hosts, view(a=("removed", "online", 0), d=active)) == HostPlan(
        release=[THREE[0]], hosts=3
    )


def test_a_removed_node_that_a_stream_still_needs_is_started_and_not_released():
    hosts, active = [HostView("a", "a", node="a"), *THREE[1:], FOURTH], ("active", "online", 1)
    assert plan(hosts, view(a=("removed", "offline", 1), d=active)) == HostPlan(hosts[:1], hosts=3)
    assert plan(hosts, view(a=("removed", "offline", 0), d=active)).release == hosts[:1]


@pytest.mark.parametrize(
    ("state", "last_copy", "dead"),
    [("active", False, True), ("active", True, False), ("removed", True, True)],
)
def test_a_lost_host_is_not_declared_dead_while_it_may_have_a_last_copy_in_memory(
    tmp_path, state, last_copy, dead
):
    supervisor = Supervisor(host_dir.HostDir(tmp_path), Config(), 1, None)
    node = NodeView("a", "a", state, "lost", (), "", 1, last_copy)
    supervisor._view = ClusterView("b", [], [node], 0, [], [])
    supervisor._unreachable_s["raylet"] = float("-inf")
    assert supervisor._is_dead(RayNode("raylet", "a", "unreachable")) == dead


def test_retiring_a_node_never_deletes_a_replica(tmp_path, monkeypatch):
    monkeypatch.setenv(host_dir.DATA_DIR_VARIABLE, str(tmp_path))
    cluster = bootstrap.new_cluster_identity()
    first = host_dir.create_node(cluster).node
    (tmp_path / "node/replicas/S1-0.1").mkdir(parents=True)
    assert host_dir.remove_node(first).node is None
    second = host_dir.create_node(cluster).node
    with pytest.raises(identity.DataDirError):
        host_dir.remove_node(first)
    host_dir.remove_node(second)
    assert [path.name for path in tmp_path.iterdir()] == [f"removed-{first}"]


def test_a_damaged_copy_of_the_cluster_file_does_not_keep_a_node_from_starting(
    tmp_path, monkeypatch
):
    monkeypatch.setenv(host_dir.DATA_DIR_VARIABLE, str(tmp_path))
    node = host_dir.create_node(bootstrap.new_cluster_identity()).node
    (tmp_path / bootstrap.CLUSTER_FILE).write_text('{"form')
    assert (host_dir.probe().node, host_dir.probe().cluster) == (node, None)


def test_a_hosts_sockets_are_not_on_its_data_disk(tmp_path, monkeypatch):
    monkeypatch.setenv(host_dir.DATA_DIR_VARIABLE, str(tmp_path / "disk"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert host_dir.probe().run_root == str(tmp_path / "home/.jetray")


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-aws.yaml"])
def test_the_cluster_files_meet_rays_schema(name):
    cluster = yaml.safe_load((ROOT / name).read_text())
    validate_config(prepare_config(cluster))
    assert all((ROOT / path).exists() for path in cluster["file_mounts"].values())
    words = shlex.split(cluster["head_start_ray_commands"][0])
    command = RayCommand(words[words.index("--") + 1 :])
    assert command.is_head and command.option("--port") == "6379"


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-aws.yaml"])
def test_only_the_head_gets_the_settings(name, tmp_path):
    tools.require_program("rsync")
    cluster = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    [remote] = [at for at, local in cluster["file_mounts"].items() if local == "./jetray.yaml"]
    head, worker = (tmp_path / each / remote.removeprefix("~/") for each in ("head", "worker"))
    # As Ray copies a mount: from the launcher to the head, and on under the name it has there.
    excludes = [f"--exclude={pattern}" for pattern in cluster["rsync_exclude"]]
    for source, target in (ROOT / "jetray.yaml", head), (head, worker):
        target.parent.mkdir()
        subprocess.run(["rsync", "-a", *excludes, source, target], check=True)
    last_step = cluster["head_setup_commands"][-1]
    subprocess.run(["sh", "-c", f"HOME={head.parent}; {last_step}"], check=True)
    settings = head.with_name("jetray.yaml")
    assert settings.read_text() == (ROOT / "jetray.yaml").read_text()
    assert settings.stat().st_mode & 0o777 == 0o600 and not any(worker.parent.iterdir())


def shake_hands(directory, server_token, client_token, dialled):
    """Mutual TLS in memory, between two hosts that each made their own certificates."""
    ends, pipes = [], [ssl.MemoryBIO(), ssl.MemoryBIO()]
    for is_server, token in (True, server_token), (False, client_token):
        authority, *own = ray_tls.issue(token, ["10.0.0.1", "host1"])
        (directory / "own.pem").write_bytes(b"".join(own))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=authority.decode())
        context.load_cert_chain(directory / "own.pem")
        ends.append(context.wrap_bio(*pipes, is_server, None if is_server else dialled))
        pipes.reverse()
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return all(end.getpeercert() for end in ends)


def test_hosts_trust_each_other_only_if_they_have_the_same_ray_token(tmp_path):
    assert shake_hands(tmp_path, "same", "same", "10.0.0.1")
    assert shake_hands(tmp_path, "same", "same", "host1")
    for token, dialled in ("other", "10.0.0.1"), ("same", "10.0.0.2"):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(tmp_path, "same", token, dialled)


def test_a_host_needs_a_long_ray_token_unless_it_has_certificates(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_USE_TLS":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(identity.DataDirError, match="needs Ray's token"):
        ray_tls.set_up(None, "head")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "short")
    with pytest.raises(identity.DataDirError, match="at least 32 characters"):
        ray_tls.set_up(None, "head")
    assert ray_tls.for_driver() == {}
    monkeypatch.setenv("RAY_AUTH_TOKEN", "long" * 8)
    variables = ray_tls.set_up("10.0.0.1", "head")
    assert ray_tls.is_on(variables) and ray_tls.for_driver() == variables
    monkeypatch.setenv("RAY_USE_TLS", "1")
    monkeypatch.setenv("RAY_TLS_CA_CERT", "/the/operators.pem")
    assert ray_tls.set_up("10.0.0.1", "head") == {}


def test_starting_the_head_names_a_node_that_is_no_listed_host(tmp_path, monkeypatch):
    cluster = {"provider": {"head_ip": "127.0.0.1", "worker_ips": ["localhost", "127.0.0.2"]}}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    (tmp_path / "jetray.yaml").write_text("nodes: {127.0.0.1: {zone: a}, localhost: {zone: b}}")
    monkeypatch.chdir(tmp_path)
    ray = ["--", "ray", "start", "--head", "--autoscaling-config=cluster.yaml"]
    environment = {"HOME": "/nonexistent", "RAY_AUTH_TOKEN": "too short", "JETRAY_VENV": "own"}
    arguments = ["--data=data", "--config=jetray.yaml", *ray]
    outcome = CliRunner(env=environment | {"RAY_USE_TLS": None}).invoke(host.start, arguments)
    assert outcome.stdout == "nodes.localhost has no effect: the nodes are 127.0.0.1, 127.0.0.2\n"
    assert "at least 32 characters" in str(outcome.exception)


def test_a_head_whose_name_means_loopback_there_is_refused(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text("provider: {head_ip: localhost, worker_ips: [192.0.2.11]}")
    ray = ["--", "ray", "start", "--head", f"--autoscaling-config={file}"]
    outcome = CliRunner(env={"HOME": "/nonexistent"}).invoke(host.start, ray)
    assert "head_ip means 127.0.0.1, which other hosts cannot reach" in outcome.output


def test_aws_hosts_are_private_in_three_zones_with_volumes_that_outlive_them():
    cluster = yaml.safe_load((ROOT / "cluster-aws.yaml").read_text())
    kinds = cluster["available_node_types"].values()
    configs = [kind["node_config"] for kind in kinds]
    volumes = [each for config in configs for each in config["BlockDeviceMappings"]]
    assert [volume["Ebs"]["DeleteOnTermination"] for volume in volumes] == [False] * 4
    assert cluster["provider"]["use_internal_ips"]
    assert all(config["SecurityGroupIds"] for config in configs)
    storage = [kind for kind in kinds if kind.get("min_workers")]
    subnets = {tuple(kind["node_config"]["SubnetIds"]) for kind in storage}
    assert (
        len(subnets) == len({kind["labels"]["ray.io/availability-zone"] for kind in storage}) == 3
    )


def test_a_new_head_has_another_authority_than_the_old_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "long" * 8)
    monkeypatch.delenv("RAY_USE_TLS", raising=False)

    def key_of_authority(head_id):
        pem = Path(ray_tls.set_up(None, head_id)["RAY_TLS_CA_CERT"]).read_bytes()
        return x509.load_pem_x509_certificate(pem).public_key()

    assert key_of_authority("old") == key_of_authority("old") != key_of_authority("new")


def test_a_head_keeps_its_id_and_token_only_with_its_address_and_rays_state(tmp_path):
    head = HeadState(host_dir.HostDir(tmp_path))
    assert head.head_id("10.0.0.1") is None
    first = head.create("10.0.0.1", "first token")
    assert (head.head_id("10.0.0.1"), head.head_id("10.0.0.2")) == (first, None)
    (head.gcs / "table").touch()
    assert head.create("10.0.0.2", "second token") != first
    assert head.token.read_text() == "second token" and not any(head.gcs.iterdir())
    head.forget_ray()
    assert head.head_id("10.0.0.2") is None and not head.token.exists()


def test_a_data_directory_that_another_host_has_locked_is_refused_by_name(tmp_path):
    # As on NFS, where this host would see that lock, and neither the directory's nor the process.
    lock = lock_across_hosts(tmp_path)
    os.pwrite(lock, b"elsewhere".ljust(255), 0)
    arguments = ["host", "start", f"--data={tmp_path}", "--", "ray", "start", "--address=h:6379"]
    outcome = CliRunner().invoke(main, arguments)
    os.close(lock)
    assert outcome.exit_code == 1
    assert f"{tmp_path} is in use by the jetray on elsewhere; each host needs" in outcome.output


def test_the_example_settings_are_the_defaults():
    assert config_file.load(ROOT / "jetray.yaml") == Config()
