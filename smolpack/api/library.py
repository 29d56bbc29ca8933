"""Lists, checks and removes the bundles in the library, and collects its garbage."""

from typing import Unpack

import msgspec

from smolpack.api.arguments import check_options
from smolpack.api.resolve import (
    BundleLike,
    Converter,
    Finder,
    OpenOptions,
    every_platform,
    refuse_verify_key,
)
from smolpack.bundle.resolve import open_record
from smolpack.errors import DamagedError, NotFoundError
from smolpack.format.config import decode_outline
from smolpack.library.gc import collect_garbage
from smolpack.library.library import Library
from smolpack.library.reach import stored_sizes
from smolpack.machine.dead_clusters import free_dead_clusters
from smolpack.machine.layers import is_whole, sweep_if_idle
from smolpack.machine.record import all_machines
from smolpack.support.failures import translated_errors
from smolpack.support.files import disk_usage
from smolpack.support.text import timestamp
from smolpack.transfer.check import check_in_library, check_in_store
from smolpack_registry.reference import names_a_host, parse_reference


class BundleInfo(msgspec.Struct, frozen=True):
    """A bundle in the library.

    Attributes:
        id: The bundle's id.
        names: Its names in the library, if it has any.
        kind: `machine` or `checkpoint`.
        platform: Its platform, such as `linux/amd64`.
        size: The compressed size of its chunks in bytes, including chunks that other bundles share.
            It is 0 if the bundle's index is damaged.
        added: When it was added to the library, in RFC 3339 format.
    """

    id: str
    names: list[str]
    kind: str
    platform: str
    size: int
    added: str


class Checked(msgspec.Struct, frozen=True):
    """The result of a successful `smolpack.check`.

    Attributes:
        ids: The ids of the bundles that were checked.
        chunks: The number of distinct chunks that were checked.
        bytes_total: The total size of those chunks, in bytes.
    """

    ids: list[str]
    chunks: int
    bytes_total: int


class Collected(msgspec.Struct, frozen=True):
    """The result of `smolpack.gc`.

    Attributes:
        bundles_removed: The number of unreferenced bundles that were deleted.
        bytes_freed: The disk space that was freed, in bytes.
    """

    bundles_removed: int
    bytes_freed: int


@translated_errors()
def bundles() -> list[BundleInfo]:
    """List the bundles in the library, newest first.

    Returns:
        A summary of each bundle.
    """
    library = Library.default()
    with library.in_use():
        decoded = ((each, decode_outline(each.config)) for each in library.records())
        listed = [(each, config) for each, config in decoded if each.origin or not config.cache]
        sizes = stored_sizes(library, [config.parts.values() for _, config in listed])
        names = library.names_by_id()
        return [
            BundleInfo(
                id=record.id,
                names=names.get(record.id, []),
                kind=config.kind,
                platform=str(config.platform),
                size=size,
                added=timestamp(record.added),
            )
            for (record, config), size in zip(listed, sizes, strict=True)
        ]


@translated_errors()
def remove_bundles(*names: str) -> None:
    """Remove bundles from the library. Call `smolpack.gc` afterwards to free the space.

    A bundle that a machine still uses loses its name, but is not deleted.

    Args:
        *names: The names or ids to remove. Removing an id removes all of that bundle's names.

    Raises:
        NotFoundError: A name or id is not in the library. In that case, nothing is removed.
    """
    library = Library.default()
    stored = [str(parse_reference(name)) if names_a_host(name) else name for name in names]
    for name in stored:
        if not library.find(name):
            raise NotFoundError(
                f"the library has no {name}", "Run `smolpack bundles` to list its contents."
            )
    for name in stored:
        library.remove(name)


@translated_errors()
def check(bundle: BundleLike | None = None, **options: Unpack[OpenOptions]) -> Checked:
    """Read and verify every chunk of a bundle, or of the whole library.

    A bundle is checked where it is stored, and for every platform unless `platform` is given.

    Args:
        bundle: The bundle to check. The default is every bundle and machine in the library.
        **options: How to find, verify and decrypt the bundle. `pull` defaults to `always`.

    Returns:
        A summary of what was checked.

    Raises:
        DamagedError: A chunk is missing or corrupt, or a machine is missing a file.
        UsageError: `verify_key` was given without a bundle.
        Error: The bundle could not be opened. `smolpack.open` lists the errors.
    """
    check_options(options, OpenOptions)
    library = Library.default()
    sizes: dict[bytes, int] = {}
    with library.in_use():
        if bundle is None:
            refuse_verify_key(options)
            return _check_library(library)
        options["pull"] = options.get("pull") or "always"  # the library's copy would prove nothing
        finder = Finder(library, every_platform(options), Converter(no_cache=True))
        opened = finder.all(bundle)
        for each in opened:
            sizes |= (
                check_in_store(each, each.remote, plain_http=options.get("plain_http", False))
                if each.remote
                else check_in_library(each, sizes, set())
            )
    return Checked([each.id for each in opened], len(sizes), sum(sizes.values()))


def _check_library(library: Library) -> Checked:
    library.database.repair()
    sizes: dict[bytes, int] = {}
    ids, damaged, pages = library.ids(), [], set[bytes]()
    for bundle_id in ids:
        try:
            check_in_library(open_record(library, bundle_id), sizes, pages)
        except NotFoundError:  # another process has just removed it
            continue
        except DamagedError:
            damaged.append(", ".join(library.names_of(bundle_id)) or bundle_id[:19])
    if damaged:
        raise DamagedError(
            f"these bundles in the library are damaged: {'; '.join(damaged)}",
            "Pull or build each bundle again to fix it.",
        )
    if broken := [each.name for each in all_machines(library) if not is_whole(each)]:
        raise DamagedError(
            f"these machines are missing a file or their record: {', '.join(broken)}",
            "Run `smolpack rollback NAME CHECKPOINT --discard` to replace a machine's disks.",
        )
    return Checked(ids, len(sizes), sum(sizes.values()))


@translated_errors()
def gc() -> Collected:
    """Delete caches and unreferenced chunks. A damaged database is rebuilt first.

    Returns:
        The number of bundles deleted, and the space freed.
    """
    library = Library.default()
    library.database.repair()
    before = disk_usage(library.home)
    for machine in all_machines(library):
        sweep_if_idle(machine)
        free_dead_clusters(machine)
    return Collected(collect_garbage(library), max(before - disk_usage(library.home), 0))
