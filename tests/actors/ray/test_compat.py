"""The private parts of Ray that jetray relies on. A failure here means that Ray changed.

No test here starts Ray.
"""

import inspect
import os
import pkgutil
import re
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray
from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray.core.generated import gcs_service_pb2
from ray.scripts import scripts

from jetray.actors.ray import agent_on_demand, agent_port, compat, die_with_parent

# Each function that `compat` calls or replaces, with its parameters.
FUNCTIONS = {
    "ray._private.grpc_utils.init_grpc_channel": "address options asynchronous credentials",
    "ray._private.node.Node.get_session_dir_path": "self",
    "ray._private.node.Node.start_api_server": (
        "self include_dashboard raise_on_failure gcs_is_passive"
    ),
    "ray._private.node.Node.start_log_monitor": "self",
    "ray._private.node.Node.start_monitor": "self",
    "ray._private.services._build_python_executable_command_memory_profileable": (
        "component session_dir unbuffered"
    ),
    "ray._private.services._site_flags": "",
    "ray._private.services.get_node": "gcs_address node_id",
    "ray._private.state.available_resources_per_node": "",
    "ray._private.utils.get_dashboard_dependency_error": "",
    "ray._private.utils.get_entrypoint_name": "",
    "ray._private.worker.listen_error_messages": "worker threads_stopped",
    "ray._raylet.setproctitle": "title",
    "ray.autoscaler._private.auth_token.load_local_token": "",
    "ray.core.generated.gcs_service_pb2_grpc.NodeInfoGcsServiceStub": "channel",
    "ray.scripts.scripts.get_ray_client_dependency_error": "",
}
# A replacement takes effect only while Ray looks the function up by this very expression.
CALLS = {
    "ray._private.node.Node.__init__": ["ray._private.services.get_node("],
    "ray._private.node.Node.start_head_processes": [
        "self.start_api_server(",
        "self.start_monitor(",
    ],
    "ray._private.node.Node.start_ray_processes": ["self.start_log_monitor("],
    "ray._private.node.Node.start_raylet": [
        "ray._private.services.start_raylet(",
        "runtime_env_agent_port=",
    ],
    "ray._private.services.start_raylet": [
        " _site_flags()",
        "*_build_python_executable_command_memory_profileable(",
        "ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT, session_dir",
        'f"--node-ip-address={node_ip_address}"',
        'f"--runtime-env-agent-port={runtime_env_agent_port}"',
        "ray._private.utils.get_dashboard_dependency_error()",
    ],
    "ray._private.services.start_api_server": [
        "ray._private.utils.get_dashboard_dependency_error()"
    ],
    "ray._private.worker.connect": ["target=listen_error_messages,"],
    "ray._private.worker.init": [
        "ray._private.utils.get_entrypoint_name()",
        'kwargs.pop("_node_ip_address"',
        'kwargs.pop("_temp_dir"',
    ],
    "ray.scripts.scripts": ["= get_ray_client_dependency_error()", '__name__ == "__main__"'],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_still_has_its_signature(name):
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters) == FUNCTIONS[name].split()


@pytest.mark.parametrize("caller", CALLS)
def test_ray_still_calls_what_is_replaced(caller):
    source = inspect.getsource(pkgutil.resolve_name(caller))
    assert [call for call in CALLS[caller] if call not in source] == []


def test_the_modules_of_a_worker_still_exist():
    assert [name for name in compat.WORKER_MODULES if not find_spec(name)] == []
    assert '"default_worker.py"' in inspect.getsource(Node)


def test_the_gcs_can_still_be_told_of_a_dead_raylet():
    service = gcs_service_pb2.DESCRIPTOR.services_by_name["NodeInfoGcsService"]
    assert service.methods_by_name["UnregisterNode"].input_type.name == "UnregisterNodeRequest"
    cause = {"reason": "UNEXPECTED_TERMINATION", "reason_message": "it is gone"}
    gcs_service_pb2.UnregisterNodeRequest(node_id=b"id", node_death_info=cause)
    assert hasattr(ray._private.worker.global_worker, "node")
    assert "self.cluster_id = " in inspect.getsource(Node)


def test_only_the_replaced_method_starts_the_api_server():
    """That process would look for a cloud's metadata service."""
    call = "services.start_api_server("
    assert call in inspect.getsource(Node.start_api_server)
    for module in ray._private.node, ray._private.worker:
        assert inspect.getsource(module).count(call) == (module is ray._private.node)


@pytest.mark.parametrize("user_code", [False, True])
def test_a_local_ray_starts_without_its_api_server(monkeypatch, tmp_path, user_code):
    originals, seen = dict(vars(Node)), {}

    def init(address, **options):
        replaced = {name for name, each in vars(Node).items() if each is not originals[name]}
        seen.update(options, address=address, replaced=replaced)
        assert Node.start_api_server(None, include_dashboard=False, raise_on_failure=False) is None
        assert isinstance(utils.get_dashboard_dependency_error(), ImportError)
        assert services._site_flags()[:3] == (
            die_with_parent.ARGUMENTS if user_code else ["client"]
        )
        for agent, last in {
            ray_constants.PROCESS_TYPE_DASHBOARD_AGENT: "import signal; signal.pause()",
            ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT: (
                agent_port.__file__ if user_code else agent_on_demand.__file__
            ),
        }.items():
            python = services._build_python_executable_command_memory_profileable(agent, "")
            assert python[1:4] == die_with_parent.ARGUMENTS and python[-1] == last

    monkeypatch.setattr(ray, "init", init)
    compat.init_local(tmp_path, "127.0.0.1", user_code, None if user_code else ["client"])
    assert seen == {
        "address": "local",
        "include_dashboard": False,
        "log_to_driver": user_code,
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(tmp_path),
        "replaced": {"start_api_server", "start_monitor"}
        | (set() if user_code else {"start_log_monitor"}),
    }
    assert dict(vars(Node)) == originals


@pytest.mark.parametrize("lives", [True, False])
def test_a_raylet_needs_no_agent_and_is_awaited_while_it_lives(monkeypatch, tmp_path, lives):
    node, late = ray.NodeID.from_random().hex(), RuntimeError("not registered")

    def start_raylet(node_id, session_dir, runtime_env_agent_port):
        assert runtime_env_agent_port
        for port in compat._UNUSED_AGENT_PORTS:
            name = getattr(ray._raylet, f"{port}_NAME")
            assert ray._raylet.wait_for_persisted_port(session_dir, node_id, name, 0) == -1
        return Mock(**{"process.poll.side_effect": [None, None, None if lives else 1]})

    def init(*_, **__):
        services.start_raylet(node, str(tmp_path), runtime_env_agent_port=0)
        services.get_node()

    monkeypatch.setattr(services, "start_raylet", start_raylet)
    monkeypatch.setattr(services, "get_node", Mock(side_effect=[late, late, {} if lives else late]))
    monkeypatch.setattr(compat, "_RAYLET_POLL_S", 0)
    monkeypatch.setattr(ray, "init", init)
    with nullcontext() if lives else pytest.raises(RuntimeError, match="not registered"):
        compat.init_local(tmp_path, "127.0.0.1", False, None)
    assert services.get_node.call_count == 3


def test_ray_is_not_started_if_its_api_server_cannot_be_left_out(monkeypatch, tmp_path):
    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(AttributeError, match="start_api_server"):
        compat.init_local(tmp_path, "127.0.0.1", False, None)


@pytest.mark.parametrize("client_server", [False, True])
def test_a_head_starts_as_if_the_dashboard_were_absent(monkeypatch, client_server):
    original, seen = scripts.get_ray_client_dependency_error, []

    def cli():
        assert isinstance(utils.get_dashboard_dependency_error(), ImportError)
        seen.append(scripts.get_ray_client_dependency_error is original)

    monkeypatch.setattr(scripts, "cli", cli)
    compat.run_cli_without_dashboard(client_server)
    assert seen == [client_server]


def test_every_symbol_that_compat_imports_or_replaces_is_named_here():
    source, named = Path(compat.__file__).read_text(), Path(__file__).read_text()
    imported = re.findall(r"from ray\.\S+ import ([\w, ]+)", source)
    replaced = re.findall(r'"[\w.{}]+\.(\w+)":', source)
    symbols = {*replaced, *(name.strip() for names in imported for name in names.split(","))}
    assert "start_api_server" in symbols
    assert [symbol for symbol in symbols if symbol not in named] == []


def test_a_ray_client_is_told_the_sum_of_the_free_resources(monkeypatch):
    assert not compat.is_client()
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 3.0})
    assert compat.free_resources() == [{"CPU": 3.0}]


def test_ray_still_does_without_pydantic():
    code = "from jetray.actors.ray import compat; compat.hide_optional_libraries()\n"
    code += "import ray._common.pydantic_compat as found; assert not found.PYDANTIC_INSTALLED"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_compat_does_not_import_ray():
    code = "import sys, jetray.actors.ray.compat; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("token", ["", "sesame"])
def test_the_token_in_use_is_known(tmp_path, token):
    """It comes from `AuthenticationTokenLoader`."""
    code = "from jetray.actors.ray import compat; print(compat.auth_token_in_use())"
    if token:
        (tmp_path / ".ray").mkdir()
        (tmp_path / ".ray/auth_token").write_text(token)
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"RAY_AUTH_MODE": "token", "HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).decode().strip() == token
