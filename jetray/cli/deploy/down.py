"""`jetray down`: stop every host of a `ray up` cluster, over ssh.

With a list of addresses, `ray down` would leave the workers running. Nothing is stopped before the
operator has been told which memory streams that would empty.
"""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import yaml

from jetray.actors.hosts.memory_replicas import FORCE_VARIABLE
from jetray.actors.ray import compat
from jetray.meta.api.node_removal import summarize_reasons
from jetray.terminal import plain

CONNECT_TIMEOUT_S = 10
STOP_TIMEOUT_S = 90
HOSTS_AT_ONCE = 16
_SSH_FAILED = 255

_Result = subprocess.CompletedProcess[str]


@click.command()
@click.argument("file", type=click.Path(path_type=Path), default="cluster.yaml")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="With --yes, stop even if memory streams are emptied.")
def down(file: Path, yes: bool, force: bool) -> None:
    """Stop every host of a `ray up` cluster. The data on disk stays, and `ray up` brings it back.

    Streams and consumers that are kept in memory are emptied, so they are listed first.
    """
    try:
        cluster = yaml.safe_load(file.read_bytes())
        provider, auth = cluster["provider"], cluster["auth"]
        listed = provider["type"] == "local"
        head, workers = (provider["head_ip"], provider["worker_ips"]) if listed else ("", [])
    except (yaml.YAMLError, KeyError, TypeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else "it is not YAML with keys"
        raise click.ClickException(f"{file} is not a file for `ray up`: {why}") from None
    jump_host = provider.get("external_head_ip")
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as threads:
        lists = threads.map(lambda at: _run(auth, jump_host, at, "jetray host memory"), workers)
        results = dict(zip(workers, lists, strict=True))
    asked = {at: done for at, done in results.items() if done.returncode != _SSH_FAILED}
    loss = _memory_loss(asked) if listed else "Stopping empties any memory streams and consumers."
    if loss and yes and not force:
        raise click.ClickException(f"{loss} Back them up, or pass --force")
    if loss:
        click.echo(loss)
    if not yes:
        click.confirm(f"Stop every host of {cluster.get('cluster_name', file)}?", abort=True)
    if not listed:  # a cloud stops the machines themselves
        command = [sys.executable, "-m", compat.CLI_MODULE, "down", "--yes", str(file)]
        sys.exit(subprocess.call(command))

    def stop_worker(address: str) -> str | None:
        # A host that could not be asked what it has in memory makes that check by itself.
        forced = f"{FORCE_VARIABLE}=1 " if force or address in asked else ""
        return _problem(_run(auth, jump_host, address, f"{forced}jetray host stop"))

    # The head goes first, or its autoscaler would start the others again.
    head_result = _run(auth, None, jump_host or head, "jetray host stop --forget-ray")
    problems = {head: _problem(head_result)}
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as threads:
        problems |= zip(workers, threads.map(stop_worker, workers), strict=True)
    for address, problem in problems.items():
        click.echo(f"{address}: {problem or 'stopped'}")
    if failed := [address for address, problem in problems.items() if problem]:
        raise click.ClickException(f"{', '.join(failed)} may still be running")


def _memory_loss(asked: dict[str, _Result]) -> str | None:
    """Say what stopping would empty, from each host's answer to `jetray host memory`."""
    names: set[str] = set()
    unknown = []
    for address, done in asked.items():
        # A login shell may print lines of its own.
        lists = [line for line in done.stdout.splitlines() if line.startswith(('["', "[]"))]
        if done.returncode or not lists:
            unknown.append(address)
        else:
            names.update(json.loads(lists[-1]))
    losses = []
    if names:
        summary = summarize_reasons(sorted(names))
        losses.append(f"Stopping empties what is kept in memory: {summary}.")
    if unknown:
        losses.append(
            f"Stopping empties any memory streams and consumers on {', '.join(unknown)},"
            " whose jetray could not list them; an older one cannot."
        )
    return plain(" ".join(losses)) or None


def _problem(done: _Result) -> str | None:
    return (done.stderr.strip().splitlines() or ["failed"])[-1] if done.returncode else None


def _run(auth: dict[str, Any], jump_host: str | None, address: str, command: str) -> _Result:
    """Run a command on a host over ssh, in a login shell as Ray does."""
    # A host that was never set up has nothing to list or stop.
    script = f"if command -v jetray >/dev/null; then {command}; else echo '[]'; fi"
    remote = shlex.join(["bash", "--login", "-i", "-c", f". ~/.bashrc; {script}"])
    proxy = auth.get("ssh_proxy_command")
    if jump_host:
        proxy = shlex.join([*_ssh(auth, proxy), "-W", "%h:%p", "--", jump_host])
    try:
        return subprocess.run(
            [*_ssh(auth, proxy), "--", address, remote],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=STOP_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return _Result([], _SSH_FAILED, "", f"no answer in {STOP_TIMEOUT_S} s")


def _ssh(auth: dict[str, Any], proxy: str | None) -> list[str]:
    """Return the `ssh` command line. It checks no host keys, since `ray up` recorded none."""
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={CONNECT_TIMEOUT_S}",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        *([f"User={auth['ssh_user']}"] if "ssh_user" in auth else []),
        *([f"ProxyCommand={proxy}"] if proxy else []),
    ]
    key_file = auth.get("ssh_private_key")
    key = ["-i", str(Path(key_file).expanduser())] if key_file else []
    return ["ssh", *key, *(f"-o{option}" for option in options)]
