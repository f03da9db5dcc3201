"""Finds what would stop the restore of many streams into one account, before any is begun.

Planning changes nothing on the server.
"""

from msgspec import Struct, convert, json

from jetray.backup.client.client import BackupClient, Fields, ServerRefused
from jetray.backup.format.archive import ArchivedStreamState
from jetray.backup.format.compression import BadBackup
from jetray.backup.restore.consumers import restored_consumers
from jetray.backup.restore.outline import StreamOutline, in_restore_order
from jetray.backup.restore.source import RestoreSource
from jetray.backup.storage.replacing import has_started_over
from jetray.protocol.api.api_json import NO_TIME, parse_time
from jetray.protocol.api.backup_api import RESTORE_NAME_IN_USE
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import decode_update
from jetray.protocol.subject_owners import SubjectOwners


class RestorePlan(Struct):
    """Which streams a restore will create, which exist already, and what would stop it."""

    to_restore: list[RestoreSource] = []  # in the order to restore them
    restored: dict[str, int] = {}  # there already from this backup, now with so many messages
    conflicting: list[str] = []  # there already, with something else
    problems: list[str] = []


async def plan(server: BackupClient, wanted: list[RestoreSource], is_jetray: bool) -> RestorePlan:
    """Check each stream against the server, changing nothing there."""
    found, existing, claims = RestorePlan(), set(await server.stream_names()), SubjectOwners()
    targets = {each.outline.name: each.head.targets for each in wanted}
    order = in_restore_order([each.outline for each in wanted], targets)
    place = {name: at for at, name in enumerate(order)}
    for each in sorted(wanted, key=lambda each: place[each.outline.name]):
        name, subjects = each.outline.name, each.outline.subjects or []
        try:
            if name in existing:
                info = await server.info(name)
                if await _is_restored(server, each, info, is_jetray):
                    found.restored[name] = info["state"]["messages"]
                else:
                    found.conflicting.append(name)
                continue
            each.check_messages_stay()
            for subject in subjects:
                others = [*claims.overlapping("", subject), *await server.stream_names(subject)]
                if others:
                    raise ServerRefused(f"its subject {subject} overlaps with one of {others[0]}")
            if is_jetray:
                await server.dry_run(each)
                restored_consumers(each.head, decode_update(name, json.encode(each.config)))
            elif each.head.keyed_states:
                raise ServerRefused(without_state(each))
        except (ServerRefused, ApiError, BadBackup) as error:
            found.problems.append(f"{name}: {error}")
        else:
            claims.add("", subjects, name)
            found.to_restore.append(each)
    if found.to_restore:
        found.problems += await _over_limits(server, found.to_restore)
    return found


def without_state(wanted: RestoreSource) -> str:
    """Say why a backup that has a group with state is not sent to nats-server."""
    name = min(wanted.head.keyed_states)
    return f"only jetray can restore the values of group {name}: pass --skip-consumer {name}"


async def _is_restored(
    server: BackupClient, wanted: RestoreSource, info: Fields, is_jetray: bool
) -> bool:
    """Whether an existing stream came from this backup.

    jetray records which backup a stream came from. Otherwise the stream's state must be the
    backup's.
    """
    then, now = wanted.head.state, convert(info["state"], ArchivedStreamState)
    try:
        if is_jetray and await server.dry_run(wanted):
            if then.last_ts == NO_TIME:
                return now.last_seq >= then.last_seq
            return not has_started_over(then, now)
    except ServerRefused as error:
        if error.code != RESTORE_NAME_IN_USE.err_code:
            raise
    if StreamOutline.of(info["config"]).subjects != wanted.outline.subjects:
        return False
    if (now.messages, now.last_seq) != (then.messages, then.last_seq):
        return False
    same_start = not then.messages or parse_time(now.first_ts) == parse_time(then.first_ts)
    return same_start and now.consumer_count >= wanted.required_consumers


async def _over_limits(server: BackupClient, wanted: list[RestoreSource]) -> list[str]:
    """The account's limits that these streams pass together."""
    usage, outlines = await server.usage(), [each.outline for each in wanted]
    limits, problems = usage["limits"], []
    if 0 < limits["max_streams"] < (count := usage["streams"] + len(wanted)):
        problems.append(f"the account may have {limits['max_streams']} streams, and needs {count}")
    for storage, kind in ("file", "storage"), ("memory", "memory"):
        more_bytes = sum(
            max(each.max_bytes, 0) * each.num_replicas
            for each in outlines
            if each.storage == storage
        )
        most_bytes, needed_bytes = limits[f"max_{kind}"], usage[f"reserved_{kind}"] + more_bytes
        if more_bytes and 0 < most_bytes < needed_bytes:
            problems.append(
                f"the account's max_{kind} is {most_bytes:,} bytes, and it needs {needed_bytes:,}"
            )
    return problems
