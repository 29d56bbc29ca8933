"""Applies `copy_after_init` to the disks that `init` left, on the host and with no VM."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from smolpack.builder import shipped
from smolpack.builder.copies import ListedCopy, apply_copy, not_on_disk
from smolpack.builder.rootfs import SparseDisk
from smolpack.builder.writable import FileDisk
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import PartDisk, open_view
from smolpack.errors import DamagedError
from smolpack.format.config import PartRef, encode_config
from smolpack.fs.ext4.edit import EditedDisk, merge_into
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.overlay import OPAQUE, WORKSPACE, File
from smolpack.fs.tree import Node, new_file, show
from smolpack.fs.upper_tree import node_of
from smolpack.library.ingest import DISK_CHUNK, Span, disk_spans, store_part
from smolpack.machine.layers import format_blank, wanted_size
from smolpack.support import report


class _Entries(dict[bytes, Node]):
    """A folder of the guest's view. An entry is read when `get` first asks for it."""

    def __init__(self, folder: File, originals: dict[Node, File]) -> None:
        self._folder, self._originals = folder, originals

    def get(self, name: bytes, default: Any = None, /) -> Any:
        if name not in self and (file := self._folder.child(name)):
            self[name] = _node(file, self._originals)
        return super().get(name, default)


def _node(file: File, originals: dict[Node, File]) -> Node:
    node = node_of(file.inode, file.xattrs()) if file.inode else Node(*file.status[:4])
    if file.is_folder:
        node.children = _Entries(file, originals)
    originals[node] = file
    return node


def copy_after_init(bundle: OpenedBundle, copies: Sequence[ListedCopy]) -> dict[str, PartRef]:
    """Return the disks that the copies change. Only the folders on their paths are read."""
    started, originals = time.monotonic(), dict[Node, File]()
    root = _node(open_view(bundle).root, originals)
    for copy, files in copies:
        apply_copy(root, copy, files, bundle.config.settings.user)
    added = _added(root, originals)
    disks = {}
    if upper := added.get(None):
        disks["delta"] = _merged(bundle, "delta", {b"upper": upper})
    if workspace := added.get(WORKSPACE):
        disks["workspace"] = _merged(bundle, "workspace", {WORKSPACE: workspace})
    report.step(f"copy_after_init took {time.monotonic() - started:.1f} s")
    return disks


def _added(root: Node, originals: dict[Node, File]) -> dict[bytes | None, Node]:
    """Split the new files by their mount. Each tree also has the folders that lead to them."""
    tops: dict[bytes | None, Node] = {}
    folders = [root]
    for folder in folders:
        folders += [each for each in folder.children.values() if each in originals]
    changed: set[Node] = set()
    for folder in reversed(folders):
        file, entries = originals[folder], folder.children
        folder.children = {
            name: node for name, node in entries.items() if node in changed or node not in originals
        }
        for name, node in folder.children.items():
            if file.mount not in (None, WORKSPACE):
                raise not_on_disk(show((*file.path, name)), file.mount or b"")
            if node.is_folder and node not in originals and not file.mount:
                node.xattrs = {OPAQUE: b"y"}  # `init` may have deleted the image's folder here
        if folder.children and (not file.path or file.path in file.view.mounts):
            tops[file.mount] = folder
        elif folder.children:
            changed.add(folder)
    return tops


def _merged(bundle: OpenedBundle, name: str, contents: dict[bytes, Node]) -> PartRef:
    library = bundle.library
    with library.scratch() as scratch, (scratch / name).open("xb+") as file:
        original = SparseDisk(bundle if name in bundle.config.parts else _blank(bundle, name), name)
        if WORKSPACE in contents and (listed := _new_list(original, contents[WORKSPACE])):
            contents = contents | {shipped.FOLDER: listed}
        disk = EditedDisk(original, file.fileno())
        merge_into(disk, name, contents)
        spans = {at: Span(each.size, name=each.name) for at, each in original.part.extents()}
        if any(at % DISK_CHUNK or each.size != DISK_CHUNK for at, each in spans.items()):
            raise DamagedError(f"the cached {name} has chunks of an unexpected size")
        spans |= {at: Span(DISK_CHUNK, partial(disk.read, at, DISK_CHUNK)) for at in disk.changed}
        return store_part(library.chunks, _with_holes(spans, original.size))


def _blank(bundle: OpenedBundle, name: str) -> OpenedBundle:
    """Return the bundle with an empty disk in place of the one that it leaves out."""
    library, config = bundle.library, bundle.config
    size = wanted_size(name, config.settings)
    with library.scratch() as scratch, (scratch / name).open("xb+") as file:
        format_blank(name, size, file.fileno())
        spans = disk_spans(file.fileno(), size, FileDisk(file.fileno()).read)
        parts = config.parts | {name: store_part(library.chunks, spans)}
    return OpenedBundle(library, encode_config(replace(config, parts=parts)))


def _new_list(disk: PartDisk, added: Node) -> Node | None:
    """Return the folder of the shipped list, with the new files in the list."""
    root = Ext4(disk, "workspace").root
    data, top = shipped.read_list(root), root.child(WORKSPACE)
    if not data and top and top.entries:  # `init` left too many files to list
        return None
    old = shipped.decode_list(data) if data else None
    folder = shipped.list_folder(shipped.encode_list(shipped.list_merged(old, added)))
    for name in shipped.pieces_of_list(data):  # the list is shorter, or has passed its limit
        folder.children.setdefault(name, new_file(b""))
    return folder


def _with_holes(spans: dict[int, Span], size: int) -> Iterator[Span]:
    position = 0
    for offset in sorted(spans):
        yield from (Span(offset - position), spans[offset])
        position = offset + DISK_CHUNK
    yield Span(size - position)
