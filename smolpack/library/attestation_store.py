"""Keeps bundles' attestations and build records as files, and deletes them and their read hints.

They are not rows, because an SBOM is too large for the database's backup, and because an older
release would take an attestation's row for a signature.
"""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from smolpack.errors import DamagedError
from smolpack.library.paths import ATTESTATION_NAME, BUILD_RECORD_NAME, READ_HINT_NAME, Folder
from smolpack.limits import MAX_ATTESTATIONS, MAX_ATTESTED_BYTES, MAX_SIGNATURES_BY_KEY
from smolpack.support.files import own_entries
from smolpack_registry import oci
from smolpack_registry.durable import atomic_write
from smolpack_registry.errors import CorruptError

if TYPE_CHECKING:
    from smolpack.library.library import Library

_UNCHECKED = "0" * 16

_Files = list[tuple[Path, os.stat_result]]


class BuildRecord(Struct, frozen=True, omit_defaults=True):
    predicate: dict[str, Any]
    problem: str | None = None  # why the commit of a checkout could not be found
    warning: str | None = None  # what its signer should know


def keep_build_record(library: "Library", bundle_id: str, record: BuildRecord) -> None:
    data = oci.encode(record)
    path = library.folder(Folder.PROVENANCE) / _hex(bundle_id)
    _write(path, data + b"\n" + oci.digest_of(data).encode())


def read_build_record(library: "Library", bundle_id: str) -> BuildRecord | None:
    try:
        stored = (library.home / Folder.PROVENANCE / _hex(bundle_id)).read_bytes()
    except FileNotFoundError:
        return None
    data, _, checksum = stored.rpartition(b"\n")
    with suppress(CorruptError):
        if oci.digest_of(data).encode() == checksum:  # it is about to be signed
            return oci.decode(data, BuildRecord, "a build's record")
    raise DamagedError(
        f"the library's record of the build of {bundle_id[:19]} is damaged", "Build it again."
    )


def read_attestations(library: "Library", bundle_id: str) -> Iterator[bytes]:
    """Yield each encoded attestation: the verified ones first, and the newest of those first."""
    paths = [path for path, _ in _files(library, f"{_hex(bundle_id)}-")]
    for path in sorted(paths, key=lambda each: f"-{_UNCHECKED}-" in each.name):
        with suppress(FileNotFoundError):
            yield path.read_bytes()


def add_checked(library: "Library", bundle_id: str, data: bytes, name: str, group: str) -> None:
    """Store a verified attestation. A group, which is a signer and a type, keeps its newest."""
    path, others = _place(library, bundle_id, _short(group), name)
    _write(path, data)
    for old, _ in others[MAX_SIGNATURES_BY_KEY - 1 :]:
        old.unlink(missing_ok=True)


def add_unchecked(library: "Library", bundle_id: str, data: bytes, name: str) -> bool:
    """Store an attestation if there is room for it. It may be junk, so it evicts nothing."""
    path, others = _place(library, bundle_id, _UNCHECKED, name)
    size = len(data) + sum(status.st_size for _, status in others)
    # The files are in base64, so they are larger than the blobs that the limit counts.
    if fits := len(others) < MAX_ATTESTATIONS and size <= 2 * MAX_ATTESTED_BYTES:
        _write(path, data)
    return fits


def forget_bundles(home: Path, bundle_ids: Collection[str]) -> None:
    for path in _every_file(home):
        if _bundle_of(path) in bundle_ids:
            path.unlink(missing_ok=True)


def forget_others(home: Path, bundle_ids: Collection[str], grace: float) -> None:
    """Delete the files of all other bundles, except attestations newer than `grace` seconds."""
    for path in _every_file(home):
        with suppress(FileNotFoundError):
            is_record = path.parent.name != Folder.ATTESTATIONS
            if _bundle_of(path) not in bundle_ids and (
                is_record or path.stat().st_mtime < time.time() - grace
            ):
                path.unlink()


def _write(path: Path, data: bytes) -> None:
    with atomic_write(path, mode=0o600) as file:
        file.write(data)
    os.utime(path, ns=(now := time.time_ns(), now))  # the kernel's clock is too coarse to sort by


def _place(library: "Library", bundle_id: str, group: str, name: str) -> tuple[Path, _Files]:
    """Return an attestation's path, and the other files of its group, newest first."""
    prefix = f"{_hex(bundle_id)}-{group}-"
    path = library.folder(Folder.ATTESTATIONS) / (prefix + _short(name))
    return path, [each for each in _files(library, prefix) if each[0] != path]


def _files(library: "Library", prefix: str) -> _Files:
    found = []
    for path in own_entries(library.home / Folder.ATTESTATIONS, ATTESTATION_NAME):
        with suppress(FileNotFoundError):
            if path.name.startswith(prefix):
                found.append((path, path.stat()))
    return sorted(found, key=lambda each: (-each[1].st_mtime_ns, each[0]))


def _every_file(home: Path) -> list[Path]:
    return [
        *own_entries(home / Folder.PROVENANCE, BUILD_RECORD_NAME),
        *own_entries(home / Folder.READ_HINTS, READ_HINT_NAME),
        *own_entries(home / Folder.ATTESTATIONS, ATTESTATION_NAME),
    ]


def _bundle_of(path: Path) -> str:
    return "sha256:" + path.name.partition("-")[0]


def _hex(digest: str) -> str:
    return digest.removeprefix("sha256:")


def _short(text: str) -> str:
    return _hex(oci.digest_of(text.encode()))[:16]
