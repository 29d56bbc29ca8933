"""What the server reads from a manifest. It stores and sends the bytes as they came."""

from typing import NamedTuple

import msgspec

from smolpack_registry import oci
from smolpack_registry.errors import CorruptError

INDEX_TYPES = (oci.INDEX, oci.DOCKER_INDEX)


class Outline(NamedTuple):
    descriptor: oci.Descriptor  # as a list of referrers has it
    subject: str | None
    blobs: list[oci.Descriptor]
    children: list[oci.Descriptor]


class _Extras(msgspec.Struct):
    subject: oci.Descriptor | None = None  # an index may have one too
    layers: list[dict[str, object]] | None = None


def outline(data: bytes) -> Outline:
    """Raises CorruptError unless it is an image manifest or an index."""
    document = oci.decode_manifest(data)
    extras = oci.decode(data, _Extras, "the manifest")
    if document.schema_version != 2:
        raise CorruptError("the manifest's schemaVersion is not 2")
    is_index = isinstance(document, oci.Index)
    media_type = document.media_type or (oci.INDEX if is_index else oci.MANIFEST)
    if media_type not in oci.MANIFEST_TYPES or (media_type in INDEX_TYPES) != is_index:
        raise CorruptError(f"the manifest is not a {media_type[:100]!r} that this server knows")

    artifact_type = document.artifact_type
    blobs: list[oci.Descriptor] = []
    children: list[oci.Descriptor] = []
    if isinstance(document, oci.Index):
        children += document.manifests
    else:
        artifact_type = artifact_type or document.config.media_type
        layers = zip(document.layers or (), extras.layers or (), strict=True)
        # A layer with `urls` is fetched from those, and is never pushed.
        blobs += [document.config, *(layer for layer, raw in layers if not raw.get("urls"))]
    descriptor = oci.Descriptor(
        media_type, oci.digest_of(data), len(data), artifact_type, None, document.annotations
    )
    return Outline(descriptor, extras.subject.digest if extras.subject else None, blobs, children)
