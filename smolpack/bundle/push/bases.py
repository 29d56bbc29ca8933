"""Finds the bundles that a destination has already, whose packs a push may list again."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, cast

import msgspec

from smolpack.bundle import stores
from smolpack.bundle.library import Library
from smolpack.bundle.manifest import is_encrypted, require_bundle
from smolpack.bundle.offers import list_offers
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.origin import Origin
from smolpack.bundle.sealing import Sealing
from smolpack.errors import Error, UsageError
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack_registry import oci
from smolpack_registry.durable import atomic_write
from smolpack_registry.errors import MissingError
from smolpack_registry.reference import (
    DEFAULT_TAG,
    Reference,
    is_tag,
    names_a_host,
    parse_reference,
)
from smolpack_registry.store import Sink, Source

_NEWEST_TAGS = 3
_RECENT_PUSHES = 3
_PUSHES_REMEMBERED = 200
_PUSHES_FILE = "pushes.json"


class Reuse(NamedTuple):
    destination: str
    base: str | None = None
    leftovers: bool = True
    plain_http: bool = False


class Base(NamedTuple):
    origin: Origin
    repository: str | None  # to mount from, if it is not the destination's own
    documents: tuple[bytes, ...]  # any indexes, and then its manifest
    # Another repository may have other readers. So unless the user named it, or it has this very
    # bundle, its packs are used only if they hold nothing else.
    whole_packs_only: bool = False
    is_same: bool = False  # as the bundle that is being pushed


class BaseFinder:
    def __init__(self, reuse: Reuse, sink: Sink, tag: str) -> None:
        self._reuse = reuse
        self._here = cast(Source, sink)  # only an archive cannot be read, and it reuses nothing
        self._tag = tag
        self._reference = _as_reference(reuse.destination)
        self._noted: set[str] = set()

    @property
    def place(self) -> str:
        """The destination, without its tag."""
        if self._reference is None:
            return str(stores.split_layout(self._reuse.destination)[0].resolve())
        return f"{self._reference.host}/{self._reference.repository}"

    def bases(self, bundle: OpenedBundle, sealing: Sealing) -> Iterator[Base]:
        """Only those that are sealed the same way, so plain and encrypted packs never mix."""
        config = sealing.describe_config(bundle.config_data)
        for base in self.candidates(bundle):
            source, manifest = base.origin.source, base.origin.manifest
            if sealing.fits(manifest):
                is_same = manifest.config.digest == config.digest
                yield base._replace(
                    origin=Origin(source, manifest, base.origin.address, sealing),
                    whole_packs_only=base.whole_packs_only and not is_same,
                    is_same=is_same,
                )
            elif is_encrypted(manifest) and not sealing.wrapped_key and not base.repository:
                self._note("the destination has encrypted bundles, and this push is in the clear")

    def candidates(self, bundle: OpenedBundle) -> Iterator[Base]:
        """The likeliest first. Each costs requests, so stop when there is little left to gain."""
        if self._reuse.base is not None:
            try:
                yield from self._read(*self._named_base(self._reuse.base), bundle)
                return
            except MissingError:  # as on a pipeline's first run
                self._note(f"the base {self._reuse.base} does not exist, so another is looked for")
        seen = set()
        for repository, target in self._guesses(bundle):
            # A guess that is missing, private, damaged or no bundle is simply no base.
            with suppress(Error), translated_errors():
                for base in self._read(repository, target, bundle):
                    manifest = base.origin.manifest
                    if (key := (repository, oci.encode(manifest))) not in seen:
                        seen.add(key)
                        yield base._replace(whole_packs_only=bool(repository))

    def remember(self, library: Library, bundle_id: str, digest: str) -> None:
        """A hint only, so a lost update does no harm."""
        if self._reference is not None:
            entry = (bundle_id, str(self._reference._replace(digest=digest)))
            others = [each for each in _pushes(library) if each != entry]
            with atomic_write(library.home / _PUSHES_FILE) as file:
                file.write(json.dumps([entry, *others][:_PUSHES_REMEMBERED]).encode())

    def _note(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            report.note(message)

    def _guesses(self, bundle: OpenedBundle) -> Iterator[tuple[str | None, str]]:
        record, lineage = bundle.library.record(bundle.id), bundle.config.checkpoint
        pushes = _pushes(bundle.library)
        pulled = bundle.origin.address if bundle.origin else record.origin if record else None
        # Where this very bundle is known to be comes first, since that makes the push free.
        known = [*(place for each, place in pushes if each == bundle.id), pulled or ""]
        yield from sorted(self._in_this_registry(known), key=lambda guess: guess[0] is not None)
        parent = lineage and lineage.parent
        parents = self._in_this_registry([place for each, place in pushes if each == parent])
        yield from (guess for guess in parents if guess[0] is None)
        yield None, self._tag
        yield from (guess for guess in parents if guess[0] is not None)
        with suppress(Error), translated_errors():
            yield from ((None, tag) for tag in newest_tags(self._here.tags()) if tag != self._tag)
        yield from self._in_this_registry([place for _, place in pushes])

    def _in_this_registry(self, places: list[str]) -> list[tuple[str | None, str]]:
        ours = self._reference
        return [
            (None if each.repository == ours.repository else each.repository, each.target)
            for each in filter(None, map(_as_reference, places))
            if ours and each.host == ours.host
        ][:_RECENT_PUSHES]

    def _named_base(self, text: str) -> tuple[str | None, str]:
        if is_tag(text):
            return None, text
        if found := self._in_this_registry([text]):
            return found[0]
        if self._reference is None and text.startswith(stores.LAYOUT_PREFIX):
            folder, tag = stores.split_layout(text)
            if folder.resolve() == stores.split_layout(self._reuse.destination)[0].resolve():
                return None, tag or DEFAULT_TAG
        raise UsageError(
            f"the base {text} is not in the same registry or folder as the destination",
            "Name a bundle that is, or just its tag.",
        )

    def _read(self, repository: str | None, target: str, bundle: OpenedBundle) -> Iterator[Base]:
        source = self._here
        if repository and self._reference:
            elsewhere = Reference(self._reference.host, repository)
            source = stores.open_repository(elsewhere, plain_http=self._reuse.plain_http)
        offers = list_offers(source, target)[1]
        for offer in offers:
            if offer.platform is None or offer.platform.architecture == bundle.config.architecture:
                manifest, documents = offer.read_with_documents(source)
                require_bundle(manifest, f"the base {target}")
                yield Base(Origin(source, manifest, f"the base {target}"), repository, documents)
                return


def newest_tags(tags: list[str]) -> list[str]:
    """A registry gives no dates, so go by the names: `latest`, then the highest numbers."""

    def rank(tag: str) -> tuple[bool, list[str]]:
        return tag == DEFAULT_TAG, [
            each.zfill(128) if each.isdigit() else each for each in re.split(r"([0-9]+)", tag)
        ]

    ours = (
        tag for tag in tags if is_tag(tag) and not re.match(r"sha256-|.*-linux-(amd|arm)64\Z", tag)
    )
    return sorted(ours, key=rank, reverse=True)[:_NEWEST_TAGS]


def _as_reference(text: str) -> Reference | None:
    if names_a_host(text) and not text.startswith(stores.LAYOUT_PREFIX):
        with suppress(Error), translated_errors():
            return parse_reference(text)
    return None


def _pushes(library: Library) -> list[tuple[str, str]]:
    """Each is a bundle's id and where it went, the latest first."""
    try:
        return msgspec.json.decode(
            (library.home / _PUSHES_FILE).read_bytes(), type=list[tuple[str, str]]
        )
    except (FileNotFoundError, msgspec.DecodeError):
        return []
