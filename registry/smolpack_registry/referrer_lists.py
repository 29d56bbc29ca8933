"""Lists of referrers: from the API, or from the index under the tag that stands in for it."""

from contextlib import suppress
from typing import Any

import msgspec

from smolpack_registry import oci
from smolpack_registry.errors import CorruptError


class _List(msgspec.Struct):
    manifests: list[Any] | None = None


def as_referrer(blob: oci.Descriptor, document: oci.Manifest | oci.Index) -> oci.Descriptor:
    """As such a list has it, so that clients can filter the list."""
    config_type = document.config.media_type if isinstance(document, oci.Manifest) else None
    kind = document.artifact_type or config_type
    return oci.Descriptor(blob.media_type, blob.digest, blob.size, kind, None, document.annotations)


def read_referrers(data: bytes) -> list[oci.Descriptor]:
    """An entry that we cannot read, such as one with a SHA-512 digest, hides no other."""
    found = []
    for entry in oci.decode(data, _List, "the referrers").manifests or ():
        with suppress(CorruptError):
            found.append(oci.convert(entry, oci.Descriptor, "a referrer"))
    return found


def with_referrer(index: bytes, referrer: oci.Descriptor, where: str) -> bytes:
    """Edited as plain JSON, to keep what other tools wrote."""
    document = oci.parse_json(index, where)
    if not isinstance(document, dict) or "manifests" not in document:
        raise CorruptError(
            f"{where} should list referrers, but is not an index", "Delete or rename that tag."
        )
    entries = oci.convert(document, _List, where).manifests or ()
    return oci.encode(document | {"mediaType": oci.INDEX, "manifests": [*entries, referrer]})
