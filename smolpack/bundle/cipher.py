"""The interface for encrypting a bundle's blobs in a store.

The base class leaves blobs unencrypted. The `encrypted` module has the subclass that encrypts.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from smolpack.errors import IdentityError
from smolpack.format.manifest import PLAIN_TYPES, key_blob
from smolpack_registry import oci

if TYPE_CHECKING:
    from smolpack.trust.data_key import DataKey

# Labels for each kind of encrypted data. A frame's label is followed by its chunk's name.
CONFIG, TABLE, FRAME, SIGNATURE = b"config", b"table", b"frame", b"signature"
ATTESTATION, READS = b"attestation", b"reads"

GIVE_AN_IDENTITY = "Pass a recipient's private key with --identity, or set SMOLPACK_IDENTITY."

# Takes a wrapped key and the bundle's address (for messages). Raises IdentityError.
Unwrap = Callable[[bytes, str], "DataKey"]


class Cipher:
    types = PLAIN_TYPES
    overhead = 0  # bytes that encryption adds to each item
    wrapped_key = b""

    def encrypt(self, label: bytes, data: bytes) -> bytes:
        return data

    def decrypt(self, label: bytes, data: bytes | memoryview) -> bytes | memoryview | None:
        """Decrypt the data, or return None if it fails authentication."""
        return data

    def salt(self, bundle_id: str) -> bytes:
        """Return the salt that proves that `shown_id` belongs to this bundle."""
        return b""

    def shown_id(self, bundle_id: str) -> str:
        return bundle_id

    def describe_config(self, config: bytes) -> oci.Descriptor:
        return oci.describe(self.types.config, self.encrypt(CONFIG, config))

    def fits(self, manifest: oci.Manifest) -> bool:
        """Return whether the manifest's blobs use this cipher, so that a push may reuse them."""
        blob = key_blob(manifest)
        return blob.digest == oci.digest_of(self.wrapped_key) if blob else not self.wrapped_key


PLAIN = Cipher()


def no_identity(wrapped: bytes, where: str) -> NoReturn:
    raise IdentityError(f"{where} is encrypted, and no identity was given", GIVE_AN_IDENTITY)
