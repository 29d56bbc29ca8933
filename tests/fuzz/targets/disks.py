"""EROFS, ext4 with its journal and its scrubber, the overlay of the two, and our qcow2."""

import functools
import itertools
import os
import stat
from pathlib import Path

from fuzz.cells import CellDisk, cells_of
from fuzz.target import CUT, descriptor_of, sections, target
from helpers import awkward_layers, need, noise, run
from helpers.smolvm_files import debugfs, ext4 as mke2fs
from helpers.views import OPAQUE, redirect, tree, whiteout
from smolpack.builder.shipped import decode_list, encode_list, list_tree
from smolpack.fs import erofs as erofs_write
from smolpack.fs.content import InMemory, Sparse
from smolpack.fs.erofs_read import Erofs
from smolpack.fs.ext4.changes import changed_names
from smolpack.fs.ext4.edit import EditedDisk, merge_into
from smolpack.fs.ext4.foreign import open_foreign
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.ext4.scrub import ScrubbedDisk
from smolpack.fs.ext4.write import write_ext4
from smolpack.fs.overlay import View, walk
from smolpack.fs.tree import Node, count_links, new_symlink
from smolpack.fs.upper_tree import read_tree
from smolpack.launcher import qcow2
from smolpack.limits import GIB, MIB

_XATTRS = {
    b"user.a": b"b",
    b"user.long": b"v" * 120,
    b"system.posix_acl_access": awkward_layers.ACL,
}
_SAMPLE = 1 << 14  # of each file's bytes


def lower_tree():
    folders = {"a": {"b": {"c": b"c"}, "gone": b""}, "d": {"e": b"e"}}
    device = Node(stat.S_IFBLK | 0o600, device=(8, 300))
    return tree(
        folders | {"link": new_symlink(b"a/b"), "noted": tree(b"n", xattrs=_XATTRS), "sda": device}
    )


def _upper_tree():
    runs = [(3 * 4096 * at, 1, 0) for at in range(6)]  # too many for the inode itself
    holes = Node(stat.S_IFREG | 0o644, size=80_000, content=Sparse(InMemory(b"x"), runs))
    return tree(
        {
            "a": {"gone": whiteout(), "b": whiteout(), "noted": tree(b"n", xattrs=_XATTRS)},
            "d": tree({"holes": holes, "long": new_symlink(b"x" * 80)}, xattrs=OPAQUE),
            "moved": tree({}, xattrs=redirect(b"/a/b")),
        }
    )


def _our_ext4(top):
    with open("ext4", "wb+") as file:
        write_ext4(file.fileno(), GIB, "delta", {b"upper": top}, verbatim=True)
    return "ext4"


def _read_view(lower, upper=None):
    view = View(lower, upper, lambda: None)
    for path in (b"link/c", b"moved/../d/long", b"many/" + b"7" * 200):
        view.find(path)
    paths = []
    for file in walk(view.root):
        assert not {b"", b".", b".."} & set(file.path)
        assert b"/" not in b"".join(file.path)
        size = min(file.status.size, _SAMPLE)
        assert len(file.content.read(0, size)) == size
        file.xattrs(), file.target()
        paths.append(file.path)
    assert paths == sorted(set(paths))


def _read_erofs(disk):
    _read_view(Erofs(disk, "rootfs").root)


@functools.cache
def _erofs_cells():
    Path("erofs").write_bytes(
        b"".join(cut.read() for cut in erofs_write.Image(lower_tree()).cuts())
    )
    return cells_of("erofs", _read_erofs)


@target(lambda: [_erofs_cells()], rounds=100)
def erofs(data):
    _read_erofs(CellDisk(data))


def _read_delta(disk):
    top = Ext4(disk, "delta").root.child(b"upper")
    if top and top.is_folder:
        _read_view(Erofs(CellDisk(_erofs_cells()), "rootfs").root, top)


def _deltas():
    need("e2fsck")
    plain = cells_of(_our_ext4(_upper_tree()), _read_delta)
    many = dict.fromkeys([b"%d" % each * 200 for each in range(10)], tree(b""))
    many |= {name + b"+": node for name, node in many.items()}
    run("e2fsck", "-fyD", _our_ext4(tree({"many": many})))  # which gives the folder an index
    return [plain, cells_of("ext4", _read_delta)]


@target(_deltas, rounds=80)
def ext4(data):
    _read_delta(CellDisk(data))


def _compare(old, new):
    blocks = [(number * 4096, 4096) for number in old.blocks_unlike(new)]
    found = changed_names(old, new, blocks)
    assert blocks or not found
    assert not any(b"/" in name or not name for each in (found or {}).values() for name in each)


def _versions():
    def read(disk):
        _read_delta(disk)
        disk.read(0, 64 * 4096)  # the descriptors and the first bitmaps

    old = cells_of(_our_ext4(_upper_tree()), read)
    debugfs("ext4", "sif upper/a/noted mode 0100600", "rm upper/d/long", "mkdir upper/a/new")
    return [old + CUT + cells_of("ext4", read)]


@target(_versions, rounds=60)
def ext4_changes(data):
    _compare(*map(CellDisk, sections(data, 2)))


def _edit_delta(disk):
    added = {"a": {"gone": b"g", "noted": b"n"}, "d": {"holes": b"h", "long": b"", "new": {}}}
    with descriptor_of(b"") as descriptor:
        merge_into(EditedDisk(disk, descriptor), "delta", {b"upper": tree(added)})
        assert os.fstat(descriptor).st_size <= disk.size


@target(lambda: [cells_of(_our_ext4(_upper_tree()), _edit_delta)], rounds=40)
def ext4_edit(data):
    _edit_delta(CellDisk(data))


def _read_foreign(disk):
    root = read_tree(open_foreign(disk, "the disk"), lower_tree())
    for node in count_links(root):
        size = min(node.size, _SAMPLE)
        assert len(node.content.read(0, size)) == size
    next(erofs_write.Image(root).cuts()).read()  # what is read must be fit to write


def foreign_disk(name, *options):
    files = {
        "a/new": b"new",
        "upper/etc/agent": b"changed",
        "long": b"x".ljust(14_000, b"\0") + b"y",
    }
    mke2fs(
        name, files, "-U", "clear", "-E", "hash_seed=" + "1" * 8 + "-1111" * 4 + "1" * 8, *options
    )
    debugfs(name, "symlink soft a/new", "mkdir moved", "ea_set moved trusted.overlay.redirect /d")
    debugfs(name, "mknod d c 0 0")
    return name


def _foreign_disks():
    layouts = ((), ("-b", "1024", "-I", "128", "-O", "^extent,^64bit,^resize_inode,meta_bg"))
    names = (foreign_disk(f"foreign{at}", *each) for at, each in enumerate(layouts))
    return [cells_of(name, _read_foreign) for name in names]


@target(_foreign_disks, rounds=60)
def foreign_ext4(data):
    _read_foreign(CellDisk(data))


def _journals():
    Path("blocks").write_bytes(b"\xc0\x3b\x39\x98".ljust(8192, b"\0"))
    log = ("jo", "jw -b 3000,3001 blocks", "jw -r 3001", "jw -b 3002 -c blocks", "jc")
    seeds = []
    for at, options in enumerate(((), ("-O", "^64bit,^metadata_csum"))):
        debugfs(name := mke2fs(f"journal{at}", {"a": b""}, *options), *log)
        seeds.append(cells_of(name, _read_journal))
    return seeds


def _read_journal(disk):
    replayed = open_foreign(disk, "the disk").filesystem.disk
    assert len(replayed.read(3000 * 4096 - 1, 9000)) == 9000


@target(_journals, rounds=100)
def journal(data):
    _read_journal(CellDisk(data))


def _scrub(disk):
    scrubbed = ScrubbedDisk(disk.read_anywhere, disk.size)
    for at in (0, 3 * MIB, GIB - 4096):
        assert scrubbed.read(at, 4096) in (disk.read(at, 4096), bytes(4096))
    again = ScrubbedDisk(disk.read_anywhere, disk.size, watched=scrubbed.watched, for_resume=True)
    assert all(run.length > 0 for run in again.dropped_since(scrubbed.read))


def _scrubbed_disks():
    cells = cells_of(_our_ext4(_upper_tree()), _scrub)
    # The bitmaps' padding would take nearly all the mutations, and tells of no inode or block.
    records = (cells[at : at + 36] for at in range(0, len(cells), 36))
    return [b"".join(each for each in records if each[4:] != b"\xff" * 32)]


@target(_scrubbed_disks, rounds=60)
def scrubber(data):
    _scrub(CellDisk(data))


def _overlays():
    """The starts of an overlay's clusters, which is where all that is not zero lies."""
    clusters = {0: noise(9), 1: b"", 3: noise(9), 8192: noise(9)}
    qcow2.create_overlay(
        Path("overlay"), GIB, list(clusters), lambda at: clusters[at].ljust(qcow2.CLUSTER, b"\0")
    )
    data = Path("overlay").read_bytes()
    return [CUT.join(data[at : at + 104] for at in range(0, len(data), qcow2.CLUSTER))]


@target(_overlays, rounds=40)
def overlay(data):
    with descriptor_of(
        b"".join(each.ljust(qcow2.CLUSTER, b"\0") for each in sections(data, 9))
    ) as file:
        reader = qcow2.Overlay(file)
        held = (
            cluster
            for table, contents in qcow2.visible([reader])
            for run in qcow2.runs(table, contents.data | contents.zeros)
            for cluster in run
        )
        for cluster in itertools.islice(held, 20):
            assert len(reader.read(cluster, 7, 100)) == 100


@target(lambda: [encode_list(list_tree(each)) for each in (lower_tree(), _upper_tree())])
def shipped_list(data):
    """The size in the header is repaired."""
    data = data[:40] + max(len(data) - 44, 0).to_bytes(4, "little") + data[44:]
    top = decode_list(data)
    assert decode_list(encode_list(top)) == top
