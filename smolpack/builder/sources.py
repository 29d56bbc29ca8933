"""Finds what a SOURCE is, and reads it."""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from smolpack.builder.image_archives import ArchiveFiles, is_docker_archive, read_docker_archive
from smolpack.builder.images import Image, read_oci_image
from smolpack.builder.recipe import STDIN
from smolpack.builder.spool import Spool, TarFile
from smolpack.bundle import stores
from smolpack.errors import BuildError, NotFoundError, UnsupportedError, UsageError
from smolpack.fs import tar
from smolpack.fs.folder import scan_rootfs
from smolpack.fs.layers import add_entries
from smolpack.fs.tree import Node, new_folder
from smolpack.limits import MIB
from smolpack.support import report
from smolpack_registry.layout import MARKER_FILE
from smolpack_registry.reference import parse_reference

# Takes the architecture that is wanted, if one is.
ReadImage = Callable[[str | None], Image]


def open_source(
    source: str | Path, spool: Spool, stack: ExitStack, *, plain_http: bool
) -> ReadImage:
    """A path is a file or a folder. A file stays open in `stack`, as the tree points into it."""
    if source == STDIN:
        if sys.stdin.isatty():
            raise UsageError("the image is to come from standard input, but that is a terminal")
        return partial(
            _read_tar, _as_tar(sys.stdin.buffer, "standard input", spool), "standard input", spool
        )
    if isinstance(source, str):
        if source.startswith(stores.LAYOUT_PREFIX):
            folder, tag = stores.split_layout(source)
            return partial(read_oci_image, stores.open_local(folder), tag, source, spool=spool)
        reference = parse_reference(source, short_names=True)
        repository = stores.open_repository(reference, plain_http=plain_http)
        return lambda wanted: read_oci_image(repository, reference.target, source, wanted, spool)
    if stores.is_layout_folder(source):
        return partial(read_oci_image, stores.open_local(source), None, str(source), spool=spool)
    if source.is_dir():
        return lambda _: _read_folder(source)
    if not source.exists():
        raise NotFoundError(f"the image {source} does not exist")
    file = stack.enter_context(source.open("rb"))
    return partial(_read_tar, _as_tar(file, str(source), spool), str(source), spool)


def _as_tar(file: BinaryIO, name: str, spool: Spool) -> TarFile:
    status = os.fstat(file.fileno())
    is_plain_file = stat.S_ISREG(status.st_mode)
    found = TarFile(file.fileno(), 0, status.st_size)
    if not (is_plain_file and _starts_as_tar(found)):
        with report.progress(
            "Reading the image", status.st_size if is_plain_file else None
        ) as advance:
            found, _ = spool.add(report.counted(iter(partial(file.read, MIB), b""), advance), name)
    if not _starts_as_tar(found):
        raise UnsupportedError(
            f"{name} is {'empty' if found.start == found.end else 'not a tar'}",
            "An image is a tar of a root filesystem, a `docker save` archive or an OCI archive.",
        )
    return found


def _starts_as_tar(file: TarFile) -> bool:
    return tar.is_tar(os.pread(file.descriptor, min(tar.BLOCK, file.end - file.start), file.start))


def _read_tar(file: TarFile, name: str, spool: Spool, architecture: str | None) -> Image:
    root = new_folder()
    add_entries(root, file.entries(name))
    files = ArchiveFiles(root, name)
    is_layout = files.file_size(MARKER_FILE) is not None
    if is_docker_archive(files):
        try:
            return read_docker_archive(files, architecture, spool)
        except NotFoundError:
            if not is_layout:  # else its index may offer more platforms
                raise
    if is_layout:
        return read_oci_image(files, None, name, architecture, spool)
    return _as_rootfs(root, name)


def _read_folder(folder: Path) -> Image:
    root = new_folder()
    add_entries(root, scan_rootfs(os.fsencode(folder)))
    return _as_rootfs(root, str(folder))


def _as_rootfs(root: Node, name: str) -> Image:
    if not root.children:
        raise BuildError(f"{name} has no files in it")
    if len(root.children) == 1 and b"Chart.yaml" in next(iter(root.children.values())).children:
        raise UnsupportedError(f"{name} is a Helm chart, not an image")
    return Image(root)
