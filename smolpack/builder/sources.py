"""Reads an image from any source: a registry, a layout, a tar, a folder, or busybox alone."""

import os
import posixpath
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from smolpack.builder.images import Image, ImageConfig, Layer, flatten, read_oci_image
from smolpack.builder.recipe import STDIN
from smolpack.builder.spool import Spool, TarFile
from smolpack.errors import BuildError, DamagedError, NotFoundError, UnsupportedError, UsageError
from smolpack.format.manifest import no_such_platform
from smolpack.fs import tar
from smolpack.fs.folder import scan_rootfs
from smolpack.fs.layers import add_entries
from smolpack.fs.tree import Node, ensure_folder, new_file, new_folder, new_symlink, resolve
from smolpack.limits import MAX_IMAGE_JSON, MIB
from smolpack.platforms import host_architecture, platform_name
from smolpack.stores import parse_image
from smolpack.stores.files import is_layout_folder, open_local
from smolpack.support import report
from smolpack_registry import oci
from smolpack_registry.layout import MARKER_FILE, Layout

_FILES = {
    b"passwd": b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    b"group": b"root:x:0:\ntty:x:5:\nnogroup:x:65534:\n",
}

# Takes the requested architecture, if there is one.
ReadImage = Callable[[str | None], Image]


def busybox_root(program: bytes) -> Node:
    # The binary may be for another CPU, so it cannot be run. Its sorted command list starts with
    # `[`.
    listing = re.search(rb"\[\0\[\[\0(?:[a-z][\w.-]*\0){50,}", program)
    if listing is None:
        raise BuildError("cannot tell which commands this busybox has")
    root = new_folder()
    commands = ensure_folder(root, (b"bin",)).children
    commands.update((name, new_symlink(b"busybox")) for name in listing[0].split(b"\0")[:-1])
    commands[b"busybox"] = new_file(program, 0o755)
    ensure_folder(root, (b"etc",)).children.update(
        (name, new_file(data)) for name, data in _FILES.items()
    )
    ensure_folder(root, (b"usr",)).children[b"bin"] = new_symlink(b"../bin")
    ensure_folder(root, (b"usr", b"local", b"bin"))
    ensure_folder(root, (b"home",))
    ensure_folder(root, (b"var",)).children[b"tmp"] = new_folder(0o1777)
    root.children[b"root"] = new_folder(0o700)
    return root


def open_source(
    source: str | Path,
    spool: Spool,
    stack: ExitStack,
    *,
    plain_http: bool,
    cache: Path | None = None,
) -> ReadImage:
    """Open an image source, and return a function that reads the image.

    A Path is a file or a folder. A file stays open in `stack`, because the tree points into it.
    """
    if source == STDIN:
        if sys.stdin.isatty():
            raise UsageError("cannot read the image from standard input, which is a terminal")
        return partial(
            _read_tar, _as_tar(sys.stdin.buffer, "standard input", spool), "standard input", spool
        )
    if isinstance(source, str):
        address = parse_image(source)
        store = address.caching_in(cache).read(plain_http=plain_http)
        return partial(read_oci_image, store, address.digest or address.tag, source, spool=spool)
    if is_layout_folder(source):
        return partial(read_oci_image, open_local(source), None, str(source), spool=spool)
    if source.is_dir():
        return lambda _: _read_folder(source)
    if not source.exists():
        raise NotFoundError(f"the image {source} does not exist")
    file = stack.enter_context(source.open("rb"))
    return partial(_read_tar, _as_tar(file, str(source), spool), str(source), spool)


def _as_tar(file: BinaryIO, name: str, spool: Spool) -> TarFile:
    status = os.fstat(file.fileno())
    is_regular_file = stat.S_ISREG(status.st_mode)
    found = TarFile(file.fileno(), 0, status.st_size)
    if not (is_regular_file and _starts_as_tar(found)):
        with report.progress(
            "Reading the image", status.st_size if is_regular_file else None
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
    add_entries(root, spool.entries_of_image(file, name, whole=False))
    files = ArchiveFiles(root, name)
    is_layout = files.file_size(MARKER_FILE) is not None
    is_archive = is_docker_archive(files)
    if is_archive or is_layout:
        spool.forget_entries()  # they are its layers
    if is_archive:
        try:
            return read_docker_archive(files, architecture, spool)
        except NotFoundError:
            if not is_layout:  # otherwise its index may list more platforms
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
    return Image.of_tree(root)


class _SavedImage(msgspec.Struct, rename="pascal"):
    config: str
    layers: tuple[str, ...] | None = None
    repo_tags: tuple[str, ...] | None = None


class ArchiveFiles(Layout):
    """The files of an image archive. Links are followed, as `docker save` links repeated layers."""

    def __init__(self, root: Node, name: str) -> None:
        self._root = root
        self.name = name

    def file_size(self, path: str) -> int | None:
        node = self._node(path)
        return node.size if node and node.is_file else None

    def read_file(self, path: str, start: int, end: int) -> Iterator[bytes]:
        node = self._node(path)
        assert node is not None
        return (node.content.read(at, min(MIB, end - at)) for at in range(start, end, MIB))

    def whole(self, path: str) -> Layer:
        size = self.file_size(path)
        if size is None:
            raise DamagedError(f"{self.name} is incomplete: it has no {path}")
        return Layer(size, self.read_file(path, 0, size))

    def document(self, path: str) -> bytes:
        size, blocks = self.whole(path)
        if size > MAX_IMAGE_JSON:
            raise UnsupportedError(f"{path} in {self.name} is larger than {MAX_IMAGE_JSON} bytes")
        return b"".join(blocks)

    def _node(self, path: str) -> Node | None:
        return resolve(self._root, posixpath.normpath(path).encode(errors="replace").split(b"/"))


def is_docker_archive(files: ArchiveFiles) -> bool:
    """Check for a `docker save` manifest. A root filesystem may have an unrelated manifest.json."""
    return files.file_size("manifest.json") is not None and b'"Config"' in next(
        iter(files.whole("manifest.json").blocks), b""
    )


def _digest_in(path: str) -> str | None:
    """Return the digest that a file in a `docker save` archive is named for, if there is one."""
    match = re.search(r"([0-9a-f]{128}|[0-9a-f]{64})(\.json)?\Z", path)
    return match and f"{oci.SHA256 if len(match[1]) == 64 else oci.SHA512}:{match[1]}"


def read_docker_archive(files: ArchiveFiles, architecture: str | None, spool: Spool) -> Image:
    images, ids = [], {}
    for saved in oci.decode(files.document("manifest.json"), list[_SavedImage], "manifest.json"):
        data = files.document(saved.config)
        if (stated := _digest_in(saved.config)) and not oci.matches(data, stated):
            raise DamagedError(f"the image's config in {files.name} does not match its digest")
        images.append((saved, oci.decode(data, ImageConfig, "the image's config")))
        ids[saved.config] = oci.digest_of(data)

    target = architecture or host_architecture()
    if len(images) != 1:
        available = sorted({config.platform for _, config in images})
        images = [each for each in images if each[1].platform == platform_name(target)]
        if not images:
            raise no_such_platform(files.name, available, target)
    if len(images) > 1:
        tags = ", ".join(tag for saved, _ in images for tag in saved.repo_tags or ())
        raise UnsupportedError(
            f"{files.name} holds {len(images)} images ({tags})",
            "Save only one image in the archive.",
        )
    saved, config = images[0]
    layers = [files.whole(path) for path in saved.layers or ()]
    return flatten(config, layers, files.name, architecture, spool, (ids[saved.config],))
