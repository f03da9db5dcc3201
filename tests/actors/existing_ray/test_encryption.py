"""No secret crosses Ray as it is."""

import pytest

from jetray.actors.data_dir import bootstrap
from jetray.actors.existing_ray import encryption
from jetray.actors.hosts import host_calls, host_dir
from jetray.actors.hosts.host_calls import HostError
from tests.support.modes import is_open_to_others


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv(host_dir.DATA_DIR_VARIABLE, str(tmp_path / "data"))
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".jetray/host.key"


def call(host_key, function, *arguments):
    """Returns a call's result, the host's key, and all that Ray would carry."""
    keys = encryption.KeyPair()
    request = keys.encode(host_calls.encode_call(function, arguments), host_key)
    encoded = encryption.answer(request)
    answer, host_key = keys.decode(encoded)
    return host_calls.decode_answer(function, answer), host_key, request + encoded


def test_neither_a_call_nor_its_answer_shows_a_secret(key_file):
    cluster = bootstrap.new_cluster_identity()
    _, key, _ = call(None, host_dir.probe)
    created, _, sent = call(key, host_dir.create_node, cluster)
    call(key, host_dir.write_node_spec, cluster, created.node, "n1", b"")
    probe, _, answered = call(None, host_dir.probe)
    assert probe.cluster == cluster and cluster.secret.encode() not in sent + answered
    assert not is_open_to_others(key_file)


def test_a_damaged_key_is_replaced_and_a_call_to_the_old_one_says_so(key_file):
    _, old, _ = call(None, host_dir.probe)
    key_file.write_bytes(b"")
    with pytest.raises(HostError, match="a key that has changed"):
        call(old, host_dir.write_mark, "mark")
    assert call(None, host_dir.probe)[1] != old


def test_a_home_that_cannot_be_written_is_named(key_file, monkeypatch):
    monkeypatch.setenv("HOME", "/proc/none")
    with pytest.raises(
        HostError, match=r"cannot write to /proc/none/\.jetray.*start Ray with a HOME"
    ):
        call(None, host_dir.probe)
