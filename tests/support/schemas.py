"""NATS's JSON schemas, read from the jsm.go module that tests/interop/go.mod pins."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema

from tests.support import tools

PREFIX = "io.nats."
# Fields that nats-server sends, though the schema of the reply lacks them.
BEYOND_THE_SCHEMAS = {
    "consumer_list_response": [".missing"],
    "stream_names_response": [".streams"],
    "stream_list_response": [".streams[].sources[].seq"],
    **{
        f"stream_{action}_response": [".sources[].seq"]
        for action in ("create", "update", "info", "cancel_move")
    },
}

_TYPED = b'{"type":"%bjetstream.api.' % PREFIX.encode()
_PUB_ACK = (b'{"stream":', b'{"error":')
_PUB_ACK_TYPE = f"{PREFIX}jetstream.api.v1.pub_ack_response"
_NUMBER = re.compile(rb"[1-9]\d*")


@functools.cache
def module():
    """The directory of the jsm.go module, or None if Go is missing outside CI."""
    if not shutil.which("go") and not os.environ.get("CI"):
        return None
    command = ["go", "mod", "download", "-json", "github.com/nats-io/jsm.go"]
    return Path(json.loads(subprocess.check_output(command, cwd=tools.INTEROP))["Dir"])


def load(name):
    """A schema such as `jetstream.api.v1.stream_configuration`, or None if NATS has none."""
    path = module() / "schemas" / f"{name.replace('.', '/')}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


@functools.cache
def _validator(kind):
    if module() is None:
        return None
    # nats-server has this reply, and jsm.go only its twin for streams.
    schema = load(kind.removeprefix(PREFIX).replace("consumer_remove_peer", "stream_remove_peer"))
    assert schema, f"NATS has no schema for {kind}"
    if "consumer_remove_peer" in kind:
        schema["properties"]["type"]["const"] = kind
    if kind.endswith("consumer_unpin_response"):
        # This schema nests `error` within itself, which no server does.
        schema["properties"]["error"] = schema["properties"]["error"]["properties"]["error"]
    return jsonschema.Draft7Validator(schema)


def violations(document, kind=""):
    """How an API reply or an advisory breaks the schema that its `type`, or else `kind`, names."""
    kind = document.get("type", kind)
    validator = _validator(kind) if kind.startswith(PREFIX) else None
    if validator is None:
        return []
    name = kind.rpartition(".")[2]
    found = [
        path for path in undefined_fields(document, [validator.schema]) if not _is_known(name, path)
    ]
    undefined = [f"{kind} at ${path}: NATS has no such field" for path in found]
    return [*_explain(validator.iter_errors(document), kind), *undefined]


def undefined_fields(value, schemas, path=""):
    """The paths of the fields that none of the schemas, or of their alternatives, defines.

    Most of NATS's schemas allow any other field, but strict clients do not.
    """
    parts = list(_with_alternatives(schemas))
    if isinstance(value, list):
        items = [part["items"] for part in parts if "items" in part]
        for item in value:
            yield from undefined_fields(item, items, f"{path}[]")
    elif isinstance(value, dict) and any("properties" in part for part in parts):
        for name, inner in value.items():
            defined = [p["properties"][name] for p in parts if name in p.get("properties", ())]
            if defined:
                yield from undefined_fields(inner, defined, f"{path}.{name}")
            else:
                yield f"{path}.{name}"


def _with_alternatives(schemas):
    for schema in schemas:
        yield schema
        for keyword in ("allOf", "anyOf", "oneOf"):
            yield from _with_alternatives(schema.get(keyword, ()))


def _is_known(reply, path):
    """Whether the field at `path` is one of jetray's own, or one that nats-server sends too."""
    own = path.rpartition(".")[2].startswith("jetray")
    return own or path in BEYOND_THE_SCHEMAS.get(reply, ())


def _explain(errors, kind):
    for error in errors:
        if error.context:
            # Of the alternatives, the one that got furthest is the one that was meant.
            deepest = max(error.context, key=lambda cause: len(cause.absolute_path))
            yield from _explain([deepest], kind)
        elif error.validator != "oneOf":
            # That leaves out replies that fit two alternatives, as nats-server's failed lists do.
            yield f"{kind} at {error.json_path}: {error.message[-200:]}"


def check(document, kind=""):
    """Returns `document`, having asserted that it fits its schema."""
    found = violations(document, kind)
    assert not found, "\n".join([*found, json.dumps(document)])
    return document


class Audit:
    """Records the API replies and acks that gateways send, and checks one of each shape."""

    def __init__(self):
        self._passed = set()
        self._unchecked = {}

    def record(self, payloads):
        for payload in payloads[:1] + payloads[1:][-1:]:
            if payload.startswith((_TYPED, *_PUB_ACK)):
                shape = hash(_NUMBER.sub(b"1", payload))
                if shape not in self._passed:
                    self._unchecked[shape] = payload

    def check(self):
        unchecked, self._unchecked = self._unchecked, {}
        for shape, payload in unchecked.items():
            document = json.loads(payload)
            check(document, _PUB_ACK_TYPE if "stream" in document else "")
            self._passed.add(shape)
