"""Each mistake gives one line, with the URL and the cause, and without a secret."""

import subprocess
import sys

import pytest

from loadtest.brokers import free_ports
from tests.backup.client.test_online import ROWS
from tests.backup.samples import offline, write_backup
from tests.backup.storage.object_store.servers import SECRETS

URL = "s3://backups/none"


def error_of(*arguments):
    [line] = offline(*arguments, fails=True).splitlines()
    assert "secret-" not in line
    return line


@pytest.mark.parametrize(
    ("url", "variables", "cause"),
    [
        (URL, {}, "is not a backup"),
        ("s3://absent/a", {}, "the bucket does not exist"),
        (URL, {"AWS_SECRET_ACCESS_KEY": "secret-typo"}, "denied (403 SignatureDoesNotMatch)"),
        (URL, {"AWS_ACCESS_KEY_ID": "nobody"}, "denied (403 InvalidAccessKeyId)"),
        (URL, {"AWS_SECRET_ACCESS_KEY": None}, "Missing SecretAccessKey"),
        (URL, {"AWS_ALLOW_HTTP": None}, "set AWS_ALLOW_HTTP=true"),
        (URL, {"AWS_ENDPOINT_URL": "http://me:secret-a@127.0.0.1:{closed}"}, "Connection refused"),
        (URL, {"AWS_ENDPOINT_URL": "https://127.0.0.1:{open}"}, "does not speak TLS"),
        (URL, {"AWS_ENDPOINT_URL": "127.0.0.1:{open}"}, "AWS_ENDPOINT_URL is not a URL"),
        (URL, {"AWS_ENDPOINT_URL": "http://127.0.0.1:PORT"}, "AWS_ENDPOINT_URL is not a URL"),
        (URL, {"AWS_SESSION_TOKEN": "secret-a\n"}, "AWS_SESSION_TOKEN is empty, or has a space"),
        ("gs://backups/a", {"GOOGLE_SERVICE_ACCOUNT_KEY": '"secret-a"'}, "service account"),
        ("az://backups/a", {"AZURE_STORAGE_ACCOUNT_KEY": "secret-a"}, "Account must be specified"),
        (
            "az://backups/a",
            {
                "AZURE_STORAGE_ACCOUNT_NAME": "acme",
                "AZURE_STORAGE_SAS_KEY": "sv=2021-08-06&sig=secret-a",
                "AZURE_STORAGE_ENDPOINT": "https://127.0.0.1:{closed}",
            },
            "cannot reach the store: Connection refused",
        ),
    ],
)
def test_a_wrong_setting_is_named(s3_server, monkeypatch, url, variables, cause):
    for name, value in variables.items():
        if value is None:
            monkeypatch.delenv(name)
        else:
            monkeypatch.setenv(name, value.format(open=s3_server.port, closed=free_ports(1)[0]))
    line = error_of("cat", url)
    assert line.startswith(f"Error: {url}") and cause in line


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://me:secret-a@host/a", "a URL with the scheme 'ftp'"),
        ("s3://me:secret-a/b@backups/a", "with no login"),
        ("s3://backups/a?X-Amz-Signature=secret-a", "no query"),
        ("s3://", "the form s3://BUCKET/PATH"),
        ("s3://../backups/a", "the form s3://BUCKET/PATH"),
        ("s3://backups/a\\b", "a backslash"),
        ("s3:backups/a", "the form s3://BUCKET/PATH"),
        ("s3:https://me:secret-a@127.0.0.1/a", "with no login"),
        (" s3://backups/a", "the scheme ' s3'"),
        ('"s3://backups/a"', """the scheme '"s3'"""),
        ("s3://backups//", "cannot have //"),
        ("s3://backups/a/../b", "a part that is . or .."),
    ],
)
def test_a_malformed_url_is_refused(url, cause):
    assert cause in error_of("inspect", url)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("latest/api/token", "found no credentials. Set AWS_ACCESS_KEY_ID"), ("latest", "denied")],
)
def test_only_a_failure_of_the_metadata_service_is_blamed_on_missing_keys(
    proxy, monkeypatch, path, cause
):
    """No test runs without keys, so an endpoint with that service's path stands in for it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}/{path}")
    proxy.intercept = lambda request: request.answer(403)
    assert cause in error_of("cat", URL)


def test_a_user_who_may_only_read_can_verify_but_not_write(s3, tmp_path, monkeypatch):
    url = s3.upload(write_backup(tmp_path / "a", ROWS), "a")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRETS["reader"])
    assert "sound" in offline("verify", url)
    assert error_of("edit", url, s3 / "b").endswith("access denied (403 AccessDenied)")
    s3.store.delete("a/stream.arc.s2")
    assert f"{url}/stream.arc.s2: No such file" in error_of("verify", url)


def test_an_answer_that_repeats_the_request_is_not_shown(proxy, monkeypatch):
    """S3 answers a wrong signature with the request that it signed, session token and all."""
    monkeypatch.setenv("AWS_SESSION_TOKEN", "secret-token")
    body = (
        "<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>{}</CanonicalRequest></Error>"
    )
    proxy.intercept = lambda request: request.answer(403, body.format(request.headers).encode())
    assert error_of("cat", URL) == f"Error: {URL}: access denied (403 SignatureDoesNotMatch)"
    proxy.intercept = lambda request: request.answer(301)
    assert error_of("cat", URL).endswith("Set AWS_REGION")


def test_only_a_url_needs_the_extra(tmp_path):
    program = (
        "import sys; sys.modules['obstore'] = None; from jetray.cli.main import main;"
        " main(['backup', 'verify', sys.argv[1]], standalone_mode=False);"
        " assert 'ray' not in sys.modules; main(['backup', 'verify', sys.argv[2]])"
    )
    command = [sys.executable, "-c", program, write_backup(tmp_path / "a", ROWS), URL]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "sound" in done.stdout
    assert line.endswith("pip install 'jetray[object-store]'")
