"""A user's public NKey: `U`, an Ed25519 key and a checksum, in base 32.

No error repeats the text that it refuses, since that may be a secret seed.
"""

from base64 import b32decode, urlsafe_b64decode
from binascii import crc_hqx

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

_USER = 20 << 3  # the letter U


def public_key(nkey: str) -> Ed25519PublicKey:
    """Decode a user's public NKey.

    Raises `ValueError` for any other text, without repeating what may be a secret seed.
    """
    try:
        raw = b32decode(nkey)
    except ValueError:
        raw = b""
    if len(raw) != 35 or raw[0] != _USER:
        raise ValueError("expected a user's public NKey: 56 letters and digits, the first a U")
    if crc_hqx(raw[:33], 0).to_bytes(2, "little") != raw[33:]:
        raise ValueError("the NKey's checksum is wrong")
    return Ed25519PublicKey.from_public_bytes(raw[1:33])


def has_signed(nkey: str, nonce: str, signature: str) -> bool:
    """Whether the signature is the NKey's, over the nonce.

    Clients use either alphabet of base 64, with padding or without.
    """
    try:
        public_key(nkey).verify(urlsafe_b64decode(signature + "=="), nonce.encode())
    except (ValueError, InvalidSignature):
        return False
    return True
