"""Ray's real updater, as jetray drives it. A script stands in for ssh, and runs commands here."""

import os
import sys

import pytest

from jetray.actors.hosts.autoscaler.remote import HostError, Inspection, Remote
from jetray.actors.hosts.head_state import HeadState
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.ray import autoscaler_compat
from tests.actors.hosts.autoscaler.test_hosts import HEAD, A, cluster_yaml
from tests.support import tools

SSH = f"""#!{sys.executable}
import os, sys
after = next(i for i, word in enumerate(sys.argv) if word.endswith("{A}")) + 1
os.chdir(os.environ["HOME"])
os.execvp("sh", ["sh", "-c", " ".join(sys.argv[after:])])
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    tools.require_program("rsync")
    for name in "bin", "home":
        (tmp_path / name).mkdir()
    (tmp_path / "bin/ssh").write_text(SSH)
    (tmp_path / "bin/ssh").chmod(0o700)
    (tmp_path / "home/.bashrc").touch()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("JETRAY_DATA", raising=False)
    return tmp_path / "home"


def remote_with(home, **commands):
    head = HeadState(HostDir(home.parent / "head"))
    head.create(HEAD, "kept token")
    cluster = cluster_yaml([A]) | {"file_mounts": {}} | commands
    autoscaler_compat.provider_of(cluster).take([A], "host")
    return Remote(cluster, head, "0123", HEAD)


def test_a_host_gets_the_kept_token_and_runs_its_setup_every_time(home):
    remote = remote_with(
        home,
        worker_setup_commands=["echo again >> setups"],
        worker_start_ray_commands=['echo "$RAY_HEAD_IP $JETRAY_HEAD_ID" > started'],
    )
    for step in remote.set_up, remote.set_up, remote.start:
        step(A)
    assert (home / ".ray/auth_token").read_text() == "kept token"
    assert (home / "setups").read_text() == "again\nagain\n"
    assert (home / "started").read_text() == f"{HEAD} 0123\n"


def test_a_failed_command_is_reported_with_its_last_line_and_its_log(home):
    remote = remote_with(home, worker_start_ray_commands=["echo first; echo no space left; false"])
    with pytest.raises(HostError, match=rf"its start failed: no space left \(see .*{A}.start.log"):
        remote.start(A)


def test_a_node_is_found_where_the_hosts_profile_puts_its_data(home):
    remote = remote_with(home)
    assert remote.inspect(A) == Inspection(has_node=False, runs_ray=False)
    (home / "my disk/node").mkdir(parents=True)
    (home / "my disk/node/node.copy.json").touch()
    (home / "my disk/host.pid").write_text("1")  # from before a power cut
    (home / ".bashrc").write_text('export JETRAY_DATA="$HOME/my disk"')
    assert remote.inspect(A) == Inspection(has_node=True, runs_ray=False)
