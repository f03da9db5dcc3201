"""The supervisor and a host understand each other when one of them is a release ahead."""

import pytest
from msgspec import Struct, msgpack

from jetray.actors.data_dir import bootstrap
from jetray.actors.hosts import host_calls, host_dir
from jetray.actors.hosts.host_calls import HostError


class NewerProbe(Struct):
    data_dir: str
    node: str | None
    added: int = 7


def newer_probe(added: int) -> NewerProbe: ...


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv(host_dir.DATA_DIR_VARIABLE, str(tmp_path))
    return host_dir.HostDir(tmp_path)


def call(function, *arguments, name=None):
    request = msgpack.decode(host_calls.encode_call(function, arguments))
    request |= {"function": name or request["function"], "added": True}
    return host_calls.decode_answer(function, host_calls.answer(msgpack.encode(request)))


def test_arguments_and_fields_that_one_end_lacks_are_ignored(directory):
    answer = call(newer_probe, 1, name=f"{host_dir.__name__}:probe")
    assert answer == NewerProbe(str(directory.data), None, 7)


def test_a_function_that_the_host_lacks_is_named(directory):
    with pytest.raises(HostError, match=r"its jetray cannot run .*:added"):
        call(newer_probe, 1, name=f"{host_dir.__name__}:added")


def test_a_spec_is_written_as_it_was_sent_and_only_for_its_own_node(directory):
    cluster, spec = bootstrap.new_cluster_identity(), msgpack.encode({"added": 1})
    node = call(host_dir.create_node, cluster, "n1").node
    with pytest.raises(HostError, match="no longer holds the node other"):
        call(host_dir.write_node_spec, cluster, "other", "n2", spec)
    call(host_dir.write_node_spec, cluster, node, "n1", spec)
    assert directory.spec.read_bytes() == spec
    assert (call(host_dir.probe).name, call(host_dir.probe).cluster) == ("n1", cluster)
