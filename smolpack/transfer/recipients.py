"""Prevents an accidental unencrypted push to a destination that was encrypted before.

The recipients come only from this library's own record and never from the destination, because
anyone who can write there could add themselves.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from smolpack.bundle.cipher import Cipher
from smolpack.bundle.cleartext import (
    ENCRYPT_OR_NOT,
    refuse_if_confidential,
    refuse_if_it_came_encrypted,
)
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import list_platform_manifests
from smolpack.errors import Error, UsageError
from smolpack.format.manifest import is_encrypted, key_blob
from smolpack.library.library import Library
from smolpack.library.paths import Folder
from smolpack.stores import Address, files, open_store
from smolpack.support import documents, report
from smolpack.support.failures import translated_errors
from smolpack.support.files import own_entries
from smolpack.transfer.bases import newest_tags
from smolpack_registry import oci
from smolpack_registry.durable import atomic_write
from smolpack_registry.errors import StoreError, UnreachableError
from smolpack_registry.store import Source

_REMEMBERED_KEYS = 20


class _LastUse(Struct, frozen=True):
    recipients: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # the digests of the wrapped keys that we have used there


def default_recipients(
    bundles: Sequence[OpenedBundle], address: Address, *, plain_http: bool
) -> tuple[str, ...]:
    """Return the recipients for a push that names none. An empty result means no encryption.

    Raises UsageError if the push should be encrypted but the recipients are unknown.
    """
    if last := last_recipients(bundles[0].library, address, plain_http=plain_http):
        report.note(f"encrypting to the recipients that were last used for {address.identity}")
        return last
    for bundle in bundles:
        refuse_if_confidential(bundle)
        refuse_if_it_came_encrypted(bundle)
    return ()


def last_recipients(library: Library, address: Address, *, plain_http: bool) -> tuple[str, ...]:
    """Return the destination's recipients, or raise UsageError if it has unknown ones."""
    destination = address.identity
    last, manifest = _read(library, destination), _latest_manifest(address, plain_http)
    key = key_blob(manifest) if manifest else None
    if (key and key.digest not in (last.keys if last else ())) or (last and not last.recipients):
        raise UsageError(
            f"{destination} is encrypted to recipients that this library does not know",
            ENCRYPT_OR_NOT,
        )
    return last.recipients if last else ()


def remember_recipients(
    library: Library, address: Address, recipients: tuple[str, ...], cipher: Cipher
) -> None:
    """Record a successful push. An unencrypted push clears the destination's record."""
    path = _path(library, address.identity)
    if not recipients:
        path.unlink(missing_ok=True)
        return
    last = _read(library, address.identity) or _LastUse()
    keys = tuple(dict.fromkeys((oci.digest_of(cipher.wrapped_key), *last.keys)))
    if (now := _LastUse(recipients, keys[:_REMEMBERED_KEYS])) != last:
        library.folder(Folder.KEYS)
        with atomic_write(path, mode=0o600) as file:
            file.write(documents.dump(now))


def refuse_to_share_others(
    library: Library, address: Address, wrapped_keys: Iterable[bytes], recipients: Collection[str]
) -> None:
    """Refuse to give new recipients a data key that this library has also used elsewhere."""
    own, digests = _path(library, address.identity), set(map(oci.digest_of, wrapped_keys))
    for path in own_entries(own.parent, r"[0-9a-f]{64}\.recipients"):
        with suppress(ValueError, FileNotFoundError):
            other: _LastUse = documents.load(path.read_bytes(), _LastUse)
            is_shared = path != own and digests.intersection(other.keys)
            if is_shared and not set(other.recipients).issuperset(recipients):
                raise UsageError(
                    f"another repository has the same data key as {address.name}, so the new "
                    "recipients could read that one too",
                    "Pass --force if they may, or push the checkpoints to a new repository.",
                )


def refuse_if_encrypted_file(path: Path) -> None:
    """Refuse to replace an encrypted bundle file with an unencrypted one."""
    manifest = None
    with suppress(Error), translated_errors():
        manifest = _manifest(files.open_local(path), None)
    if manifest and is_encrypted(manifest):
        raise UsageError(
            f"{path} is encrypted, and would be replaced with an unencrypted file",
            "Delete the file first, or write an encrypted bundle with --encrypt-to RECIPIENT.",
        )


def _latest_manifest(address: Address, plain_http: bool) -> oci.Manifest | None:
    """Return the manifest that the push replaces, or else the one that seems newest."""
    with _unless_unreadable():
        source = open_store(address, plain_http=plain_http)
        return _manifest(source, address.target) or next(
            filter(None, (_manifest(source, each) for each in newest_tags(source.tags()))), None
        )
    return None


def _manifest(source: Source, tag: str | None) -> oci.Manifest | None:
    with _unless_unreadable():
        return next((each.read(source) for each in list_platform_manifests(source, tag)[1]), None)
    return None


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """Ignore read errors, since some accounts can only push.

    An outage is still raised, so that it is not mistaken for an empty destination.
    """
    try:
        yield
    except UnreachableError:
        raise
    except (StoreError, Error):
        pass


def _read(library: Library, destination: str) -> _LastUse | None:
    """Read a destination's record. A damaged record still shows that it was encrypted."""
    try:
        last: _LastUse = documents.load(_path(library, destination).read_bytes(), _LastUse)
    except FileNotFoundError:
        return None
    except ValueError:
        return _LastUse()
    return last


def _path(library: Library, destination: str) -> Path:
    name = hashlib.sha256(destination.encode(errors="surrogateescape")).hexdigest()
    return library.home / Folder.KEYS / f"{name}.recipients"
