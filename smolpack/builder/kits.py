"""Builds kits from Debian's packages, from another bundle or from the user's own kernel."""

import io
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from smolpack.builder import debian
from smolpack.builder.images import elf_architecture
from smolpack.builder.modules import pack_modules
from smolpack.builder.spool import Spool, decompressed
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import open_view
from smolpack.errors import BuildError, DamagedError, Error, NotFoundError, UnsupportedError
from smolpack.format.config import KIT_PARTS, KitInfo, PartRef
from smolpack.fs.cpio import write_cpio
from smolpack.fs.layers import add_entries
from smolpack.fs.tree import Node, blocks_of, new_folder, walk
from smolpack.library.ingest import kit_spans, store_part
from smolpack.library.kits import Kit, is_whole, keep_kit, library_kits
from smolpack.library.library import Library
from smolpack.limits import MAX_KIT_PART, MIB
from smolpack.platforms import platform_name
from smolpack.support import report

# The ELF note that lets QEMU boot directly, skipping the firmware and the decompressor.
_PVH_NOTE = rb"\x04\0\0\0[\x04\x08]\0\0\0\x12\0\0\0Xen\0"

_DEB_MAGIC = b"!<arch>\n"
_AR_HEADER = 60
_PT_INTERP = (3).to_bytes(4, "little")  # the program header that names a dynamic linker


class Kernel(NamedTuple):
    data: bytes
    architecture: str
    release: str


def prepare_kernel(blocks: Iterable[bytes], what: str) -> Kernel:
    data = expand_whole(blocks, what)
    if data[4:8] == b"zimg" and len(data) > 16:  # an EFI program around a compressed Image
        start, size = struct.unpack_from("<II", data, 8)
        data = expand_whole([data[start : start + size]], what)
    if data[56:60] == b"ARM\x64":
        return Kernel(data, "arm64", _release(data))
    if data[0x202:0x206] == b"HdrS" and len(data) > 0x250:
        inner = _unpack_bzimage(data, what)
        return Kernel(inner if re.search(_PVH_NOTE, inner) else data, "amd64", _release(inner))
    if elf_architecture(data) == "amd64" and re.search(_PVH_NOTE, data):
        return Kernel(data, "amd64", _release(data))
    raise UnsupportedError(
        f"{what} is not a Linux kernel that QEMU can boot",
        "Give a bzImage, a vmlinux with PVH, an arm64 Image, or Debian's linux-image package.",
    )


def expand_whole(blocks: Iterable[bytes], what: str) -> bytes:
    plain = io.BytesIO()  # getvalue() returns the bytes without a copy
    for block in decompressed(blocks, what):
        check_kit_size(plain.tell() + len(block), what)
        plain.write(block)
    return plain.getvalue()


def check_kit_size(size: int, what: str) -> None:
    if size > MAX_KIT_PART:
        raise UnsupportedError(f"{what} is larger than {MAX_KIT_PART} bytes")


def _unpack_bzimage(data: bytes, what: str) -> bytes:
    offset, size = struct.unpack_from("<II", data, 0x248)
    start = ((data[0x1F1] or 4) + 1) * 512 + offset
    payload = data[start : start + size]
    # The kernel build appends the uncompressed size, except to gzip, which already ends with it.
    return expand_whole([payload if payload.startswith(b"\x1f\x8b") else payload[:-4]], what)


def _release(data: bytes) -> str:
    match = re.search(rb"Linux version ([0-9][!-~]{0,63}) ", data)
    return match[1].decode() if match else "unknown"


def default_kit_name(architecture: str) -> str:
    return f"{_first_kit_name(architecture)}-containers"


def _first_kit_name(architecture: str) -> str:
    """Return the name of the first release's kit, which has no modules for containers."""
    return f"debian-{debian.KERNEL_VERSION}-{architecture}"


def default_kit(library: Library, architecture: str) -> Kit:
    kits = library_kits(library)
    if (kit := kits.get(default_kit_name(architecture))) and is_whole(library, kit):
        return kit
    with library.scratch() as scratch:
        try:
            packages = debian.fetch_packages(architecture, scratch)
        except Error as error:
            # A library that could build with no network must still be able to.
            if not ((kit := kits.get(_first_kit_name(architecture))) and is_whole(library, kit)):
                raise
            report.note(
                f"using the library's older kit, which cannot run containers: {error.message}"
            )
            return kit
        return install_default_kit(library, architecture, packages)


def install_default_kit(library: Library, architecture: str, packages: debian.Packages) -> Kit:
    with _open_package(library, packages.busybox) as files:
        busybox = _store(
            library, _only_file(files, rb"(usr/)?bin/busybox", packages.busybox).read()
        )
    kit = msgspec.structs.replace(
        _from_package(library, packages.kernel, architecture), busybox=busybox
    )
    keep_kit(library, default_kit_name(architecture), kit)
    return kit


def kit_of(bundle: OpenedBundle) -> Kit:
    bundle.fetch_parts(KIT_PARTS)
    parts = bundle.config.parts
    return Kit(parts["kernel"], parts["initramfs"], bundle.config.kit)


def busybox_of(bundle: OpenedBundle) -> bytes:
    """Return the busybox in a bundle's image, which must run without the rest of that image."""
    file = open_view(bundle, image_only=True).find(b"/bin/busybox")
    if file and file.is_file:
        check_kit_size(file.status.size, "its /bin/busybox")
        program = file.content.read(0, file.status.size)
        if is_static(program, bundle.config.architecture):
            return program
    raise BuildError(
        "it has no static /bin/busybox, which a Smolfile with no image needs",
        "Set `image` in the Smolfile, or use a bundle built from a Smolfile with no image.",
    )


def is_static(program: bytes, architecture: str) -> bool:
    """Return whether this is a 64-bit program for the architecture that needs no libraries."""
    if elf_architecture(program) != architecture or len(program) < 64:
        return False
    start, size, count = struct.unpack_from("<Q14xHH", program, 32)
    headers = (start + number * size for number in range(count))
    return all(program[at : at + 4] != _PT_INTERP for at in headers)


def check_kernel_file(path: Path) -> None:
    """Run the cheap checks on a kernel file, so that a build can fail before fetching an image."""
    if not path.exists():
        raise NotFoundError(f"the kernel {path} does not exist")
    if not path.is_file():
        raise UnsupportedError(f"the kernel {path} is not a regular file")
    with path.open("rb") as file:
        if file.read(len(_DEB_MAGIC)) != _DEB_MAGIC:
            check_kit_size(path.stat().st_size, str(path))


def custom_kit(library: Library, path: Path, architecture: str, modules_from: Kit | None) -> Kit:
    """Build a kit from a kernel file or a Debian kernel package.

    A bare kernel must have its drivers built in, unless `modules_from` has its modules.
    """
    with path.open("rb") as file:
        if file.read(len(_DEB_MAGIC)) == _DEB_MAGIC:
            return _from_package(library, path, architecture)
        file.seek(0)
        kernel = _kernel_for(architecture, iter(partial(file.read, MIB), b""), path)
    if modules_from is None:
        return Kit(
            _store(library, kernel.data),
            _store(library, write_cpio({})),
            KitInfo(kernel.release, {}),
        )
    if modules_from.info.release != kernel.release:
        raise BuildError(
            f"{path} is Linux {kernel.release}, "
            f"but the kit's modules are for {modules_from.info.release}"
        )
    return msgspec.structs.replace(modules_from, kernel=_store(library, kernel.data))


def _kernel_for(architecture: str, blocks: Iterable[bytes], path: Path) -> Kernel:
    kernel = prepare_kernel(blocks, str(path))
    if kernel.architecture != architecture:
        raise BuildError(
            f"{path} is a kernel for {kernel.architecture}, not {platform_name(architecture)}"
        )
    return kernel


def _from_package(library: Library, path: Path, architecture: str) -> Kit:
    with _open_package(library, path) as files:
        image = _only_file(files, rb"boot/vmlinu[xz]-.*", path)
        kernel = _kernel_for(architecture, _blocks(image, f"the kernel in {path}"), path)
        archive, dependencies = pack_modules(partial(_module, _modules_by_name(files)))
    info = KitInfo(kernel.release, dependencies)
    return Kit(_store(library, kernel.data), _store(library, archive), info)


def _modules_by_name(files: dict[bytes, Node]) -> dict[str, Node]:
    return {
        match[1].decode().replace("-", "_"): node
        for name, node in files.items()
        if (match := re.search(rb"/([\w-]+)\.ko(\.xz|\.zst|\.gz)?\Z", name))
    }


def _module(available: dict[str, Node], name: str) -> bytes | None:
    what = f"the module {name}"
    return expand_whole(_blocks(available[name], what), what) if name in available else None


def _blocks(file: Node, what: str) -> Iterator[bytes]:
    check_kit_size(file.size, what)
    return blocks_of(file)


def _store(library: Library, data: bytes) -> PartRef:
    return store_part(library.chunks, kit_spans(data))


def _only_file(files: dict[bytes, Node], pattern: bytes, package: Path) -> Node:
    matches = [node for name, node in files.items() if re.fullmatch(pattern, name)]
    if len(matches) != 1:
        raise UnsupportedError(f"{package} is a Debian package, but has no {pattern.decode()}")
    return matches[0]


@contextmanager
def _open_package(library: Library, path: Path) -> Iterator[dict[bytes, Node]]:
    """Open a Debian package, and yield its regular files by path."""
    with library.scratch() as scratch, (scratch / "spool").open("xb+") as spool:
        tar, _ = Spool(spool.fileno()).add(_data_member(path), str(path))
        root = new_folder()
        add_entries(root, tar.entries(str(path)))
        yield {b"/".join(name): node for name, node, _ in walk(root) if node.is_file}


def _data_member(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(len(_DEB_MAGIC))
        while (size_field := (header := file.read(_AR_HEADER))[48:58].strip()).isdigit():
            size = int(size_field)
            if header.startswith(b"data.tar"):
                yield from (file.read(min(MIB, size - at)) for at in range(0, size, MIB))
                return
            file.seek(size + size % 2, os.SEEK_CUR)
    raise DamagedError(f"{path} is a Debian package with no files in it")
