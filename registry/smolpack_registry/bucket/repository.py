"""A repository under a prefix of a bucket: an OCI layout's blobs, and an object for each tag.

There is no index for writers to share, so none can lose another's tag.
"""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from smolpack_registry import oci
from smolpack_registry.bucket import sweeps
from smolpack_registry.bucket.objects import CONNECTIONS, Objects
from smolpack_registry.bucket.sweeps import HEX
from smolpack_registry.client.download import resumed
from smolpack_registry.client.logs import log
from smolpack_registry.client.manifest_cache import ManifestCache
from smolpack_registry.errors import CorruptError, MissingError, StoreError
from smolpack_registry.layout import INDEX_FILE, blob_path
from smolpack_registry.reference import DEFAULT_TAG, TAG
from smolpack_registry.store import BlobContent

_MARKER_FILE, _MARKER = "smolpack-repository", b'{"version":1}'
_TAGS, _REFERRERS = "tags/", "referrers/"


class BucketRepository:
    parallel_writes = 4

    def __init__(self, bucket: str, prefix: str, cache: Path | None = None) -> None:
        self._objects = Objects(bucket, prefix)
        self.name = self._objects.name
        self._cache = ManifestCache(cache, self.name)
        self._etags: dict[str, str] = {}  # of the tags that were listed, until each is read
        self._preparing, self._is_ready = threading.Lock(), False
        # The blobs that were seen since the sweep that `_last_sweep` names.
        self._last_sweep, self._present = b"", set[str]()

    def exists(self) -> bool:
        try:
            marker, _ = self._objects.get(_MARKER_FILE, oci.MAX_MANIFEST)
        except MissingError:
            return False
        if marker != _MARKER:
            raise StoreError(f"{self.name} has a newer format", "Upgrade smolpack.")
        return True

    def get_manifest(self, reference: str | None) -> bytes:
        target = reference or DEFAULT_TAG
        is_digest = oci.is_digest(target)
        try:
            if not is_digest:
                return self._read_copy(_TAGS + target, self._etags.pop(target, None))
            data, _ = self._objects.get(blob_path(target), oci.MAX_MANIFEST)
        except MissingError as error:
            missing = f"{self.name}{'@' if is_digest else ':'}{target} does not exist"
            raise MissingError(str(error) if error.hint else missing, error.hint) from None
        if not oci.matches(data, target):
            raise CorruptError(f"manifest {target[:19]} does not match its digest")
        return data

    def read_blob(
        self, blob: oci.Descriptor, start: int = 0, end: int | None = None
    ) -> Iterator[bytes]:
        key, stop = blob_path(blob.digest), blob.size if end is None else end
        return resumed(lambda at: self._objects.read(key, at, stop, blob.size), start, stop)

    def tags(self) -> list[str]:
        with suppress(MissingError):
            self._etags = {each.key: each.etag for each in self._objects.listing(_TAGS, TAG)}
            return list(self._etags)
        return []

    def referrers(self, digest: str) -> list[oci.Descriptor]:
        found = self._objects.listing(_referrers_folder(digest), HEX)
        return [oci.Descriptor(oci.MANIFEST, f"sha256:{each.key}", each.size) for each in found]

    def as_source(self) -> "BucketRepository":
        return self

    def mount_blob(self, blob: oci.Descriptor, repository: str) -> bool:
        return False

    def seems_to_have_blob(self, blob: oci.Descriptor) -> bool:
        return self.has_blob(blob)

    def has_blob(self, blob: oci.Descriptor) -> bool:
        self._prepare()
        present = self._present  # the set may be replaced meanwhile
        if has_it := self._objects.size_of(blob_path(blob.digest)) == blob.size:
            present.add(blob.digest)
        return has_it

    def put_blob(self, blob: oci.Descriptor, content: BlobContent) -> None:
        self._prepare()
        present = self._present
        self._objects.upload(blob_path(blob.digest), blob.size, oci.verified(blob, content()))
        present.add(blob.digest)

    def put_manifest(self, manifest: oci.Descriptor, data: bytes, tag: str | None) -> None:
        """Store a manifest. Raise MissingError if a sweep has deleted one of its blobs."""
        document = oci.decode_manifest(data)
        if manifest.digest not in self._present:
            self.put_blob(manifest, lambda: [data])
        keys = [_referrer_key(document.subject.digest, data)] if document.subject else []
        keys += [_TAGS + tag] if tag else []
        if not keys:
            return
        blobs = {each.digest: each for each in (manifest, *oci.contents(document))}
        with sweeps.protected(self._objects, data, blobs) as is_sweeping:
            last = sweeps.last_sweep(self._objects)
            if is_sweeping or last != self._last_sweep:
                self._last_sweep, self._present = last, set()
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                unsure = [each for each in blobs.values() if each.digest not in self._present]
                for blob, has_it in zip(unsure, pool.map(self.has_blob, unsure), strict=True):
                    if not has_it:
                        raise MissingError(f"{self.name} is missing blob {blob.digest[:19]}")
            for key in keys:
                self._objects.put(key, data)
        self._etags.pop(tag or "", None)

    def delete_manifests(self, manifests: Mapping[str, Collection[str]]) -> int:
        if not self.exists():  # its blobs would be somebody else's
            return 0
        deleted = []
        for digest, tags in manifests.items():
            with suppress(MissingError, CorruptError):
                deleted.append(data := self._stored_manifest(digest))
                if subject := oci.subject_of(data):
                    self._objects.delete(_referrer_key(subject, data))
            for key in (_TAGS + tag for tag in tags):
                with suppress(MissingError):  # and keep a tag that has moved since it was listed
                    if oci.matches(self._read_copy(key, None), digest):
                        self._objects.delete(key)
        seen: set[tuple[str, str]] = set()
        try:
            released = self._reach(deleted)
            return sweeps.sweep(self._objects, released, lambda: self._roots(seen), self._reach)
        except CorruptError as error:
            log.warning("cannot free space in %s: %s", self.name, error)
            return 0

    def _prepare(self) -> None:
        """Claim the prefix before the first write, since a sweep will delete any unused blob."""
        with self._preparing:
            if not self._is_ready:
                self._claim()
                self._last_sweep, self._is_ready = sweeps.last_sweep(self._objects), True

    def _claim(self) -> None:
        if not self.exists():
            others = self._objects.listing("blobs/", ".*")
            is_taken = any(others) or self._objects.size_of(INDEX_FILE) is not None
            if is_taken and not self.exists():  # another host may have just claimed it
                raise StoreError(
                    f"{self.name} has another program's files in it", "Choose another prefix."
                )
            self._objects.put(_MARKER_FILE, _MARKER)

    def _read_copy(self, key: str, etag: str | None) -> bytes:
        """Read a tag or a referrer, from the cache if it has the version that was listed."""
        if etag and (data := self._cache.get_named(f"{key} {etag}")):
            return data
        data, etag = self._objects.get(key, oci.MAX_MANIFEST)
        self._cache.put_named(f"{key} {etag}", data)
        return data

    def _stored_manifest(self, digest: str) -> bytes:
        return self._cache.get(digest) or self.get_manifest(digest)

    def _roots(self, seen: set[tuple[str, str]]) -> Iterator[bytes]:
        def read(entry: tuple[str, str]) -> bytes | None:
            with suppress(MissingError):
                return self._read_copy(*entry)
            return None

        listed = {
            (folder + each.key, each.etag)
            for folder, pattern in ((_TAGS, TAG), (_REFERRERS, f"[^/]+/{HEX}"))
            for each in self._objects.listing(folder, pattern)
        }
        new = listed - seen
        seen.update(each for each in new if each[1])
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            yield from filter(None, pool.map(read, new))

    def _reach(self, manifests: Iterable[bytes]) -> set[str]:
        """Return the digests of the manifests, and of everything that they list."""
        blobs, expanded = set[str](), set[str]()
        for top in manifests:
            for data in (queue := [top]):
                if (digest := oci.digest_of(data)) not in expanded:
                    expanded.add(digest)
                    listed = oci.contents(document := oci.decode_manifest(data))
                    blobs.update(each.digest for each in listed)
                    for child in listed if isinstance(document, oci.Index) else ():
                        with suppress(MissingError):
                            queue.append(self._stored_manifest(child.digest))
        return blobs | expanded


def _referrers_folder(subject: str) -> str:
    return f"{_REFERRERS}{oci.referrers_tag(subject)}/"


def _referrer_key(subject: str, manifest: bytes) -> str:
    return _referrers_folder(subject) + oci.digest_of(manifest).removeprefix("sha256:")
