"""Resolves a BUNDLE argument: a file, a layout, a library name or id, or a registry reference.

This includes listing the manifests under a tag, and choosing among their platforms.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from smolpack import stores
from smolpack.bundle.cipher import Unwrap, no_identity
from smolpack.bundle.opened import BundleSource, OpenedBundle
from smolpack.bundle.remote_chunks import RemoteChunks
from smolpack.errors import DamagedError, Error, NotFoundError
from smolpack.format.manifest import (
    is_smolvm_artifact,
    no_such_platform,
    require_bundle,
    require_sha256,
)
from smolpack.library.library import Library, Tag
from smolpack.library.machines import folder_of
from smolpack.limits import MAX_INDEX_DEPTH, MAX_NESTED_INDEXES
from smolpack.platforms import ARCHITECTURES, host_architecture, platform_name
from smolpack.stores import files
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack_registry import oci
from smolpack_registry.errors import MissingError, UnreachableError
from smolpack_registry.store import Source

ALL = "all"

PullPolicy = Literal["always", "missing", "never"]


class PlatformManifest(NamedTuple):
    """One platform's manifest. `platform` is None unless an index states it."""

    digest: str
    platform: oci.Platform | None
    manifest: oci.Manifest | None = None  # if it has been read already
    documents: tuple[bytes, ...] = ()  # its parent indexes, then the manifest if already read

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


def list_platform_manifests(
    source: Source, reference: str | None
) -> tuple[str, list[PlatformManifest]]:
    """Resolve a reference once, and return its digest and the manifests under it."""
    data = source.get_manifest(reference)
    digest, document = oci.digest_of(data), oci.decode_manifest(data)
    if isinstance(document, oci.Manifest):
        return digest, [PlatformManifest(digest, None, document, (data,))]
    return digest, list(_flatten(source, document, (data,), iter(range(MAX_NESTED_INDEXES))))


def _flatten(
    source: Source, index: oci.Index, above: tuple[bytes, ...], budget: Iterator[int]
) -> Iterator[PlatformManifest]:
    for entry in index.manifests:
        if entry.media_type in oci.INDEX_TYPES:
            if len(above) == MAX_INDEX_DEPTH or next(budget, None) is None:
                raise DamagedError("an index has too many nested indexes")
            data = source.get_manifest(entry.digest)
            nested = oci.decode(data, oci.Index, "the index")
            yield from _flatten(source, nested, (*above, data), budget)
        # Build tools list their attestations under the platform unknown/unknown.
        elif entry.media_type in oci.MANIFEST_TYPES and str(entry.platform) != "unknown/unknown":
            yield PlatformManifest(entry.digest, entry.platform, None, above)


class Artifact(NamedTuple):
    """A smolvm file in a store."""

    source: Source
    manifest: oci.Manifest
    address: str


class ResolveOptions(NamedTuple):
    """Options for `resolve`.

    With no `architecture`, an index resolves to the host's platform, and a single bundle resolves
    to itself. With no `convert`, smolvm files are rejected.
    """

    architecture: str | None = None  # or ALL
    pull: PullPolicy | None = None
    plain_http: bool = False
    unwrap: Unwrap = no_identity
    convert: Callable[[Path | Artifact], OpenedBundle] | None = None


def resolve(library: Library, text: str, options: ResolveOptions) -> list[OpenedBundle]:
    """Open the bundle for each requested platform. The result is never empty."""
    if stores.has_prefix(text):
        return _from_address(library, stores.parse_address(text), options)
    path, looks_like_file = Path(text), text.endswith(files.EXTENSIONS)
    if files.looks_like_a_store(path) or files.is_smolvm(path):
        return _from_address(library, stores.parse_address(path), options)
    if stores.is_address(text) and not looks_like_file and not os.path.exists(text):
        return _from_address(library, stores.parse_address(text), options)
    if library.find(text):
        return from_library(library, text, options)
    if os.path.exists(text) or looks_like_file or text.startswith(("/", ".")):
        return _from_address(library, stores.parse_address(path), options)
    if text.isascii() and folder_of(library, text):
        raise NotFoundError(
            f"{text} is a machine, and not a bundle",
            f"Make a bundle of it with `smolpack checkpoint {text}`.",
        )
    raise NotFoundError(
        f"there is no file or bundle called {text!r}",
        "Run `smolpack bundles` to list the library. "
        "A registry reference must start with its host.",
    )


def open_record(
    library: Library, bundle_id: str, *, plain_http: bool = False, unwrap: Unwrap = no_identity
) -> OpenedBundle:
    record = library.record(bundle_id)
    if record is None:
        raise NotFoundError(f"the library has no bundle {bundle_id[:19]}")

    def reopen() -> RemoteChunks | None:
        if record.origin is None:
            return None
        try:
            with translated_errors():
                found = resolve(
                    library, record.origin, ResolveOptions(ALL, "always", plain_http, unwrap)
                )
        except Error:
            return None
        return next(
            (each.remote for each in found if each.id == bundle_id or each.config.cache), None
        )

    return OpenedBundle(library, record.config, reopen=reopen)


def from_library(library: Library, name: str, options: ResolveOptions) -> list[OpenedBundle]:
    bundles = [
        open_record(library, each, plain_http=options.plain_http, unwrap=options.unwrap)
        for each in library.find(name)
    ]
    if not bundles:
        raise NotFoundError(f"the library has no {name}", "Pull it, or remove --pull never.")
    tag = library.tag(name)
    count = len(tag.offered) if tag else 0
    is_index = count > 0 or len(bundles) > 1
    architecture = options.architecture or (host_architecture() if is_index else ALL)
    if architecture == ALL and len(bundles) < count:
        raise NotFoundError(
            f"the library has only some platforms of {name}", "Choose one with --platform."
        )
    for bundle in bundles:
        bundle.digest = tag.digest if tag else None
    return _filter_by_architecture(architecture, bundles, f"the library's {name}")


def _from_address(
    library: Library, address: stores.Address, options: ResolveOptions
) -> list[OpenedBundle]:
    if address.is_remote:
        return _from_remote(library, address, options)
    if options.convert and address.path and files.is_smolvm(address.path):
        converted = options.convert(address.path)
        return _filter_by_architecture(options.architecture or ALL, [converted], str(address.path))
    try:
        return _from_store(library, address, options)
    except MissingError as error:
        if error.hint:  # no such tag
            raise
        raise DamagedError(f"the bundle is incomplete: {error}") from None


def _from_remote(
    library: Library, address: stores.Address, options: ResolveOptions
) -> list[OpenedBundle]:
    name = str(address)
    if options.pull == "never":
        return from_library(library, name, options)
    if options.pull == "missing":
        with suppress(NotFoundError):
            return from_library(library, name, options)
    try:
        return _from_store(library, address, options)
    except UnreachableError as error:
        if options.pull != "always":
            with suppress(NotFoundError):
                found = from_library(library, name, options)
                report.note(f"{error}; using the library's copy of {name}")
                return found
        raise


def _from_store(
    library: Library, address: stores.Address, options: ResolveOptions
) -> list[OpenedBundle]:
    address = address.caching_in(library.manifest_cache)
    name, store = str(address), address.read(plain_http=options.plain_http)
    digest, manifests = list_platform_manifests(store, address.digest or address.tag)
    is_index = not (manifests and manifests[0].manifest)
    architecture = options.architecture or (host_architecture() if is_index else ALL)
    usable = map(platform_name, ARCHITECTURES if architecture == ALL else [architecture])
    # Reversed, so that the first entry for each platform wins.
    by_platform = {str(each.platform): each for each in reversed(manifests) if each.platform}
    # An entry with no platform may be anything, so it is only a last resort.
    last_resort = [each for each in manifests if not each.platform][:1]
    chosen = [by_platform[each] for each in usable if each in by_platform] or last_resort
    if not chosen:
        if manifests and not is_smolvm_artifact(first := manifests[0].read(store)):
            require_bundle(first, name)
        raise no_such_platform(name, sorted(by_platform), architecture)
    pinned = address.at(digest=digest)
    architectures = tuple(each for each in ARCHITECTURES if platform_name(each) in by_platform)

    def open_manifest(entry: PlatformManifest) -> OpenedBundle:
        manifest, documents = entry.read_with_documents(store)
        if options.convert and is_smolvm_artifact(manifest):
            # It gets no source, because the store's signatures do not cover the converted bundle.
            bundle = options.convert(Artifact(store, manifest, name))
        else:
            require_bundle(manifest, name)
            indexes = map(oci.decode_manifest, documents[:-1])
            listed = (each.digest for index in indexes for each in oci.contents(index))
            require_sha256([address.target, *listed], name)
            remote = RemoteChunks(store, manifest, name).unlocked(options.unwrap)
            bundle = OpenedBundle(library, remote.read_config(), remote)
            bundle.source = BundleSource(store, pinned, documents, remote.cipher)
            if address.is_remote:
                remote.address = str(pinned)
        if entry.platform and entry.platform.architecture != bundle.config.architecture:
            raise DamagedError(
                f"{name} lists a bundle for {bundle.config.platform} as {entry.platform}"
            )
        bundle.digest = digest
        if address.is_remote:
            bundle.tag = Tag(name, digest, architectures)
        return bundle

    return _filter_by_architecture(architecture, list(map(open_manifest, chosen)), name)


def _filter_by_architecture(
    architecture: str, bundles: list[OpenedBundle], where: str
) -> list[OpenedBundle]:
    matching = [each for each in bundles if architecture in (ALL, each.config.architecture)]
    if not matching:
        raise no_such_platform(where, [str(each.config.platform) for each in bundles], architecture)
    return matching
