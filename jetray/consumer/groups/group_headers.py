"""The headers that a group adds to its deliveries, which a publisher cannot forge."""

import re
from typing import Final

from jetray.protocol import headers
from jetray.protocol.api.dead_letters import REPLAY
from jetray.protocol.api.group_api import quote_key

_GROUP_HEADERS: Final = (b"Jetray-Key", b"Jetray-Lease", b"Jetray-Suspect", REPLAY)
_FIELD_LINE: Final = re.compile(rb"(?<=\n)[!-9;-~]+:[^\r\n]*(?=\r?\n)")
_STATE_NAME: Final = re.compile(rb"(?im)^jetray-state:")


def key_line(key: bytes) -> bytes:
    """Return the header line that names a key. A message without a key has none."""
    return b"Jetray-Key: %b\r\n" % quote_key(key) if key else b""


def well_formed(block: bytes) -> bytes:
    """Return only a block's valid fields, with any `Jetray-State` among them renamed.

    Clients stop reading at a bad line, so a publisher could otherwise hide a key's value.
    """
    lines = _FIELD_LINE.findall(block) if block else None
    if not lines:
        return b""
    fields = _STATE_NAME.sub(b"Jetray-Was-State:", b"\r\n".join(lines))
    return b"NATS/1.0\r\n%b\r\n\r\n" % fields.decode(errors="replace").encode()


def with_group_headers(block: bytes, header_lines: bytes) -> bytes:
    """Return the header block with these lines, in place of any group headers that it has."""
    if not block:
        return header_lines and b"NATS/1.0\r\n%b\r\n" % header_lines
    if b"Jetray-" in block:
        block = headers.without(block, _GROUP_HEADERS.__contains__)
    if not header_lines:
        return block
    return b"%b\r\n%b\r\n" % (block.rstrip(b"\r\n") or headers.VERSION, header_lines)


def with_key_headers(blocks: list[bytes], keys: list[bytes]) -> list[bytes]:
    """Return each header block with its key's line, as `with_group_headers` would.

    This avoids a search of each key for what needs quoting, and of each block for forged headers.
    """
    joined = b"".join(keys)
    if not all(keys) or quote_key(joined) != joined or b"".join(blocks).find(b"Jetray-") >= 0:
        return list(map(with_group_headers, blocks, map(key_line, keys)))
    if not any(blocks):
        return [b"NATS/1.0\r\nJetray-Key: " + key + b"\r\n\r\n" for key in keys]
    return [
        b"%b\r\nJetray-Key: %b\r\n\r\n" % (block.rstrip(b"\r\n") or headers.VERSION, key)
        for block, key in zip(blocks, keys, strict=True)
    ]
