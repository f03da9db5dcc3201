"""An import stores each row once: after a mistake, a failure or a second run too."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import pytest

from jetray.data import limits
from jetray.data.files import journal, spool
from tests.client.proxy import Proxy
from tests.cluster import Cluster
from tests.data.files.rig import Stream, block, jetray, write_numbers
from tests.support.servers import Server

IMPORT = "import S n.csv --subject s.n"


@pytest.fixture(autouse=True)
def _small_rounds_and_short_waits(monkeypatch):
    monkeypatch.setattr(limits, "ROUND_MESSAGES", 10)
    monkeypatch.setattr(limits, "TRANSIT_S", 0.05)


def row(number):
    return b'{"n":"%d"' % number


async def test_a_bad_last_row_leaves_the_stream_untouched(jetray_server):
    stream = await Stream.create(jetray_server, subjects=["s.*"], max_msg_size=100)
    good = "subject,headers,data\n" + "s.a,,1\n" * 24
    for last, cause in {
        "t.a,,1": "stream S does not take the subject 't.a'",
        "s.a b,,1": "'s.a b' is not a subject",
        "s.*,,1": "'s.*' is not a subject",
        "s.a,," + "x" * 101: "a message on 's.a' has 101 bytes",
        's.a,"{""A"": ""1\\r\\nB: 2""}",1': "the value of header 'A' is null or has a line break",
        "s.a,1": "it has 2 cells",
    }.items():
        Path("n.csv").write_text(f"{good}{last}\ns.a,,1\n")
        output = await jetray(jetray_server, "import S n.csv", fails=True)
        assert f"n.csv, line 26: {cause}" in output and "stored nothing" in output
    assert (await stream.state())["last_seq"] == 0


async def test_a_second_import_stores_nothing_unless_asked(server):
    stream = await Stream.create(server)
    write_numbers(range(12))
    await jetray(server, IMPORT)
    await stream.add((b"s.other", b"", b'{"n": -1}'))
    write_numbers(range(12), "copy.csv")
    output = await jetray(server, "import S copy.csv --subject s.n", fails=True)
    assert "has stored these rows in S. Pass --again" in output
    assert "stored 0 messages" in await jetray(server, f"{IMPORT} --resume")
    await jetray(server, f"{IMPORT} --again")
    assert await stream.numbers() == [*range(12), -1, *range(12)]


async def test_a_second_import_is_noticed_without_a_record(jetray_server, monkeypatch, tmp_path):
    stream = await Stream.create(jetray_server)
    write_numbers(range(12))
    await jetray(jetray_server, IMPORT)
    monkeypatch.setenv("HOME", str(tmp_path / "another"))
    assert "last messages of S are these rows" in await jetray(jetray_server, IMPORT, fails=True)
    write_numbers([20, 11])
    await jetray(jetray_server, IMPORT)
    assert await stream.numbers() == [*range(12), 20, 11]


async def test_a_file_that_has_grown_or_been_replaced(jetray_server):
    stream = await Stream.create(jetray_server)
    write_numbers(range(12))
    await jetray(jetray_server, f"{IMPORT} --resume")
    write_numbers(range(25))
    assert "Rows 1 to 12 of 25 are stored" in await jetray(jetray_server, IMPORT, fails=True)
    assert "Left out 12 rows" in await jetray(jetray_server, f"{IMPORT} --resume")
    write_numbers([0, 7, 7])
    await jetray(jetray_server, IMPORT)
    write_numbers(range(30, 45))
    assert "only 15 rows" in await jetray(jetray_server, f"{IMPORT} --skip 16", fails=True)
    await jetray(jetray_server, f"{IMPORT} --skip 13")
    assert await stream.numbers() == [*range(25), 0, 7, 7, 43, 44]


async def test_an_import_goes_on_once_a_full_stream_has_room(server):
    stream = await Stream.create(server, max_msgs=14, discard="new")
    write_numbers([1] * 25)
    output = await jetray(server, IMPORT, fails=True)
    assert "line 16: stream S refused it: maximum messages exceeded" in output
    assert "Rows 1 to 14 of 25 are stored." in output
    await stream.configure()
    assert "Pass --resume" in await jetray(server, IMPORT, fails=True)
    assert "Pass --skip 14" in await jetray(server, f"{IMPORT}2 --resume", fails=True)
    assert "stored 11 messages" in await jetray(server, f"{IMPORT} --resume")
    assert await stream.numbers() == [1] * 25


async def test_a_file_is_not_resumed_after_a_longer_copy_of_it(jetray_server):
    stream = await Stream.create(jetray_server, max_msgs=3, discard="new")
    write_numbers(range(5))
    await jetray(jetray_server, IMPORT, fails=True)
    await stream.configure()
    write_numbers(range(8), "caf\udce9.csv")  # a name that is not UTF-8
    await jetray(jetray_server, "import S caf\udce9.csv --subject s.n --resume")
    assert "starts like this one" in await jetray(jetray_server, f"{IMPORT} --resume", fails=True)
    assert await stream.numbers() == [*range(8)]


async def test_rows_that_a_restart_has_lost_do_not_count_as_stored(tmp_path):
    async with Cluster(tmp_path / "node") as broker, Server(broker, is_jetray=True) as server:
        await Stream.create(server)
        write_numbers(range(5))
        await jetray(server, IMPORT)
        await broker.stop(0)
        await broker.start(0)
        assert "S has lost messages" in await jetray(server, f"{IMPORT} --resume", fails=True)
        await jetray(server, f"{IMPORT} --again")
        assert "stored 0 messages" in await jetray(server, f"{IMPORT} --resume")


async def test_an_import_says_that_the_stream_has_not_kept_its_rows(jetray_server):
    await Stream.create(jetray_server, retention="interest")
    write_numbers(range(5))
    assert "S now has only 0" in await jetray(jetray_server, IMPORT)


async def test_a_refused_row_may_be_corrected_while_later_ones_are_stored(jetray_server):
    config = {"max_msgs_per_subject": 1, "discard": "new", "discard_new_per_subject": True}
    stream, line = await Stream.create(jetray_server, **config), "import S n.csv --subject s.{n}"
    write_numbers([*range(13), 0, *range(14, 25)])
    output = await jetray(jetray_server, line, fails=True)
    assert "Rows 1 to 13 of 25 are stored, and 6 of rows 14 to 20." in output
    write_numbers(range(25))
    assert "Stored 1 row after a later row" in await jetray(jetray_server, f"{line} --resume")
    assert await stream.numbers() == [*range(13), *range(14, 20), 13, *range(20, 25)]


@pytest.mark.parametrize("direction, text", [("down", b'"seq":14'), ("up", row(13))])
async def test_lost_acks_and_lost_publishes_double_nothing(server, direction, text):
    stream = await Stream.create(server)
    numbers = [*range(14), 12, 12, *range(16, 25)]  # equal rows, on both sides of the loss
    write_numbers(numbers)
    async with Proxy(server.port) as proxy:
        held = proxy.at(direction, text)
        importing = asyncio.create_task(jetray(proxy, IMPORT))
        link = await held
        await stream.reaches(20 if direction == "down" else 13)
        await stream.add((b"s.other", b"", b'{"n": -1}'))
        link.cut_client()
        assert "stored 25 messages" in await importing
    assert [number for number in await stream.numbers() if number >= 0] == numbers


async def test_an_import_outlives_the_streams_leader(jetray_cluster):
    stream = await Stream.create(jetray_cluster, num_replicas=3, storage="file")
    write_numbers(range(25))
    async with Proxy(jetray_cluster.port) as proxy:
        held = proxy.at("up", row(13))
        importing = asyncio.create_task(jetray(proxy, IMPORT))
        link = await held
        await stream.reaches(13)
        await jetray_cluster.broker.kill(await jetray_cluster.broker.leader_of("S"), "stream")
        link.release("up")
        await importing
    assert sorted(await stream.numbers()) == [*range(25)]


async def stop_at_row_14(launcher, server, stream, number):
    """Sends a signal to an import of 25 rows, once 13 are stored and it has had no ack."""
    write_numbers(range(25))
    async with Proxy(server.port) as proxy:
        acks, rows = proxy.at("down", b'"seq":1}'), proxy.at("up", row(13))
        async with launcher.start(proxy, IMPORT) as process:
            link, _ = await acks, await rows
            await stream.reaches(13)
            assert "same file is running" in await jetray(server, f"{IMPORT} --again", fails=True)
            write_numbers(range(25), "copy.csv")
            output = await jetray(server, "import S copy.csv --subject s.n --again", fails=True)
            assert "same rows is running" in output
            os.kill(process.pid, number)
            if number != signal.SIGKILL:
                link.release("up")
                link.release("down")
            return await process.output()


async def test_a_killed_import_is_resumed_without_doubles(jetray_server, launcher):
    stream = await Stream.create(jetray_server)
    await stop_at_row_14(launcher, jetray_server, stream, signal.SIGKILL)
    shutil.copytree("home", "after_the_kill")
    assert "Rows 1 to 13 of 25 are stored" in await jetray(jetray_server, IMPORT, fails=True)
    await jetray(jetray_server, f"{IMPORT} --resume")
    assert await stream.numbers() == [*range(25)]

    # Had the messages been removed meanwhile, it would not have guessed.
    shutil.copytree("after_the_kill", "home", dirs_exist_ok=True)
    await stream.client.api("STREAM.PURGE.S")
    output = await jetray(jetray_server, f"{IMPORT} --resume", fails=True)
    assert "--skip 0 to risk doubles, or --skip 25 to risk leaving rows out" in output
    assert (await stream.state())["messages"] == 0


async def test_ctrl_c_waits_for_the_acks_in_flight(jetray_server, launcher):
    stream = await Stream.create(jetray_server)
    output = await stop_at_row_14(launcher, jetray_server, stream, signal.SIGINT)
    assert "interrupted\n  Rows 1 to 25 of 25 are stored." in output


async def test_no_row_is_dropped_for_its_id_in_silence(server):
    def write(*ids):
        line = '{"subject": "s.a", "headers": {"Nats-Msg-Id": "%s"}, "data": {"n": %d}}\n'
        Path("n.jsonl").write_text("".join(line % (each, each) for each in ids))

    stream, line = await Stream.create(server), "import S n.jsonl"
    write(1, 2, 1)
    output = await jetray(server, line, fails=True)
    assert "line 3: an earlier row has its Nats-Msg-Id, '1'" in output
    write(1, 2)
    await jetray(server, line)
    write(2, 3)
    assert "Left out 1 row whose Nats-Msg-Id" in await jetray(server, line)
    assert await stream.numbers() == [1, 2, 3]
    await stream.client.api("STREAM.PURGE.S")
    write(4, 3)
    assert "line 2: stream S dropped it" in await jetray(server, line, fails=True)
    await jetray(server, f"{line} --resume --rename-ids")
    blocks = [block("Nats-Msg-Id: 4"), block("Jetray-Was-Nats-Msg-Id: 3")]
    assert [each[1] for each in await stream.messages()] == blocks


async def test_a_file_that_changes_after_its_check_is_not_stored_further(
    jetray_server, monkeypatch
):
    monkeypatch.setattr(spool, "SPOOL_BYTES", 2000)  # so that it is read twice
    stream = await Stream.create(jetray_server)
    write_numbers(range(45))
    async with Proxy(jetray_server.port) as proxy:
        held = proxy.at("up", row(3))
        importing = asyncio.create_task(jetray(proxy, IMPORT, fails=True))
        link = await held
        write_numbers(range(46))
        link.release("up")
        output = await importing
    assert "it changed while it was being read" in output
    assert f"Rows 1 to {len(await stream.numbers())} of 45 are stored." in output
    await jetray(jetray_server, f"{IMPORT} --resume")
    assert await stream.numbers() == [*range(46)]


async def test_only_the_newest_records_are_kept(jetray_server, monkeypatch):
    monkeypatch.setattr(journal, "KEPT_RECORDS", 2)
    await Stream.create(jetray_server)
    for number in range(4):
        write_numbers([number])
        await jetray(jetray_server, IMPORT)
    assert len([*Path("home/.jetray/imports").glob("*.json")]) == 2


async def test_a_search_does_not_miss_rows_whose_subjects_the_stream_changed(jetray_server):
    stream = await Stream.create(jetray_server, subject_transform={"src": "s.>", "dest": "t.>"})
    write_numbers(range(5))
    async with Proxy(jetray_server.port) as proxy:
        held = proxy.at("down", b'"seq":4')
        importing = asyncio.create_task(jetray(proxy, IMPORT, fails=True))
        link = await held
        await stream.reaches(5)
        link.cut_client()
        assert "of rows 4 to 5 were sent without an ack" in await importing
    assert await stream.numbers() == [*range(5)]
