"""Verifies every chunk of a bundle, in the store or the library where it was found."""

from contextlib import suppress

from smolpack.bundle import disk_cache
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.remote_chunks import RemoteChunks, range_size
from smolpack.errors import DamagedError
from smolpack.format.part import Part
from smolpack.library.paths import Folder
from smolpack.support import report
from smolpack.support.threads import map_ordered
from smolpack_registry import oci

_WORTH_THREADS = 32  # chunks; most checkpoints add fewer


def check_in_store(
    bundle: OpenedBundle, remote: RemoteChunks, *, plain_http: bool
) -> dict[bytes, int]:
    """Verify a bundle without using the library, and return the size of each chunk."""
    if bundle.source and bundle.source.address.is_remote:  # the manifests may be cached copies
        store = bundle.source.address.caching_in(None).read(plain_http=plain_http)
        for document in bundle.source.documents:
            store.get_manifest(oci.digest_of(document))
    pages: dict[bytes, bytes] = {}
    expected: list[tuple[bytes, int]] = []
    for reference in bundle.config.parts.values():
        survey = Part(reference.root, pages.__getitem__).survey(
            lambda names: remote.fetch(
                remote.plan(names), lambda name, _, page: pages.update({name: page})
            )
        )
        expected += survey.chunks.items()

    sizes: dict[bytes, int] = {}
    ranges = remote.plan({name for name, _ in expected})
    blobs = remote.manifest.layers or ()
    total = sum(map(range_size, ranges)) + sum(blob.size for blob in blobs)
    with report.progress("Checking", total) as advance, remote.blobs_required():
        remote.fetch(ranges, lambda name, _, chunk: sizes.update({name: len(chunk)}), advance)

        # Other tools check blob digests, which also cover data that this bundle does not use.
        def check_digest(blob: oci.Descriptor) -> None:
            for block in oci.verified(blob, remote.source.read_blob(blob)):
                advance(len(block))

        list(map_ordered(check_digest, blobs))
    if any(sizes[name] != size for name, size in expected):
        raise DamagedError(f"{remote.address} is damaged: a chunk's size does not match its index")
    return sizes


def check_in_library(
    bundle: OpenedBundle, good: dict[bytes, int], good_pages: set[bytes]
) -> dict[bytes, int]:
    """Verify the library's copy of a bundle, and return the size of each chunk.

    Chunks in `good`, and all that is below `good_pages`, are skipped, and both sets grow. A cached
    disk that has changed is deleted.
    """
    library = bundle.library

    def read(name: bytes) -> bytes:
        chunk = library.chunks.read(name)
        if chunk is None:
            raise bundle.damaged()
        return chunk

    parts = {each: Part(each.root, read) for each in bundle.config.parts.values()}
    parts = {each: part for each, part in parts.items() if part.root.name not in good_pages}
    surveys = [part.survey(known=good_pages) for part in parts.values()]
    expected = [chunk for survey in surveys for chunk in survey.chunks.items()]
    unread = {name: size for name, size in expected if name not in good}
    with report.progress("Checking", sum(unread.values())) as advance:
        each_of = map_ordered if len(unread) > _WORTH_THREADS else map
        for name, size in each_of(lambda name: (name, len(read(name))), unread):
            good[name] = size
            advance(size)
    if any(good[name] != size for name, size in expected):
        raise DamagedError(f"{bundle.id[:19]} is damaged: a chunk's size does not match its index")

    good_pages.update(page for survey in surveys for page in survey.pages)
    for reference, part in parts.items():
        path = library.folder(Folder.DISK_CACHE) / disk_cache.file_name(reference)
        with suppress(FileNotFoundError):
            if not disk_cache.matches(part, path):
                path.unlink()
                report.note(f"a cached disk of {bundle.id[:19]} had changed; it will be rebuilt")
    return dict(expected)
