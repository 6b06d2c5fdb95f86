"""Key derivation (HKDF-SHA-256), key agreement (X25519) and encryption (AES-GCM)."""

from __future__ import annotations

import functools
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES = 32
_NONCE_BYTES = 12
ENCRYPTION_OVERHEAD = _NONCE_BYTES + 16
_SHA256 = SHA256()


def derive(secret: bytes, context: bytes) -> bytes:
    """Return a 256-bit key that is independent for each ``context``."""
    return HKDF(_SHA256, KEY_BYTES, None, context).derive(secret)


class KeyPair:
    """The X25519 key pair of a 32-byte secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.public = self._private.public_key().public_bytes_raw()

    @functools.cached_property
    def _private(self) -> x25519.X25519PrivateKey:
        return x25519.X25519PrivateKey.from_private_bytes(self._secret)

    def __getstate__(self) -> dict[str, bytes]:
        """Pickle only bytes. The private key is rebuilt when it is next needed."""
        return {"_secret": self._secret, "public": self.public}

    def agree(self, public: bytes) -> bytes:
        """Return the shared secret. Raise ValueError for a low-order key."""
        return self._private.exchange(x25519.X25519PublicKey.from_public_bytes(public))


def encrypt(key: bytes, plaintext: bytes, context: bytes) -> bytes:
    """Encrypt ``plaintext``, and authenticate ``context`` with it."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plaintext, context)


def decrypt(key: bytes, sealed: bytes, context: bytes) -> bytes:
    """Undo ``encrypt``. Raise ValueError if anything was changed."""
    try:
        return AESGCM(key).decrypt(
            sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context
        )
    except InvalidTag:
        raise ValueError("the authentication tag is wrong") from None
