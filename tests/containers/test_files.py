"""The files in deploy/ agree with one another, and with the code."""

import json
import re
import shlex
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import click
import pytest
import yaml

from jetray.cli.main import main
from loadtest.brokers import ROOT
from tests.containers.files import COMPOSE_FILE, DOCKERFILE, MANIFEST, MANUAL, UNIT

OBJECTS = list(yaml.safe_load_all(MANIFEST.read_text()))
[CLUSTER] = [each["spec"] for each in OBJECTS if each["kind"] == "RayCluster"]
HEAD = CLUSTER["headGroupSpec"]["template"]["spec"]
STORAGE = [group["template"]["spec"] for group in CLUSTER["workerGroupSpecs"]]
[SERVICE] = yaml.safe_load(COMPOSE_FILE.read_text())["services"].values()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE.read_text(), re.M)[-1]


def directive(name):
    [value] = re.findall(rf"^{name}=(.*)", UNIT.read_text(), re.M)
    return value


def deploy_command():
    [script] = HEAD["containers"][1]["args"]
    return shlex.split(re.search(r"jetray deploy.*?(?=&&)", script.replace("\\\n", ""))[0])


def stop_command():
    return STORAGE[0]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]


def parse(words):
    """Returns the options that `jetray` finds in a command, without running it."""
    command, (_, *words) = main, words
    while isinstance(command, click.Group):
        command, words = command.commands[words[0]], words[1:]
    options, left, _ = command.make_parser(click.Context(command)).parse_args(words)
    assert not left
    return options


@pytest.mark.parametrize(
    "words",
    [
        json.loads(instruction("ENTRYPOINT")) + json.loads(instruction("CMD")),
        shlex.split(directive("ExecStart")),
        shlex.split(directive("ExecReload")),
        deploy_command(),
        stop_command(),
    ],
    ids=["image", "unit", "reload", "deploy", "preStop"],
)
def test_each_command_has_only_options_that_exist(words):
    assert parse(words)


def test_every_file_names_the_image_of_this_version():
    files = DOCKERFILE, COMPOSE_FILE, MANIFEST, MANUAL
    tags = [set(re.findall(r"\bjetray:(\d+\.[\d.]+)", file.read_text())) for file in files]
    assert tags == [{PROJECT["version"]}] * len(files)


def test_the_manifest_names_the_locked_version_of_ray():
    assert CLUSTER["rayVersion"] == version("ray")


def test_the_pods_run_as_the_images_user():
    for pod in HEAD, *STORAGE:
        assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == instruction("USER")


def test_each_pod_has_a_claim_of_its_own_where_the_image_keeps_its_data():
    used = []
    for pod in HEAD, *STORAGE:
        mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
        [volume] = [
            each for each in pod["volumes"] if each["name"] == mounts[instruction("VOLUME")]
        ]
        used.append(volume["persistentVolumeClaim"]["claimName"])
    claims = [each for each in OBJECTS if each["kind"] == "PersistentVolumeClaim"]
    assert used == [claim["metadata"]["name"] for claim in claims]
    assert {group["maxReplicas"] for group in CLUSTER["workerGroupSpecs"]} == {1}
    assert f"data:{instruction('VOLUME')}" in SERVICE["volumes"]


def test_the_budget_and_the_deploy_command_count_the_storage_pods():
    [budget] = [each["spec"] for each in OBJECTS if each["kind"] == "PodDisruptionBudget"]
    assert budget["minAvailable"] + 1 == int(parse(deploy_command())["nodes"]) == len(STORAGE)


def test_the_build_context_has_all_that_the_package_is_made_of():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    included = {rule[1:] for rule in rules if rule.startswith("!")}
    linked = {path.resolve().name for path in (ROOT / "jetray").iterdir() if path.is_symlink()}
    assert included >= linked | {"jetray", PROJECT["readme"]}
    assert all((ROOT / name).exists() for name in included)


@pytest.mark.parametrize("status", [200, 503, None])
def test_the_health_check_passes_only_on_200(status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/healthz" else 404)
            self.end_headers()
            self.wfile.write(b"the reason")

    with HTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.server_bind()
        if status:
            server.server_activate()
            threading.Thread(target=server.handle_request, daemon=True).start()
        command = [sys.executable, ROOT / "deploy/healthcheck.py", str(server.server_port)]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (0 if status == 200 else 1)
    assert {200: "", 503: "the reason", None: "does not answer"}[status] in done.stderr
