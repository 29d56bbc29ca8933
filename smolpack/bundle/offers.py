"""From a tag in a store to the manifests under it, one for each platform."""

from collections.abc import Iterator
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.limits import MAX_INDEX_DEPTH, MAX_NESTED_INDEXES
from smolpack_registry import oci
from smolpack_registry.store import Source


class Offer(NamedTuple):
    """One platform's manifest. `platform` is None unless an index states it."""

    digest: str
    platform: oci.Platform | None
    manifest: oci.Manifest | None = None  # if it has been read already
    documents: tuple[bytes, ...] = ()  # the indexes above it, and then itself if it has been read

    def read(self, source: Source) -> oci.Manifest:
        return self.read_with_documents(source)[0]

    def read_with_documents(self, source: Source) -> tuple[oci.Manifest, tuple[bytes, ...]]:
        if self.manifest:
            return self.manifest, self.documents
        data = source.get_manifest(self.digest)
        manifest = oci.decode_manifest(data)
        if not isinstance(manifest, oci.Manifest):
            raise DamagedError("an index lists another index as a manifest")
        return manifest, (*self.documents, data)


def list_offers(source: Source, reference: str | None) -> tuple[str, list[Offer]]:
    """Resolves a tag, once. Returns the digest that it has, and what lies under that."""
    data = source.get_manifest(reference)
    digest, document = oci.digest_of(data), oci.decode_manifest(data)
    if isinstance(document, oci.Manifest):
        return digest, [Offer(digest, None, document, (data,))]
    return digest, list(_flatten(source, document, (data,), iter(range(MAX_NESTED_INDEXES))))


def _flatten(
    source: Source, index: oci.Index, above: tuple[bytes, ...], budget: Iterator[int]
) -> Iterator[Offer]:
    for entry in index.manifests:
        if entry.media_type in oci.INDEX_TYPES:
            if len(above) == MAX_INDEX_DEPTH or next(budget, None) is None:
                raise DamagedError("an index nests too many others")
            data = source.get_manifest(entry.digest)
            nested = oci.decode(data, oci.Index, "the index")
            yield from _flatten(source, nested, (*above, data), budget)
        # Build tools list their attestations under the platform unknown/unknown.
        elif entry.media_type in oci.MANIFEST_TYPES and str(entry.platform) != "unknown/unknown":
            yield Offer(entry.digest, entry.platform, None, above)
