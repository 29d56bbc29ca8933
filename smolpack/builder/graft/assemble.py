"""Makes a bundle of one's system and another's work. docs/checkpoints.md has the rules."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.builder.graft.homes import find_homes, note_other_owners
from smolpack.builder.graft.report import left_behind
from smolpack.builder.graft.tree import GraftedDelta
from smolpack.bundle.config import KIT_PARTS, Lineage, PartRef, encode_config
from smolpack.bundle.ingest import disk_spans, store_part
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.secrecy import pass_on_secrecy
from smolpack.bundle.view.disk import fetch_pieces, pieces_of
from smolpack.bundle.view.opening import open_view
from smolpack.errors import UnsupportedError
from smolpack.fs.content import Sparse
from smolpack.fs.ext4.layout import BLOCK
from smolpack.fs.ext4.write import write_ext4
from smolpack.fs.tree import Node, count_links, new_folder
from smolpack.limits import GIB, MAX_DISK_GIB
from smolpack.machine.disks import wanted_size
from smolpack.machine.state.capture import add_made
from smolpack.support import report
from smolpack.support.text import precise_timestamp

_BYTES_PER_INODE = 16384  # a disk has one for each so many
_SLACK = 1.25  # for the filesystem's own blocks, and room to work in


class Grafted(NamedTuple):
    bundle: OpenedBundle
    left_behind: list[str]  # each a line for people, and safe to print


def graft(base: OpenedBundle, donor: OpenedBundle) -> Grafted:
    """`base`, with the workspace and home folders of `donor`. Hold `gc` off, and admit both."""
    library = base.library
    parts = _fetched(base, (*KIT_PARTS, "rootfs", "delta"))
    parts |= _fetched(donor, ("workspace",))
    ours, theirs = open_view(base), open_view(donor)
    image = open_view(donor, image_only=True)
    homes = find_homes(theirs, donor.config.settings.user)
    is_foreign = base.config.architecture != donor.config.architecture
    delta = GraftedDelta(ours, donor.config.architecture if is_foreign else None)
    for home in homes:
        delta.lay(home, image)
    if delta.is_changed:
        parts["delta"] = _store_delta(base, donor, delta.root)
    note_other_owners(ours, theirs, base.config.settings.user, donor.config.settings.user, homes)

    lineage = Lineage(precise_timestamp(), donor.id)
    config = replace(base.config, kind="checkpoint", parts=parts, checkpoint=lineage)
    lines = left_behind(ours, theirs, homes, delta)
    pass_on_secrecy(OpenedBundle(library, encode_config(config)), base, donor)
    return Grafted(add_made(library, config, base.id), lines)


def _fetched(bundle: OpenedBundle, names: tuple[str, ...]) -> dict[str, PartRef]:
    parts = {name: part for name, part in bundle.config.parts.items() if name in names}
    if not bundle.library.has(bundle.id):
        bundle.fetch_parts(parts)
    return parts


def _store_delta(base: OpenedBundle, donor: OpenedBundle, upper: Node) -> PartRef:
    nodes = count_links(upper)
    contents = [node.content for node in nodes if isinstance(node.content, Sparse)]
    stored = sum(size for content in contents for _, size, _ in content.runs)
    needed = int(_SLACK * max(stored + 2 * BLOCK * len(nodes), _BYTES_PER_INODE * len(nodes)))
    # Files that share blocks could otherwise make a small bundle fill the host's disk.
    sources = (
        each.config.parts.get(name) for each in (base, donor) for name in ("rootfs", "delta")
    )
    if stored > sum(part.size for part in sources if part) or needed > MAX_DISK_GIB * GIB:
        raise UnsupportedError("the home folders hold more than fits on a delta")
    old = base.config.parts.get("delta")
    size = max(wanted_size("delta", base.config.settings), old.size if old else 0)
    size = max(size, needed + -needed % GIB)
    if not donor.library.has(donor.id):
        fetch_pieces(piece for content in contents for piece in pieces_of(content))
    with base.library.scratch() as scratch, (scratch / "delta").open("xb+") as file:
        descriptor = file.fileno()
        folders = {b"upper": upper, b"work": new_folder()}
        write_ext4(descriptor, size, "delta", folders, verbatim=True)
        spans = disk_spans(descriptor, size, lambda at, count: os.pread(descriptor, count, at))
        with report.progress("Packing the home folders", None) as advance:
            return store_part(base.library.chunks, spans, advance)
