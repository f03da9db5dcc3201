"""Finds what would stop the restore of many streams into one account, before any is begun."""

from msgspec import Struct, convert, json

from jetray.backup.archive import BadBackup, StreamState
from jetray.backup.client import Fields, Refused, Server
from jetray.backup.consumers import restored_consumers
from jetray.backup.outline import Outline, depths
from jetray.backup.replacing import has_started_over
from jetray.backup.restoring import Restoration
from jetray.meta.subject_claims import SubjectClaims
from jetray.protocol.api_json import NO_TIME, parse_time
from jetray.protocol.backup_api import RESTORE_NAME_IN_USE
from jetray.protocol.errors import ApiError
from jetray.protocol.stream_api import decode_update


class Plan(Struct):
    """Streams are given by name."""

    to_restore: list[Restoration] = []  # origins before their copies
    restored: dict[str, int] = {}  # there already from this backup, now with so many messages
    taken: list[str] = []  # there already, with something else
    problems: list[str] = []


async def plan(server: Server, wanted: list[Restoration], is_jetray: bool) -> Plan:
    found, existing, claims = Plan(), set(await server.stream_names()), SubjectClaims()
    depth = depths(each.outline for each in wanted)
    for each in sorted(wanted, key=lambda each: depth[each.outline.name]):
        name, subjects = each.outline.name, each.outline.subjects or []
        try:
            if name in existing:
                info = await server.info(name)
                if await _is_restored(server, each, info, is_jetray):
                    found.restored[name] = info["state"]["messages"]
                else:
                    found.taken.append(name)
                continue
            each.check_messages_stay()
            for subject in subjects:
                others = [*claims.overlapping("", subject), *await server.stream_names(subject)]
                if others:
                    raise Refused(f"its subject {subject} overlaps with one of {others[0]}")
            if is_jetray:
                await server.dry_run(each)
                restored_consumers(each.head, decode_update(name, json.encode(each.config)))
        except (Refused, ApiError, BadBackup) as error:
            found.problems.append(f"{name}: {error}")
        else:
            claims.add("", subjects, name)
            found.to_restore.append(each)
    if found.to_restore:
        found.problems += await _over_limits(server, found.to_restore)
    return found


async def _is_restored(server: Server, wanted: Restoration, info: Fields, is_jetray: bool) -> bool:
    """jetray knows which backup a stream came from. Otherwise its state must be the backup's."""
    then, now = wanted.head.state, convert(info["state"], StreamState)
    try:
        if is_jetray and await server.dry_run(wanted):
            if then.last_ts == NO_TIME:
                return now.last_seq >= then.last_seq
            return not has_started_over(then, now)
    except Refused as error:
        if error.code != RESTORE_NAME_IN_USE.err_code:
            raise
    if Outline.of(info["config"]).subjects != wanted.outline.subjects:
        return False
    if (now.messages, now.last_seq) != (then.messages, then.last_seq):
        return False
    same_start = not then.messages or parse_time(now.first_ts) == parse_time(then.first_ts)
    return same_start and now.consumer_count >= wanted.lasting_consumers


async def _over_limits(server: Server, wanted: list[Restoration]) -> list[str]:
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
