"""An export, once imported, gives the same subjects, headers and bytes. SEED picks others."""

import os
import random
from pathlib import Path

import pytest

from tests.data.files.rig import EXTENSIONS, Stream, block, jetray

PIECES = [
    *"=+-@'\",;|\t\r\n\0 \\\x1b\x7f\x85\u2028\ufeffé漢🙂{[",
    *("\r\n", "007", "1E5", "TRUE", "Mar 1", "null", "sep=;", "tea", "NATS/1.0", ";=", "\n-", ";'"),
]
NAMES = ["A", "B", "a", "My Header", "Größe", "=1", "Jetray-Was-Nats-Msg-Id", "nats-rollup"]
TOKENS = ["a", "007", "=x", "é", "'", '"', "a,b", "%b", "{id}", "a;=1", "*x"]


def random_message(rng, number):
    def text():
        return "".join(rng.choices(PIECES, k=rng.choice([0, 1, 1, 2, 3, 12])))

    subject = ".".join([rng.choice(TOKENS), *rng.choices(TOKENS, k=rng.randrange(3))])
    lines = [
        f"{rng.choice(NAMES)}: {text().translate({10: None, 13: None})}"
        for _ in range(rng.choice([0, 0, 1, 2, 5]))
    ]
    if rng.random() < 0.2:
        lines.insert(rng.randint(0, len(lines)), f"Nats-Msg-Id: id{number}")
    payload = rng.randbytes(rng.randrange(40)) if rng.random() < 0.3 else text().encode()
    return subject.encode(), block(*lines) if lines else b"", payload


async def test_random_messages_come_back_exactly(server):
    rng = random.Random(int(os.environ.get("SEED", 1)) + server.is_jetray)
    config = {"allow_direct": server.is_jetray}
    config["subjects"] = [pattern for token in TOKENS for pattern in (token, f"{token}.>")]
    messages = [random_message(rng, number) for number in range(150)]
    messages.insert(70, (b"a", b"", rng.randbytes(1 << 20)))
    messages.insert(90, (b"a", b"", b'=",\n' * (1 << 18)))
    stream = await Stream.create(server, **config)
    await stream.add(*messages)
    for extension in EXTENSIONS:
        assert "152 messages of S" in await jetray(server, f"export S s.{extension.upper()}")
    for extension in EXTENSIONS:
        await stream.recreate(**config)
        assert "stored 152 messages" in await jetray(server, f"import S s.{extension.upper()}")
        assert await stream.messages() == messages, extension


async def test_text_files_hold_what_is_not_text_and_parquet_refuses_it(jetray_server):
    server, stream = jetray_server, await Stream.create(jetray_server)
    odd = [b"NATS/1.0\r\nA: \xff\r\n\r\n", b"NATS/1.0\r\nno colon\r\n\r\n", block(" A: 1")]
    await stream.add((b"s.\xff", b"", b"1"), *((b"s.a", each, b"2") for each in odd))
    assert "JSON Lines and CSV can hold" in await jetray(server, "export S s.parquet", fails=True)
    assert not Path("s.parquet").exists()
    await jetray(server, "export S s.csv")
    await jetray(server, "export S s.jsonl")
    for name in "s.csv", "s.jsonl":
        await stream.recreate()
        await jetray(server, f"import S {name}")
        assert [each[1] for each in await stream.messages()] == [b"", *odd]
        await jetray(server, "export S again.jsonl --force")
        assert '"subject_base64":"cy7/"' in Path("again.jsonl").read_text()


@pytest.mark.parametrize("extension", EXTENSIONS)
async def test_headers_that_steer_a_stream_are_renamed(jetray_server, extension):
    server, config = jetray_server, {"allow_rollup_hdrs": True, "allow_msg_ttl": True}
    stream = await Stream.create(server, **config)
    steering = ["Nats-Rollup: all", "Nats-Expected-Stream: S", "Nats-Expected-Last-Sequence: 0"]
    await stream.add((b"s.a", block(*steering, "Nats-TTL: 1h", "Nats-Msg-Id: 1"), b"new"))
    await jetray(server, f"export S s.{extension}")
    await stream.recreate(allow_rollup_hdrs=True)
    await stream.add((b"s.a", b"", b"old"))

    await jetray(server, f"import S s.{extension} --subject 's.copy.{{subject}}'")

    renamed = [f"Jetray-Was-{line}" for line in (*steering, "Nats-TTL: 1h")]
    assert await stream.messages() == [
        (b"s.a", b"", b"old"),
        (b"s.copy.s.a", block(*renamed, "Nats-Msg-Id: 1"), b"new"),
    ]


async def test_json_lines_are_those_of_backup_cat(jetray_server):
    server = jetray_server
    stream = await Stream.create(server, storage="file")
    await stream.add(
        (b"s.a", b"", b""),
        (b"s.b", block("A: 1", "A: 2", "B: é"), "tea\n\x85".encode()),
        (b"s.\xff", b"NATS/1.0\r\nA: \xff\r\n\r\n", b"\xff"),
    )
    await jetray(server, "backup create S saved")
    await jetray(server, "export S s.jsonl")
    assert Path("s.jsonl").read_text() == await jetray(server, "backup cat saved")
