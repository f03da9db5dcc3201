"""Deploys and stops a pool, by changing its directory and waiting for its controller."""

import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime
from math import inf

from msgspec.structs import replace

from jetray.workers.pools.deployed.directory import PoolDirectory, Version
from jetray.workers.pools.limits import STEP_S
from jetray.workers.settings import WorkerError

_CONTROLLER_CHECK_S = 2.0

Reporter = Callable[[str], None]


def deploy(
    pool: PoolDirectory,
    version: Version,
    code: bytes,
    timeout_s: float,
    start_controller: Callable[[PoolDirectory], None],
    report: Reporter,
) -> Version:
    """Make a version the pool's current one, and return it with its number.

    Raises `WorkerError` if it cannot start. The pool then runs as it did before.
    """
    pool.create()
    with pool.locked("deploy", lambda: report(f"Waiting for another deploy of {pool.name}")):
        pool.withdraw_candidates()
        old = pool.current()
        if old and old.ray != version.ray and pool.is_locked("controller"):
            raise WorkerError(
                f"the pool {pool.name} runs on the Ray at {old.ray}; stop it, or name that Ray"
            )
        version = replace(
            version,
            id=secrets.token_hex(8),
            number=old.number + 1 if old else 1,
            deployed=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        try:
            pool.clear("kill")
            pool.propose(version, code)
            reason = _await_outcome(pool, version, timeout_s, start_controller, report)
        finally:
            pool.withdraw_candidates()
        if (current := pool.current()) and current.id == version.id:
            return version
    kept = f"{pool.name} keeps version {current.number}" if current else "nothing was deployed"
    raise WorkerError(f"the new version cannot start, so {kept}: {reason}")


def _await_outcome(
    pool: PoolDirectory,
    version: Version,
    timeout_s: float,
    start_controller: Callable[[PoolDirectory], None],
    report: Reporter,
) -> str:
    """Wait until the version is a candidate no more. Returns why, in case it was not promoted."""
    deadline_s, checked_s, waiting = time.monotonic() + timeout_s, -inf, ""
    while pool.is_proposed(version):
        # The controller of a pool that was just stopped may have been about to end.
        if checked_s == -inf or (
            time.monotonic() - checked_s > _CONTROLLER_CHECK_S and not pool.is_locked("controller")
        ):
            start_controller(pool)
            checked_s = time.monotonic()
        counts = pool.status().candidate
        if counts and counts.waiting and waiting != str(counts):
            report(f"The new version has {(waiting := str(counts))}")
        if time.monotonic() > deadline_s:
            reason = f"no worker started in {timeout_s:g} s" + (f" ({counts})" if counts else "")
            pool.refuse(version, reason)
        time.sleep(STEP_S)
    return pool.refusal(version) or "the pool was stopped meanwhile"


def stop(pool: PoolDirectory, force: bool, report: Reporter) -> None:
    """Remove a pool, and wait until its workers have finished, or with `force` are killed."""
    pool.remove_versions()
    if force:
        pool.request("kill")
    notice_s = time.monotonic() + _CONTROLLER_CHECK_S
    while pool.is_locked("controller") and not (pool.is_deployed or pool.candidate()):
        if time.monotonic() > notice_s and not force:
            report("Waiting for the workers to finish their messages; --force would kill them")
            notice_s = inf
        time.sleep(STEP_S)
