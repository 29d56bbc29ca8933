"""Stores kits in the library. A kit is a kernel and its modules, as parts."""

from msgspec import Struct

from smolpack.errors import DamagedError
from smolpack.format.config import KitInfo, PartRef
from smolpack.library.library import Library
from smolpack.library.reach import chunk_names
from smolpack_registry import oci


class Kit(Struct, frozen=True):
    kernel: PartRef
    initramfs: PartRef
    info: KitInfo
    busybox: PartRef | None = None  # only in the default kit, for a Smolfile with no image

    @property
    def parts(self) -> list[PartRef]:
        return [part for part in (self.kernel, self.initramfs, self.busybox) if part]


def library_kits(library: Library) -> dict[str, Kit]:
    rows = library.database.run("SELECT name, kit FROM kits")
    return {name: oci.decode(data, Kit, "a kit in the library") for name, data in rows}


def keep_kit(library: Library, name: str, kit: Kit) -> None:
    library.database.run("INSERT OR REPLACE INTO kits VALUES (?, ?)", name, oci.encode(kit))


def is_whole(library: Library, kit: Kit) -> bool:
    try:
        return not library.chunks.absent(chunk_names(library, *kit.parts))
    except DamagedError:
        return False
