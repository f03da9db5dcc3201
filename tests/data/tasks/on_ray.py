"""`read_stream` and `write_stream` on a real Ray, whose workers are really killed.

`make test` runs `TestMain`. For all of them: `pytest tests/data/tasks/on_ray.py`.
"""

import asyncio
import os
import re
import shlex
import ssl
from asyncio import to_thread
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest

from jetray.data import Login, StreamError, limits, read_stream, write_stream
from jetray.data.rows import SCHEMA
from jetray.data.stream_info import stream_info
from tests.client.proxy import Proxy
from tests.data.rig import WAYS, create, fill, numbered, numbers, read, state
from tests.e2e.cluster.test_security import PATIENT, running
from tests.e2e.test_docs import blocks, page_text, shell_lines
from tests.gateway.auth.test_authentication import TLS
from tests.gateway.keys import Authority
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("ray_logs")

ROUND = limits.ROUND_MESSAGES
ROWS = ROUND + 100
IN_THE_SECOND_ROUND = b'"seq":%d}' % (ROUND + 50)


def dataset_of(*batches):
    import ray.data

    return ray.data.from_arrow([pa.table(each) for each in batches])


def dataset_schema():
    from jetray.data.tasks.datasource import DATASET_SCHEMA

    return DATASET_SCHEMA


def plain(table):
    """Return rows in a form that does not depend on the types that Ray Data has inferred."""
    table = table.set_column(1, "time", table["time"].cast(pa.int64()))
    return [
        row
        | {"headers": [[*(each.values() if isinstance(each, dict) else each)] for each in pairs]}
        for row in table.to_pylist()
        for pairs in [row["headers"]]
    ]


def table_of(dataset):
    return pa.concat_tables(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


async def kill_client(held):
    """Kill the worker whose connection the proxy is holding."""
    # Connections to different servers can have the same local port.
    ends = tuple(map((await held).writers["down"].get_extra_info, ["peername", "sockname"]))
    (pid,) = {
        each.pid for each in psutil.net_connections("tcp") if (each.laddr, each.raddr) == ends
    }
    worker = psutil.Process(pid)
    assert worker in psutil.Process().children(recursive=True)
    worker.kill()


async def write_with_a_kill(server, dataset, direction="down", text=IN_THE_SECOND_ROUND):
    async with Proxy(server.port) as proxy:
        killing = asyncio.create_task(kill_client(proxy.at(direction, text)))
        try:
            return await to_thread(write_stream, dataset, "S", servers=proxy.url)
        finally:
            assert killing.result() is None


class TestMain:
    async def test_the_guide(self, jetray_server, nats_cli, monkeypatch):
        text = page_text("guides/ray-data")
        for line in shell_lines(text):
            if line.startswith("nats "):
                await nats_cli(jetray_server.url, *shlex.split(line)[1:])
        monkeypatch.setenv("NATS_URL", jetray_server.url)
        (program,) = blocks(text, "python")
        printed = []
        await to_thread(exec, program, {"print": lambda value: printed.append(str(value))})
        assert printed == re.findall(r"print\(.*  # (.*)", program)
        assert (await state(await jetray_server.raw(), "LARGE"))["messages"] == 2

    async def test_a_killed_write_task_doubles_and_loses_nothing(self, nats_server):
        await create(nats_server)
        assert await write_with_a_kill(nats_server, dataset_of(numbered(ROWS))) == ROWS
        assert numbers(await read(nats_server.urls)) == [*range(1, ROWS + 1)]


@pytest.mark.parametrize(
    ("direction", "text"), [("down", IN_THE_SECOND_ROUND), ("up", b"\r\n%d\r\n" % (ROUND + 50))]
)
async def test_a_retry_after_the_duplicate_window_doubles_and_loses_nothing(
    server, direction, text
):
    await create(server, duplicate_window=100_000_000)
    assert await write_with_a_kill(server, dataset_of(numbered(ROWS)), direction, text) == ROWS
    assert numbers(await read(server.urls)) == [*range(1, ROWS + 1)]


@pytest.mark.parametrize("window", [0, 100_000_000], ids=["in the window", "after it"])
async def test_a_task_that_is_killed_after_an_atomic_batch_doubles_nothing(server, window):
    await create(server, allow_atomic=True, duplicate_window=window)
    assert await write_with_a_kill(server, dataset_of(numbered(2500)), text=b'"seq":2000,') == 2500
    assert numbers(await read(server.urls)) == [*range(1, 2501)]


@pytest.mark.parametrize("change", ["reversed", "fewer", "only other blocks"])
async def test_a_retry_goes_on_only_with_the_same_rows(nats_server, change):
    """Ray Data makes a task's rows again only when a node is lost, so the task here is our own."""
    import ray

    from jetray.data.tasks.access import Access
    from jetray.data.tasks.datasink import StreamDatasink

    await create(nats_server)
    rows = pa.table(numbered(ROWS))
    changed = {"reversed": [rows[::-1]], "fewer": [rows[:10]]}
    others = changed.get(change, [rows[:7], rows[7 : ROUND + 9], rows[ROUND + 9 :]])

    @ray.remote(max_retries=0)
    def write(sink, tables):
        return sink.write(tables, SimpleNamespace(task_idx=0))

    async with Proxy(nats_server.port) as proxy:
        access = Access(proxy.url, None)
        info = await to_thread(access.run_in_driver, lambda each: stream_info(each, "S"))
        sink = StreamDatasink(access, info, None)
        await sink.keeper.open.remote(sink.write_id)
        first = write.remote(sink, [rows])
        await kill_client(proxy.at("up", b"\r\n%d\r\n" % (ROUND + 50)))
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            await first
        if change in changed:
            with pytest.raises(StreamError, match="other rows"):
                await write.remote(sink, others)
        else:
            await write.remote(sink, others)
    last = ROUND + 49 if change in changed else ROWS
    assert numbers(await read(nats_server.urls)) == [*range(1, last + 1)]


async def test_blocks_are_written_in_order_or_at_once_and_each_call_is_a_new_write(jetray_server):
    await create(jetray_server)
    dataset, urls = dataset_of(*(numbered(10, 1 + 10 * n) for n in range(8))), jetray_server.urls
    assert await to_thread(write_stream, dataset, "S", servers=urls) == 80
    assert numbers(await read(urls)) == [*range(1, 81)]
    assert await to_thread(write_stream, dataset, "S", servers=urls, concurrency=2) == 80
    assert sorted(numbers(await read(urls, start_sequence=81))) == [*range(1, 81)]
    assert await to_thread(write_stream, dataset.limit(0), "S", servers=urls) == 0
    assert not dataset.context.execution_options.preserve_order


async def test_a_failed_write_says_why_and_how_much_is_stored(jetray_server):
    await create(jetray_server)
    good = numbered(5)
    bad = good.set_column(0, "subject", ["a b"] * 5)
    for dataset, options, text in [
        (dataset_of(good), {"subject": "t.a"}, "does not take the subject 't.a'"),
        (dataset_of(good.append_column("id", [1] * 5)), {}, "id would be lost.*stored 0 rows"),
        (dataset_of(good.append_column("time", [1] * 5)), {}, "time would be lost"),
        (dataset_of(numbered(ROUND), bad), {}, f"'a b'.*stored {ROUND:,} rows"),
        (
            dataset_of(good),
            {"servers": f"127.0.0.1:{jetray_server.broker.unused_port()}"},
            "refused",
        ),
    ]:
        with pytest.raises(StreamError, match=text):
            await to_thread(write_stream, dataset, "S", **{"servers": jetray_server.url} | options)


async def test_rows_survive_ray_datas_conversions_and_a_copy(jetray_server, tmp_path):
    raw, url = await create(jetray_server), jetray_server.url
    await create(jetray_server, "COPY")
    await raw.request("s.a", b"\0x\0\0", headers=b"NATS/1.0\r\nA: 1\r\nA: 2\r\nB: \r\n\r\n")
    for payload in b"", b"\xff", b"\0":
        await raw.request("s.\N{SNOWMAN}", payload)
    expected = plain(await read([url]))
    dataset = await to_thread(read_stream, "S", servers=url, override_num_blocks=2)

    def check():
        assert plain(pa.Table.from_pylist(dataset.take_all(), dataset_schema())) == expected
        assert plain(pa.Table.from_pandas(dataset.to_pandas(), dataset_schema())) == expected
        dataset.write_parquet(str(tmp_path / "out"))
        assert plain(pa.parquet.read_table(tmp_path / "out").sort_by("sequence")) == expected
        for changed in (
            dataset.map(lambda row: row),
            dataset.map_batches(lambda batch: batch),
            dataset.map_batches(lambda batch: batch, batch_format="pandas"),
        ):
            parts = changed.iter_batches(batch_size=None, batch_format="pyarrow")
            assert [row for each in parts for row in plain(each)] == expected
            assert write_stream(changed, "COPY", subject="copy.a", servers=url) == 4

    await to_thread(check)
    copies = plain(await read([url], name="COPY"))
    assert [(row["headers"][1:], row["data"]) for row in copies] == 3 * [
        (row["headers"], row["data"]) for row in expected
    ]


async def test_an_empty_read_has_the_columns(jetray_server):
    raw = await create(jetray_server)
    empty = await to_thread(read_stream, "S", servers=jetray_server.url)
    await fill(raw, 3)
    unmatched = await to_thread(read_stream, "S", filter="s.b", servers=jetray_server.url)
    for dataset in empty, unmatched:
        assert (await to_thread(dataset.schema)).base_schema == dataset_schema()
        assert await to_thread(dataset.count) == 0
        assert (await to_thread(lambda d=dataset: d.materialize().schema())).names == SCHEMA.names


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_tasks_read_in_order_and_leave_no_consumer(server, way):
    raw = await create(server, **way)
    await fill(raw, 300)
    dataset = await to_thread(read_stream, "S", servers=server.url, override_num_blocks=7)
    await fill(raw, 1)
    assert numbers(await to_thread(table_of, dataset)) == [*range(1, 301)]
    assert await to_thread(dataset.count) == 300
    assert (await state(raw))["consumer_count"] == 0
    assert numbers(await to_thread(table_of, dataset.limit(50))) == [*range(1, 51)]

    async def has_no_consumer():
        return not (await state(raw))["consumer_count"]

    await eventually(has_no_consumer)
    assert (await state(raw))["messages"] == 301


async def test_a_killed_read_task_is_retried_and_its_consumer_ends(jetray_server):
    raw = await create(jetray_server)
    await fill(raw, 300)
    async with Proxy(jetray_server.port) as proxy:
        killing = asyncio.create_task(kill_client(proxy.at("down", b"\r\n150\r\n")))
        dataset = await to_thread(read_stream, "S", servers=proxy.url)
        assert numbers(await to_thread(table_of, dataset)) == [*range(1, 301)]
        assert killing.result() is None

    async def has_no_consumer():
        return not (await state(raw))["consumer_count"]

    await eventually(has_no_consumer)


@pytest.mark.parametrize("change", ["none", "purged", "deleted"])
async def test_a_read_that_is_retried_after_some_blocks_skips_nothing(nats_server, change):
    from ray.exceptions import WorkerCrashedError

    def sequences(dataset):
        return table_of(dataset)["sequence"].to_pylist()

    raw, count = await create(nats_server), limits.BLOCK_BYTES // 1_000_000 + 20
    for number in range(1, count + 1):
        await raw.request(f"s.n{number}", bytes(1_000_000))
    async with Proxy(nats_server.port) as proxy:
        held = proxy.at("down", b"s.n%d " % count)
        dataset = await to_thread(read_stream, "S", servers=proxy.url, override_num_blocks=1)
        dataset.context.target_max_block_size = limits.BLOCK_BYTES // 4
        reading = asyncio.create_task(to_thread(sequences, dataset))
        await held
        if change == "purged":
            await raw.api("STREAM.PURGE.S", {"seq": 4})
        elif change == "deleted":
            await raw.api("STREAM.DELETE.S")
        await kill_client(held)
        if change == "none":
            assert await reading == [*range(1, count + 1)]
        else:
            with pytest.raises(WorkerCrashedError):
                await reading
        if change == "purged":
            assert await to_thread(sequences, dataset) == [*range(4, count + 1)]
        elif change == "deleted":
            with pytest.raises(StreamError, match="stream not found"):
                await to_thread(sequences, dataset)


async def test_a_users_function_runs_outside_the_read_tasks(jetray_server):
    await fill(await create(jetray_server), 3)
    dataset = await to_thread(read_stream, "S", servers=jetray_server.url)
    stats = (await to_thread(dataset.map(lambda row: row).materialize)).stats()
    assert "ReadStream(S):" in stats and "ReadStream(S)->Map" not in stats


async def test_the_calls_work_inside_an_event_loop(nats_server):
    await create(nats_server)
    assert write_stream(dataset_of(numbered(2)), "S", servers=nats_server.url) == 2
    assert read_stream("S", servers=nats_server.url).count() == 2


async def test_tasks_log_in_over_tls_and_ray_is_shown_no_secret(tmp_path, ray_logs, capfd):
    secret = os.urandom(8).hex()
    Authority(tmp_path)
    config = f"token: x{secret}\n" + PATIENT + TLS % "timeout: 20"
    async with running(tmp_path, config) as (_, server):
        trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        client = await server.connect(token=f"x{secret}", tls=trust)
        await client.jetstream(timeout=30).add_stream(name="S", subjects=["s.>"])
        tlsca = str(tmp_path / "ca.pem")
        by_login = {"servers": server.url, "login": Login(token=f"x{secret}", tlsca=tlsca)}
        by_url = {"servers": server.url.replace("//", f"//x{secret}@"), "login": Login(tlsca=tlsca)}
        shown = []
        for access in by_login, by_url:
            await to_thread(write_stream, dataset_of(numbered(2)), "S", **access)
            dataset = await to_thread(read_stream, "S", **access)
            done = await to_thread(dataset.materialize)
            await to_thread(dataset.explain)
            shown += [repr(dataset), done.stats()]
            with pytest.raises(StreamError) as failure:
                await to_thread(write_stream, dataset.drop_columns(["subject"]), "S", **access)
            shown.append(str(failure.value))
        assert done.count() == 4
        with pytest.raises(StreamError, match="Authorization Violation"):
            await to_thread(read_stream, "S", servers=server.url, login=Login(tlsca=tlsca))
    logs = [each.read_text(errors="replace") for each in ray_logs.rglob("*") if each.is_file()]
    assert any("Stream(S)" in each for each in logs)
    assert not any(secret in each for each in [*shown, *logs, *capfd.readouterr()])
