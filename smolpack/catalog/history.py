"""Lists the checkpoints of a machine or a repository. Only manifests and configs are read."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from smolpack.bundle.cipher import Cipher, Unwrap
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.remote_chunks import RemoteChunks
from smolpack.bundle.resolve import open_record
from smolpack.catalog.cached import CachedBlobs
from smolpack.errors import DamagedError, Error, IdentityError, NotFoundError, UnsupportedError
from smolpack.format.config import Lineage
from smolpack.format.manifest import ID_ANNOTATION, key_blob, real_type, require_bundle
from smolpack.library.library import Library
from smolpack.library.machines import checkpoints_of
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.threads import map_ordered
from smolpack_registry import oci
from smolpack_registry.errors import CorruptError, MissingError
from smolpack_registry.reference import DEFAULT_TAG
from smolpack_registry.store import Source

CONNECTIONS = 16
ATTACHMENT_PREFIX = "sha256-"  # the prefix of the tags that hold signatures

_OUR_TYPES = "application/vnd.smolpack."


@dataclass
class Archived:
    """One checkpoint. A repository may have several manifests for it, with different packs."""

    created: datetime
    opened: OpenedBundle | None  # None if it is encrypted and no identity can decrypt it
    reference: str
    encrypted: bool = False
    tags: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    manifest: bytes = b""  # the one that `reference` names

    @property
    def lineage(self) -> Lineage:
        return (self.opened and self.opened.config.checkpoint) or Lineage("")


def time_of(opened: OpenedBundle) -> datetime | None:
    """Return when a checkpoint was made, or None if the bundle is not a checkpoint."""
    lineage = opened.config.checkpoint
    if opened.config.kind != "checkpoint" or lineage is None:
        return None
    with suppress(ValueError, OverflowError):
        if (created := datetime.fromisoformat(lineage.created)).tzinfo:
            return created.astimezone(UTC)
    raise DamagedError(f"its time, {lineage.created[:40]!r}, is malformed")


def time_in_tag(tag: str) -> datetime | None:
    """Parse a timestamp tag from `checkpoint --push`. Return None for any other tag."""
    if re.fullmatch(r"[0-9]{8}T[0-9]{6}\.[0-9]{3}Z", tag):
        with suppress(ValueError):
            return datetime.fromisoformat(tag)
    return None


def newest_first(checkpoints: Iterable[Archived]) -> list[Archived]:
    """Sort checkpoints newest first. On a tie, the later one in the input comes first."""
    return sorted(checkpoints, key=lambda each: each.created)[::-1]


def by_machine(checkpoints: Iterable[Archived]) -> list[list[Archived]]:
    """Group checkpoints by machine. Those that cannot be decrypted form a separate group."""
    groups = defaultdict(list)
    for each in checkpoints:
        groups[each.opened is None, each.lineage.machine].append(each)
    return list(groups.values())


def machine_checkpoints(library: Library, machine: str) -> list[Archived]:
    """List a machine's checkpoints in the library, newest first."""
    found = []
    for bundle_id in checkpoints_of(library, machine):
        try:
            opened = open_record(library, bundle_id)
            if created := time_of(opened):
                found.append(Archived(created, opened, bundle_id))
        except (DamagedError, NotFoundError, UnsupportedError) as error:
            report.note(f"skipping {bundle_id[:19]}: {error.message}")
    return newest_first(found)


class Tagged(NamedTuple):
    document: oci.Manifest | oci.Index | None  # None if it is malformed
    tags: list[str]
    data: bytes


def read_tags(source: Source, tags: Iterable[str]) -> dict[str, Tagged]:
    """Fetch the tags' manifests, and return them by digest.

    A store error is raised and not skipped, because prune must know every tag.
    """

    def fetch(tag: str) -> tuple[str, bytes | CorruptError | None]:
        try:
            return tag, source.get_manifest(tag)
        except MissingError:  # deleted since it was listed
            return tag, None
        except CorruptError as error:
            return tag, error

    found: dict[str, Tagged] = {}
    for tag, data in map_ordered(fetch, sorted(tags), CONNECTIONS, abandon=True):
        if isinstance(data, CorruptError):
            report.note(f"skipping the tag {tag}: {data}")
        elif data is not None:
            if (digest := oci.digest_of(data)) not in found:
                found[digest] = Tagged(_decode(data), [], data)
            found[digest].tags.append(tag)
    return found


def _decode(data: bytes) -> oci.Manifest | oci.Index | None:
    with suppress(CorruptError):
        return oci.decode_manifest(data)
    return None


def store_checkpoints(
    library: Library,
    source: Source,
    name: str,
    tagged: dict[str, Tagged],
    unwrap: Unwrap,
    cache: Path | None,
) -> list[Archived]:
    """List a store's checkpoints, newest first. `name` is the store's address without a tag."""
    source = CachedBlobs(source, name, cache)
    remotes = {
        digest: RemoteChunks(source, manifest, f"{name}:{min(tags, key=_rank)}")
        for digest, (manifest, tags, _) in tagged.items()
        if isinstance(manifest, oci.Manifest) and real_type(manifest.config).startswith(_OUR_TYPES)
    }
    ciphers = _unlock(remotes.values(), unwrap)

    def read(digest: str) -> Archived | str | None:
        remote, tags = remotes[digest], sorted(tagged[digest].tags, key=_rank)
        try:
            with translated_errors():
                found = _open(library, remote, ciphers[_key_of(remote)], tags[0])
        except (DamagedError, IdentityError, UnsupportedError) as error:
            return f"skipping the tag {tags[0]}: {error.message}"
        if found:
            found.tags, found.digests, found.manifest = tags, [digest], tagged[digest].data
        return found

    copies: dict[str, list[Archived]] = defaultdict(list)
    for found in map_ordered(read, remotes, CONNECTIONS, abandon=True):
        if isinstance(found, str):
            report.note(found)  # reported here, since worker threads have no reporter
        elif found:
            copies[_identity(found, tagged)].append(found)
    return newest_first(map(_merged, copies.values()))


def checkpoints_between(
    store: Source,
    start: datetime | None,
    end: datetime | None,
    read: Callable[[dict[str, Tagged]], list[Archived]],
    *,
    with_previous: bool,
) -> list[Archived]:
    """List at least a store's checkpoints in a range of time, skipping others by their tags.

    `with_previous` adds older ones, until each machine in the range has the one before it.
    """
    times = {tag: time_in_tag(tag) for tag in store.tags() if not tag.startswith(ATTACHMENT_PREFIX)}
    older = sorted((tag for tag, at in times.items() if at and start and at < start), reverse=True)
    wanted = {tag for tag, at in times.items() if not (at and end and at > end)}.difference(older)
    tagged, count = read_tags(store, wanted), 1
    while True:
        found = read(tagged)
        if not (with_previous and older and start):
            return found
        # A tag without a time may name an old checkpoint, so only the unread tags set the bound.
        bound = times[older[0]] or start
        inside = {each.lineage.machine for each in found if each.created >= start}
        if inside <= {each.lineage.machine for each in found if bound < each.created < start}:
            return found
        for digest, each in read_tags(store, older[:count]).items():
            tags = tagged[digest].tags if digest in tagged else []
            tagged[digest] = each._replace(tags=tags + each.tags)
        older, count = older[count:], 4 * count


def _key_of(remote: RemoteChunks) -> str | None:
    blob = key_blob(remote.manifest)
    return blob.digest if blob else None


def _unlock(remotes: Iterable[RemoteChunks], unwrap: Unwrap) -> dict[str | None, Cipher | Error]:
    """Unwrap each data key once, on this thread, because it may prompt for a password."""
    ciphers: dict[str | None, Cipher | Error] = {}
    for key, remote in {_key_of(each): each for each in remotes}.items():
        try:
            with translated_errors():
                ciphers[key] = remote.unlocked(unwrap).cipher
        except (DamagedError, IdentityError) as error:
            ciphers[key] = error
    return ciphers


def _open(
    library: Library, remote: RemoteChunks, cipher: Cipher | Error, tag: str
) -> Archived | None:
    require_bundle(remote.manifest, remote.address)
    if isinstance(cipher, IdentityError) and (created := time_in_tag(tag)):
        return Archived(created, None, remote.address, encrypted=True)
    if isinstance(cipher, Error):
        raise cipher
    remote = RemoteChunks(remote.source, remote.manifest, remote.address, cipher)
    opened = OpenedBundle(library, remote.read_config(), remote)
    created = time_of(opened)
    return Archived(created, opened, remote.address, bool(cipher.wrapped_key)) if created else None


def _identity(found: Archived, tagged: dict[str, Tagged]) -> str:
    if found.opened:
        return found.opened.id
    manifest = tagged[found.digests[0]].document
    return ((manifest and manifest.annotations) or {}).get(ID_ANNOTATION, found.digests[0])


def _merged(copies: list[Archived]) -> Archived:
    first, *others = sorted(copies, key=lambda each: _rank(each.tags[0]))
    for each in others:
        first.tags += each.tags
        first.digests += each.digests
    return first


def _rank(tag: str) -> tuple[bool, bool, str]:
    """Return a sort key that puts first the tag that is least likely to move."""
    return time_in_tag(tag) is None, tag == DEFAULT_TAG, tag
