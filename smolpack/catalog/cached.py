"""Keeps a store's configs, keys and tables by digest, since checkpoints are read many times."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from smolpack.limits import MAX_TABLES
from smolpack_registry import oci
from smolpack_registry.client.manifest_cache import ManifestCache
from smolpack_registry.store import Source

_IN_MEMORY = 4 * MAX_TABLES  # neighbouring checkpoints share most of their tables


class CachedBlobs:
    """A store whose whole blobs are read once. With a folder, small ones are also kept there."""

    def __init__(self, source: Source, name: str, folder: Path | None) -> None:
        self._source, self._on_disk = source, ManifestCache(folder, name)
        self._whole = lru_cache(_IN_MEMORY)(self._fetch)
        self._locks = defaultdict[str, threading.Lock](threading.Lock)

    def _fetch(self, digest: str, size: int) -> bytes:
        if (data := self._on_disk.get(digest)) is None:
            data = b"".join(self._source.read_blob(oci.Descriptor("", digest, size)))
            if oci.matches(data, digest):  # the caller reports one that does not
                self._on_disk.put(digest, data)
        return data

    def read_blob(
        self, blob: oci.Descriptor, start: int = 0, end: int | None = None
    ) -> Iterator[bytes]:
        if start == 0 and end is None:
            with self._locks[blob.digest]:
                return iter([self._whole(blob.digest, blob.size)])
        return self._source.read_blob(blob, start, end)

    def get_manifest(self, reference: str | None) -> bytes:
        return self._source.get_manifest(reference)

    def tags(self) -> list[str]:
        return self._source.tags()

    def referrers(self, digest: str) -> list[oci.Descriptor]:
        return self._source.referrers(digest)
