"""Encrypt and decrypt with a bundle's data key, as in spec/encryption.md. Slow to import."""

import hmac
import os
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from smolpack.errors import DamagedError

SEAL_SIZE = 16

_MAGIC = b"SPDK"
_SECRET_SIZE = _AUDIENCE_SIZE = 32


class DataKey:
    """A symmetric key. `audience` is the hash of the recipients that the key was created for."""

    def __init__(self, secret: bytes, audience: bytes) -> None:
        self.audience = audience
        self._secret = secret
        # SIV has no nonce to reuse, and is deterministic. So a pack can be built twice, once to
        # compute its digest and once to send it, and an unchanged push has no new blobs.
        self._cipher = AESSIV(self._derive(b"smolpack v1 seal", 64))
        self._salt_key = self._derive(b"smolpack v1 salt", 32)

    @classmethod
    def generate(cls, audience: bytes) -> Self:
        return cls(os.urandom(_SECRET_SIZE), audience)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        body = data.removeprefix(_MAGIC)
        if body == data or len(body) != _SECRET_SIZE + _AUDIENCE_SIZE:
            raise DamagedError("the wrapped key is not a data key")
        return cls(body[:_SECRET_SIZE], body[_SECRET_SIZE:])

    def retired(self) -> Self:
        """Return the same key with no audience, so that no writer reuses it."""
        return type(self)(self._secret, bytes(_AUDIENCE_SIZE))

    def encode(self) -> bytes:
        return _MAGIC + self._secret + self.audience

    def encrypt(self, label: bytes, data: bytes) -> bytes:
        return self._cipher.encrypt(data, [label])

    def decrypt(self, label: bytes, sealed: bytes | memoryview) -> bytes | None:
        """Decrypt data, or return None unless this key sealed it with this label."""
        if len(sealed) <= SEAL_SIZE:
            return None
        try:
            return self._cipher.decrypt(sealed, [label])
        except InvalidTag:
            return None

    def salt(self, bundle_id: str) -> bytes:
        return hmac.digest(self._salt_key, bundle_id.encode(), "sha256")

    def _derive(self, purpose: bytes, size: int) -> bytes:
        return HKDF(hashes.SHA256(), size, None, purpose).derive(self._secret)
