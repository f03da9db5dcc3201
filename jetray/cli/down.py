"""`jetray down`. With a list of addresses, `ray down` would leave the workers running."""

import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml

CONNECT_S = 10
STOP_S = 90
HOSTS_AT_ONCE = 16


@click.command()
@click.argument("file", type=click.Path(path_type=Path), default="cluster.yaml")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def down(file: Path, yes: bool) -> None:
    """Stop every host of a `ray up` cluster. The data stays, and `ray up` brings it back."""
    try:
        cluster = yaml.safe_load(file.read_bytes())
        provider, auth = cluster["provider"], cluster["auth"]
        listed = provider["type"] == "local"
        head, workers = (provider["head_ip"], provider["worker_ips"]) if listed else ("", [])
    except (yaml.YAMLError, KeyError, TypeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else "it is not YAML with keys"
        raise click.ClickException(f"{file} is not a file for `ray up`: {why}") from None
    if not yes:
        click.confirm(f"Stop every host of {cluster.get('cluster_name', file)}?", abort=True)
    if not listed:  # a cloud stops the machines themselves
        command = [sys.executable, "-m", "ray.scripts.scripts", "down", "--yes", str(file)]
        sys.exit(subprocess.call(command))
    gate = provider.get("external_head_ip")
    # The head goes first, or its autoscaler would start the others again.
    problems = {head: _stop(auth, None, gate or head, "--forget-ray")}
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as threads:
        problems |= zip(workers, threads.map(partial(_stop, auth, gate), workers), strict=True)
    for address, problem in problems.items():
        click.echo(f"{address}: {problem or 'stopped'}")
    if failed := [address for address, problem in problems.items() if problem]:
        raise click.ClickException(f"{', '.join(failed)} may still be running")


def _stop(auth: dict[str, Any], gate: str | None, address: str, *options: str) -> str | None:
    """Returns what went wrong, if anything."""
    # As Ray runs its commands. A host that was never set up has nothing to stop.
    script = f"if command -v jetray >/dev/null; then jetray host stop {' '.join(options)}; fi"
    remote = shlex.join(["bash", "--login", "-i", "-c", f". ~/.bashrc; {script}"])
    proxy = auth.get("ssh_proxy_command")
    if gate:
        proxy = shlex.join([*_ssh(auth, proxy), "-W", "%h:%p", "--", gate])
    try:
        done = subprocess.run(
            [*_ssh(auth, proxy), "--", address, remote],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=STOP_S,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {STOP_S} s"
    return (done.stderr.strip().splitlines() or ["failed"])[-1] if done.returncode else None


def _ssh(auth: dict[str, Any], proxy: str | None) -> list[str]:
    """Host keys are treated as `ray up` treated them, which recorded none."""
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={CONNECT_S}",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        *([f"User={auth['ssh_user']}"] if "ssh_user" in auth else []),
        *([f"ProxyCommand={proxy}"] if proxy else []),
    ]
    key = (
        ["-i", str(Path(auth["ssh_private_key"]).expanduser())] if "ssh_private_key" in auth else []
    )
    return ["ssh", *key, *(f"-o{option}" for option in options)]
