"""Builds the archive that is appended to a kit's initramfs: our init, and the modules to load."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from smolpack.errors import LaunchError
from smolpack.fs.cpio import write_cpio
from smolpack.guest.lifecycle import BARE_ROOT, DISKS

# ext4 asks for crc32c by its algorithm's name, so no dependency leads to it.
BOOT_MODULES = (
    *("virtio_mmio", "virtio_console", "virtio_blk"),
    *("crc32c_generic", "ext4", "erofs", "overlay"),
)
# Common features of Linux. They are loaded at boot, as an older kit cannot load them later.
OPTIONAL_MODULES = ("binfmt_misc", "fuse", "loop", "tun")
NIC_MODULES = ("virtio_net",)
PCI_MODULES = ("virtio_pci",)
SHARE_MODULES = ("9pnet_virtio", "9p")


def init_program(architecture: str) -> bytes:
    try:
        return (Path(__file__).parents[1] / "guest" / f"init-{architecture}").read_bytes()
    except FileNotFoundError:
        raise LaunchError(
            "the guest's init has not been compiled",
            "Install smolpack with pip, which compiles it.",
        ) from None


def load_order(modules: Mapping[str, Sequence[str]], wanted: Sequence[str]) -> list[str]:
    """Order `wanted` after its dependencies. A module missing from the kit is assumed built in."""
    order: list[str] = []
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name in modules and name not in seen:
            seen.add(name)
            for needed in modules[name]:
                visit(needed)
            order.append(name)

    for name in wanted:
        visit(name)
    return order


def launcher_archive(
    architecture: str, modules: Mapping[str, Sequence[str]], extra: Sequence[str]
) -> bytes:
    order = load_order(modules, [*BOOT_MODULES, *OPTIONAL_MODULES, *extra])
    paths = "".join(f"/modules/{name}.ko\0" for name in order)
    folders = ("dev", "sys", "machine", "disks", *(f"disks/{name}" for name in DISKS), BARE_ROOT)
    program = init_program(architecture)
    return write_cpio(
        {
            **dict.fromkeys(folders),
            "init": program,
            "modules": None,
            "modules/modprobe": program,
            "modules.load": paths.encode(),
        }
    )
