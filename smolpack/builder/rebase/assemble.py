"""Combines one bundle's system with another's work. docs/checkpoints.md has the rules."""

from typing import NamedTuple

from msgspec.structs import replace

from smolpack.builder import shipped
from smolpack.builder.rebase.disks import check_unshared, store_tree
from smolpack.builder.rebase.homes import RebasedDelta, find_homes, list_homes, note_other_owners
from smolpack.builder.rebase.merge import Conflicts
from smolpack.builder.rebase.report import left_behind, replaced_workspace, unusable_programs
from smolpack.builder.rebase.volumes import find_volumes, with_volumes
from smolpack.builder.rebase.workspace import (
    find_ancestor,
    rebase_workspace,
    recorded_list,
    stamped_folder,
)
from smolpack.bundle.cleartext import inherit_decrypted_mark
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import fetch_pieces, open_view, pieces_of
from smolpack.format.config import KIT_PARTS, Lineage, PartRef, encode_config
from smolpack.fs.content import Sparse
from smolpack.fs.overlay import WORKSPACE
from smolpack.fs.tree import Node, count_links, new_folder
from smolpack.machine.checkpoint.capture import add_local_bundle
from smolpack.machine.layers import wanted_size
from smolpack.support import report
from smolpack.support.text import one_line, precise_timestamp


class Rebased(NamedTuple):
    """The result of a rebase. Each string is a human-readable line that is safe to print."""

    bundle: OpenedBundle
    left_behind: list[str]
    conflicts: list[str]  # whole sentences


def rebase(
    base: OpenedBundle, source: OpenedBundle, machine: OpenedBundle | None = None
) -> Rebased:
    """Make a bundle from `base`, with the workspace and home folders of `source`.

    `machine` is a checkpoint of the machine that is changing its bundle, and keeps its volumes.
    The caller must block `gc`, and must have admitted both bundles.
    """
    library, conflicts = base.library, Conflicts()
    parts = _fetched(base, (*KIT_PARTS, "rootfs", "delta"))
    _fetched(source, ("workspace",))
    ours, theirs = open_view(base), open_view(source)
    workspace = rebase_workspace(base, source, ours.get(WORKSPACE).path, conflicts)
    if workspace.part:
        parts["workspace"] = workspace.part
    image = open_view(source, image_only=True)
    homes = find_homes(theirs, source.config.settings.user)
    is_foreign = base.config.architecture != source.config.architecture
    is_release = base.config.kind != "checkpoint"
    old = find_ancestor(source, "delta", list_homes) if is_release else None
    delta = RebasedDelta(ours, source.config.architecture if is_foreign else None, old, conflicts)
    volumes = find_volumes(machine) if machine else {}
    delta.add(homes, [*volumes.values()], image)
    new = list_homes(base) if is_release else recorded_list(base, "delta")[1]
    # The list is for the next rebase, by which time `gc` may have deleted this base.
    if delta.is_changed or (is_release and new and new.children):
        parts["delta"] = _store_delta(base, source, machine, delta.root, new)
    note_other_owners(ours, theirs, base.config.settings.user, source.config.settings.user, homes)

    lineage = Lineage(precise_timestamp(), source.id)
    config = replace(base.config, kind="checkpoint", parts=parts, checkpoint=lineage)
    if machine and volumes:
        config = with_volumes(config, [*volumes], machine.config)
        report.note(f"these volumes keep the machine's files: {one_line(', '.join(volumes))}")
    draft = OpenedBundle(library, encode_config(config))
    is_own = machine is not None and machine.id == source.id
    lines = left_behind(theirs, [*homes, *(volumes.values() if is_own else ())], workspace.removed)
    if not is_release:
        lines += replaced_workspace(ours, theirs)
    lines += unusable_programs(open_view(draft), delta)
    inherit_decrypted_mark(draft, *filter(None, (base, source, machine)))
    rebased = Rebased(add_local_bundle(library, config, base.id), lines, conflicts.lines())
    for line in rebased.conflicts:
        report.note(f"conflict: {line}")
    return rebased


def _fetched(bundle: OpenedBundle, names: tuple[str, ...]) -> dict[str, PartRef]:
    parts = {name: part for name, part in bundle.config.parts.items() if name in names}
    if not bundle.library.has(bundle.id):
        bundle.fetch_parts(parts)
    return parts


def _store_delta(
    base: OpenedBundle,
    source: OpenedBundle,
    machine: OpenedBundle | None,
    upper: Node,
    listed: shipped.Entry | None,
) -> PartRef:
    bundles = {each.id: each for each in (base, source, machine) if each}.values()
    sources = (each.config.parts.get(name) for each in bundles for name in ("rootfs", "delta"))
    check_unshared(upper, sum(part.size for part in sources if part), "the home folders")
    if not source.library.has(source.id):
        contents = (node.content for node in count_links(upper) if isinstance(node.content, Sparse))
        fetch_pieces(piece for content in contents for piece in pieces_of(content))
    old = base.config.parts.get("delta")
    size = max(wanted_size("delta", base.config.settings), old.size if old else 0)
    folders = {b"upper": upper, b"work": new_folder()}
    if listed:
        folders[shipped.FOLDER] = stamped_folder(listed, source)
    return store_tree(base.library, "delta", folders, size)
