"""`jetray config check` and `jetray config show`."""

import re

import pytest
from click.testing import CliRunner

from jetray.cli.main import main
from jetray.config import config_file, unused_settings


def run(action, file, text):
    file.write_text(text)
    outcome = CliRunner().invoke(main, ["config", action, str(file)], catch_exceptions=False)
    return outcome.exit_code, outcome.output


def test_a_good_file_passes_its_check(tmp_path):
    file = tmp_path / "jetray.yaml"
    assert run("check", file, "gateway:\n  max_payload: 8MB\n") == (0, f"{file} is valid\n")


def test_a_bad_file_is_one_line_that_names_the_line_and_the_key(tmp_path):
    file = tmp_path / "jetray.yaml"
    assert run("check", file, "log: {level: info}\nstream:\n  batch_idle: soon\n") == (
        1,
        f"Error: {file}:3: stream.batch_idle: expected a duration, such as 500ms, 10s or 1h30m\n",
    )


SECRETS = {
    "token": "token: %s",
    "link_secret": "link_secret: %s",
    "accounts.A.users.u.password": "accounts: {A: {users: {u: {password: %s}}}}",
    "accounts.A.users.u.token": "accounts: {A: {users: {u: {token: %s}}}}",
    "accounts.$G.remotes.r.token": "accounts: {$G: {remotes: {r: {urls: nats://h, token: %s}}}}",
    "accounts.$G.remotes.r.password": (
        "accounts: {$G: {remotes: {r: {urls: nats://h, user: u, password: %s}}}}"
    ),
}


@pytest.mark.parametrize("key", SECRETS)
def test_what_is_shown_loads_only_once_its_secret_is_put_back(tmp_path, key):
    text = SECRETS[key] % "sesame-of-some-length"
    code, shown = run("show", tmp_path / "a.yaml", text)
    assert code == 0 and "sesame" not in shown
    code, said = run("check", tmp_path / "b.yaml", shown)
    assert code == 1 and f"{key}: `jetray config show` has hidden this secret" in said
    assert config_file.parse(
        shown.replace("[hidden]", "sesame-of-some-length")
    ) == config_file.parse(text)


@pytest.mark.parametrize("key", SECRETS)
def test_what_an_earlier_release_showed_for_a_secret_fails_to_load(key):
    mask = "(secret of u)" if "." in key else "''"
    with pytest.raises(config_file.ConfigError, match=re.escape(key) + ": .*config show"):
        config_file.parse(SECRETS[key] % mask)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("token: *sesame", "needs quotes"),
        ("token: !sesame", "needs quotes"),
        ("token: !sesame!x", "needs quotes"),
        ("token: $SESAME", "looks like a variable"),
        ("token: ${SESAME:-x}", "looks like a variable"),
        ("accounts: {A: {users: {u: {password:sesame}}}}", "space after each colon"),
        ("accounts: {A: {users: {u: {password: open,sesame}}}}", "value with a comma"),
        ("accounts: {A: {remotes: {r: {urls: 'nats://u:sesame@h'}}}}", "no login in them"),
    ],
)
def test_a_secret_that_would_be_misread_is_refused_and_not_repeated(tmp_path, text, advice):
    code, said = run("check", tmp_path / "jetray.yaml", text)
    assert code == 1 and advice in said
    assert "sesame" not in said.replace(str(tmp_path), "").lower()


def test_text_is_shown_as_it_was_written_but_for_control_codes(tmp_path):
    text = 'nodes: {Köln: {name: 東京 🚀, zone: "a\\e[2J\\x85\\x9b"}}'
    _, shown = run("show", tmp_path / "jetray.yaml", text)
    assert "  Köln:\n    name: 東京 🚀\n" in shown and shown.replace("\n", "").isprintable()
    assert config_file.parse(shown) == config_file.parse(text)


def test_a_remotes_files_are_relative_to_the_configuration_file(tmp_path):
    text = "accounts: {$G: {remotes: {r: {urls: tls://h, credentials_file: r.creds}}}}"
    remote = config_file.parse(text, str(tmp_path / "jetray.yaml")).accounts["$G"].remotes["r"]
    assert remote.credentials_file == str(tmp_path / "r.creds")


UNUSED = """
tls: {timeout: 5s}
hosts: {listen: 0.0.0.0}
nodes: {n1: {zone: a}, n4: {zone: b}, 10.0.0.1: {zone: c}}
mappings: [{src: a, dest: b}]
accounts:
  EMPTY: {max_connections: 1}
  A:
    users: {u: {token: t, permissions: {responses: {expires: 1s}}}}
    remotes:
      both: {urls: nats://h, token: t, user: u, password: p}
      half: {urls: nats://h, user: u}
      sound: {urls: nats://h, user: u, password: p}
"""


def test_each_setting_without_effect_is_named(tmp_path):
    def keys(lines):
        return [line.partition(" has no effect: ")[0] for line in lines]

    always = [
        "tls.timeout",
        "accounts.EMPTY",
        "accounts.A.users.u.permissions.responses.expires",
        "accounts.A.remotes.both.token",
        "accounts.A.remotes.half.user",
    ]
    code, said = run("check", tmp_path / "jetray.yaml", UNUSED)
    assert (code, keys(said.splitlines()[1:])) == (0, always)
    settings, written = config_file.load_with_keys(tmp_path / "jetray.yaml")
    local = unused_settings.on_one_machine(settings, written, ["n1", "n2", "n3"])
    assert keys(local) == [*always, "hosts.listen", "nodes.n4", "nodes.10.0.0.1", "mappings"]
    on_hosts = unused_settings.on_hosts(settings, ["10.0.0.1"])
    assert keys(on_hosts) == [*always, "nodes.n1", "nodes.n4"]
