"""Where the files under test are, and the programs that tools.mk sets up to check them."""

import re
import subprocess

from loadtest.brokers import ROOT

DOCKERFILE = ROOT / "deploy/Dockerfile"
COMPOSE_FILE = ROOT / "deploy/compose.yaml"
UNIT = ROOT / "deploy/jetray.service"
MANIFEST = ROOT / "deploy/kuberay.yaml"
MANUAL = ROOT / "docs/operations/containers.md"

TOOLS = ROOT / ".tools/containers"


def tool(name):
    built = TOOLS / "bin" / name
    return built if built.exists() else TOOLS / "conda/bin" / name


def run(*command, **options):
    """Returns the output of a command, which must succeed."""
    command = [str(part) for part in command]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


def shell_blocks(*headings):
    """The shell examples of one section of the manual, such as ("systemd", "First start")."""
    text = MANUAL.read_text()
    for level, heading in enumerate(headings, 2):
        section = rf"^#{{{level}}} {re.escape(heading)}\n(.*?)(?=^#{{2,{level}}} |\Z)"
        [text] = re.findall(section, text, re.M | re.S)
    return re.findall(r"```sh\n(.*?)```", text, re.S)
