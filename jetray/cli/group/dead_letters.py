"""`jetray group dead` and `jetray group replay`, which work on plain consumers too."""

from dataclasses import dataclass
from typing import Any

import click

from jetray.cli.group.arguments import quoted_key, with_group_session
from jetray.cli.group.display import as_text, print_payload, raw_option, shortened, to_the_second
from jetray.cli.tables import counted, print_table
from jetray.cli.target import ApiSession, RequestRefused
from jetray.protocol import headers
from jetray.protocol.api import dead_letters
from jetray.protocol.api.consumer_api import DEAD_LETTER, LARGEST_SEQ
from jetray.protocol.api.errors import NO_MESSAGE_FOUND
from jetray.protocol.api.group_api import KEYS_PAGE, ReplayRequest, ReplayResponse
from jetray.protocol.api.stream_api import GetMessageResponse, StoredMessage
from jetray.protocol.subjects import matches
from jetray.protocol.transforms import Transform
from jetray.terminal import plain

# The list's columns after the first two, and the headers that they show.
_COLUMNS = {
    "Subject": dead_letters.SUBJECT,
    "Sequence": b"Jetray-Sequence",
    "Key": b"Jetray-Key",
    "Tries": b"Jetray-Deliveries",
    "Reason": b"Jetray-Reason",
    "Error": dead_letters.ERROR,
}
_ID = click.IntRange(1, LARGEST_SEQ)

_key_option = click.option(
    "--key", default="", callback=quoted_key, help="Only the dead letters of this key."
)


@dataclass
class _DeadLetterStream:
    """The stream that stores a consumer's dead letters, perhaps among those of others."""

    session: ApiSession
    name: str
    filter: str
    last_seq: int

    async def first_from(self, seq: int) -> StoredMessage | None:
        subject = f"$JS.API.STREAM.MSG.GET.{self.name}"
        request = {"seq": seq, "next_by_subj": self.filter}
        try:
            return (await self.session.request(subject, GetMessageResponse, request)).message
        except RequestRefused as error:
            if error.message != NO_MESSAGE_FOUND.text:
                raise
            return None


@click.command()
@with_group_session
@click.argument("letter", metavar="[ID]", type=_ID, required=False)
@_key_option
@click.option("--from", "first", metavar="ID", type=_ID, default=1, help="Start the list here.")
@click.option("--limit", type=click.IntRange(1, KEYS_PAGE), default=50, show_default=True)
@raw_option
async def dead(
    session: ApiSession, names: str, letter: int | None, key: str, first: int, limit: int, raw: bool
) -> None:
    """List a consumer's dead letters, oldest first, or show the one with this ID.

    An ID is a dead letter's sequence in the stream that holds it.
    """
    if raw and letter is None:
        raise click.UsageError("--raw needs the ID of a dead letter.")
    store = await _find_stream(session, names)
    if letter is None:
        await _list(store, names, key, first, limit)
        return
    found, (stream, name) = await store.first_from(letter), names.split(".")
    if not (found and found.seq == letter and dead_letters.is_from(found.hdrs, stream, name, key)):
        raise click.ClickException(plain(f"{names} has no dead letter {letter} in {store.name}"))
    if not raw:
        click.echo(plain(f"Dead letter {letter} in stream {store.name}, stored at {found.time}"))
        click.echo()
        for header, value in headers.parse(found.hdrs):
            click.echo(plain(as_text(b"%b: %b" % (header, value))))
        click.echo()
    print_payload(found.data, raw)


async def _find_stream(session: ApiSession, names: str) -> _DeadLetterStream:
    info = await session.request(f"$JS.API.CONSUMER.INFO.{names}", dict[str, Any])
    subject = info["config"].get("metadata", {}).get(DEAD_LETTER)
    if subject is None:
        raise click.ClickException(plain(f"{names} keeps no dead letters: it has no {DEAD_LETTER}"))
    problems = info.get("jetray", {})
    if count := problems.get("dead_letters_waiting"):
        unstored = f"{counted(count, 'dead letter')} cannot be stored yet"
        click.echo(plain(f"{unstored}: {problems['dead_letter_error']}."), err=True)
    page = await session.request("$JS.API.STREAM.NAMES", dict[str, Any], {"subject": subject})
    if not page["streams"]:
        raise click.ClickException(plain(f"no stream stores {subject}, the dead-letter subject"))
    name = page["streams"][0]
    info = await session.request(f"$JS.API.STREAM.INFO.{name}", dict[str, Any])
    rule = info["config"].get("subject_transform") or {}
    if rule.get("dest"):
        transform = Transform(rule.get("src", ""), rule["dest"])
        if matches(transform.source, subject.encode()):
            subject = transform.result_filter.decode()
    return _DeadLetterStream(session, name, subject, info["state"]["last_seq"])


async def _list(store: _DeadLetterStream, names: str, key: str, seq: int, limit: int) -> None:
    (stream, name), rows, more = names.split("."), list[list[str]](), ""
    while seq <= store.last_seq and (found := await store.first_from(seq)):
        seq = found.seq + 1
        if not dead_letters.is_from(found.hdrs, stream, name, key):
            continue
        if len(rows) == limit:
            more = f" There are more: go on with --from {found.seq}."
            break
        cells = {title: headers.lookup(found.hdrs, each) or b"" for title, each in _COLUMNS.items()}
        texts = [
            as_text(cell) if title == "Key" else shortened(as_text(cell))
            for title, cell in cells.items()
        ]
        rows.append([str(found.seq), to_the_second(found.time), *texts])
    click.echo(plain(f"{counted(len(rows), 'dead letter')} in stream {store.name}.{more}"))
    if rows:
        print_table(["ID", "Stored", *_COLUMNS], rows)


@click.command()
@with_group_session
@_key_option
@click.option("--republish", is_flag=True, help="Store them as new messages, for every consumer.")
async def replay(session: ApiSession, names: str, key: str, republish: bool) -> None:
    """Deliver a consumer's dead letters to it again. Each is deleted once it is acked."""
    done, count, skipped = ReplayResponse(0, 1, 0), 0, 0
    try:
        while done.next_seq:
            request = ReplayRequest(key, done.next_seq, done.upto_seq, republish)
            done = await session.request(f"$JETRAY.GROUP.REPLAY.{names}", ReplayResponse, request)
            count, skipped = count + done.replayed, skipped + done.skipped
    except click.ClickException as error:
        # A request to republish moves messages one by one, so it may be refused partway.
        partway = republish and DEAD_LETTER not in error.message
        if isinstance(error, RequestRefused) and not (count or partway):
            raise
        advice = "Some may have been replayed already. Running this again is safe."
        raise click.ClickException(f"{error.message}\n{advice}") from None
    click.echo(f"Dead letters {'republished' if republish else 'queued for delivery'}: {count:,}.")
    if skipped:
        raise click.ClickException(
            f"Dead letters left in their stream: {skipped:,}. The consumer has their messages"
            " unfinished, or its filter leaves them out, or their sequences are not from this"
            " stream as it is now. Try again later, or use --republish."
        )
