# cython: annotation_typing=False, boundscheck=False, wraparound=False, cdivision=True
"""Byte loops for the hot path, written for Cython to compile.

Compiled with the C types of `speedups.pxd`, they are several times faster than their fallbacks in
`framing`, `subjects`, `publish_headers` and `number_columns`. Interpreted, they are far slower, so
the fallbacks are used. The compiled code checks no index: each read of a buffer is guarded here.
"""

COMPILED = not __file__.endswith(".py")

Column = list[bytes]
Columns = tuple[Column, Column, Column, Column]  # subjects, replies, header blocks and payloads
Span = tuple[int, int, bytes]  # as in `framing`


def walk_publishes(
    data: bytes, at: int, max_line: int, max_payload: int, with_headers: bool, columns: Columns
) -> int:
    """Append the complete, ordinary publishes from `at` on, and return where they end."""
    subjects, replies, headers, payloads = columns
    text, end = data, len(data)
    subject, subject_at, subject_size = b"", 0, 0
    while 0 <= at < end - 8:
        headed = text[at] == ord("H")
        i = at + headed
        if (headed and not with_headers) or not (
            text[i] == ord("P")
            and text[i + 1] == ord("U")
            and text[i + 2] == ord("B")
            and text[i + 3] == ord(" ")
        ):
            break
        first = i = i + 4
        line_end = min(end - 2, first + max_line)

        previous = ord(".")
        while i < line_end and text[i] > ord(" "):
            byte = text[i]
            if previous == ord(".") and (byte == ord(".") or byte == ord("*") or byte == ord(">")):
                return at
            previous = byte
            i += 1
        if i >= line_end or previous == ord(".") or text[i] != ord(" "):
            break
        first_end = i

        # The sizes are read backwards from the line's end. What is left before them is the reply.
        while i < line_end and text[i] >= ord(" "):
            i += 1
        if text[i] != ord("\r") or text[i + 1] != ord("\n"):
            break
        body = i + 2
        size = _number_before(text, i)
        i = _space_before(text, i)
        head_size = 0
        if headed:
            if i == first_end:
                break
            head_size = _number_before(text, i)
            i = _space_before(text, i)
        if not 0 <= head_size <= size <= max_payload or body + size + 2 > end:
            break
        if text[body + size] != ord("\r") or text[body + size + 1] != ord("\n"):
            break
        if i == first_end:
            replies.append(b"")
        elif _space_before(text, i) == first_end and text[first_end + 1] != ord("$"):
            replies.append(text[first_end + 1 : i])
        else:
            break

        if first_end - first != subject_size or not _same(text, first, subject_at, subject_size):
            subject, subject_at, subject_size = text[first:first_end], first, first_end - first
        subjects.append(subject)
        headers.append(text[body : body + head_size] if head_size else b"")
        payloads.append(text[body + head_size : body + size])
        at = body + size + 2
    return at


def _space_before(text: bytes, i: int) -> int:
    """Return the position of the last space before `i`. The caller knows that there is one."""
    i -= 1
    while text[i] != ord(" "):
        i -= 1
    return i


def _number_before(text: bytes, end: int) -> int:
    """Return the number of one to nine digits between a space and `end`, or -1."""
    i = _space_before(text, end) + 1
    if not 0 < end - i < 10:
        return -1
    number = 0
    while i < end:
        if not ord("0") <= text[i] <= ord("9"):
            return -1
        number = number * 10 + text[i] - ord("0")
        i += 1
    return number


def _same(text: bytes, one: int, other: int, size: int) -> bool:
    while size > 0 and text[one + size - 1] == text[other + size - 1]:
        size -= 1
    return size == 0


def walk_run(subjects: list[bytes], start: int, stop: int, prefix: bytes, tokens: int) -> int:
    """Return where the subjects from `start` on cease to be `prefix` plus `tokens` tokens."""
    wanted, wanted_size = prefix, len(prefix)
    if start < 0 or stop > len(subjects):
        raise IndexError("the range lies outside the column")
    for at in range(start, stop):
        subject = subjects[at]
        text, size = subject, len(subject)
        if size < wanted_size:
            return at
        for i in range(wanted_size):
            if text[i] != wanted[i]:
                return at
        found, previous = 0, ord(".")
        for i in range(wanted_size, size):
            if previous == ord("."):
                if text[i] == ord("."):
                    return at
                found += 1
            previous = text[i]
        if found != tokens or (found and previous == ord(".")):
            return at
    return stop


def walk_nats_headers(header: bytes) -> dict[bytes, bytes]:
    """Return the first value of each `Nats-*` header in a block. An empty value counts as none."""
    text, end = header, len(header)
    found: dict[bytes, bytes] = {}
    at = 0
    while at < end - 8:
        at += 1
        if not (
            text[at - 1] == ord("\n")
            and text[at] == ord("N")
            and text[at + 1] == ord("a")
            and text[at + 2] == ord("t")
            and text[at + 3] == ord("s")
            and text[at + 4] == ord("-")
        ):
            continue
        colon = at + 5
        while colon < end and text[colon] not in b":\r\n":
            colon += 1
        if colon == end or colon == at + 5 or text[colon] != ord(":"):
            continue
        start = colon + 1
        while start < end and text[start] == ord(" "):
            start += 1
        stop = start
        while stop < end and text[stop] != ord("\r"):
            stop += 1
        if stop > start:
            found.setdefault(text[at:colon], text[start:stop])
        at = stop
    return found


def walk_sizes(one: Column, other: Column, start: int, stop: int) -> int:
    """Return the total size of two columns' items from `start` to `stop`."""
    if start < 0 or stop > len(one) or stop > len(other):
        raise IndexError("the range lies outside the columns")
    size = 0
    for i in range(start, stop):
        first, second = one[i], other[i]
        size += len(first) + len(second)
    return size


def write_messages(
    subjects: Column, replies: Column, headers: Column, payloads: Column, spans: list[Span]
) -> bytearray:
    """Return the `MSG` and `HMSG` frames for each span's start, stop and sid."""
    count = min(len(subjects), len(replies), len(headers), len(payloads))
    room = 0
    for start, stop, sid in spans:
        if not 0 <= start <= stop <= count:
            raise IndexError("a span lies outside the columns")
        for i in range(start, stop):
            subject, reply, header, payload = subjects[i], replies[i], headers[i], payloads[i]
            # The verb, separators and two sizes take less than the constant.
            room += len(subject) + len(sid) + len(reply) + len(header) + len(payload) + 56
    frames = bytearray(room)
    out, at = frames, 0
    for start, stop, sid in spans:
        for i in range(start, stop):
            subject, reply, header, payload = subjects[i], replies[i], headers[i], payloads[i]
            if len(header):
                at = _put(out, at, b"H", 1)
            at = _put(out, at, b"MSG ", 4)
            at = _put(out, _put(out, at, subject, len(subject)), b" ", 1)
            at = _put(out, _put(out, at, sid, len(sid)), b" ", 1)
            if len(reply):
                at = _put(out, _put(out, at, reply, len(reply)), b" ", 1)
            if len(header):
                at = _put(out, _put_number(out, at, len(header)), b" ", 1)
            at = _put(out, _put_number(out, at, len(header) + len(payload)), b"\r\n", 2)
            at = _put(out, at, header, len(header))
            at = _put(out, _put(out, at, payload, len(payload)), b"\r\n", 2)
    del frames[at:]
    return frames


def write_rows(prefix: bytes, columns: list[list[int]], suffix: bytes) -> list[bytes]:
    """Format each row's numbers, joined by dots, between the prefix and the suffix.

    Raises `OverflowError` for a number that is negative, or too large for C.
    """
    count = min(map(len, columns))
    row = bytearray(len(prefix) + 20 * len(columns) + len(suffix))
    out, rows = row, []
    start = _put(out, 0, prefix, len(prefix))
    for i in range(count):
        at = start
        for column in columns:
            number = column[i]
            if number < 0:
                raise OverflowError("a negative number")
            at = _put(out, _put_number(out, at, number), b".", 1)
        rows.append(bytes(out[: _put(out, at - 1, suffix, len(suffix))]))
    return rows


def walk_ack_numbers(subjects: list[bytes]) -> tuple[list[int], list[int]] | None:
    """Return the stream and consumer sequences, or None unless all subjects are ack subjects."""
    seqs, consumer_seqs = [], []
    for subject in subjects:
        text, size = subject, len(subject)
        token = digits = 0
        number = 0
        for i in range(size):
            if text[i] == ord("."):
                if 4 <= token <= 6 and not digits:
                    return None
                if token == 5:
                    seqs.append(number)
                elif token == 6:
                    consumer_seqs.append(number)
                token, digits, number = token + 1, 0, 0
            elif 4 <= token <= 6:
                if digits == 19 or not ord("0") <= text[i] <= ord("9"):
                    return None
                digits, number = digits + 1, number * 10 + text[i] - ord("0")
        if token != 8:
            return None
    return seqs, consumer_seqs


def _put(out: bytearray, at: int, text: bytes, size: int) -> int:
    for i in range(size):
        out[at + i] = text[i]
    return at + size


def _put_number(out: bytearray, at: int, number: int) -> int:
    end, rest = at + 1, number // 10
    while rest:
        end, rest = end + 1, rest // 10
    for i in range(end - 1, at - 1, -1):
        out[i] = ord("0") + number % 10
        number //= 10
    return end
