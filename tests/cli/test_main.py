"""The list of commands, each of which is imported only when it is used."""

import subprocess
import sys

import pytest

from jetray.cli.main import COMMANDS, main


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_listed_under_its_own_name(name):
    assert main.commands[name].name == name


def test_up_imports_no_library_of_another_command():
    code = "import sys, jetray.cli.main as cli; cli.main.commands['up']; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = set(done.stdout.split())
    assert "jetray.cli.deploy.up" in modules
    assert not modules & {"aiohttp", "nats", "ray", "jetray.cli.backup", "jetray.workers"}
