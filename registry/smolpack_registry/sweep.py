"""Remove manifests from a layout folder, and delete unreferenced blobs.

An unreferenced blob may belong to a push in progress, so it is deleted only once it is old. The
blobs of a removed manifest are backdated first, so they are deleted at once, or by the next sweep
after a kill. A push that relied on such a blob has its manifest refused, and sends the blob again.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from smolpack_registry import oci
from smolpack_registry.durable import locked, partial_files, remove_partials
from smolpack_registry.errors import CorruptError, MissingError
from smolpack_registry.folder import LayoutFolder
from smolpack_registry.layout import blob_path

_GRACE = 3600  # seconds; the time that zot and Quay allow for a push

Doomed = Callable[[oci.Descriptor], bool]


def remove_entries(layout: LayoutFolder, doomed: Doomed, unlisted: Iterable[str] = ()) -> None:
    """Remove the matching entries from index.json atomically, and release `unlisted` manifests."""
    with layout.editing_index() as index:
        dropped = index.drop(doomed) + [oci.Descriptor(oci.MANIFEST, each, 0) for each in unlisted]
        with suppress(CorruptError):  # `sweep` reports the error
            for digest in _reached(layout, dropped) - _reached(layout, index.entries):
                with suppress(FileNotFoundError, PermissionError):  # only the owner may set times
                    os.utime(layout.root / blob_path(digest), (0, 0), follow_symlinks=False)


def sweep(layout: LayoutFolder) -> int:
    """Delete old unreferenced blobs, and return the bytes freed.

    Raise CorruptError, and delete nothing, if the set of needed blobs cannot be determined.
    """
    blobs = layout.root / "blobs"
    folders = [blobs / algorithm for algorithm in oci.ALGORITHMS]
    if any(folder.is_symlink() for folder in (blobs, *folders)):
        raise CorruptError("its blobs are behind a symlink, so another layout may share them")
    remove_partials(layout.root)
    with locked(layout.root):
        needed = _reached(layout, layout.listed())
        unlisted = [
            path
            for folder in folders
            for path in folder.glob("*")
            if oci.is_digest(digest := f"{folder.name}:{path.name}") and digest not in needed
        ]
        return sum(map(_remove_if_old, [*unlisted, *partial_files(layout.root)]))


def _reached(layout: LayoutFolder, entries: Iterable[oci.Descriptor]) -> set[str]:
    # Track manifests and blobs separately, since a signature may carry a manifest as a plain blob.
    manifests: set[str] = set()
    blobs: set[str] = set()
    for entry in (queue := list(entries)):
        if entry.digest not in manifests:
            manifests.add(entry.digest)
            with suppress(MissingError):  # a layout may hold only some of an index's platforms
                document = oci.decode_manifest(layout.get_manifest(entry.digest))
                if isinstance(document, oci.Index):
                    queue.extend(document.manifests)
                else:
                    blobs.update(each.digest for each in oci.contents(document))
    return manifests | blobs


def _remove_if_old(path: Path) -> int:
    with suppress(FileNotFoundError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) and status.st_mtime < time.time() - _GRACE:
            path.unlink()
            return status.st_size
    return 0
