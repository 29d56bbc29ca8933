"""What every store does. `tests/registry/test_stores.py` holds each one to it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from smolpack_registry import oci
from smolpack_registry.errors import CorruptError

BLOCK = 1 << 20

# Called once for each attempt, so that an upload can be tried again without being held in memory.
BlobContent = Callable[[], Iterable[bytes]]


class Source(Protocol):
    """A store to read. Any thread may call it."""

    def get_manifest(self, reference: str | None) -> bytes:
        """Takes a tag, a digest (which is checked), or None for the store's default."""

    def read_blob(
        self, blob: oci.Descriptor, start: int = 0, end: int | None = None
    ) -> Iterator[bytes]:
        """Yields exactly that range, or raises. The bytes are not checked against the digest."""

    def tags(self) -> list[str]: ...

    def referrers(self, digest: str) -> list[oci.Descriptor]:
        """Manifests that may have it as their subject. Trust no field of these but the digest."""


class Sink(Protocol):
    """A store to write. Put blobs before the manifest that lists them."""

    # How many blobs are worth writing at once. With 1, they are stored in the order given.
    parallel_writes: int

    def has_blob(self, blob: oci.Descriptor) -> bool: ...

    def put_blob(self, blob: oci.Descriptor, content: BlobContent) -> None: ...

    def put_manifest(self, manifest: oci.Descriptor, data: bytes, tag: str | None) -> None:
        """One with a `subject` becomes one of that subject's referrers."""


def fetch_blob(source: Source, blob: oci.Descriptor, limit: int) -> bytes:
    """Returns a small blob, checked."""
    if blob.size > limit:
        raise CorruptError(f"blob {blob.digest[:19]} has {blob.size} bytes; the limit is {limit}")
    return b"".join(oci.verified(blob, source.read_blob(blob)))


def ensure_blob(sink: Sink, blob: oci.Descriptor, content: BlobContent) -> bool:
    """Writes a blob unless the store has it. Returns whether it had to."""
    if sink.has_blob(blob):
        return False
    sink.put_blob(blob, content)
    return True
