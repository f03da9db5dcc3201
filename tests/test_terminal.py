"""Control codes in users' text reach no terminal and no log."""

import json
import logging
import subprocess
import sys

import pytest

from jetray.actors import logs
from jetray.config.schema import LogConfig
from jetray.terminal import PlainFormatter, plain, plain_json

TITLE = "Köln\x1b[2J\x1b]0;title\x07\x9b2J\x7f\r"
ESCAPED = r"Köln\x1b[2J\x1b]0;title\x07\x9b2J\x7f\r"
COMMAND = f"""
import click
from jetray.cli.main import main
from jetray.cli.tables import print_json, print_table

@main.command()
@click.argument("way")
def say(way, name={TITLE!r}):
    if way == "error":
        raise click.ClickException(name)
    if way == "crash":
        raise RuntimeError(name)
    ways = dict(echo=click.echo, print=print, json=print_json)
    print_table(["Name"], [[name]]) if way == "table" else ways[way](name)

for way in "echo", "print", "table", "json", "error":
    try:
        main(["say", way])
    except SystemExit:
        pass
main(["say", "crash"])
"""


def test_whatever_a_command_prints_is_escaped():
    done = subprocess.run([sys.executable, "-Xutf8", "-c", COMMAND], capture_output=True)
    echoed, printed, _, _, cell, document = done.stdout.decode().split("\n")[:-1]
    assert echoed == printed == cell.strip() == ESCAPED
    assert document.isprintable() and json.loads(document) == TITLE
    errors = done.stderr.decode().split("\n")
    assert (errors[0], errors[-2]) == (f"Error: {ESCAPED}", f"RuntimeError: {ESCAPED}")


def failure():
    error = ValueError(TITLE + "\n2026-01-01 forged")
    return logging.makeLogRecord({"msg": TITLE + "\n", "exc_info": (ValueError, error, None)})


@pytest.mark.parametrize(
    "formatter", [PlainFormatter("%(asctime)s %(message)s"), logs.Formatter(LogConfig(), "", "")]
)
def test_a_log_record_is_one_line_with_its_traceback_indented(formatter):
    line, *trace = formatter.format(failure()).split("\n")
    assert line.endswith(f" {ESCAPED}\\n")
    assert trace == [f"    ValueError: {ESCAPED}", "    2026-01-01 forged"]


def test_a_json_log_keeps_the_text_and_prints_none_of_its_codes():
    line = logs.Formatter(LogConfig(format="json"), "n1", "gateway").format(failure())
    assert line.isprintable() and json.loads(line)["message"] == TITLE + "\n"


def test_text_that_is_reversed_or_is_not_unicode_is_escaped_too():
    text = "a\u202e\udcff\U000e0001"
    assert plain(text) == r"a\u202e\udcff\U000e0001"
    document = plain_json(json.dumps(text, ensure_ascii=False))
    assert document.isprintable() and json.loads(document) == text
