"""The frames of a link: a four-byte length, and a body that holds envelopes.

A body is a MessagePack array with two byte strings for each envelope: its *route*, which encodes
its addresses and channel, and its data. Routes repeat, so each is encoded and decoded only once.
"""

from typing import Final

from msgspec import DecodeError, msgpack

from jetray.link.limits import CACHED_ROUTES
from jetray.wire.envelope import Address, Channel, Envelope

LENGTH_BYTES: Final = 4
_COPIED_BYTES: Final = 4096  # up to this size, copying a body costs less than making a view of it

_Route = tuple[Address, Address, Channel]  # the receiver comes first

_encode: Final = msgpack.Encoder().encode
_encode_into: Final = msgpack.Encoder().encode_into
_decode: Final = msgpack.Decoder(list[bytes]).decode
_encoded_routes: Final[dict[_Route, bytes]] = {}
_decoded_routes: Final[dict[bytes, _Route]] = {}


def framed(body: bytes) -> bytes:
    return len(body).to_bytes(4, "big") + body


def length_at(data: bytes, start: int) -> int:
    """Return the length of the body of the frame that begins at `start`."""
    return data[start] << 24 | data[start + 1] << 16 | data[start + 2] << 8 | data[start + 3]


def encode_frame(envelopes: list[Envelope]) -> bytes | bytearray:
    parts: list[bytes] = []
    size_bytes = 0
    for envelope in envelopes:
        route = envelope.to, envelope.sender, envelope.channel
        parts.append(_encoded_routes.get(route) or _encode_route(route))
        parts.append(envelope.data)
        size_bytes += len(parts[-1])
    if size_bytes <= _COPIED_BYTES:
        return framed(_encode(parts))
    data = bytearray(LENGTH_BYTES)
    _encode_into(parts, data, LENGTH_BYTES)
    data[:LENGTH_BYTES] = (len(data) - LENGTH_BYTES).to_bytes(4, "big")
    return data


def decode_body(data: bytes, start: int, end: int) -> list[Envelope]:
    """Return the envelopes of the body that lies from `start` to `end`, or raise `DecodeError`."""
    is_small = end - start <= _COPIED_BYTES
    parts = _decode(data[start:end] if is_small else memoryview(data)[start:end])
    if len(parts) % 2:
        raise DecodeError("a route has no data")
    envelopes = []
    for at in range(0, len(parts), 2):
        to, sender, channel = _decoded_routes.get(parts[at]) or _decode_route(parts[at])
        envelopes.append(Envelope(to, sender, channel, parts[at + 1]))
    return envelopes


def _encode_route(route: _Route) -> bytes:
    if len(_encoded_routes) >= CACHED_ROUTES:
        _encoded_routes.clear()
    encoded = _encoded_routes[route] = msgpack.encode(route)
    return encoded


def _decode_route(encoded: bytes) -> _Route:
    if len(_decoded_routes) >= CACHED_ROUTES:
        _decoded_routes.clear()
    route: _Route = msgpack.decode(encoded, type=_Route)
    _decoded_routes[encoded] = route
    return route
