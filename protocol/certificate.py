"""The self-signed certificate that every node derives from the cluster key (RFC 5280 and RFC 8410).

Only the key and the signature vary, so the rest is fixed DER. No library upgrade can then change it, and
each daemon is spared the 3 MiB of `cryptography.x509`. A test holds it equal to what that would build.
"""

import binascii

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .sealing import derive

_ED25519 = bytes.fromhex("3005 0603 2b6570")
_NAME = bytes.fromhex("3010 310e 300c 0603550403 0c05") + b"covey"
_BEFORE_PUBLIC_KEY = b"".join(
    (
        bytes.fromhex("308181 a003020102 020101"),  # version 3, serial number 1
        _ED25519,
        _NAME,  # the issuer
        b"\x30\x20\x17\x0d700101000000Z\x18\x0f99991231000000Z",  # valid from 1970 to 9999
        _NAME,  # the subject
        b"\x30\x2a" + _ED25519 + b"\x03\x21\x00",
    )
)


def credentials(key: bytes) -> tuple[bytes, bytes]:
    """The certificate and its private key. Ed25519 signs deterministically, so all nodes get the same."""
    seed = derive(key, "link")
    private = Ed25519PrivateKey.from_private_bytes(seed)
    signed = _BEFORE_PUBLIC_KEY + private.public_key().public_bytes_raw()
    certificate = b"\x30\x81\xce" + signed + _ED25519 + b"\x03\x41\x00" + private.sign(signed)
    pkcs8 = b"\x30\x2e\x02\x01\x00" + _ED25519 + b"\x04\x22\x04\x20" + seed
    return _pem(b"CERTIFICATE", certificate), _pem(b"PRIVATE KEY", pkcs8)


def _pem(label: bytes, der: bytes) -> bytes:
    lines = b"".join(binascii.b2a_base64(der[start : start + 48]) for start in range(0, len(der), 48))
    return b"-----BEGIN %b-----\n%b-----END %b-----\n" % (label, lines, label)
