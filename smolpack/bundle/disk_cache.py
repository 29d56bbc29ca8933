"""Caches a bundle's parts as sparse files for QEMU. The files can be rebuilt from chunks."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from smolpack.bundle.opened import OpenedBundle
from smolpack.format.config import PartRef
from smolpack.format.index import Extent
from smolpack.format.packs import name_of
from smolpack.format.part import Part
from smolpack.library.library import Library, cache_limit
from smolpack.library.paths import DISK_CACHE_NAME, Folder
from smolpack.limits import MIB
from smolpack.support import report
from smolpack.support.files import data_ranges, is_zero, own_entries, write_at
from smolpack.support.threads import batches, map_ordered
from smolpack_registry.durable import publish

_ABOUT_TO_BE_OPENED = 600  # seconds; a boot may still be preparing its other disks


def cached_file(library: Library, name: str, fill: Callable[[int], None]) -> Path:
    """Return a cached file, and create it first if it is missing.

    `name` must identify the contents. `fill` writes the contents to a file descriptor.
    """
    path = library.folder(Folder.DISK_CACHE) / name
    try:
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # mark it as used
    except FileNotFoundError:
        make_room(library)
        with library.scratch() as scratch:
            with (scratch / name).open("xb") as file:
                fill(file.fileno())
                os.fchmod(file.fileno(), 0o400)
            publish(scratch / name, path)
    except OSError:  # the library may belong to another user
        pass
    return path


def make_room(library: Library) -> None:
    """Delete the least recently used files, until those that no machine links fit the limit."""
    unlinked = []
    for path in own_entries(library.folder(Folder.DISK_CACHE), DISK_CACHE_NAME):
        with suppress(FileNotFoundError):
            if (status := path.stat()).st_nlink == 1:
                unlinked.append((status.st_atime, 512 * status.st_blocks, path))
    room = cache_limit()
    for used, size, path in sorted(unlinked, reverse=True):
        room -= size
        if room < 0 and time.time() - used > _ABOUT_TO_BE_OPENED:
            path.unlink(missing_ok=True)


def file_name(part: PartRef) -> str:
    return f"{part.root.name.hex()}-{part.size}"


def cached_path(bundle: OpenedBundle, name: str) -> Path:
    return bundle.library.folder(Folder.DISK_CACHE) / file_name(bundle.config.parts[name])


def part_file(bundle: OpenedBundle, name: str) -> Path:
    def fill(descriptor: int) -> None:
        bundle.fetch_parts([name])  # this also rejects an index that would take too long to walk
        part = bundle.part(name)
        with report.progress(f"Preparing the {name}", part.size) as advance:
            write_part(part, descriptor, advance)

    reference = bundle.config.parts[name]
    path = cached_file(bundle.library, file_name(reference), fill)
    if path.stat().st_size != reference.size:
        path.unlink(missing_ok=True)
        return cached_file(bundle.library, path.name, fill)
    return path


def write_part(part: Part, descriptor: int, advance: report.Advance) -> None:
    def write(extents: list[tuple[int, Extent]]) -> int:
        for offset, extent in extents:
            write_at(descriptor, part.read_extent(extent), offset)
        return offset + extent.size

    os.ftruncate(descriptor, part.size)
    position = 0
    for end in map_ordered(write, _in_batches(part.extents())):
        advance(end - position)
        position = end


def matches(part: Part, path: Path) -> bool:
    """Return whether a cached file still has exactly the part's contents."""
    with path.open("rb") as file:
        descriptor = file.fileno()

        def chunks_match(extents: list[tuple[int, Extent]]) -> bool:
            return all(
                name_of(os.pread(descriptor, size, at)) == name for at, (size, name) in extents
            )

        def holes_are_zero(start: int, end: int) -> bool:
            for offset, extent in [*part.extents(start, end), (end, Extent(0, b""))]:
                for at in range(start, offset, MIB):
                    if not is_zero(os.pread(descriptor, min(MIB, offset - at), at)):
                        return False
                start = offset + extent.size
            return True

        return (
            os.fstat(descriptor).st_size == part.size
            and all(list(map_ordered(chunks_match, _in_batches(part.extents()))))
            and all(holes_are_zero(start, end) for start, end in data_ranges(descriptor))
        )


def _in_batches(extents: Iterable[tuple[int, Extent]]) -> Iterable[list[tuple[int, Extent]]]:
    return batches(extents, lambda placed: placed[1].size, 2 * MIB)
