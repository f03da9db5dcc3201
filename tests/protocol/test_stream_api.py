"""What is jetray's own. tests/e2e/streams/test_parity.py holds the rest equal to nats-server."""

import json
from contextlib import nullcontext

import pytest

from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError, ErrorType
from jetray.protocol.api.stream_api import (
    checked_against_origins,
    config_json,
    decode_create,
    decode_update,
)
from jetray.wire.stream_spec import StreamSpec, decode_spec, encode_spec


def body(**fields):
    return json.dumps({"name": "S", **fields}).encode()


def refusal(name, data, decode=decode_create):
    with pytest.raises(ApiError) as caught:
        decode(name, data)
    return caught.value.body


@pytest.mark.parametrize("decode", [decode_create, decode_update])
@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("external.deliver", {"mirror": {"name": "T", "external": {"deliver": "d"}}}),
        ("consumer", {"sources": [{"name": "T", "consumer": {"name": "C"}}]}),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(field, fields, decode):
    assert f"'{field}' is not supported" in refusal("S", body(**fields), decode).description


def sourcing(name, *sources):
    return decode_create(name, body(name=name, sources=sources))


def takes(name, src="", dest=""):
    return {"name": name, "subject_transforms": [{"src": src, "dest": dest}]}


@pytest.mark.parametrize(
    ("ours", "theirs", "cycle"),
    [
        (takes("B"), takes("A"), True),
        (takes("B"), takes("C"), True),
        (takes("B", "b.>"), takes("A", "a.>"), False),
        (takes("B", "b.>"), takes("A", "*.x"), True),
        (takes("B", "b.>", "a.>"), takes("A", "a.>", "b.>"), True),
        (takes("B", "b.>", "from.b.>"), takes("A", "a.>", "b.>"), False),
        (takes("B"), takes("D"), False),
        (takes("A") | {"external": {"api": "$JS.far.API"}}, takes("D"), False),
    ],
)
def test_sources_that_would_bring_a_message_back_are_refused(ours, theirs, cycle):
    others = {"B": sourcing("B", theirs), "C": sourcing("C", takes("A"))}
    with pytest.raises(ApiError, match="detected cycle") if cycle else nullcontext():
        checked_against_origins(sourcing("A", ours), others.get)


@pytest.mark.parametrize(
    ("name", "err_code"), [("a/b", 10128), ("a\\b", 10128), ("x" * 256, 10052), ("é" * 128, 10052)]
)
def test_a_bad_name_is_refused(name, err_code):
    assert refusal(name, body(name=name)).err_code == err_code


@pytest.mark.parametrize(
    "fields",
    [
        {"first_seq": 2**63},
        {"num_replicas": 6},
        {"subjects": ["$JETRAY.>"]},
        {"subjects": [f"s.{number}" for number in range(1025)]},
    ],
)
def test_a_config_past_a_limit_is_refused(fields):
    assert refusal("S", body(**fields)).err_code == 10052


def test_a_config_survives_being_stored_and_being_shown():
    config = decode_create("S", body(placement={"tags": ["ssd"]}, metadata={"z": "1", "a": "2"}))
    assert decode_spec(encode_spec(StreamSpec("$G", config, 1))).config == config
    assert decode_update("S", json.dumps(config_json(config)).encode()) == config


def test_each_error_is_declared_once():
    codes = [each.err_code for each in vars(errors).values() if isinstance(each, ErrorType)]
    assert len(codes) == len(set(codes)) > 100
