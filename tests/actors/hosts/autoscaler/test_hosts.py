"""Ray's real autoscaler under jetray's policy, on a clock of the test's. ssh is faked.

`make test-cluster` takes the same steps on real hosts.
"""

import itertools
import os
from pathlib import Path

import click
import pytest
import yaml
from ray.autoscaler._private.commands import _should_create_new_head
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.util import hash_launch_conf, prepare_config

from jetray.actors.hosts.autoscaler.hosts import Hosts
from jetray.actors.hosts.autoscaler.inventory import ListInventory
from jetray.actors.hosts.autoscaler.provider import HostList
from jetray.actors.hosts.autoscaler.remote import HostError, Inspection, worker_mounts
from jetray.actors.hosts.head_state import HeadState
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.hosts.limits import HOST_AWAY_S, HOST_GIVE_UP_S
from jetray.actors.ray import autoscaler_compat
from loadtest.brokers import ROOT

HEAD, A, B, C, D, E, F = (f"192.0.2.{number}" for number in range(10, 17))
ROUND_S = 5
_launches = itertools.count()


def cluster_yaml(listed, **provider):
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    cluster["provider"] |= {"worker_ips": listed, "foreground_node_launch": True} | provider
    cluster["auth"]["ssh_private_key"] = os.devnull
    cluster["cluster_name"] = f"test{next(_launches)}"  # Ray keeps one provider for each name
    return HostList.bootstrap_config(prepare_config(cluster))


class Site:
    """The hosts, Ray's record of them, and the autoscaler of the last `ray up`."""

    min_nodes = 3

    def __init__(self, directory):
        self.head = HeadState(HostDir(directory))
        self.head.create(HEAD, "token")
        self.now_s = 0.0
        self.off, self.cannot_install, self.has_node = set(), set(), set()
        self.in_ray, self.installed = set(), set()
        self.founded, self.on_old_head, self.cannot_join = False, set(), set()
        self.idle = set()  # of those in Ray
        self.setups, self.drained = [], []

    def ray_up(self, listed, max_workers=100):
        cluster = cluster_yaml(listed) | {"file_mounts": {}}
        cluster["available_node_types"]["host"]["max_workers"] = max_workers
        inventory = ListInventory(autoscaler_compat.provider_of(cluster), "host", self.head)
        hosts = Hosts(inventory, self, self, lambda: self.now_s, lambda work: work())
        assert hosts.inspect_spares()
        self.metrics = LoadMetrics()
        self.autoscaler = autoscaler_compat.Autoscaler(
            hosts, lambda: cluster, self.metrics, self, update_interval_s=0, max_failures=0
        )
        self.setups.clear()
        self.run(4 * ROUND_S)

    def run(self, duration_s):
        for _ in range(int(duration_s / ROUND_S)):
            self.now_s += ROUND_S
            self.metrics.prune_active_ips([])
            for host in self.in_ray:
                resources, idle_s = {"CPU": 2, "jetray_host": 1}, 3600 * (host in self.idle)
                self.metrics.update(host, host.encode(), resources, resources, idle_s)
            self.autoscaler.update()

    def knows_cluster(self):
        self.founded |= bool(self.in_ray & self.has_node)
        return self.founded

    def storage_addresses(self):
        return set()  # as just after the supervisor has started

    def publish(self, report):
        self.states = {host.address: host.state for host in report}
        self.problems = {host.address: host.problem for host in report if host.problem}

    def inspect(self, host):
        if host in self.off:
            raise HostError("no route")
        return Inspection(host in self.has_node, host in self.in_ray | self.on_old_head)

    def set_up(self, host):
        self.setups.append(host)
        if host in self.cannot_install:
            raise HostError("pip failed")
        self.installed.add(host)

    def start(self, host):
        if host not in self.installed:
            raise HostError("jetray: command not found")
        self.on_old_head.discard(host)
        if host in self.cannot_join:
            raise HostError("version mismatch")
        self.in_ray.add(host)

    def drain_nodes(self, ray_nodes, timeout):
        self.drained += [each.decode() for each in ray_nodes]
        self.in_ray -= set(self.drained)
        return ray_nodes

    def cut_power(self, host):
        self.off.add(host)
        self.in_ray.discard(host)


@pytest.fixture
def site(tmp_path):
    """Three storage hosts and a spare."""
    site = Site(tmp_path)
    site.ray_up([A, B, C, D])
    assert site.in_ray == {A, B, C}
    site.has_node = {A, B, C}
    site.ray_up([A, B, C, D])
    return site


def test_each_ray_up_sets_up_each_host_in_use_once(site):
    site.run(3600)
    assert sorted(site.setups) == [A, B, C]
    assert site.states == dict.fromkeys([A, B, C], "ready")


def test_a_failed_install_stops_nothing_and_is_tried_again_ever_less_often(site):
    site.cannot_install = {A, B, C}
    site.ray_up([A, B, C, D])
    assert site.problems == dict.fromkeys([A, B, C], "pip failed")
    site.run(3600)
    assert (site.in_ray, site.drained) == ({A, B, C}, [])
    assert 5 < site.setups.count(A) < 15
    site.cannot_install.clear()
    site.run(600)
    assert site.states == dict.fromkeys([A, B, C], "ready")


def test_a_storage_host_that_cannot_install_is_still_started_after_a_reboot(site):
    site.cannot_install = {A}
    site.ray_up([A, B, C, D])
    site.run(3600)
    site.in_ray.remove(A)
    site.run(20)
    assert site.in_ray == {A, B, C} and site.states[A] == "failed"


def test_a_host_that_is_away_for_long_gets_a_spare_and_is_started_when_it_returns(site):
    site.cut_power(A)
    site.run(HOST_AWAY_S - 2 * ROUND_S)
    assert site.in_ray == {B, C}
    site.run(2 * HOST_GIVE_UP_S)
    assert site.in_ray == {B, C, D} and site.states[A] == "unreachable"
    site.off.clear()
    site.run(30)
    assert A in site.in_ray and site.states[A] == "ready"


def test_a_storage_host_that_was_off_during_ray_up_is_started_when_it_returns(site):
    site.cut_power(A)
    site.ray_up([A, B, C, D])
    site.run(2 * HOST_GIVE_UP_S)
    assert site.in_ray == {B, C, D}
    site.off.clear()
    site.run(40)
    assert A in site.in_ray


def test_a_reinstalled_host_is_set_up_again(site):
    site.in_ray.remove(A)
    site.installed.remove(A)
    site.run(60)
    assert A in site.in_ray and site.setups.count(A) == 2


def test_spares_that_do_not_work_are_passed_over(tmp_path):
    site = Site(tmp_path)
    site.off, site.cannot_install = {A}, {B}
    site.ray_up([A, B, C, D, E])
    site.run(30)
    assert site.in_ray == {C, D, E}


def test_hosts_with_nodes_are_started_before_blank_ones(tmp_path):
    site = Site(tmp_path)
    site.has_node = {C, D, E}
    site.ray_up([A, B, C, D, E])
    assert site.in_ray == {C, D, E}


@pytest.mark.parametrize("trouble", ["off", "cannot_join"])
def test_a_new_head_starts_no_blank_hosts_while_the_cluster_may_be_on_others(tmp_path, trouble):
    site = Site(tmp_path)
    site.has_node = {A, B, C}
    setattr(site, trouble, {A, B, C})
    site.ray_up([A, B, C, D, E, F])
    site.run(300)
    assert site.in_ray == set() and site.states[D] == "waiting"
    getattr(site, trouble).remove(A)
    site.run(600)
    assert site.in_ray >= {A, D, E}


def test_hosts_stay_with_the_earlier_head_while_one_that_has_left_cannot_join(tmp_path):
    site = Site(tmp_path)
    site.has_node, site.on_old_head, site.cannot_join = {A, B, C}, {A, B, C}, {A, B, C}
    for _ in range(2):
        site.ray_up([A, B, C])
        site.run(600)
        assert site.on_old_head == {B, C} and f"until {A} has started" in site.problems[B]
    site.cannot_join.clear()
    site.ray_up([A, B, C])
    assert site.in_ray == {A, B, C}


def test_a_name_in_place_of_an_address_is_the_same_host(tmp_path):
    site = Site(tmp_path)
    site.head.save_hosts_in_use(["127.0.0.1"])
    site.ray_up(["localhost"])
    assert site.head.hosts_in_use() == site.setups == ["localhost"]


def test_a_new_ssh_key_at_the_same_path_does_not_make_ray_replace_the_head(tmp_path):
    cluster, key = cluster_yaml([A]), tmp_path / "key"
    cluster["auth"]["ssh_private_key"] = str(key)
    cached = HostList.bootstrap_config(cluster)["provider"]
    with pytest.raises(click.ClickException, match=f"the ssh key {key} cannot be read"):
        HostList(cached, "name")
    for text in "old", "new":
        key.write_text(text)
        expected = hash_launch_conf({}, cluster["auth"])
        assert not _should_create_new_head(HEAD, expected, "head", HostList(cached, "name"))


def test_a_host_is_let_go_only_if_its_disk_has_no_node(site):
    site.has_node.add(D)
    site.idle = {A, B, C, D}
    site.ray_up([A, B, C, D], max_workers=3)
    site.run(600)
    assert (site.in_ray, site.drained) == ({A, B, C, D}, [])
    site.idle = {B}
    site.has_node.remove(B)
    site.run(600)
    assert (site.in_ray, site.drained) == ({A, C, D}, [B])


def test_a_host_that_leaves_the_list_stays_until_its_node_is_drained(site):
    site.ray_up([B, C, E])
    assert site.in_ray == {A, B, C} and "not in worker_ips" in site.problems[A]
    site.in_ray.remove(A)  # it reboots
    site.run(30)
    assert A in site.in_ray
    site.has_node.remove(A)
    site.run(120)
    assert (site.in_ray, site.drained) == ({B, C, E}, [A])
    assert site.head.hosts_in_use() == [B, C, E]


def test_a_host_that_is_gone_and_has_left_the_list_is_forgotten(site):
    site.cut_power(A)
    site.ray_up([B, C, D])
    site.run(30)
    assert site.head.hosts_in_use() == [B, C, D] and not site.problems


def test_the_launcher_finds_a_head_to_set_up_without_any_state_of_its_own():
    cluster = cluster_yaml([A], external_head_ip="198.51.100.1")
    provider = autoscaler_compat.provider_of(cluster)
    assert provider.non_terminated_nodes({"ray-node-type": "head"}) == [HEAD]
    assert "ray-runtime-config" not in provider.node_tags(HEAD)
    assert (provider.external_ip(HEAD), provider.internal_ip(HEAD)) == ("198.51.100.1", HEAD)
    with pytest.raises(click.ClickException, match="use `jetray down`"):
        provider.terminate_node(HEAD)


@pytest.mark.parametrize(
    ("listed", "error"), [(A, "a list of `worker_ips`"), ([A, A], "twice"), ([HEAD], "twice")]
)
def test_a_wrong_list_of_hosts_is_refused(listed, error):
    with pytest.raises(click.ClickException, match=error):
        cluster_yaml(listed)


def test_hosts_get_the_installed_source_and_the_kept_token_but_no_settings():
    mounts = [*cluster_yaml([])["file_mounts"], "~/.ray/auth_token", "~/own"]
    cluster, source = {"file_mounts": {at: at for at in mounts}}, Path("/releases/5f0c/source")
    assert worker_mounts(cluster, Path("/kept"), source) == (
        {
            "~/.ray/auth_token": "/kept",
            "~/own": "~/own",
            "~/jetray-releases/5f0c/source": str(source),
        },
        {"JETRAY_SOURCE": "~/jetray-releases/5f0c/source"},
    )
