"""Read hints: the chunks that a command read, which a lazy boot fetches before they are needed.

A hint is outside the bundle's id, and nobody signs it. It can change only the order of downloads.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from smolpack.bundle.cipher import READS, Cipher
from smolpack.bundle.opened import BundleSource, OpenedBundle
from smolpack.bundle.remote_chunks import FrameLocation
from smolpack.bundle.signatures import referrers
from smolpack.library.paths import Folder
from smolpack.limits import MAX_HINTED_BYTES, MAX_HINTED_CHUNKS, MAX_READ_HINTS
from smolpack.support import report
from smolpack_registry import oci
from smolpack_registry.durable import atomic_write
from smolpack_registry.errors import RefusedError
from smolpack_registry.store import Sink, fetch_blob

_ROLE = "reads"
_NAME_SIZE = 32


class Recording:
    """Notes the reads of a bundle's disks, from any thread."""

    def __init__(self, bundle: OpenedBundle) -> None:
        self._bundle, self._lock = bundle, threading.Lock()
        self._parts = {name: bundle.part(name) for name in bundle.config.parts}
        self._names: dict[bytes, None] = {}

    def note(self, part: str, offset: int, size: int) -> None:
        with self._lock:
            if len(self._names) < MAX_HINTED_CHUNKS:
                extents = self._parts[part].extents(offset, offset + size)
                self._names.update((extent.name, None) for _, extent in extents)

    def keep(self) -> None:
        """Store the hint in the library, in place of the bundle's last one."""
        path = self._bundle.library.folder(Folder.READ_HINTS) / _file_name(self._bundle)
        with self._lock, atomic_write(path, mode=0o600) as file:
            file.write(b"".join(islice(self._names, MAX_HINTED_CHUNKS)))


def decode(data: bytes) -> list[bytes]:
    """Return the chunk names in a hint. Any bytes are a hint, if perhaps a useless one."""
    starts = range(0, len(data) - _NAME_SIZE + 1, _NAME_SIZE)[:MAX_HINTED_CHUNKS]
    return [data[start : start + _NAME_SIZE] for start in starts]


def publish(
    sink: Sink,
    subject: oci.Descriptor,
    data: bytes,
    bundles: Sequence[OpenedBundle],
    cipher: Cipher,
) -> None:
    """Attach the library's hint, if it has one, to a bundle's manifest."""
    path = bundles[0].library.home / Folder.READ_HINTS / _file_name(bundles[0])
    if subject.media_type != oci.MANIFEST or not path.exists():
        return
    if not (names := decode(path.read_bytes())):
        return
    hint = cipher.encrypt(READS, b"".join(names))
    try:
        sink.put_manifest(subject, data, None)  # GitLab refuses a referrer whose subject it lacks
        layers = [referrers.put_in_role(sink, hint, _ROLE)]
        referrers.write_carrier(sink, oci.describe_manifest(data), layers)
    except RefusedError as error:
        report.note(f"the recorded reads were not published: {error}")


def published(source: BundleSource) -> Iterator[list[bytes]]:
    """Yield each hint that is attached to a bundle in a store."""
    manifests = referrers.read_referrers(source.store, oci.digest_of(source.documents[-1]), "hints")
    layers = (layer for each in manifests for layer in (each.layers or ())[:1])
    limit = MAX_HINTED_CHUNKS * _NAME_SIZE + source.cipher.overhead
    for layer in islice((e for e in layers if referrers.role_of(e) == _ROLE), MAX_READ_HINTS):
        with suppress(*referrers.JUNK):
            stored = fetch_blob(source.store, layer, limit)
            yield decode(bytes(source.cipher.decrypt(READS, stored) or b""))


def within_limit(hints: Iterable[list[FrameLocation]]) -> Iterator[list[FrameLocation]]:
    """Cut hints short, so that a wrong one holds up the link for only so long."""
    room = MAX_HINTED_BYTES
    for hint in hints:
        kept = []
        for location in hint:
            if location.size <= room:
                kept.append(location)
                room -= location.size
        yield kept


def _file_name(bundle: OpenedBundle) -> str:
    return bundle.id.removeprefix("sha256:")
