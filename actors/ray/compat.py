"""The uses of private APIs of Ray. `tests/actors/ray/test_compat.py` names each symbol.

The exception is the autoscaler, whose private uses are in `autoscaler_compat.py`.

Importing this module does not import Ray, which reads its settings at that moment. If Ray renames
a function that is replaced here, the replacement raises before Ray is started.
"""

import inspect
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from jetray.actors.ray import agent_on_demand, agent_port, die_with_parent

CLI_MODULE = "ray.scripts.scripts"  # `python -m` runs it as the `ray` command
# What a worker imports besides `ray`, before it runs an actor.
WORKER_MODULES = (
    "ray._common.pydantic_compat",
    "ray._common.usage.usage_lib",
    "ray._private.arrow_serialization",
    "ray._private.workers.default_worker",
)

_RAYLET_POLL_S = 0.1
_OPTIONAL_LIBRARIES = "pydantic", "pyarrow"
# Ray then acts as it does where the dashboard's libraries are not installed.
_NO_DASHBOARD = {"ray._private.utils.get_dashboard_dependency_error": ImportError()}
# The raylet insists on starting both agents, and exits if one does. This ignores their arguments.
_IDLE_AGENT = ["-I", "-S", "-c", "import signal; signal.pause()"]
# The ports that the dashboard's agent would report. Each is given as -1, which means none.
_UNUSED_AGENT_PORTS = "METRICS_AGENT_PORT", "METRICS_EXPORT_PORT", "DASHBOARD_AGENT_LISTEN_PORT"


def init_local(
    temp_dir: Path, address: str, user_code: bool, fork_client: list[str] | None, **options: Any
) -> None:
    """Start a Ray that has no API server, autoscaler or dashboard agent.

    The API server is the part of Ray that looks for a cloud's metadata service. Only for
    `user_code` does Ray have its log monitor. Without it, the agent that sets up a `runtime_env`
    starts when it is first needed.
    `fork_client` has the interpreter's arguments for a worker that a fork server is to run.
    """
    import ray
    from ray._private import services
    from ray._private.ray_constants import PROCESS_TYPE_RUNTIME_ENV_AGENT

    def agent_python(component: str, *_: object) -> list[str]:
        arguments = agent_port.ARGUMENTS if user_code else agent_on_demand.ARGUMENTS
        is_idle = component != PROCESS_TYPE_RUNTIME_ENV_AGENT
        return [
            sys.executable,
            *die_with_parent.ARGUMENTS,
            *(_IDLE_AGENT if is_idle else arguments),
        ]

    worker_arguments = fork_client or die_with_parent.ARGUMENTS + services._site_flags()
    results: dict[str, object] = {
        "ray._private.node.Node.start_api_server": None,
        "ray._private.node.Node.start_monitor": None,
        "ray._private.services._site_flags": worker_arguments,
    }
    if not user_code:
        results["ray._private.node.Node.start_log_monitor"] = None
    agents = {
        "ray._private.services._build_python_executable_command_memory_profileable": agent_python
    }
    options.update(_node_ip_address=address, _temp_dir=str(temp_dir))
    with _returning(results | _NO_DASHBOARD), _replacing(agents), _slow_raylet_allowed(address):
        ray.init("local", include_dashboard=False, log_to_driver=user_code, **options)


def hide_optional_libraries() -> None:
    """Make this process act as if pydantic and pyarrow were not installed, which Ray allows for.

    Ray would import them in every worker, only to be able to pickle a user's models and tables.
    Each costs about 0.2 s, and 10 MB or more.
    """
    for name in _OPTIONAL_LIBRARIES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def reveal_optional_libraries() -> None:
    """Undo `hide_optional_libraries`, for a user's code."""
    for name in _OPTIONAL_LIBRARIES:
        if sys.modules.get(name, True) is None:
            del sys.modules[name]


def connect(address: str, entrypoint: str, **options: Any) -> None:
    """Join a running Ray, under the name `entrypoint`.

    Ray would otherwise show this process's command line, with any secret in it, on its dashboard.
    Its notices about actors that have died are not printed, since the caller reports those.
    """
    import ray

    results = {
        "ray._private.utils.get_entrypoint_name": entrypoint,
        "ray._private.worker.listen_error_messages": None,
    }
    with _returning(results):
        ray.init(address, **options)


def is_client() -> bool:
    """Whether this process has joined Ray by a `ray://` address, and so is on none of its nodes."""
    from ray.util import client

    return bool(client.ray.is_connected())  # type: ignore[no-untyped-call]


def free_resources() -> list[dict[str, float]]:
    """Return what is free on each living node. It may be a second old.

    A `ray://` client is told only the sum.
    """
    import ray
    from ray._private.state import available_resources_per_node

    if is_client():
        return [ray.available_resources()]
    return list(available_resources_per_node().values())  # type: ignore[no-untyped-call]


def session_directory() -> str:
    """Return this machine's directory for the running Ray's temporary files."""
    from ray._private.worker import global_worker

    return str(global_worker.node.get_session_dir_path())  # type: ignore[union-attr]


def worker_log_files(session: Path, worker_id: str) -> list[Path]:
    """List the log files that Ray has made for one worker process, which has ended.

    Two have only its pid in their names. They are left out if any other worker has had that pid.
    """
    logs = session / "logs"
    folders = logs, logs / "old"  # where the log monitor moves some
    own = [path for folder in folders for path in folder.glob(f"*worker-{worker_id}[-_]*")]
    for core_log in logs.glob(f"python-core-worker-{worker_id}_*.log"):
        pid = core_log.stem.rpartition("_")[2]
        if list(logs.glob(f"python-core-*_{pid}.log")) == [core_log]:
            own += logs.glob(f"events/event_CORE_WORKER_{pid}.log")
            own += logs.glob(f"export_events/event_EXPORT_TASK_{pid}.log")
    return own


def run_cli_without_dashboard(client_server: bool) -> None:
    """Run the `ray` command as if the dashboard, and perhaps the `ray://` server, were absent."""
    from ray.scripts import scripts

    no_server = {f"{CLI_MODULE}.get_ray_client_dependency_error": ImportError()}
    with _returning(_NO_DASHBOARD if client_server else _NO_DASHBOARD | no_server):
        scripts.cli()


def unregister_node(gcs_address: str, ray_node: str, reason: str, timeout_s: float) -> None:
    """Tell the GCS that a raylet is dead, as the raylet itself would have."""
    from ray._private.grpc_utils import init_grpc_channel
    from ray._private.worker import global_worker
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    request = gcs_service_pb2.UnregisterNodeRequest(  # type: ignore[attr-defined]
        node_id=bytes.fromhex(ray_node),
        node_death_info={"reason": "UNEXPECTED_TERMINATION", "reason_message": reason},
    )
    metadata = [("ray_cluster_id", global_worker.node.cluster_id.hex())]  # type: ignore[union-attr]
    with init_grpc_channel(gcs_address) as channel:
        stub = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel)  # type: ignore[no-untyped-call]
        stub.UnregisterNode(request, timeout=timeout_s, metadata=metadata)


def set_process_title(title: str) -> None:
    from ray._raylet import setproctitle  # type: ignore[attr-defined]

    setproctitle(title)


def load_auth_token() -> str:
    """Return the token that Ray uses on this host. Raises Ray's `AuthenticationError`."""
    from ray.autoscaler._private.auth_token import load_local_token

    return load_local_token()


def auth_token_in_use() -> str:
    """Return the token that this process presents to Ray, or "" if there is none."""
    import ray
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    loader = AuthenticationTokenLoader.instance()
    with suppress(ray.exceptions.AuthenticationError):
        if loader.has_token():
            return str(loader.get_raw_token())
    return ""


@contextmanager
def _slow_raylet_allowed(address: str) -> Iterator[None]:
    """Within the block, let a new raylet take as long to start as a busy machine needs.

    It is told its agents' ports, since it aborts if they take 15 s to choose their own. And it is
    awaited for as long as it lives, where Ray would give up after 30 s.
    """
    services, _raylet = map(pkgutil.resolve_name, ["ray._private.services", "ray._raylet"])
    start_raylet, get_node, raylets = services.start_raylet, services.get_node, []

    def start_with_ports(*given: Any, **named: Any) -> Any:
        arguments = inspect.signature(start_raylet).bind(*given, **named).arguments
        for port in _UNUSED_AGENT_PORTS:
            name = getattr(_raylet, f"{port}_NAME")
            _raylet.persist_port(arguments["session_dir"], arguments["node_id"], name, -1)
        named["runtime_env_agent_port"] = agent_port.reserve(address)
        raylets.append(start_raylet(*given, **named))
        return raylets[-1]

    def await_node(*given: Any) -> Any:
        while any(raylet.process.poll() is None for raylet in raylets):
            with suppress(RuntimeError):  # it has not registered yet
                return get_node(*given)
            time.sleep(_RAYLET_POLL_S)
        return get_node(*given)

    services.start_raylet, services.get_node = start_with_ports, await_node
    try:
        yield
    finally:
        services.start_raylet, services.get_node = start_raylet, get_node


def _returning(results: Mapping[str, object]) -> AbstractContextManager[None]:
    """Within the block, make each named function do nothing but return a fixed result."""
    return _replacing(
        {name: lambda *_, result=result, **__: result for name, result in results.items()}
    )


@contextmanager
def _replacing(replacements: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """Within the block, replace each named function."""
    with ExitStack() as restore:
        for function, replacement in replacements.items():
            path, _, name = function.rpartition(".")
            owner = pkgutil.resolve_name(path)
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield
