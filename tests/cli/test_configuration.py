"""`jetray config check` and `jetray config show`."""

from click.testing import CliRunner

from jetray import config
from jetray.cli.main import main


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


def test_what_is_shown_reads_back_without_its_secrets(tmp_path):
    code, shown = run("show", tmp_path / "jetray.yaml", "token: sesame\nlog: {level: debug}\n")
    assert (code, config.parse(shown)) == (0, config.parse("log: {level: debug}"))
