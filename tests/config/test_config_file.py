import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jetray.config import config_file
from jetray.config.config_file import ConfigError
from jetray.config.schema import Config
from loadtest.brokers import ROOT

PLAIN = "gateway:\n  max_payload: 2097152\nstream:\n  batch_idle: 90\nlog:\n  format: json\n"


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.upper(),
        "gateway: {max-payload: 2MB}\nstream: {batch_idle: 1m30s}\nlog: {format: JSON}\nmeta:\n",
        "gateway: {max_payload: '2 MiB'}\nstream: {batch_idle: 1.5 minutes}\nlog: {format: json}",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    read = config_file.parse(data)
    assert read == config_file.parse(PLAIN)
    assert (read.gateway.max_payload, read.stream.batch_idle_s) == (2 << 20, 90.0)


@pytest.mark.parametrize(
    ("text", "size"),
    [("7", 7), ("1_000", 1000), ("10k", 10_000), ("1KB", 1024), ("1.5GiB", 3 << 29), ("-1", -1)],
)
def test_sizes(text, size):
    assert config_file.parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), ("2", 2), ("1h 30m", 5400), ("2d", 172_800), (".5s", 0.5)],
)
def test_durations(text, seconds):
    assert config_file.parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmax_payload: 1", "f:2: max_payload: unknown key; did you mean gateway.max_payload?"),
        ("gateway.max_payload: 1", "Write it nested, as `gateway: {max_payload: ...}`"),
        ("gateway:\n  max_payload: lots", "f:2: gateway.max_payload: expected a whole number"),
        ("gateway: {max_payload: 0.5}", "expected a whole number"),
        ("gateway: {max_payload: 0}", "must be above 0"),
        ("gateway: {max_payload: 1GB}", "may not be over 64MB"),
        ("gateway: {max_payload: }", "has no value"),
        ("gateway: {max_payload: [1]}", "expected a single value"),
        ("gateway: 5", "f:1: gateway: expected keys and values"),
        ("stream: {batch_idle: 1h30}", "stream.batch_idle: expected a duration"),
        ("stream: {batch_idle: -1s}", "expected a duration"),
        ("stream: {batch_idle: 1:30}", "expected a duration"),
        ("actors: {gateways: 999}", "must be at most 256"),
        ("log: {level: loud}", "expected one of debug, error, info, warning"),
        ("token: a\ntoken: b", "f:2: token: is given twice"),
        ("token: a\nToken: b", "f:2: token: is given twice"),
        ("token: ${UNSET}", "UNSET is not set"),
        ("a: 1\n\tb: 2", "f:2: not YAML"),
        ("token:\xa0a\nlog: {}", "a colon is followed by a non-breaking space"),
        ("[" * 5000, "not YAML"),
        (b"token: \xff", "not YAML"),
        ("nodes: {n1: {tags: &a [*a]}}", "expected a single value"),
    ],
)
def test_an_error_names_its_place_and_cause(text, message):
    with pytest.raises(ConfigError) as caught:
        config_file.parse(text, "f", {})
    assert message in str(caught.value)


def test_text_is_taken_as_written_and_may_come_from_the_environment():
    read = config_file.parse(
        "token: 0123\nlink_secret: x${A}\nnodes: {n1: {tags: [no, 1.10]}}", env={"A": "y" * 15}
    )
    assert (read.token, read.link_secret, read.nodes["n1"].tags) == (
        "0123",
        "x" + "y" * 15,
        ("no", "1.10"),
    )
    assert "0123" not in repr(read) + config_file.dump(read)


def test_changing_one_key_keeps_its_neighbours_own_defaults():
    before = Config().replica.memory_store
    after = config_file.parse("replica: {memory_store: {cache_bytes: 3MB}}").replica.memory_store
    assert (after.cache_bytes, after.segment_bytes) == (3 << 20, before.segment_bytes)


def test_every_key_can_be_written_and_read_back():
    assert config_file.parse(config_file.dump(Config())) == Config()


def test_the_manual_has_every_key():
    def leaves(tree):
        for key, value in tree.items():
            yield from leaves(value) if isinstance(value, dict) and value else [key]

    written = set(re.findall(r"\w+", " ".join(map(Path.read_text, ROOT.glob("docs/**/*.md")))))
    assert set(leaves(yaml.safe_load(config_file.dump(Config())))) <= written


@given(
    st.text(max_size=30),
    st.sampled_from(["gateway: {max_payload: %s}", "meta: {offline: %s}", "%s"]),
)
def test_any_text_is_read_or_refused_cleanly(text, frame):
    try:
        assert isinstance(config_file.parse(frame % text), Config)
    except ConfigError as error:
        assert str(error).startswith("config")
