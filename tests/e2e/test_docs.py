"""The docs' examples. Those for a running cluster are run, and the others are held to the code."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from contextlib import AsyncExitStack, chdir
from importlib.util import find_spec

import click
import pytest
from click.testing import CliRunner

from docs import generate_configuration
from jetray.cli.main import main
from jetray.config import config_file
from jetray.login import DEFAULT_URL
from loadtest.brokers import ROOT, JetrayUp
from tests.cluster import Cluster
from tests.support import tools
from tests.support.servers import Server
from tests.support.waiting import eventually

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
# In this order, on the cluster that Getting started leaves: the start of a command on the page, and
# what it must print. One that begins with + is not on the page, which takes it for granted.
TOUR = {
    "../README": [
        ("python hello.py", "stored as 1\ngot one tea"),
        ("jetray status", "nodes are up"),
    ],
    "guides/streams": [
        ("nats stream add ORDERS", "Stream ORDERS was created"),
        ("nats request orders.1.opened", '"seq":1'),
        ("nats stream get ORDERS", "Nats-Msg-Id: first"),
    ],
    "guides/dead-letters": [
        ("nats stream add JOBS", "was created"),
        ("nats stream add DEAD", "was created"),
        ("nats consumer add JOBS", "dead.jobs"),
        ("nats request jobs.a", '"seq":1'),
        ("nats consumer next JOBS WORKERS --term", "hi"),
        ("jetray group dead JOBS WORKERS  ", "1 dead letter in stream DEAD."),
        ("jetray group dead JOBS WORKERS 1", "Jetray-Reason: terminated"),
        ("jetray group replay JOBS", "Dead letters queued for delivery: 1."),
        ("nats consumer next JOBS WORKERS --ack", "Jetray-Replay: true"),
        ("nats consumer edit SALES", "jetray.dead_letter: dead.packers"),
        ("nats request '$JS.API.CONSUMER.INFO", '"max_deliver":5'),
    ],
    "guides/groups": [
        ("nats stream add DEAD", "Replicas: 3"),
        ("jetray group create", "BILLING"),
        ("nats consumer next", "Jetray-Key: 1"),
    ],
    "guides/workers": [("+python examples/order_pipeline.py", "")],
    "guides/batches": [
        ("nats stream edit ORDERS", "Stream ORDERS was updated"),
        ("nats request orders.2.opened", "Received"),
        ("nats request orders.2.paid", '"seq":3,"batch":"b1","count":2'),
        ("+nats stream edit ORDERS --allow-fast -f", "Stream ORDERS was updated"),
        ("nats stream add HITS", "was created"),
        ("python examples/order_service.py", "paid: cup, jam, tea for 2030 cents"),
        ("nats request hits.home", '{"stream":"HITS","seq":1,"val":"2"}'),
    ],
    "guides/sources": [
        ("nats stream add COPY", "was created"),
        ("nats stream add RETURNS", "was created"),
        ("nats stream add ALL", "Duplicate Window: 0s"),
    ],
    "operations/backup": [
        ("jetray backup create ORDERS monday", "ORDERS, 3 messages"),
        ("jetray backup create ORDERS tuesday", "an increment of ORDERS, which has 3 messages in"),
        ("jetray backup restore", "restored RESTORED: 3 messages"),
        ("jetray backup edit", "2 of 3 "),
    ],
    "operations/scaling": [
        ("+nats stream add S --subjects s --defaults", "was created"),
        ("nats stream edit S --replicas", "Replicas: 3"),
        ("jetray node list", "n4"),
        ("jetray node drain", "n2 is empty"),
        ("jetray node remove", "Removed n2"),
        ("jetray node resume", "n2 takes replicas again"),
        ("jetray rebalance", "as even as they can be"),
    ],
}
# Each `nats` and `jetray` command of docs/start/getting-started.md after `jetray up`, in order, and
# what it must print. The page shows that output too.
GETTING_STARTED = [
    ("jetray status", "3 of 3 nodes are up"),
    ("nats stream add SALES", "SALES"),
    ("nats request sales.1.added tea", '{"stream":"SALES","seq":1}'),
    ("nats request sales.2.added unicorn", '{"stream":"SALES","seq":2}'),
    ("nats request sales.2.added jam", '{"stream":"SALES","seq":3}'),
    ("nats request sales.1.added cup", '{"stream":"SALES","seq":4}'),
    ("nats consumer add SALES", "AUDIT"),
    ("nats consumer next SALES", "tea"),
    ("jetray group create SALES", "4 messages waiting"),
    ("jetray worker run packing", "packed tea for order 1"),
    ("jetray group keys SALES", "terminated: not in stock"),
    ("jetray group skip SALES", "Skipped message 2 of key 2."),
]
# The other commands of the shell blocks, and the tests that run them.
NOT_ON_THE_TOUR = {
    "nats request '$JS.API.STREAM.": "test_the_migration_moves_a_stream_off_nats_server",
    "jetray up": "tests/e2e/test_readme.py",
    "nats stream add AMOUNTS": "tests/e2e/test_readme.py",
    "nats stream add TOTALS": "tests/e2e/test_readme.py",
    "nats stream get TOTALS": "tests/e2e/test_readme.py",
    "nats request amounts.": "tests/e2e/test_readme.py",
    "jetray group create AMOUNTS": "tests/e2e/test_readme.py",
    "jetray group state AMOUNTS": "tests/e2e/test_readme.py",
    "jetray group outputs AMOUNTS": "tests/e2e/test_readme.py",
    "jetray group delete AMOUNTS": "tests/e2e/test_readme.py",
    "jetray wait --data": "tests/e2e/cluster/test_up_beyond_loopback.py",
    "jetray deploy --ray": "tests/existing_ray",
    "jetray env": "tests/existing_ray",
    "jetray undeploy --ray": "tests/existing_ray",
    "jetray doctor": "tests/cli/doctor",
    "jetray worker run": "tests/workers/pools/test_on_ray.py",
    "jetray worker deploy": "tests/workers/pools/deployed",
    "jetray worker list": "tests/workers/pools/deployed",
    "jetray worker logs": "tests/workers/pools/deployed",
    "jetray worker stop": "tests/workers/pools/deployed",
    "nats stream add SHOP": "tests/locust/test_runs.py",
    "nats consumer add SHOP": "tests/locust/test_runs.py",
    "nats stream add LARGE": "tests/data/tasks/on_ray.py",
    "nats stream add PARCELS": "tests/data/files/test_guide.py",
    "nats stream add ARCHIVE": "tests/data/files/test_guide.py",
    "nats stream get ARCHIVE": "tests/data/files/test_guide.py",
    "jetray export": "tests/data/files/test_guide.py",
    "jetray import": "tests/data/files/test_guide.py",
    "jetray backup create ORDERS s3://": "tests/backup/storage/object_store",
    "jetray backup create --all s3://": "tests/backup/storage/object_store",
    "jetray backup verify s3://": "tests/backup/storage/object_store",
    "jetray recover": "tests/cli/cluster/test_commands.py",
    "jetray config reload": "tests/e2e/cluster/test_security.py",
}


def blocks(text, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def shell_lines(text):
    lines = "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [line.strip().removeprefix(".venv/bin/") for line in lines]


def commands(text):
    """Those of its shell blocks, and those within its sentences and tables."""
    inline = re.findall(r"(?<!`)`(?:\.venv/bin/)?((?:jetray|make|nats|python) [^`]+)`", text)
    return shell_lines(text) + inline


def page_text(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def every(program):
    found = [(page, line) for page, text in PAGES.items() for line in commands(text)]
    return [
        (page, shlex.split(line, comments=True)) for page, line in found if line.startswith(program)
    ]


async def run_jetray(url, *arguments):
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments, env={"NATS_URL": url})
    assert result.exit_code == 0, (arguments, result.output)
    return result.output


async def follow_getting_started(url, nats_cli, tmp_path):
    page, log = page_text("start/getting-started"), tmp_path / "log"
    [handler] = blocks(page, "python")
    (tmp_path / "packing.py").write_text(handler)
    up, *lines = (line for line in shell_lines(page) if line.startswith(("nats ", "jetray ")))
    assert up.startswith("jetray up")

    async def pool_prints(*texts):
        await eventually(lambda: all(text in log.read_text() for text in texts), 120, poll_s=0.2)

    async def key_is_parked():
        return " parked " in await run_jetray(url, "group", "keys", "SALES", "PACKERS")

    async def start_pool(arguments):
        pool = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "jetray.cli", *arguments),
            cwd=tmp_path,
            env=os.environ | {"NATS_URL": url},
            stdout=(file := stack.enter_context(log.open("w"))),
            stderr=file,
        )
        stack.push_async_callback(pool.wait)
        stack.callback(pool.send_signal, signal.SIGINT)
        await pool_prints(*blocks(page, "text")[-1].splitlines())
        await eventually(key_is_parked)
        assert "serving SALES > PACKERS" in log.read_text()
        assert "packed jam" not in log.read_text()
        return log.read_text()

    async with AsyncExitStack() as stack:
        for line, (start, expected) in zip(lines, GETTING_STARTED, strict=True):
            assert line.startswith(start) and expected in page
            program, *arguments = shlex.split(line, comments=True)
            if arguments[0] == "worker":
                output = await start_pool(arguments)
            else:
                output = await (nats_cli if program == "nats" else run_jetray)(url, *arguments)
            assert expected in output, line
        await pool_prints("packed jam for order 2")


async def test_getting_started_and_then_the_tour_on_one_cluster(jetray_cluster, nats_cli, tmp_path):
    url = jetray_cluster.url
    await follow_getting_started(url, nats_cli, tmp_path)

    async def has_a_dead_letter():
        return "dead.jobs" in await nats_cli(url, "stream", "subjects", "DEAD")

    async def run(program, *arguments):
        if program == "python":
            script, *rest = (each.replace(DEFAULT_URL, url) for each in arguments)
            script = script if script == "hello.py" else ROOT / script
            env = os.environ | {"NATS_URL": url}
            return (await tools.run(sys.executable, script, *rest, env=env)).stdout
        if program == "nats":
            return await nats_cli(url, *arguments)
        if arguments[:2] == ("group", "dead"):
            await eventually(has_a_dead_letter)
        return await run_jetray(url, *arguments)

    hello = blocks(PAGES["README.md"], "python")[0]
    (tmp_path / "hello.py").write_text(hello.replace(DEFAULT_URL, url))
    with chdir(tmp_path):
        for page, steps in TOUR.items():
            if page == "operations/scaling":
                await jetray_cluster.broker.add_node()
            written = [line for line in commands(page_text(page)) if "s3://" not in line]
            for start, expected in steps:
                lines = (
                    [start[1:]] if start[0] == "+" else [c for c in written if c.startswith(start)]
                )
                assert lines, f"docs/{page}.md no longer has {start}"
                assert expected in await run(*shlex.split(lines[0], comments=True)), lines[0]


def test_every_nats_or_jetray_line_of_a_shell_block_is_run():
    tours = (*TOUR.values(), GETTING_STARTED)
    run = (*(start for steps in tours for start, _ in steps), *NOT_ON_THE_TOUR)
    lines = [line for text in PAGES.values() for line in shell_lines(text)]
    ours = [line for line in lines if line.startswith(("nats ", "jetray "))]
    assert [line for line in ours if not line.startswith(run)] == []


async def test_the_first_user_sees_old_streams_and_logins_can_be_turned_off(nats_cli, tmp_path):
    page, broker = page_text("operations/security"), JetrayUp(tmp_path, 1)
    [url], empty = broker.urls, tmp_path / "empty.yaml"
    empty.write_text("")
    (tmp_path / "logins.yaml").write_text(blocks(page, "yaml")[0])
    path = [os.path.dirname(sys.executable), str(tools.pinned("nats").parent), os.environ["PATH"]]
    env = os.environ | {"PATH": ":".join(path), "HOME": str(tmp_path), "NATS_URL": url}

    async def shell(script, **options):
        done = await tools.run("sh", "-ec", script, cwd=tmp_path, env=env, **options)
        return done.stdout + done.stderr

    with broker:
        await nats_cli(url, "stream", "add", "OLD", "--subjects", "old", "--defaults")
        assert "OLD" in await shell(blocks(page, "sh")[0])
        assert "n1" in await shell("unset NATS_URL; jetray node list")
        assert "delete logins.json" in await shell("jetray config reload empty.yaml", check=False)
    with broker:
        assert "Authorization Violation" in await nats_cli(url, "stream", "ls", check=False)
    (broker.data / "logins.json").unlink()
    with broker:
        assert "OLD" in await nats_cli(url, "stream", "ls", "--names")


def test_a_variable_inside_braces_works_when_quoted():
    [user] = re.findall(r"`(\{password: .*\})`", page_text("operations/configuring"))
    config = config_file.parse(f"accounts: {{A: {{users: {{a: {user}}}}}}}", env={"NAME": "secret"})
    assert config.auth.accounts["A"].users["a"].password == "secret"


async def test_the_migration_moves_a_stream_off_nats_server(nats_server, nats_cli, tmp_path):
    old, page = (await nats_server.connect()).jetstream(timeout=30), page_text("guides/migrating")
    await old.add_stream(name="ORDERS", subjects=["orders.>"])
    await old.publish("orders.1", b"before")
    [settings] = blocks(page, "yaml")
    settings = settings.replace("nats://old.internal:4222", nats_server.url)
    mirror, promote = (shlex.split(line)[1:] for line in shell_lines(page))

    async with Cluster(tmp_path, 3, settings) as cluster, Server(cluster, is_jetray=True) as new:
        client = await new.raw()

        async def level():
            return (await client.api("STREAM.INFO.ORDERS")).get("state", {}).get("last_seq") == 1

        assert '"did_create":true' in await nats_cli(new.url, *mirror)
        await eventually(level)
        assert '"subjects":["orders.>"]' in await nats_cli(new.url, *promote)
        assert (await client.request("orders.2", b"after")).json()["seq"] == 2


async def test_the_mirror_of_a_remote_copies_its_stream(nats_server, tmp_path):
    edge, page = (await nats_server.connect()).jetstream(timeout=30), page_text("guides/sources")
    await edge.add_stream(name="ORDERS")
    await edge.publish("ORDERS", b"far")
    [settings], [stream] = blocks(page, "yaml"), blocks(page, "json")
    settings = settings.replace("nats://10.0.0.7:4222", nats_server.url)
    settings = config_file.parse(settings, env={"EDGE_TOKEN": "unchecked"})

    async with Cluster(tmp_path, 1, settings) as cluster, Server(cluster, is_jetray=True) as server:
        client = await server.raw()

        async def copied():
            return (await client.api("STREAM.INFO.ORDERS")).get("state", {}).get("messages") == 1

        await client.api("STREAM.CREATE.ORDERS", json.loads(stream))
        await eventually(copied)


async def test_the_mappings_rename_what_is_published(tmp_path):
    [settings] = blocks(page_text("guides/mappings"), "yaml")
    async with Cluster(tmp_path, 1, settings) as cluster, Server(cluster, is_jetray=True) as server:
        client = await server.raw()
        await client.sub("orders.>")
        await client.sub("prices.>")
        for subject, renamed in ("orders.tea", r"orders\.[0-7]\.tea"), ("prices", r"prices\.v[12]"):
            await client.pub(subject, "")
            assert re.fullmatch(renamed, (await client.next_msg()).subject)


async def test_the_measurements_of_a_group_keep_each_key_in_order(jetray_server):
    tools.require_program("go")
    page = page_text("reference/performance")
    lines = [line for line in shell_lines(page) if line.startswith("go ")]
    small = f"-url={jetray_server.url}", "-replicas=1", "-keys=4", "-messages=40"
    assert lines
    for line in lines:
        done = await tools.run(*shlex.split(line, comments=True), *small, cwd=ROOT)
        assert json.loads(done.stdout)["reordered"] == 0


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
            config_file.parse(
                block, page, dict.fromkeys(re.findall(r"\$\{(\w+)\}", block), "secret")
            )


def test_every_link_to_a_heading_finds_it():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = [
        (page, target, anchor)
        for page, text in (PAGES | {"CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}).items()
        for target, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#([^)]+)\)", text)
        if anchor not in anchors(((ROOT / page).parent / target).read_text() if target else text)
    ]
    assert broken == []


def test_the_commands_page_has_every_command():
    page = page_text("reference/commands")
    for name, command in main.commands.items():
        [row] = (line for line in page.splitlines() if re.match(rf"\| `jetray {name}\b", line))
        inner = getattr(command, "commands", {})
        assert [each for each in inner if not inner[each].hidden and f"{each}`" not in row] == []


def test_the_configuration_reference_is_current():
    page = generate_configuration.PAGE.read_text()
    assert page == generate_configuration.render(), "run `make docs`"


def test_every_configuration_key_has_a_meaning():
    top, *others = generate_configuration.sections()
    keys = [*others, *(setting for section in (top, *others) for setting in section.settings)]
    assert [each.key for each in keys if not each.meaning] == [], "give its field a docstring"


def test_the_configuration_reference_gives_the_true_defaults():
    """Each default, written into a file as the page shows it, changes nothing."""
    rows = re.findall(r"^\| `([a-z_.]+)` \| `(.+?)` \|", page_text("reference/configuration"), re.M)
    assert len(rows) > 80
    for key, value in rows:
        for name in reversed(key.split(".")):
            value = f"{{{name}: {value}}}"
        assert config_file.parse(value) == config_file.parse(""), value
