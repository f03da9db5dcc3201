import json
import time
from itertools import product

import pytest

from jetray.backup.edit.obfuscation import Obfuscator
from jetray.backup.edit.times import parse_user_time
from jetray.backup.format.archive import ArchivedConsumer, ArchivedConsumerState, SequencePair
from jetray.protocol import headers
from jetray.protocol.subjects import is_valid_literal, matches
from tests.backup.samples import offline, read_backup, write_backup

DAY_NS = 86_400 * 10**9
HEADER = b"NATS/1.0\r\nCustomer: alice\r\nNats-TTL: 5s\r\n\r\n"
ROWS = [
    (1, 1 * DAY_NS, b"orders.alice.new", HEADER, b"a secret payload"),
    (2, 2 * DAY_NS, b"orders.bob.new", b"", b"\xff\xfe"),
    (5, 3 * DAY_NS, b"orders.alice.paid", b"", b"a secret payload"),
]


@pytest.fixture
def source(tmp_path):
    config = {
        "name": "ORDERS",
        "description": "a secret plan",
        "subjects": ["orders.>"],
        "retention": "limits",
        "metadata": {"secret owner": "alice"},
    }
    consumer = {
        "durable_name": "billing",
        "ack_policy": "explicit",
        "filter_subject": "orders.alice.*",
        "metadata": {"jetray.group.key": "header:Customer", "jetray.dead_letter": "secret.dead"},
    }
    consumers = {
        "billing": ArchivedConsumer(
            consumer, ArchivedConsumerState(SequencePair(1, 1), SequencePair(1, 1))
        )
    }
    return write_backup(tmp_path / "source", ROWS, config, consumers)


def test_inspect_verify_and_cat(source):
    shown = json.loads(offline("inspect", source))
    assert (shown["config"]["name"], list(shown["consumers"])) == ("ORDERS", ["billing"])
    assert offline("verify", source) == "sound: 3 messages, 1 consumer\n"
    first, second = map(json.loads, offline("cat", source, "--to-seq", 2).splitlines())
    assert first == {
        "seq": 1,
        "time": "1970-01-02T00:00:00Z",
        "subject": "orders.alice.new",
        "headers": {"Customer": ["alice"], "Nats-TTL": ["5s"]},
        "payload": "a secret payload",
    }
    assert second["payload_base64"] == "//4="


def test_a_summary_saved_by_an_editor_reads_the_same(source):
    summary = source / "backup.json"
    text = json.dumps(json.loads(summary.read_text()), indent=1).replace("\n", "\r\n")
    summary.write_bytes(text.encode("utf-8-sig"))
    assert "sound" in offline("verify", source)


@pytest.mark.parametrize(
    ("options", "seqs"),
    [
        (["--subject", "orders.alice.*"], [1, 5]),
        (["--subject", "*.bob.>", "--subject", "*.*.paid"], [2, 5]),
        (["--from-seq", 2, "--to-seq", 4], [2]),
        (["--from-time", "1970-01-03 UTC"], [2, 5]),
        (["--to-time", "1970-01-03T01:00+01:00"], [1, 2]),
        (["--subject", "nothing"], []),
    ],
)
def test_edit_keeps_what_is_selected_and_the_last_sequence(source, tmp_path, options, seqs):
    offline("edit", source, tmp_path / "new", *options, *["--allow-empty"] * (not seqs))
    assert read_backup(tmp_path / "new") == [row for row in ROWS if row[0] in seqs]
    state = json.loads(offline("inspect", tmp_path / "new"))["state"]
    assert (state["messages"], state["first_seq"], state["last_seq"]) == (
        len(seqs),
        [*seqs, 6][0],
        5,
    )


def test_edit_sets_and_drops_headers(source, tmp_path):
    offline(
        "edit", source, tmp_path / "a", "--set-header", "customer: x", "--drop-header", "nats-ttl"
    )
    assert [headers.parse(row[3]) for row in read_backup(tmp_path / "a")] == [
        [(b"customer", b"x")]
    ] * 3
    offline("edit", tmp_path / "a", tmp_path / "b", "--drop-header", "Customer")
    assert [row[3] for row in read_backup(tmp_path / "b")] == [b""] * 3


def test_nothing_is_overwritten_unasked_and_never_the_source(source, tmp_path):
    offline("edit", source, tmp_path / "new", "--to-seq", 1)
    assert "--force" in offline("edit", source, tmp_path / "new", fails=True)
    assert len(read_backup(tmp_path / "new")) == 1
    offline("edit", source, tmp_path / "new", "--force")
    assert read_backup(tmp_path / "new") == ROWS
    assert "being read" in offline("edit", source, source, "--force", fails=True)


def test_a_failed_edit_leaves_the_old_backup_and_nothing_else(source, tmp_path):
    offline("edit", source, tmp_path / "new")
    data = source / "stream.arc.s2"
    data.write_bytes(data.read_bytes()[:-3])
    said = offline("edit", source, tmp_path / "new", "--force", fails=True)
    assert "stream.arc.s2: it is cut short" in said and "after sequence 5" in said
    assert read_backup(tmp_path / "new") == ROWS and len(list((tmp_path / "new").iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--from-time", "01/02/2026"], "such as"),
        (["--set-header", "A: b\r\nC: d"], "one line"),
        (["--subject", "a..b"], "not a subject"),
        (["--from-seq", 3, "--to-seq", 2], "ends before"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(source, tmp_path, options, words):
    assert words in offline("edit", source, tmp_path / "new", *options, fails=True)
    assert not (tmp_path / "new").exists()


def test_obfuscation_hides_the_words_and_keeps_the_shape(source, tmp_path):
    for name in "ab":
        offline("edit", source, tmp_path / name, "--obfuscate")
    rows, shown = read_backup(tmp_path / "a"), offline("inspect", tmp_path / "a")
    for word in ("secret", "alice", "orders", "ORDERS", "billing", "ustomer"):
        assert word not in f"{rows} {shown}"
    assert [[*row[:2], *map(len, row[2:])] for row in rows] == [
        [*row[:2], *map(len, row[2:])] for row in ROWS
    ]
    assert rows[0][4] == rows[2][4] and rows != read_backup(tmp_path / "b")
    ((name, consumer),) = json.loads(shown)["consumers"].items()
    config = consumer["config"]
    assert (config["durable_name"], config["ack_policy"]) == (name, "explicit")
    key_header = config["metadata"]["jetray.group.key"].removeprefix("header:").encode()
    assert [matches(config["filter_subject"].encode(), row[2]) for row in rows] == [
        True,
        False,
        True,
    ]
    assert headers.parse(rows[0][3]) == [
        (key_header, rows[0][2].split(b".")[1]),
        (b"Nats-TTL", b"5s"),
    ]


def test_short_values_that_differ_still_differ():
    mask = Obfuscator()
    texts = [str(number).encode() for number in range(3000)]
    texts += [chr(code).encode() for code in range(0x400, 0x480)] + [b"a b", b"/", b"$"]
    masked = list(map(mask.text, texts))
    assert len(set(masked)) == len(texts) and all(map(is_valid_literal, masked))
    assert list(map(len, masked[:3000])) == list(map(len, texts[:3000]))
    payloads = [
        b"",
        *(bytes([byte]) for byte in range(256)),
        *map(bytes, product(range(40), repeat=2)),
    ]
    masked = list(map(mask.payload, payloads))
    assert len(set(masked)) == len(payloads) and list(map(len, masked)) == list(map(len, payloads))


@pytest.mark.parametrize(
    ("text", "ns"),
    [
        ("1970-01-02T00:00:00.000000001Z", DAY_NS + 1),
        (" 1970-1-2 1:00 +01 ", DAY_NS),
        ("1970/01/02 utc", DAY_NS),
        ("1970-01-01 19:00:00-0500", DAY_NS),
        ("now", 9 * DAY_NS),
        ("1 week 1d ago", DAY_NS),
        ("1.5 days ago", 15 * DAY_NS // 2),
        ("23h60m ago", 8 * DAY_NS),
    ],
)
def test_times_are_read_as_people_type_them(text, ns):
    assert parse_user_time(text, 9 * DAY_NS) == ns


@pytest.mark.parametrize(
    "text",
    ["2026-01-02", "2026-01-02 10:00", "1/2/2026 UTC", "2h", "1 month ago", "5ms ago", "ago"],
)
def test_a_time_that_could_mean_two_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as"):
        parse_user_time(text, 0)


def test_a_local_time_that_came_twice_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        assert parse_user_time("2026-07-01 12:00 local", 0) == parse_user_time(
            "2026-07-01 10:00Z", 0
        )
        with pytest.raises(ValueError, match="clocks changed"):
            parse_user_time("2026-10-25 02:30 local", 0)
    time.tzset()


def test_the_data_may_have_the_name_that_earlier_clis_gave_it(source):
    (source / "stream.arc.s2").rename(source / "stream.tar.s2")
    assert "sound" in offline("verify", source)


@pytest.mark.parametrize(
    "lines",
    [b"A: a\rsecret", b"A: a\r\n secret: folded", b"secret", b"a secret: b", b"A: a\nNATS/1.0 777"],
)
def test_obfuscation_leaves_nothing_of_odd_header_lines(lines):
    block = b"NATS/1.0\r\n%b\r\n\r\n" % lines
    masked = Obfuscator().headers(block)
    assert b"secret" not in masked and b"0 777" not in masked
    assert masked.startswith(b"NATS/1.0\r\n") and masked.endswith(b"\r\n\r\n")
    assert len(masked) == len(block)


def test_a_missing_file_is_named(source):
    (source / "stream.arc.s2").unlink()
    assert "stream.arc.s2: No such file" in offline("verify", source, fails=True)
