"""Chooses a rebase's workspace: the source's unchanged, or merged with what the base ships."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.builder import shipped
from smolpack.builder.rebase.disks import check_unshared, store_tree
from smolpack.builder.rebase.merge import Conflicts, Merge
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.bundle.view import PartDisk, beside_workspace
from smolpack.errors import DamagedError, UnsupportedError
from smolpack.format.config import MEMORY, Config, PartRef
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.overlay import CONTAINERS, SENT, STAGED, WORKSPACE
from smolpack.fs.tree import Node, TreePath, new_folder
from smolpack.fs.upper_tree import read_tree
from smolpack.library.machines import bundle_of_head
from smolpack.support import report

_PART = "workspace"


class Workspace(NamedTuple):
    part: PartRef | None
    removed: list[TreePath]  # files of the old bundle that the new one does not ship


def rebase_workspace(
    base: OpenedBundle, source: OpenedBundle, path: TreePath, conflicts: Conflicts
) -> Workspace:
    """Return the rebased workspace. `path` is where the guest sees it."""
    unchanged = Workspace(source.config.parts.get(_PART), [])
    if base.config.kind == "checkpoint" or _PART not in base.config.parts:
        return unchanged
    if not base.library.has(base.id):
        base.fetch_parts([_PART])
    incoming = _files(base)
    if not incoming.children:
        return unchanged
    new = shipped.list_tree(incoming, verbatim=True)
    old = find_ancestor(
        source, _PART, lambda first: shipped.list_tree(_files(first), verbatim=True)
    )
    # Rewrite a disk that has no list, because `gc` may delete the bundle that was used instead.
    if new.is_same(old) and new.is_same(recorded_list(source, _PART)[1]):
        return unchanged

    report.step("Merging the workspace with the new bundle's")
    own, merge = _files(source), Merge(conflicts, knows_ancestor=old is not None)
    merge.run(path, own, old or shipped.list_tree(new_folder()), new, incoming)
    folders = {WORKSPACE: own, shipped.FOLDER: stamped_folder(new, source)}
    folders |= _folders(source, STAGED, SENT, CONTAINERS)
    size = max(
        each.config.parts[_PART].size for each in (base, source) if _PART in each.config.parts
    )
    return Workspace(store_tree(base.library, _PART, folders, size), sorted(merge.removed))


def _files(bundle: OpenedBundle) -> Node:
    if _PART not in bundle.config.parts:
        return new_folder()
    return _folders(bundle, WORKSPACE)[WORKSPACE]


def without_staged_copies(bundle: OpenedBundle) -> Config:
    """Return the bundle's config, with a workspace disk that has no copy of a staged volume."""
    config = bundle.config
    if beside_workspace(bundle, STAGED) is None:
        return config
    folders = _folders(bundle, WORKSPACE, shipped.FOLDER, CONTAINERS)
    part = store_tree(bundle.library, _PART, folders, config.parts[_PART].size)
    return replace(config, parts=config.parts | {_PART: part})


def _folders(bundle: OpenedBundle, *names: bytes) -> dict[bytes, Node]:
    """Read those of the named folders that are in the root of the workspace disk."""
    if _PART not in bundle.config.parts:
        return {}
    filesystem = Ext4(PartDisk(bundle, _PART), _PART)
    # A swap file must have no holes. Reserved space is zeroed unless there is saved memory.
    filesystem.reads_reserved = MEMORY not in bundle.config.parts
    tops = ((name, filesystem.root.child(name)) for name in names)
    folders = {name: read_tree(top) for name, top in tops if top and top.is_folder}
    if WORKSPACE in names and WORKSPACE not in folders:
        raise filesystem.damaged("it has no folder workspace")
    for folder in folders.values():
        check_unshared(folder, filesystem.disk.size, "the workspace")
    return folders


def find_ancestor(
    source: OpenedBundle, disk: str, list_files: Callable[[OpenedBundle], shipped.Entry]
) -> shipped.Entry | None:
    """Return the disk's original files, or None if they are unknown.

    `list_files` lists what a bundle has on that disk.
    """
    # The user chose it for its files, so all count as changes.
    if source.config.kind != "checkpoint":
        return shipped.list_tree(new_folder())
    data, recorded = recorded_list(source, disk)
    # Not every build writes a list, and `build --from` keeps the previous bundle's list.
    with suppress(DamagedError, UnsupportedError):
        first = _first_bundle(source)
        if first and recorded_list(first, disk)[0] == data:
            return list_files(first)
    return recorded


def recorded_list(bundle: OpenedBundle, disk: str) -> tuple[bytes, shipped.Entry | None]:
    """Read a disk's shipped list. A guest can write it, so a bad list only counts as unknown."""
    data = b""
    if disk in bundle.config.parts:
        with suppress(DamagedError, UnsupportedError):
            data = shipped.read_list(Ext4(PartDisk(bundle, disk), disk).root)
            return data, shipped.decode_list(data)
    return data, None


def stamped_folder(top: shipped.Entry, source: OpenedBundle) -> Node:
    """Build the list's folder, with a stamp that sets it apart from the machine's first list."""
    stamp = bytes.fromhex(source.id.removeprefix("sha256:"))
    return shipped.list_folder(shipped.encode_list(top, stamp))


def _first_bundle(checkpoint: OpenedBundle) -> OpenedBundle | None:
    """Return the bundle that the checkpoint's first machine was created from, if it is known."""
    library = checkpoint.library
    # A machine still records its bundle after the checkpoints in between are pruned.
    parent = bundle_of_head(library, checkpoint.id)
    bundle = open_record(library, parent) if parent and library.has(parent) else checkpoint
    while bundle.config.kind == "checkpoint":
        parent = bundle.config.checkpoint.parent if bundle.config.checkpoint else None
        if not parent or not library.has(parent):
            return None
        bundle = open_record(library, parent)
    return bundle
