"""`jetray down`: stop every host of a `ray up` cluster, over ssh.

`ray down` cannot stop a list of addresses. Nothing is stopped before the operator has been told
which memory streams that would empty.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import yaml

from jetray.actors.hosts import ssh
from jetray.actors.hosts.memory_replicas import FORCE_VARIABLE
from jetray.actors.ray import compat
from jetray.cli.deploy import memory_loss

HOSTS_AT_ONCE = 16
_STOP_HEAD = "jetray host stop --forget-ray"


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
        listed = provider["type"] == "local" or "worker_ips" in provider
        head, workers = (provider["head_ip"], provider["worker_ips"]) if listed else ("", [])
    except (yaml.YAMLError, KeyError, TypeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else "it is not YAML with keys"
        raise click.ClickException(f"{file} is not a file for `ray up`: {why}") from None
    jump_host = provider.get("external_head_ip")
    if listed:  # a host that has left the list may still hold a node
        in_use = _printed_list(_run(auth, None, jump_host or head, "jetray host list"))
        workers = list(dict.fromkeys([*workers, *(in_use or [])]))
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as threads:
        lists = threads.map(lambda at: _run(auth, jump_host, at, "jetray host memory"), workers)
        results = dict(zip(workers, lists, strict=True))
    asked = {at: done for at, done in results.items() if done.returncode != ssh.UNREACHABLE}
    loss = _memory_loss(asked) if listed else "Stopping empties any memory streams and consumers."
    if loss and yes and not force:
        raise click.ClickException(f"{loss} Back them up, or pass --force")
    if loss:
        click.echo(loss)
    if not yes:
        click.confirm(f"Stop every host of {cluster.get('cluster_name', file)}?", abort=True)
    # The head goes first, or its autoscaler would start the others again.
    if not listed:  # a cloud stops the machines themselves
        ray = [sys.executable, "-m", compat.CLI_MODULE]
        subprocess.call([*ray, "exec", str(file), _STOP_HEAD])  # it fails if the head is off
        sys.exit(subprocess.call([*ray, "down", "--yes", str(file)]))

    def stop_worker(address: str) -> str | None:
        # A host that could not be asked what it has in memory makes that check by itself.
        forced = f"{FORCE_VARIABLE}=1 " if force or address in asked else ""
        return ssh.problem(_run(auth, jump_host, address, f"{forced}jetray host stop"))

    problems = {head: ssh.problem(_run(auth, None, jump_host or head, _STOP_HEAD))}
    with ThreadPoolExecutor(HOSTS_AT_ONCE) as threads:
        problems |= zip(workers, threads.map(stop_worker, workers), strict=True)
    for address, problem in problems.items():
        click.echo(f"{address}: {problem or 'stopped'}")
    if failed := [address for address, problem in problems.items() if problem]:
        raise click.ClickException(f"{', '.join(failed)} may still be running")


def _memory_loss(asked: dict[str, ssh.Result]) -> str:
    """Say what stopping would empty, from each host's answer to `jetray host memory`."""
    names: set[str] = set()
    unknown = []
    for address, done in asked.items():
        if (listed := _printed_list(done)) is None:
            unknown.append(address)
        else:
            names.update(listed)
    return memory_loss.warning(sorted(names), unknown)


def _printed_list(done: ssh.Result) -> list[str] | None:
    """Return the JSON list among a command's lines, or None if the command failed."""
    lists = [line for line in done.stdout.splitlines() if line.startswith(('["', "[]"))]
    return json.loads(lists[-1]) if lists and not done.returncode else None


def _run(auth: dict[str, Any], jump_host: str | None, address: str, command: str) -> ssh.Result:
    # A host that was never set up has nothing to list or stop.
    script = f"if command -v jetray >/dev/null; then {command}; else echo '[]'; fi"
    return ssh.run(auth, address, script, jump_host)
