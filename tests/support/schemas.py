"""NATS's JSON schemas, read from the jsm.go module that tests/interop/go.mod pins."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import jsonschema

from tests.support import tools

PREFIX = "io.nats."


@functools.cache
def _directory():
    if not shutil.which("go") and not os.environ.get("CI"):
        return None
    command = ["go", "mod", "download", "-json", "github.com/nats-io/jsm.go"]
    module = json.loads(subprocess.check_output(command, cwd=tools.INTEROP))
    return Path(module["Dir"], "schemas")


@functools.cache
def _validator(kind):
    if _directory() is None:
        return None
    path = _directory() / f"{kind.removeprefix(PREFIX).replace('.', '/')}.json"
    assert path.exists(), f"NATS has no schema for {kind}"
    return jsonschema.Draft7Validator(json.loads(path.read_bytes()))


def violations(document):
    """How an API reply or an advisory breaks the schema that its `type` names."""
    kind = document.get("type", "")
    validator = _validator(kind) if kind.startswith(PREFIX) else None
    return list(_explain(validator.iter_errors(document), kind)) if validator else []


def _explain(errors, kind):
    for error in errors:
        if error.context:
            # Of the alternatives, the one that got furthest is the one that was meant.
            deepest = max(error.context, key=lambda cause: len(cause.absolute_path))
            yield from _explain([deepest], kind)
        elif error.validator != "oneOf":
            # That leaves out replies that fit two alternatives, as nats-server's failed lists do.
            yield f"{kind} at {error.json_path}: {error.message[-200:]}"


def check(document):
    """Returns `document`, having asserted that it fits its schema."""
    found = violations(document)
    assert not found, "\n".join([*found, json.dumps(document)])
    return document
