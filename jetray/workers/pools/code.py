"""Copies a handler's directory when its pool starts, so that every worker runs the same code."""

import linecache
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from msgspec import Struct, field

from jetray.files import HOST_LOCK_FILE
from jetray.terminal import plain
from jetray.workers.pools.limits import CODE_BYTES, CODE_ENTRIES
from jetray.workers.settings import WorkerError

_SKIPPED_FOLDERS = {"__pycache__", "node_modules"}
# A folder that has one of these is a virtualenv, a conda environment or a broker's data directory.
_SKIPPED_IF_IT_HAS = ("pyvenv.cfg", "conda-meta", HOST_LOCK_FILE)

_log = logging.getLogger(__name__)


class Code(Struct):
    """The files of a directory, by their relative paths."""

    files: dict[bytes, bytes] = field(name="files", default_factory=dict)
    executable: list[bytes] = field(name="executable", default_factory=list)
    root: bytes = field(name="root", default=b"")  # where they came from
    is_complete: bool = field(name="complete", default=True)  # or it is over the limits


def copy_sources(root: Path) -> Code:
    """Copy the Python files that can be imported from a directory, the shallowest first."""
    return _copy(root, sources_only=True)


def copy_directory(root: Path) -> Code:
    """Copy a directory, without hidden files, virtualenvs and brokers' data."""
    check_root(root)
    return _copy(root, sources_only=False)


def check_root(root: Path) -> None:
    """Raise `WorkerError` if a directory is itself one that must not be copied whole."""
    real = root.resolve()
    for folder in (real, *real.parents):
        if os.path.exists(folder / HOST_LOCK_FILE):
            raise WorkerError(
                f"cannot copy {real}: {folder} is a broker's data directory, with its secrets"
            )
    if _has_marker(real):
        raise WorkerError(f"cannot copy {real}: it is a virtualenv or a conda environment")


def as_working_dir(root: Path) -> dict[str, object]:
    """Return the runtime environment that has Ray send a directory, without any broker's data.

    Ray reads what it excludes as the patterns of a `.gitignore`.
    """
    check_root(root)
    folders = [lock.parent.relative_to(root).as_posix() for lock in root.rglob(HOST_LOCK_FILE)]
    patterns = ["/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", folder) for folder in folders]
    return {"working_dir": str(root), "excludes": patterns}


def _copy(root: Path, sources_only: bool) -> Code:
    code, size_bytes = Code(root=os.fsencode(root.absolute())), 0
    links: list[str] = []
    for count, entry in enumerate(_entries(code.root, sources_only, links)):
        path = os.path.relpath(entry.path, code.root)
        try:
            is_wanted = (path.endswith(b".py") or not sources_only) and entry.is_file()
            size_bytes += entry.stat().st_size if is_wanted else 0
            if count >= CODE_ENTRIES or size_bytes > CODE_BYTES:
                code.is_complete = False
                break
            if is_wanted:
                code.files[path] = Path(os.fsdecode(entry.path)).read_bytes()
                code.executable += [path] * bool(entry.stat().st_mode & 0o100)
        except OSError as error:
            _fail_unless(sources_only, error)
    if links:
        others = f" and {len(links) - 1} more" * (len(links) > 1)
        text = "links that lead out of %s, or to what is left out of it, are not copied: %s"
        _log.warning(text, plain(str(root.absolute())), plain(min(links)) + others)
    return code


def _entries(root: bytes, sources_only: bool, links: list[str]) -> Iterator["os.DirEntry[bytes]"]:
    """Yield the entries under a directory. Links that are not followed are added to `links`."""
    folders, real_root = deque([root]), Path(os.fsdecode(root)).resolve()
    while folders:
        folder, entries = folders.popleft(), []
        try:
            entries = [each for each in os.scandir(folder) if not each.name.startswith(b".")]
        except OSError as error:
            _fail_unless(sources_only, error)
        for entry in entries:
            path, name = os.fsdecode(entry.path), os.fsdecode(entry.name)
            is_wanted = (
                os.path.isdir(path)
                and name not in _SKIPPED_FOLDERS
                and (name.isidentifier() or not sources_only)
                and (folder, name) != (root, "jetray")  # workers run the installed one
                and not _has_marker(Path(path))
                and not Path(os.path.realpath(os.fsdecode(folder))).is_relative_to(
                    os.path.realpath(path)  # a link to a folder above it
                )
            )
            if entry.is_symlink() and not _leads_to_copied(path, real_root):
                if is_wanted or (os.path.isfile(path) and (name[-3:] == ".py" or not sources_only)):
                    links.append(os.path.relpath(path, os.fsdecode(root)))
                continue
            folders += [entry.path] * is_wanted
            yield entry


def _leads_to_copied(link: str, real_root: Path) -> bool:
    """Whether a link's target is under the root, and neither it nor its folders are left out."""
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(real_root):
        return False
    steps = [target, *target.parents][: len(target.parts) - len(real_root.parts)]
    return not any(
        each.name.startswith(".") or each.name in _SKIPPED_FOLDERS or _has_marker(each)
        for each in steps
    )


def _has_marker(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _SKIPPED_IF_IT_HAS)


def _fail_unless(is_optional: bool, error: OSError) -> None:
    if not is_optional:
        raise WorkerError(f"cannot copy {os.fsdecode(error.filename)}: {error.strerror}") from None


def unpack(code: Code, directory: Path) -> None:
    """Write the files to a new directory, and have this process run and import there."""
    directory.mkdir()
    executable = set(code.executable)
    for name, content in code.files.items():
        path = directory / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o700 if name in executable else 0o600)
    os.chdir(directory)
    sys.path.insert(0, str(directory))


def import_in_place(code: Code) -> None:
    """Have this process import the copied sources, under the paths that they came from.

    So a module still finds the data files beside it.
    """
    root = os.fsdecode(code.root)
    sources = {os.path.join(root, os.fsdecode(name)): text for name, text in code.files.items()}
    sys.path.insert(0, root)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _CopyFinder(sources))


class _CopyFinder:
    """Finds a module in the copy if Python finds its original, or does not find it at all."""

    def __init__(self, sources: dict[str, bytes]) -> None:
        self._sources = sources
        self._folders = {str(folder) for path in sources for folder in Path(path).parents}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        on_disk, last = PathFinder.find_spec(name, path), name.rpartition(".")[2]
        if on_disk and on_disk.origin:
            return self._spec(name, os.path.abspath(on_disk.origin))
        stems = [os.path.abspath(os.path.join(each, last)) for each in path or sys.path]
        for stem in stems:
            if spec := self._spec(name, f"{stem}/__init__.py") or self._spec(name, f"{stem}.py"):
                return spec
        if on_disk or not (folders := [stem for stem in stems if stem in self._folders]):
            return None
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = folders
        return namespace

    def _spec(self, name: str, path: str) -> ModuleSpec | None:
        if path not in self._sources:
            return None
        loader = _CopyLoader(name, path, self._sources[path])
        return spec_from_file_location(name, path, loader=loader)


class _CopyLoader(SourceFileLoader):
    """Loads one module from its copied source, and gives tracebacks the same lines."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_source(self, fullname: str) -> str:
        return decode_source(self._source)

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # With no time of modification, the entry is never checked against the disk.
        lines = [f"{line}\n" for line in self.get_source(fullname).split("\n")]
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        return code
