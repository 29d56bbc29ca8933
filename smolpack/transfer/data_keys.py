"""Chooses the data key that encrypts a push or a bundle file.

Anyone can wrap their own key for our recipients, and could then read whatever we encrypt with it. A
key is therefore reused only if this library made it, or if a trusted key signed a manifest that
lists it. A key that was vouched for in that way can be kept, for use at that one destination.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from smolpack.bundle.cipher import Cipher, Unwrap, no_identity
from smolpack.bundle.encrypted import Encrypted
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.remote_chunks import RemoteChunks
from smolpack.bundle.signatures.signing import signatures_in
from smolpack.errors import DamagedError, IdentityError
from smolpack.format.manifest import key_blob
from smolpack.library.library import Library
from smolpack.library.paths import Folder
from smolpack.library.trust_store import trusted_keys
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.files import own_entries
from smolpack.transfer.bases import Base
from smolpack.trust.age import Recipients
from smolpack.trust.data_key import DataKey
from smolpack.trust.keys import PublicKey
from smolpack.trust.rules import find_proof
from smolpack_registry import oci
from smolpack_registry.durable import atomic_write, locked

_CHECKSUM_SIZE, _KEY_SIZE = 32, 68
_OWN_NAME = "[0-9a-f]{64}"


class _UnusableKeyError(Exception):
    """A bundle's key must not be reused. The message says why."""


class KeyChooser:
    """Chooses a cipher for `sources`, the bundles to write.

    Reusing their key can also preserve their digests.
    """

    def __init__(
        self,
        recipients: Recipients,
        unwrap: Unwrap,
        sources: Sequence[OpenedBundle],
        destination: str | None = None,
    ) -> None:
        self._destination = destination
        self._recipients, self._unwrap, self._sources = recipients, unwrap, sources
        self._library = sources[0].library
        self._trusted = [
            *trusted_keys(self._library),
            *filter(None, (e.verified_by for e in sources)),
        ]

    def __call__(self, bases: Iterable[Base]) -> Cipher:
        library, recipients = self._library, self._recipients
        own = _read_own(library, recipients)
        kept = _usable_kept(library, self._destination, recipients) if self._destination else []
        usable, reasons = [*filter(None, [own]), *kept], []
        for base in bases:
            for each in usable:
                if each.fits(base.remote.manifest):
                    return each
            try:
                return self._trusted_cipher(base.remote, base.documents)
            except _UnusableKeyError as reason:
                reasons.append(str(reason))
        cipher = self._cipher_of_sources() or next(iter(kept), own)
        if reasons:
            outcome = (
                "another data key is used and its packs are not reused"
                if cipher
                else "a new data key is created and everything is uploaded"
            )
            report.note(f"{reasons[0]}, so {outcome}")
        return cipher or _make_own(self._library, self._recipients)

    def _cipher_of_sources(self) -> Cipher | None:
        for bundle in self._sources:
            if bundle.remote and bundle.source:
                with suppress(_UnusableKeyError):
                    return self._trusted_cipher(bundle.remote, bundle.source.documents)
        return None

    def _trusted_cipher(self, remote: RemoteChunks, documents: tuple[bytes, ...]) -> Cipher:
        if key_blob(remote.manifest) is None:
            raise _UnusableKeyError(f"{remote.address} is not encrypted")
        try:
            with translated_errors():
                if not isinstance(remote.cipher, Encrypted):
                    remote = remote.unlocked(self._unwrap)
                cipher = remote.cipher
                assert isinstance(cipher, Encrypted)
                if cipher.key.audience != self._recipients.audience:
                    raise _UnusableKeyError(f"{remote.address} is encrypted to other recipients")
                if _is_retired(self._library, cipher):
                    raise _UnusableKeyError(f"the data key of {remote.address} has been retired")
                is_signed = _is_signed(remote, documents, self._trusted)
        except (IdentityError, DamagedError) as error:
            raise _UnusableKeyError(error.message) from None
        if not is_signed:
            raise _UnusableKeyError(f"no trusted key signed the data key of {remote.address}")
        return cipher


def _is_signed(
    remote: RemoteChunks, documents: tuple[bytes, ...], keys: Sequence[PublicKey]
) -> bool:
    if not keys:
        return False
    bundle_id = oci.digest_of(remote.read_config())
    # The signature must cover this key. Anyone can copy a bundle's signature to their own key.
    of_this_key = (
        each
        for each in signatures_in(remote.source, documents, bundle_id, remote.cipher)
        if remote.cipher.fits(oci.decode(each.documents[-1], oci.Manifest, "a manifest"))
    )
    return find_proof(bundle_id, of_this_key, keys) is not None


def keep_if_vouched(bundle: OpenedBundle) -> None:
    """Keep a bundle's data key for later pushes to its repository, if a signature covers it."""
    remote, source = bundle.remote, bundle.source
    if remote and source and isinstance(remote.cipher, Encrypted):
        keys = [*trusted_keys(bundle.library), *filter(None, [bundle.verified_by])]
        if _is_signed(remote, source.documents, keys):
            keep_key(bundle.library, source.address.identity, remote.cipher)


def keep_key(library: Library, destination: str, cipher: Encrypted) -> None:
    name = _kept_prefix(destination) + hashlib.sha256(cipher.wrapped_key).hexdigest()[:32]
    _write(library.folder(Folder.KEYS) / name, cipher)


def keep_own_key(library: Library, destination: str, recipients: Recipients) -> None:
    """Give a destination a data key that no other has, unless it already has one to use."""
    with locked(library.folder(Folder.KEYS)):
        if not _usable_kept(library, destination, recipients):
            keep_key(library, destination, _generate(recipients))


def retire(library: Library, key: DataKey) -> None:
    """Never encrypt with this key again, at any destination. It can still decrypt."""
    with locked(folder := library.folder(Folder.KEYS)):
        with atomic_write(_retirement(library, key)):
            pass
        for path in own_entries(folder, _OWN_NAME):
            own = _read(path)
            if own and path.name == own.key.audience.hex() and _is_retired(library, own):
                path.rename(folder / hashlib.sha256(own.wrapped_key).hexdigest())


def kept_keys(library: Library, destination: str) -> dict[bytes, DataKey]:
    """Return the keys that this library made, or keeps for a destination, by their wrapped form."""
    found = _read_all(library, f"{_OWN_NAME}|{_kept_pattern(destination)}")
    return {each.wrapped_key: each.key for each in found}


def with_kept_keys(library: Library, destination: str, unwrap: Unwrap = no_identity) -> Unwrap:
    keys = kept_keys(library, destination)
    return lambda wrapped, where: keys.get(wrapped) or unwrap(wrapped, where)


def _usable_kept(library: Library, destination: str, recipients: Recipients) -> list[Encrypted]:
    return [
        each
        for each in _read_all(library, _kept_pattern(destination))
        if each.key.audience == recipients.audience and not _is_retired(library, each)
    ]


def _retirement(library: Library, key: DataKey) -> Path:
    return library.home / Folder.KEYS / f"{key.salt('retired').hex()}.retired"


def _is_retired(library: Library, cipher: Encrypted) -> bool:
    return _retirement(library, cipher.key).exists()


def _generate(recipients: Recipients) -> Encrypted:
    key = DataKey.generate(recipients.audience)
    return Encrypted(key, recipients.wrap(key.encode()))


def _kept_prefix(destination: str) -> str:
    return hashlib.sha256(os.fsencode(destination)).hexdigest()[:32] + "-"


def _kept_pattern(destination: str) -> str:
    return _kept_prefix(destination) + "[0-9a-f]{32}"


def _read_all(library: Library, pattern: str) -> list[Encrypted]:
    return list(filter(None, map(_read, sorted(own_entries(library.home / Folder.KEYS, pattern)))))


def _read(path: Path) -> Encrypted | None:
    """A damaged key is unusable, so it is ignored."""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
        checksum, body = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
        if hashlib.sha256(body).digest() == checksum:
            return Encrypted(DataKey.decode(body[:_KEY_SIZE]), body[_KEY_SIZE:])
    return None


def _write(path: Path, cipher: Encrypted) -> None:
    body = cipher.key.encode() + cipher.wrapped_key
    with atomic_write(path, mode=0o600) as file:
        file.write(hashlib.sha256(body).digest() + body)


def _read_own(library: Library, recipients: Recipients) -> Encrypted | None:
    own = _read(library.folder(Folder.KEYS) / recipients.audience.hex())
    is_usable = own and own.key.audience == recipients.audience and not _is_retired(library, own)
    return own if is_usable else None


def _make_own(library: Library, recipients: Recipients) -> Encrypted:
    """Create a key, and save it before use so that an interrupted push can resume."""
    with locked(library.folder(Folder.KEYS)):
        if own := _read_own(library, recipients):
            return own
        own = _generate(recipients)
        _write(library.folder(Folder.KEYS) / recipients.audience.hex(), own)
        return own
