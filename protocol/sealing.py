"""Encryption of what travels in datagrams or rests on a disk."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .errors import ProtocolError

_VERSION = b"\x01"
_NONCE_END = len(_VERSION) + 12
OVERHEAD_BYTES = _NONCE_END + 16


def derive(key: bytes, purpose: str) -> bytes:
    """A 32-byte key that reveals nothing about the cluster key, or about any other purpose's."""
    return HKDF(SHA256(), length=32, salt=b"covey", info=purpose.encode()).derive(key)


class Sealer:
    """Makes a format version, a nonce, the ciphertext and a tag.

    Every node seals with the same key for years and with no shared counter. So nonces are random, and the
    cipher is AES-GCM-SIV, where a repeated nonce shows only whether the two messages were equal.
    """

    def __init__(self, key: bytes, purpose: str) -> None:
        self._cipher = AESGCMSIV(derive(key, "seal " + purpose))

    def seal(self, plain: bytes, context: bytes = b"") -> bytes:
        """`context` is not stored, but `open` must be given the same."""
        nonce = os.urandom(_NONCE_END - len(_VERSION))
        return _VERSION + nonce + self._cipher.encrypt(nonce, plain, _VERSION + context)

    def open(self, sealed: bytes, context: bytes = b"") -> bytes:
        if len(sealed) < OVERHEAD_BYTES:
            raise ProtocolError("sealed data is cut short")
        if not sealed.startswith(_VERSION):
            raise ProtocolError(
                f"sealed data has format {sealed[0]} and this covey reads {_VERSION[0]}; run the same covey"
            )
        try:
            return self._cipher.decrypt(sealed[1:_NONCE_END], sealed[_NONCE_END:], _VERSION + context)
        except InvalidTag:
            raise ProtocolError("sealed data is damaged, or was sealed with another cluster key") from None
