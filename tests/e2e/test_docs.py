"""The docs' examples. Those for a running cluster are run, and the others are held to the code."""

import asyncio
import os
import re
import shlex
import sys
from contextlib import chdir
from importlib.util import find_spec

import click
import pytest
from click.testing import CliRunner

from jetray import config
from jetray.cli.main import main
from loadtest.brokers import ROOT
from tests.support import tools

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
# In this order, on one cluster: the start of a command on the page, and what it must print. One
# that begins with + is not on the page, which takes it for granted.
TOUR = {
    "streams": [
        ("nats stream add ORDERS", "Stream ORDERS was created"),
        ("nats request orders.1.opened", '"seq":1'),
        ("nats stream get ORDERS", "Nats-Msg-Id: first"),
    ],
    "consumers": [
        ("+nats stream add JOBS --subjects 'jobs.>' --defaults", "was created"),
        ("nats stream add DEAD", "was created"),
        ("nats consumer add JOBS", "dead.jobs"),
    ],
    "groups": [
        ("jetray group create", "BILLING"),
        ("nats consumer next", "Jetray-Key: 1"),
    ],
    "batches": [
        ("+nats stream add HITS --subjects 'hits.>' --allow-counter --defaults", "was created"),
        ("python examples/order_service.py", "paid: cup, jam, tea for 2030 cents"),
        ("nats request hits.home", '{"stream":"HITS","seq":1,"val":"2"}'),
    ],
    "workers": [("+python examples/order_pipeline.py", "")],
    "sources": [
        ("nats stream add ALL", "was created"),
        ("nats stream add COPY", "was created"),
    ],
    "backup": [
        ("jetray backup create ORDERS monday", "1 message"),
        ("jetray backup create ORDERS tuesday", "an increment of ORDERS"),
        ("+nats stream rm ORDERS --force", ""),
        ("jetray backup restore", "restored ORDERS: 1"),
        ("jetray backup edit", "0 of 1 "),
    ],
    "scaling": [
        ("+nats stream add S --subjects s --defaults", "was created"),
        ("nats stream edit S --replicas", "Replicas: 3"),
        ("jetray node list", "n4"),
        ("jetray node drain", "n2 is empty"),
        ("jetray node resume", "n2 takes replicas again"),
        ("jetray rebalance", "as even as they can be"),
        ("jetray node remove", "Removed n2"),
    ],
}


def blocks(text, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    """Those of its shell blocks, and those within its sentences and tables."""
    lines = "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()
    lines += re.findall(r"(?<!`)`((?:\.venv/bin/)?(?:jetray|make|nats|python) [^`]+)`", text)
    return [line.strip().removeprefix(".venv/bin/") for line in lines]


def every(program):
    found = [(page, line) for page, text in PAGES.items() for line in commands(text)]
    return [
        (page, shlex.split(line, comments=True)) for page, line in found if line.startswith(program)
    ]


async def test_the_tour_of_a_running_cluster(jetray_cluster, nats_cli, tmp_path):
    await jetray_cluster.broker.add_node()
    url = jetray_cluster.url

    async def run(program, *arguments):
        if program == "python":
            script, *rest = (each.replace("nats://127.0.0.1:4222", url) for each in arguments)
            env = os.environ | {"NATS_URL": url}
            return (await tools.run(sys.executable, ROOT / script, *rest, env=env)).stdout
        if program == "nats":
            return await nats_cli(url, *arguments, *["--force"] * ("edit" in arguments))
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, env={"NATS_URL": url})
        assert result.exit_code == 0, (arguments, result.output)
        return result.output

    with chdir(tmp_path):
        for page, steps in TOUR.items():
            written = commands(PAGES[f"docs/{page}.md"])
            for start, expected in steps:
                lines = (
                    [start[1:]] if start[0] == "+" else [c for c in written if c.startswith(start)]
                )
                assert lines, f"docs/{page}.md no longer has {start}"
                assert expected in await run(*shlex.split(lines[0], comments=True)), lines[0]


def test_every_jetray_command_and_option_exists():
    unknown = []
    for page, (_, *words) in every("jetray "):
        command = main
        while words and isinstance(command, click.Group) and words[0].isalpha():
            command = command.commands.get(words.pop(0))
        known = {"--help", *(name for each in getattr(command, "params", ()) for name in each.opts)}
        options = {word.partition("=")[0] for word in words if word.startswith("--")}
        if command is None or options - known:
            unknown.append((page, command, words))
    assert unknown == [] and len(every("jetray ")) > 20


def test_every_make_target_and_python_program_exists():
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = {word for _, words in every("make ") for word in words[1:] if "=" not in word}
    assert "install" in named and named <= set(targets)
    for page, words in every("python "):
        if words[1] == "-m":
            assert find_spec(words[2]), (page, words)
        elif f"Save this as `{words[1]}`" not in PAGES[page]:
            assert (ROOT / words[1]).exists(), (page, words)


@pytest.mark.parametrize("page", [p for p, text in PAGES.items() if blocks(text, "yaml")])
def test_settings_are_valid(page):
    for block in blocks(PAGES[page], "yaml"):
        if "_file" not in block:  # test_security.py makes the files that those name
            config.parse(block, page, dict.fromkeys(re.findall(r"\$\{(\w+)\}", block), "secret"))


def test_every_link_to_a_heading_finds_it():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = [
        (page, target, anchor)
        for page, text in PAGES.items()
        for target, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#([^)]+)\)", text)
        if anchor not in anchors(((ROOT / page).parent / target).read_text() if target else text)
    ]
    assert broken == []
