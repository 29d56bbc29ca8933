"""ECDSA P-256 keys, and cosign's files for them. This is slow to import."""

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
_MAKE_ONE = "`smolpack keygen` makes a pair."


class PublicKey:
    """`name` says where it came from, for messages."""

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
        self.der = _public_der(key)  # a point has two spellings, and a key must have one name
        self.fingerprint = oci.digest_of(self.der)

    @classmethod
    def from_file(cls, data: bytes, name: str) -> Self:
        label, body = _read_pem(data, name)
        if label != _PUBLIC_LABEL:
            what = "a private key, not" if "PRIVATE" in label else "not"
            raise UsageError(f"{name} is {what} a public key", "Give the .pub file.")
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
    """A private key, unlocked. `smolpack.load_key` gives one."""

    def __init__(self, key: ec.EllipticCurvePrivateKey, name: str) -> None:
        self._key = key
        self.public = PublicKey(_public_der(key.public_key()), name)
        self.fingerprint = self.public.fingerprint

    @classmethod
    def generate(cls, name: str) -> Self:
        return cls(ec.generate_private_key(ec.SECP256R1()), name)

    def sign(self, message: bytes) -> bytes:
        """By RFC 6979, so that signing the same thing again adds nothing to a store."""
        try:
            algorithm = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
        except UnsupportedAlgorithm:  # OpenSSL before 3.2
            algorithm = ec.ECDSA(hashes.SHA256())
        return self._key.sign(message, algorithm)

    def to_file(self, password: bytes) -> bytes:
        from nacl.secret import SecretBox

        plain = self._key.private_bytes(
            serialization.Encoding.DER,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        kdf = _Kdf("scrypt", _Costs(r=8, p=1, n=65536), os.urandom(_SALT_SIZE))
        cipher = _Cipher("nacl/secretbox", os.urandom(_NONCE_SIZE))
        sealed = SecretBox(kdf.derive(password)).encrypt(plain, cipher.nonce).ciphertext
        return _write_pem(_PRIVATE_LABELS[0], oci.encode(_Sealed(kdf, cipher, sealed)))

    def __repr__(self) -> str:
        return f"<SigningKey {self.fingerprint[:19]}>"


class LockedKey:
    """A private key's file. Reading it first saves asking for the password of a wrong one."""

    def __init__(self, data: bytes, name: str) -> None:
        label, body = _read_pem(data, name)
        if label == _PUBLIC_LABEL:
            raise UsageError(f"{name} is a public key, which cannot sign", "Give the .key file.")
        if label not in _PRIVATE_LABELS:
            raise UsageError(
                f"{name} is not a private key in cosign's format",
                "`cosign import-key-pair` converts one, and `smolpack keygen` makes one.",
            )
        try:
            self._sealed = oci.decode(body, _Sealed, name)
        except CorruptError as error:
            raise UsageError(str(error)) from None
        if len(self._sealed.cipher.nonce) != _NONCE_SIZE:
            raise UsageError(f"{name} is malformed: its nonce has the wrong size")
        self._name = name

    def unlock(self, password: bytes) -> SigningKey | None:
        """None if the password is wrong."""
        from nacl.exceptions import CryptoError
        from nacl.secret import SecretBox

        box = SecretBox(self._sealed.kdf.derive(password))
        try:
            plain = box.decrypt(self._sealed.ciphertext, self._sealed.cipher.nonce)
        except CryptoError:
            return None
        try:
            key = serialization.load_der_private_key(plain, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise _other_algorithm(self._name) from None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise _other_algorithm(self._name)
        return SigningKey(key, self._name)


class _Costs(Struct):
    """Only those that cosign accepts. Others could take any amount of memory."""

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
        raise UsageError(f"{name} has several keys in it", "Give each a file of its own.")
    try:
        ((label, body),) = blocks
        return label.decode(), base64.b64decode(b"".join(body.split()), validate=True)
    except ValueError:
        raise UsageError(f"{name} is not a key in PEM form", _MAKE_ONE) from None


def _write_pem(label: str, body: bytes) -> bytes:
    text = base64.b64encode(body).decode()
    lines = [text[start : start + _PEM_WIDTH] for start in range(0, len(text), _PEM_WIDTH)]
    return "\n".join([f"-----BEGIN {label}-----", *lines, f"-----END {label}-----\n"]).encode()
