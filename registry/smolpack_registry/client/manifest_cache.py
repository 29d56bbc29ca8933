"""Keep copies of a repository's manifests and other small blobs on disk, by digest.

Docker Hub charges each GET of a manifest to a quota, but not a HEAD. A copy is used only after a
HEAD has named its digest, and is verified on every read. It is therefore never stale, and needs no
lock or sync.
"""

import hashlib
import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from smolpack_registry import oci

FILE_NAME = "([0-9a-f]{64}|[0-9a-f]{128})-[0-9a-f]{16}"

_LARGEST = 256 << 10  # a bundle's manifest has under 64 KiB
_MAX_FILES = 16384  # a checkpoint takes about five
_CHECK_ROOM_EVERY = 256


class ManifestCache:
    """A cache that ignores disk errors. With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None, repository: str) -> None:
        self.is_on = folder is not None
        self._folder, self._writes = folder or Path(), itertools.count()
        # Otherwise one registry could learn what another's manifest lists, by naming its digest.
        self._suffix = hashlib.sha256(repository.encode()).hexdigest()[:16]
        self._mark = self._path(oci.digest_of(b""))  # says that the repository has been cached
        self.is_empty = not (self.is_on and os.path.exists(self._mark))

    def get(self, digest: str) -> bytes | None:
        if self.is_on and oci.is_digest(digest):
            with suppress(OSError), self._path(digest).open("rb") as file:
                data = file.read(_LARGEST)
                return data if oci.matches(data, digest) else None
        return None

    def put(self, digest: str, data: bytes) -> None:
        if self.is_on and len(data) <= _LARGEST and self.get(digest) is None:
            self._write(digest, data)
        if self.is_on and self.is_empty:
            with suppress(OSError):
                self._mark.touch()
                self.is_empty = False

    def get_named(self, name: str) -> bytes | None:
        """Return the copy that has this name, which must never have stood for other data."""
        if self.is_on:
            with suppress(OSError):
                path = self._path(oci.digest_of(name.encode()))
                return self.get(path.read_text("latin-1"))
        return None

    def put_named(self, name: str, data: bytes) -> None:
        if self.is_on:
            self.put(digest := oci.digest_of(data), data)
            self._write(oci.digest_of(name.encode()), digest.encode())

    def _write(self, digest: str, data: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            if next(self._writes) % _CHECK_ROOM_EVERY == 0:
                self._make_room()
            self._path(digest).write_bytes(data)

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest.partition(':')[2]}-{self._suffix}"

    def _make_room(self) -> None:
        names = os.listdir(self._folder)
        if len(names) >= _MAX_FILES:
            ours = (self._folder / name for name in names if re.fullmatch(FILE_NAME, name))
            for path in sorted(ours, key=os.path.getmtime)[: -_MAX_FILES // 2]:
                path.unlink(missing_ok=True)
