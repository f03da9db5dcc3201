# cython: annotation_typing=False, boundscheck=False, wraparound=False, cdivision=True
"""The loops of the backup format that work a byte at a time.

Compiled with the C types of `loops.pxd` they check no index: each read is guarded here. Faults
are raised as ValueError.
"""

_COMPILED = not __file__.endswith(".py")
_NUMBERS_BYTES = 50  # the most that an entry's five numbers take


def expand_s2(block: bytes, at: int, size: int) -> bytearray:
    """Unpack the elements from `at` on, which S2 has as Snappy does, but for its repeats."""
    text, end = block, len(block)
    out = bytearray(size)
    filled, offset = 0, 0
    while at < end:
        tag = text[at]
        kind, length = tag & 3, tag >> 2
        at += 1
        if kind == 0:
            extra = length - 59 if length > 59 else 0
        elif kind == 1:
            extra, length = 1, length & 7
            if at < end and tag < 32 and text[at] == 0 and length > 4:
                extra = length - 3
        else:
            extra = 2 if kind == 2 else 4
        if at + extra > end:
            raise ValueError("a compressed block ends early")
        number = 0
        for place in range(extra):
            byte = text[at + place]
            number |= byte << 8 * place
        at += extra
        if kind == 0:
            length = (number if extra else length) + 1
        elif kind > 1:
            offset, length = number, length + 1
        elif extra > 1:
            length = (number >> 8) + (8 if extra == 2 else 260 if extra == 3 else 65540)
        else:
            offset, length = (tag >> 5 << 8 | number) or offset, length + 4
        if filled + length > size or (at + length > end if kind == 0 else not 0 < offset <= filled):
            raise ValueError("a compressed block reaches outside itself")
        if kind == 0:
            out[filled : filled + length] = block[at : at + length]
            at += length
        elif offset >= length:
            out[filled : filled + length] = out[filled - offset : filled - offset + length]
        else:
            pattern = out[filled - offset : filled] * (length // offset + 1)
            out[filled : filled + length] = pattern[:length]
        filled += length
    if filled != size:
        raise ValueError("a compressed block is shorter than it says")
    return out


def walk_entries(
    data: bytes,
    at: int,
    most: int,
    max_name: int,
    max_body: int,
    columns: tuple[list[int], list[int], list[bytes], list[bytes], list[bytes]],
) -> tuple[int, int]:
    """Append up to `most` whole entries. Returns where they end, and how far the next one does."""
    seqs, times, names, headers, payloads = columns
    text, end = data, len(data)
    numbers = [0, 0, 0, 0, 0]
    for _ in range(most):
        start = at
        for field in range(5):
            number, shift, byte = 0, 0, 128
            while byte >= 128:
                if at >= end:
                    return start, end + 1
                byte = text[at]
                if shift == 63 and byte > 1:
                    raise ValueError("a number has over 64 bits")
                number |= (byte & 127) << shift
                at, shift = at + 1, shift + 7
            numbers[field] = number
        name_size, header_size, payload_size = numbers[0], numbers[3], numbers[4]
        if name_size > max_name or header_size > max_body or payload_size > max_body - header_size:
            raise ValueError("an entry declares a size larger than any allowed")
        header_at = at + name_size
        payload_at = header_at + header_size
        stop = payload_at + payload_size
        if stop > end:
            return start, stop
        half = numbers[1] >> 1
        times.append(-half - 1 if numbers[1] & 1 else half)
        seqs.append(numbers[2])
        names.append(data[at:header_at])
        headers.append(data[header_at:payload_at])
        payloads.append(data[payload_at:stop])
        at = stop
    return at, at


def join_entries(
    seqs: list[int],
    times: list[int],
    names: list[bytes],
    headers: list[bytes],
    payloads: list[bytes],
) -> bytearray:
    count = len(seqs)
    if not count == len(times) == len(names) == len(headers) == len(payloads):
        raise ValueError("columns differ in length")
    size = _NUMBERS_BYTES * count
    for entry in range(count):
        name, header, payload = names[entry], headers[entry], payloads[entry]
        size += len(name) + len(header) + len(payload)
    joined = bytearray(size)
    out, size = joined, 0
    for entry in range(count):
        name, header, payload, time = names[entry], headers[entry], payloads[entry], times[entry]
        size = _put_numbers(out, size, len(name), time, seqs[entry], len(header), len(payload))
        size = _put(out, size, name, 0, len(name))
        size = _put(out, size, header, 0, len(header))
        size = _put(out, size, payload, 0, len(payload))
    del joined[size:]
    return joined


def join_stored_entries(
    seqs: list[int],
    times: list[int],
    names: list[bytes],
    header_sizes: list[int],
    sizes: list[int],
    bodies: bytes,
    at: int,
) -> bytearray:
    """Like `join_entries`, for headers and payloads that lie end to end in `bodies` from `at`."""
    count = len(seqs)
    if not count == len(times) == len(names) == len(header_sizes) == len(sizes):
        raise ValueError("columns differ in length")
    size, end = _NUMBERS_BYTES * count, at
    for entry in range(count):
        name, header_size, body_size = names[entry], header_sizes[entry], sizes[entry]
        if not 0 <= header_size <= body_size or not 0 <= end <= len(bodies) - body_size:
            raise ValueError("a message reaches outside its run")
        size, end = size + len(name) + body_size, end + body_size
    joined = bytearray(size)
    out, size = joined, 0
    for entry in range(count):
        name, header_size, body_size = names[entry], header_sizes[entry], sizes[entry]
        time, payload_size = times[entry], body_size - header_size
        size = _put_numbers(out, size, len(name), time, seqs[entry], header_size, payload_size)
        size = _put(out, size, name, 0, len(name))
        size = _put(out, size, bodies, at, body_size)
        at += body_size
    del joined[size:]
    return joined


def _put_numbers(
    out: bytearray, at: int, name_size: int, time: int, seq: int, header_size: int, size: int
) -> int:
    """Write the five numbers that begin an entry, and return where they end."""
    number = time if time >= 0 else -(time + 1)
    numbers = [name_size, 2 * number + (time < 0), seq, header_size, size]
    for field in range(5):
        number = numbers[field]
        while number >= 128:
            out[at] = number & 127 | 128
            number, at = number >> 7, at + 1
        out[at] = number
        at += 1
    return at


def _put(out: bytearray, at: int, text: bytes, start: int, length: int) -> int:
    if _COMPILED:  # where this loop becomes a copy of memory, and a slice would be an object
        for place in range(length):
            out[at + place] = text[start + place]
    else:
        out[at : at + length] = text[start : start + length]
    return at + length
