"""spec/encryption.md: the data key, seals and the keyed id."""

import hmac

import pyrage
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .rules import RefusedError, require, within

SEALED_CONFIG = "application/vnd.smolpack.encrypted.config.v1"


class DataKey:
    def __init__(self, wrapped, identity):
        """`identity` is the text of an age identity file, or of a private SSH key."""
        within(len(wrapped), "Bytes in a wrapped key")
        try:
            content = pyrage.decrypt(wrapped, _identities(identity))
        except pyrage.DecryptError:
            raise RefusedError("no identity opens the data key") from None
        require(len(content) == 68 and content[:4] == b"SPDK", "not a data key")
        secret, self.audience = content[4:36], content[36:]
        self.seal_key = HKDF(SHA256(), 64, None, b"smolpack v1 seal").derive(secret)
        self.salt_key = HKDF(SHA256(), 32, None, b"smolpack v1 salt").derive(secret)

    def unseal(self, label, sealed):
        try:
            return AESSIV(self.seal_key).decrypt(sealed, [label])
        except InvalidTag:
            raise RefusedError("a seal is broken") from None

    def salt(self, bundle_id):
        return hmac.digest(self.salt_key, bundle_id.encode(), "sha256")


def keyed_id(salt, bundle_id):
    return "hmac-sha256:" + hmac.digest(salt, bundle_id.encode(), "sha256").hex()


def _identities(text):
    require(text, "an encrypted bundle needs an identity")
    if "PRIVATE KEY" in text:
        return [pyrage.ssh.Identity.from_buffer(text.encode())]
    lines = (line for line in text.splitlines() if line.startswith("AGE-SECRET-KEY-"))
    return [pyrage.x25519.Identity.from_str(line) for line in lines]
