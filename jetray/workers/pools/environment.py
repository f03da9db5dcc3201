"""A worker's environment variables and dependencies, and the secrets among them.

Ray shows a `runtime_env` in its record of an actor, and on the command line that starts it. So a
variable goes to the worker encrypted instead, unless it has no effect on a running process.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from msgspec import Struct, field

from jetray.workers.pools.limits import SHORTEST_SECRET
from jetray.workers.settings import Settings, WorkerError

# What the loader, Python, Ray, a numerical library or an installer reads before any handler runs.
_READ_AT_START = re.compile(
    r"PATH|TZ|PYTHON[A-Z]+|(LD|DYLD|MALLOC|RAY|OMP|MKL|OPENBLAS|PIP|UV)_\w+"
)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/?#]+(?=@)")
_HIDDEN = "***"


class Environment(Struct, frozen=True):
    """What a pool's workers run with."""

    variables: dict[str, str] = field(name="variables")  # set before the handler is imported
    runtime_env: dict[str, Any] = field(name="runtime_env")  # given to Ray

    def __repr__(self) -> str:
        return "Environment(...)"  # it holds secrets

    @property
    def names(self) -> list[str]:
        return sorted([*self.variables, *self.runtime_env.get("env_vars", ())])


def make_environment(env: Mapping[str, str], runtime_env: Mapping[str, Any]) -> Environment:
    """Check a pool's variables, and divide them between the worker and Ray. `env` comes first."""
    given = runtime_env.get("env_vars") or {}
    if not isinstance(given, Mapping):
        raise WorkerError("env_vars must be a mapping of names to values")
    own, for_ray = {}, {}
    for name, value in {**given, **env}.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^=\0\ud800-\udfff]+", name):
            raise WorkerError(f"{name!r} is not a name for an environment variable")
        if not isinstance(value, str) or re.search(r"[\0\ud800-\udfff]", value):
            raise WorkerError(f"the value of {name} must be a string, in UTF-8 and without NUL")
        if _READ_AT_START.fullmatch(name) or (name not in env and "${" in value):  # Ray expands it
            for_ray[name] = value
        else:
            own[name] = value
    rest = {key: value for key, value in runtime_env.items() if key != "env_vars"}
    return Environment(own, rest | ({"env_vars": for_ray} if for_ray else {}))


class Redactor:
    """Hides the secrets that it has been told of, and the login of any URL, in a text."""

    def __init__(self) -> None:
        self._replacements: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None

    def add_pool(self, settings: Settings, environment: Environment) -> None:
        """Hide a pool's login, and show each of its variables' values as `$NAME`."""
        variables = environment.variables | environment.runtime_env.get("env_vars", {})
        for name, value in variables.items():
            self.add(value, f"${name}")
        login = settings.login
        for secret in (login.token, login.password or login.user):
            self.add(secret or "")
        for text in (*settings.servers, *variables.values(), *_strings(environment.runtime_env)):
            for url_login in _URL_LOGIN.findall(text):
                password = url_login.split(":", 1)[-1]
                self.add(password)
                self.add(unquote(password))

    def add(self, secret: str, shown: str = _HIDDEN) -> None:
        """Hide each line of a secret, also where it has been quoted once or twice."""
        known = len(self._replacements)
        for line in secret.splitlines():
            if len(line) >= SHORTEST_SECRET:
                for form in {twice for once in _quoted(line) for twice in _quoted(once)}:
                    self._replacements.setdefault(form, shown)
        if len(self._replacements) > known:
            longest_first = sorted(self._replacements, key=len, reverse=True)
            self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def redact(self, text: str) -> str:
        if self._pattern:
            text = self._pattern.sub(lambda found: self._replacements[found[0]], text)
        return _URL_LOGIN.sub(_HIDDEN, text)


def _quoted(text: str) -> set[str]:
    """Return a text, and each form that it has inside a `repr` or a JSON string."""
    forms = {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
    both = text + '"'  # so that Python quotes it with ', and escapes any ' in it
    for form in repr(both), ascii(both), repr(both.encode(errors="backslashreplace"))[1:]:
        forms |= {form[1:-2], form[1:-2].replace("\\'", "'")}
    return forms


def _strings(value: object) -> Iterator[str]:
    """Yield the strings in nested lists and mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(each)
