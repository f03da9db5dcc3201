"""Runs a shell command on a host over ssh, as Ray does, with the `auth` of a cluster's YAML."""

import shlex
import subprocess
from pathlib import Path
from typing import Any

from jetray.actors.hosts.limits import SSH_COMMAND_TIMEOUT_S, SSH_CONNECT_TIMEOUT_S

UNREACHABLE = 255  # ssh's own exit status

Result = subprocess.CompletedProcess[str]


def run(auth: dict[str, Any], address: str, script: str, jump_host: str | None = None) -> Result:
    """Run a script in a login shell. That may print lines of its own before the script's."""
    remote = shlex.join(["bash", "--login", "-i", "-c", f". ~/.bashrc; {script}"])
    proxy = auth.get("ssh_proxy_command")
    if jump_host:
        proxy = shlex.join([*_command(auth, proxy), "-W", "%h:%p", "--", jump_host])
    try:
        return subprocess.run(
            [*_command(auth, proxy), "--", address, remote],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SSH_COMMAND_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Result([], UNREACHABLE, "", f"no answer in {SSH_COMMAND_TIMEOUT_S} s")


def problem(result: Result) -> str | None:
    """Return the last line of a failed command's errors, or None if it succeeded."""
    lines = [line for line in result.stderr.strip().splitlines() if line not in ("logout", "exit")]
    return (lines or ["failed"])[-1] if result.returncode else None


def _command(auth: dict[str, Any], proxy: str | None) -> list[str]:
    """Return the `ssh` command line. It checks no host keys, since `ray up` recorded none."""
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={SSH_CONNECT_TIMEOUT_S}",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        *([f"User={auth['ssh_user']}"] if "ssh_user" in auth else []),
        *([f"ProxyCommand={proxy}"] if proxy else []),
    ]
    key_file = auth.get("ssh_private_key")
    key = ["-i", str(Path(key_file).expanduser())] if key_file else []
    return ["ssh", *key, *(f"-o{option}" for option in options)]
