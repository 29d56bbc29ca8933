"""A machine's certificate authority, which can vouch only for the hosts that have credentials."""

import hmac
import os
import ssl
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from ipaddress import ip_network
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# A guest's clock can be anywhere, and its processes may be resumed years later.
_VALIDITY = datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
_KEPT_CONTEXTS = 256
_PEM = serialization.Encoding.PEM


class Authority:
    """The key comes from the library's `secret` and the machine's `seed`, and is never stored.

    A copy of the machine in the same library therefore gets the same key, and its running programs
    keep trusting it. `folder` must be private.
    """

    def __init__(self, secret: bytes, seed: bytes, hosts: Iterable[str], folder: Path) -> None:
        number = int.from_bytes(hmac.digest(secret, seed, "sha256")[:31])  # below the curve's order
        self._key, self._folder = ec.derive_private_key(number + 1, ec.SECP256R1()), folder
        self._id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _name(NameOID.COMMON_NAME, f"smolpack machine {self._id.digest[:6].hex()}")
        domains = sorted({each.removeprefix("*.") for each in hosts})
        every_address = [x509.IPAddress(ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
        constraints = x509.NameConstraints(list(map(x509.DNSName, domains)), every_address)
        self.certificate = self._issue(self._name, self._key, [constraints], is_authority=True)
        self.context_for = lru_cache(_KEPT_CONTEXTS)(self._context_for)

    def _context_for(self, host: str) -> ssl.SSLContext:
        key, password = ec.generate_private_key(ec.SECP256R1()), os.urandom(16).hex().encode()
        uses = [
            x509.SubjectAlternativeName([x509.DNSName(host)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ]
        subject = _name(NameOID.ORGANIZATION_NAME, "smolpack")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:  # ssl reads only from a file
            file.write(self._issue(subject, key, uses, is_authority=False))
            encryption = serialization.BestAvailableEncryption(password)
            file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, encryption))
            file.flush()
            context.load_cert_chain(file.name, password=password)
        return context

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extensions: Iterable[x509.ExtensionType],
        *,
        is_authority: bool,
    ) -> bytes:
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number()
        )
        builder = builder.not_valid_before(_VALIDITY[0]).not_valid_after(_VALIDITY[1])
        usage = x509.KeyUsage(
            digital_signature=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            encipher_only=False,
            decipher_only=False,
        )
        for each in (
            x509.BasicConstraints(is_authority, 0 if is_authority else None),
            usage,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._id),
            *extensions,
        ):
            critical = x509.BasicConstraints | x509.KeyUsage | x509.NameConstraints
            builder = builder.add_extension(each, isinstance(each, critical))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _name(kind: x509.ObjectIdentifier, text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(kind, text)])
