"""What `jetray deploy` refuses before it joins Ray. `make test-existing-ray` runs the whole."""

import socket

import pytest
from click.testing import CliRunner

from jetray.actors.existing_ray import last_deployment
from jetray.cli.main import main


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in "NATS_URL", "JETRAY_DATA", "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_COLOR_PREFIX":
        monkeypatch.setenv(name, "")  # which has it restored afterwards
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--label storage --data /d", "give one label, as in storage=jetray"),
        ("--label a=b,c=d --data /d", "give one label"),
        ("--label a=!b --data /d", "give one label"),
        ("--label a=b --data relative", "starts with / or ~/"),
        ("--label a=b --data /d --config missing.yaml", "missing.yaml: No such file"),
        ("--label a=b --data /d --ray ray://127.0.0.1:1", "through `ray job submit`"),
        ("--label a=b --data /d --ray 127.0.0.1", "its head's HOST:PORT"),
    ],
)
def test_a_bad_option_is_named(options, error):
    outcome = CliRunner().invoke(main, ["deploy", *options.split()])
    assert outcome.exit_code and error in outcome.output


def test_a_command_says_where_it_looked_for_a_deployment_whose_ray_has_gone():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        last_deployment.save(address, "/volume")
        outcome = CliRunner().invoke(main, ["status"])
    assert outcome.exit_code == 1 and f"but no Ray answers at {address}" in outcome.output
    assert (
        "no cluster is running on /other" in CliRunner().invoke(main, "status --data /other").output
    )
    last_deployment.forget("127.0.0.1:1")
    assert last_deployment.is_recorded(None)
    last_deployment.forget(address)
    assert not last_deployment.is_recorded(None)
