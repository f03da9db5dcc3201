import json

import pytest

from jetray.workers import Login, Settings, WorkerError
from jetray.workers.pools.environment import Redactor, make_environment


def test_ray_is_given_only_the_variables_that_a_process_reads_as_it_starts():
    env_vars = {"KEY": "k", "MODE": "lost", "SEARCH": "${HOME}/x"}
    made = make_environment(
        {"MODE": "${kept}", "LD_LIBRARY_PATH": "/l"}, {"pip": ["a"], "env_vars": env_vars}
    )
    assert made.variables == {"KEY": "k", "MODE": "${kept}"}
    for_ray = {"SEARCH": "${HOME}/x", "LD_LIBRARY_PATH": "/l"}
    assert made.runtime_env == {"pip": ["a"], "env_vars": for_ray}
    assert make_environment({}, {"env_vars": {"KEY": "k"}}).runtime_env == {}


@pytest.mark.parametrize("env", [{"A=B": "secret"}, {"A": "secret\0"}, {"A": "\udcff"}, {"A": 1}])
def test_a_variable_that_cannot_be_set_is_refused_without_its_value(env):
    with pytest.raises(WorkerError) as raised:
        make_environment(env, {})
    assert "A" in str(raised.value) and "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot reach postgres://me:p%40ssword@db/x.", "cannot reach $DB."),
        ("password p@ssword is wrong", "password *** is wrong"),
        ("second-line", "$PEM"),
        ("sesame, in-the-url", "***, ***"),
        ("https://u:other@host/a@b", "https://***@host/a@b"),
        ("index-key", "***"),
        ("debug 1", "debug 1"),
    ],
)
def test_secrets_are_hidden_in_a_text(text, shown):
    env = {"DB": "postgres://me:p%40ssword@db/x", "PEM": "first-line\nsecond-line", "N": "1"}
    servers, login = ["nats://u:in-the-url@h"], Login(token="sesame")
    redactor = Redactor()
    redactor.add_pool(
        Settings(stream="S", group="G", servers=servers, login=login),
        make_environment(env, {"pip": ["--index-url=https://u:index-key@h/simple"]}),
    )
    assert redactor.redact(text) == shown


@pytest.mark.parametrize("secret", ["open\\sesame", "open'sesame", "open'\"sesame", "é\tsesame"])
def test_a_secret_is_hidden_where_it_is_quoted(secret):
    (redactor := Redactor()).add(secret)
    quotings = [str, repr, ascii, json.dumps, lambda text: repr(text.encode())]
    quotings += [lambda text: json.dumps(text, ensure_ascii=False), lambda text: repr(f'"{text}')]
    texts = [outer(inner(secret)) for inner in quotings for outer in quotings]
    assert [text for text in texts if "sesame" in redactor.redact(text)] == []
