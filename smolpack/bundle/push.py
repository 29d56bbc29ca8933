"""Writes bundles to a store. Saving a file is the same, with the file as the store."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from smolpack.bundle import manifest as types
from smolpack.bundle.bases import Reuse
from smolpack.bundle.opened import OpenedBundle
from smolpack.chunks.table import Frame, PackListing, encode_table
from smolpack.errors import UsageError
from smolpack.limits import MIB
from smolpack.support import report
from smolpack.support.parallel import batches, map_ordered
from smolpack_registry import oci
from smolpack_registry.reference import MAX_TAG
from smolpack_registry.store import BLOCK, Sink

_SMALLEST_PACK = 16 * MIB
# Half of the manifest's room, which leaves the rest for each part's last pack and for later pushes.
_FULL_PACKS = 96


class Pushed(NamedTuple):
    digest: str
    bytes_total: int
    bytes_moved: int
    bytes_compacted: int = 0


class _Counts:
    total = moved = 0


# Hears of each manifest, with the bundles under it, before the tag moves.
OnManifest = Callable[[Sink, oci.Descriptor, bytes, Sequence[OpenedBundle]], None]


def push(
    bundles: Sequence[OpenedBundle],
    sink: Sink,
    tag: str,
    reuse: Reuse | None = None,
    on_manifest: OnManifest = lambda *_: None,
) -> Pushed:
    """Several bundles become an index. The tag moves last, so a failed push changes no name."""
    by_platform = {bundle.config.architecture: bundle for bundle in bundles}
    if len(by_platform) != len({bundle.id for bundle in bundles}) or not bundles:
        raise UsageError("give one bundle for each platform", "Push the others to another tag.")
    counts = _Counts()
    ordered = [by_platform[key] for key in sorted(by_platform)]
    label = "Pushing" if reuse else "Writing"
    manifests = [_push_blobs(bundle, sink, counts, label) for bundle in ordered]
    if len(manifests) == 1:
        top, data = manifests[0]
    else:
        for bundle, (child, data) in zip(ordered, manifests, strict=True):
            on_manifest(sink, child, data, [bundle])
            # Tagged too, because some registries delete whatever has no tag.
            suffix = "-" + str(child.platform).replace("/", "-")
            sink.put_manifest(child, data, tag[: MAX_TAG - len(suffix)] + suffix)
        children = tuple(child for child, _ in manifests)
        data = oci.encode(oci.Index(2, children, oci.INDEX, types.ARTIFACT_TYPE))
        top = oci.describe(oci.INDEX, data)
    on_manifest(sink, top, data, ordered)
    sink.put_manifest(top, data, tag)
    return Pushed(top.digest, counts.total, counts.moved)


def _push_blobs(
    bundle: OpenedBundle, sink: Sink, counts: _Counts, label: str
) -> tuple[oci.Descriptor, bytes]:
    """Returns the manifest that lists them."""
    bundle.pull()
    plan = _plan_packs(bundle)
    listings = []
    with report.progress(label, sum(size for pack in plan for _, size in pack)) as advance:

        def send(listing: PackListing) -> tuple[PackListing, bool]:
            blob = _describe(listing)
            needed = not sink.has_blob(blob)
            if needed:
                sink.put_blob(blob, _PackContent(bundle, listing, advance))
            else:
                advance(blob.size)
            return listing, needed

        measured = map_ordered(partial(_measure, bundle), plan)
        for listing, sent in map_ordered(send, measured, sink.parallel_writes):
            listings.append(listing)
            counts.total += listing.size
            counts.moved += listing.size * sent

    table = _put_small(sink, types.TABLE_TYPE, encode_table(listings), counts)
    config = _put_small(sink, types.CONFIG_TYPE, bundle.config_data, counts)
    manifest = types.bundle_manifest(config, [table, *map(_describe, listings)])
    data = oci.encode(manifest)
    descriptor = msgspec.structs.replace(
        oci.describe(oci.MANIFEST, data),
        artifact_type=types.ARTIFACT_TYPE,
        platform=bundle.config.platform,
        annotations=manifest.annotations,
    )
    return descriptor, data


def _plan_packs(bundle: OpenedBundle) -> list[list[Frame]]:
    """Pages first, then each part in packs of its own, so that bundles share their kit's packs."""
    surveys = [bundle.survey(name) for name in bundle.config.part_names()]
    groups = [[page for survey in surveys for page in survey.pages]]
    groups += [list(survey.chunks) for survey in surveys]
    names = {name for group in groups for name in group}
    if len(sizes := bundle.library.chunks.frame_sizes(names)) < len(names):
        bundle.pull(thorough=True)
        sizes = bundle.library.chunks.frame_sizes(names)
    pack_size = max(_SMALLEST_PACK, sum(sizes.values()) // _FULL_PACKS + 1)
    unique = ([(name, sizes.pop(name)) for name in group if name in sizes] for group in groups)
    return [pack for frames in unique for pack in batches(frames, _size_of, pack_size)]


def _size_of(frame: Frame) -> int:
    return frame[1]


def _read(bundle: OpenedBundle, frames: list[Frame]) -> Iterator[list[bytes]]:
    """A pack is read twice, to name it and then to send it, and so is never held in memory."""
    for some in batches(frames, _size_of, BLOCK):
        yield bundle.read_frames([name for name, _ in some])


def _measure(bundle: OpenedBundle, planned: list[Frame]) -> PackListing:
    hasher = hashlib.sha256()
    sizes: list[int] = []  # a frame that had to be fetched again may differ from the plan
    for frames in _read(bundle, planned):
        hasher.update(b"".join(frames))
        sizes += map(len, frames)
    listed = [(name, size) for (name, _), size in zip(planned, sizes, strict=True)]
    return PackListing("sha256:" + hasher.hexdigest(), listed)


def _describe(listing: PackListing) -> oci.Descriptor:
    return oci.Descriptor(types.PACK_TYPE, listing.digest, listing.size)


class _PackContent:
    """Counts each byte as progress once, however many attempts the upload takes."""

    def __init__(self, bundle: OpenedBundle, listing: PackListing, advance: report.Advance) -> None:
        self._bundle, self._listing, self._advance = bundle, listing, advance
        self._counted = 0

    def __call__(self) -> Iterator[bytes]:
        position = 0
        for block in map(b"".join, _read(self._bundle, self._listing.frames)):
            yield block
            position += len(block)
            self._advance(max(position - self._counted, 0))
            self._counted = max(position, self._counted)


def _put_small(sink: Sink, media_type: str, data: bytes, counts: _Counts) -> oci.Descriptor:
    blob = oci.describe(media_type, data)
    counts.total += blob.size
    if not sink.has_blob(blob):
        sink.put_blob(blob, lambda: [data])
        counts.moved += blob.size
    return blob
