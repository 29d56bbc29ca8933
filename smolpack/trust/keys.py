"""ECDSA P-256 signing keys, and cosign's file formats for them. This module is slow to import."""

import base64
import os
import re
from typing import Literal, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from msgspec import Struct, field

from smolpack.errors import UnsupportedError, UsageError
from smolpack_registry import oci
from smolpack_registry.errors import CorruptError

_PUBLIC_LABEL = "PUBLIC KEY"
_PRIVATE_LABELS = ("ENCRYPTED SIGSTORE PRIVATE KEY", "ENCRYPTED COSIGN PRIVATE KEY")
_PEM = rb"-----BEGIN ([A-Z0-9 ]{1,64})-----([A-Za-z0-9+/=\s]*)-----END \1-----"
_PEM_WIDTH = 64
_SALT_SIZE, _NONCE_SIZE, _SECRET_SIZE = 32, 24, 32
_MAKE_ONE = "Run `smolpack keygen` to create a key pair."


class PublicKey:
    """A key that verifies signatures. `name` identifies its source in messages."""

    def __init__(self, der: bytes, name: str) -> None:
        try:
            key = serialization.load_der_public_key(der)
        except ValueError:
            raise UsageError(f"{name} is a damaged public key") from None
        except UnsupportedAlgorithm:
            raise _other_algorithm(name) from None
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != ec.SECP256R1.name:
            raise _other_algorithm(name)
        self._key = key
        self.name = name
        # a point has two encodings, but a key must have one fingerprint
        self.der = _public_der(key)
        self.fingerprint = oci.digest_of(self.der)

    @classmethod
    def from_file(cls, data: bytes, name: str) -> Self:
        label, body = _read_pem(data, name)
        if label != _PUBLIC_LABEL:
            what = "a private key, not" if "PRIVATE" in label else "not"
            raise UsageError(f"{name} is {what} a public key", "Use the .pub file instead.")
        return cls(body, name)

    def to_file(self) -> bytes:
        return _write_pem(_PUBLIC_LABEL, self.der)

    def signed(self, message: bytes, der: bytes) -> bool:
        try:
            self._key.verify(der, message, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True


class SigningKey:
    """An unlocked ECDSA P-256 private key. Get one from `smolpack.load_key`.

    Attributes:
        fingerprint (str): The SHA-256 digest of the public key, as `sha256:` and hex digits.
        public (PublicKey): The matching public key.
    """

    def __init__(self, key: ec.EllipticCurvePrivateKey, name: str) -> None:
        self._key = key
        self.public = PublicKey(_public_der(key.public_key()), name)
        self.fingerprint = self.public.fingerprint

    @classmethod
    def generate(cls, name: str) -> Self:
        """Generate a new random key.

        Args:
            name: What to call the key in messages.

        Returns:
            The new key.
        """
        return cls(ec.generate_private_key(ec.SECP256R1()), name)

    def sign(self, message: bytes) -> bytes:
        """Sign a message with ECDSA and SHA-256.

        Signing is deterministic (RFC 6979) with OpenSSL 3.2 or later, so signing the same message
        again adds nothing to a store.

        Args:
            message: The bytes to sign.

        Returns:
            The DER-encoded signature.
        """
        try:
            algorithm = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
        except UnsupportedAlgorithm:  # OpenSSL before 3.2
            algorithm = ec.ECDSA(hashes.SHA256())
        return self._key.sign(message, algorithm)

    def to_file(self, password: bytes) -> bytes:
        """Encrypt the key in cosign's private key format.

        Args:
            password: The password that will unlock the key.

        Returns:
            The contents of a PEM key file.
        """
        from nacl.secret import SecretBox

        plain = encode_unlocked(self)
        kdf = _Kdf("scrypt", _Costs(r=8, p=1, n=65536), os.urandom(_SALT_SIZE))
        cipher = _Cipher("nacl/secretbox", os.urandom(_NONCE_SIZE))
        sealed = SecretBox(kdf.derive(password)).encrypt(plain, cipher.nonce).ciphertext
        return _write_pem(_PRIVATE_LABELS[0], oci.encode(_Sealed(kdf, cipher, sealed)))

    def __repr__(self) -> str:
        return f"<SigningKey {self.fingerprint[:19]}>"


class LockedKey:
    """An encrypted private key, parsed first so that an invalid file prompts for no password."""

    def __init__(self, data: bytes, name: str) -> None:
        label, body = _read_pem(data, name)
        if label == _PUBLIC_LABEL:
            raise UsageError(
                f"{name} is a public key, which cannot sign", "Use the .key file instead."
            )
        if label not in _PRIVATE_LABELS:
            raise UsageError(
                f"{name} is not a private key in cosign's format",
                "Convert it with `cosign import-key-pair`, or create a key with `smolpack keygen`.",
            )
        try:
            self._sealed = oci.decode(body, _Sealed, name)
        except CorruptError as error:
            raise UsageError(str(error)) from None
        if len(self._sealed.cipher.nonce) != _NONCE_SIZE:
            raise UsageError(f"{name} is malformed: its nonce has the wrong size")
        self._name = name

    def unlock(self, password: bytes) -> SigningKey | None:
        """Decrypt the key, or return None if the password is wrong."""
        from nacl.exceptions import CryptoError
        from nacl.secret import SecretBox

        box = SecretBox(self._sealed.kdf.derive(password))
        try:
            plain = box.decrypt(self._sealed.ciphertext, self._sealed.cipher.nonce)
        except CryptoError:
            return None
        return decode_unlocked(plain, self._name)


def encode_unlocked(key: SigningKey) -> bytes:
    return key._key.private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def decode_unlocked(data: bytes, name: str = "the archive's key") -> SigningKey:
    try:
        key = serialization.load_der_private_key(data, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise _other_algorithm(name) from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise _other_algorithm(name)
    return SigningKey(key, name)


class _Costs(Struct):
    """The scrypt parameters that cosign accepts. Other values could use unbounded memory."""

    r: Literal[8]
    p: Literal[1]
    n: Literal[32768, 65536, 131072] = field(name="N")


class _Kdf(Struct):
    name: Literal["scrypt"]
    params: _Costs
    salt: bytes

    def derive(self, password: bytes) -> bytes:
        costs = self.params
        return Scrypt(self.salt, _SECRET_SIZE, costs.n, costs.r, costs.p).derive(password)


class _Cipher(Struct):
    name: Literal["nacl/secretbox"]
    nonce: bytes


class _Sealed(Struct):
    kdf: _Kdf
    cipher: _Cipher
    ciphertext: bytes


def _public_der(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def _other_algorithm(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is not an ECDSA P-256 key", _MAKE_ONE)


def _read_pem(data: bytes, name: str) -> tuple[str, bytes]:
    blocks = re.findall(_PEM, data)
    if len(blocks) > 1:
        raise UsageError(f"{name} contains several keys", "Put each key in its own file.")
    try:
        ((label, body),) = blocks
        return label.decode(), base64.b64decode(b"".join(body.split()), validate=True)
    except ValueError:
        raise UsageError(f"{name} is not a key in PEM format", _MAKE_ONE) from None


def _write_pem(label: str, body: bytes) -> bytes:
    text = base64.b64encode(body).decode()
    lines = [text[start : start + _PEM_WIDTH] for start in range(0, len(text), _PEM_WIDTH)]
    return "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----\n"]).encode()
