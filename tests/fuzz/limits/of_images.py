"""The limits of images, and of the filesystems that we read."""

import struct
import tarfile
from pathlib import Path
from types import SimpleNamespace

from fuzz.limits.case import limit
from fuzz.limits.of_bundles import empty_frame
from fuzz.target import descriptor_of
from helpers import LayoutMaker, tar_bytes, tar_file, tar_folder, tar_symlink
from smolpack.builder.exclusions import Exclusions
from smolpack.builder.images import check_settings_fit, read_oci_image
from smolpack.builder.shipped import read_list
from smolpack.builder.spool import Spool, decompressed
from smolpack.bundle.resolve import list_platform_manifests
from smolpack.fs import tar
from smolpack.fs.content import InMemory
from smolpack.fs.ext4.journal import replayed
from smolpack.fs.inode_read import BLOCK, Filesystem, Inode, Status
from smolpack.fs.layers import apply_layer
from smolpack.fs.tree import new_folder
from smolpack.smolfile.settings import Settings
from smolpack_registry.folder import LayoutFolder


def flatten(data):
    with descriptor_of(data) as file:
        apply_layer(root := new_folder(), tar.scan(file, 0, len(data), "it", whole=True))
    return root


def _layer(*members):
    flatten(tar_bytes(members))


limit("MAX_FILES", "files", lowered=50)(
    lambda count: _layer(*(tar_file(str(n)) for n in range(count)))
)
limit("MAX_DEPTH", "deep")(lambda count: _layer(tar_folder("./" + "a/" * count)))
limit("MAX_NAME", "name of more")(lambda size: _layer(tar_file("a" * size)))
limit("MAX_LINK_TARGET", "link target")(lambda size: _layer(tar_symlink("a", "b" * size)))
limit("MAX_OWNER", "the owner")(lambda uid: _layer(tar_file("a", uid=uid)))
limit("MAX_EXCLUSIONS", "patterns")(lambda count: Exclusions(["a"] * count, Path()))


@limit("MAX_SYMLINK_HOPS", "loop")
def symlink_hops(count):
    _layer(*(tar_symlink(str(n), str(n + 1)) for n in range(count)), tar_file("0/a"))


@limit("MAX_TAR_METADATA", "bytes of headers")
def tar_metadata(size):
    """A label, and the two headers around it."""
    label = tarfile.TarInfo("label")
    label.type, label.size = b"V", size - 2 * tar.BLOCK
    flatten(label.tobuf() + bytes(label.size + -size % tar.BLOCK) + tar_bytes([tar_file("a")]))


@limit("MAX_TAR_DEFAULTS", "global headers")
def tar_defaults(size):
    headers = ({"a": "x"}, {"b": "x" * (size - 3)})
    flatten(b"".join(map(tarfile.TarInfo.create_pax_global_header, headers)))


def _image(layer_count=0, config_size=None):
    layout = LayoutMaker("image")
    manifest = layout.read(
        layout.image([bytes(1024)] * layer_count, "arm64", compress=bytes, suffix="")
    )
    manifest["config"]["size"] = config_size or manifest["config"]["size"]
    layout.tag(layout.manifest(manifest["config"], manifest["layers"]))
    with descriptor_of(b"") as spool:
        read_oci_image(LayoutFolder(layout.folder), "latest", "it", "arm64", Spool(spool))


limit("MAX_LAYERS", "layers", lowered=5)(_image)
limit("MAX_BUILD_SETTINGS", "has room")(
    lambda size: check_settings_fit(Settings(), "a" * (size - len('[{},""]')))
)
limit("MAX_IMAGE_JSON", "the limit is")(lambda size: _image(config_size=size))


def _offers(layout, top):
    list_platform_manifests(LayoutFolder(layout.tag(top)), "latest")


@limit("MAX_INDEX_DEPTH", "nested indexes")
def index_depth(count):
    top = (layout := LayoutMaker("indexes")).index([])
    for _ in range(count - 1):
        top = layout.index([top])
    _offers(layout, top)


@limit("MAX_NESTED_INDEXES", "nested indexes")
def nested_indexes(count):
    _offers(layout := LayoutMaker("indexes"), layout.index([layout.index([])] * count))


@limit("MAX_LAYER_WINDOW", "too much memory", lowered=1 << 20)
def layer_window(size):
    list(decompressed([empty_frame(size)], "it"))


@limit("MAX_SHIPPED_LIST", "larger", lowered=99)
def shipped_list(size):
    piece = SimpleNamespace(status=SimpleNamespace(size=size), content=InMemory(bytes(size)))
    folder = SimpleNamespace(is_folder=True, child={b"0": piece}.get)
    read_list(SimpleNamespace(child={b"shipped": folder}.get))


class _Blank(Filesystem):
    """What EROFS and ext4 share, on an endless disk of zeros."""

    locate = _read_inode = int  # never called

    def __init__(self):
        disk = SimpleNamespace(size=1 << 60, read=lambda _, size: bytes(size), prefetch=list)
        super().__init__(disk, "disk")


class _Folder(Inode):
    xattrs = None

    def __init__(self, size, blocks=0):
        super().__init__(_Blank(), 1, Status(0o40755, 0, 0, 0, size), 2)
        self._blocks = blocks

    def _runs(self):
        return ((at * BLOCK, BLOCK, at * BLOCK) for at in range(self._blocks))

    def entries_in(self, block):
        return ()


limit("MAX_FOLDER", "impossible")(_Folder)
limit("MAX_FILE_EXTENTS", "extents", lowered=99)(
    lambda count: _Folder(count * BLOCK, count).content
)
limit("MAX_METADATA_BLOCKS", "more metadata", lowered=99)(
    lambda count: _Folder(count * BLOCK, count).entries
)


def journal_of(length, block):
    """It starts at its second block, and every one from there is `block`."""
    header = struct.pack(">4s8xIIIII8xI", b"\xc0\x3b\x39\x98", BLOCK, length, 1, 7, 1, 1)
    content = SimpleNamespace(
        read=lambda offset, size: block.ljust(size, b"\0") if offset else header
    )
    return SimpleNamespace(content=content, filesystem=_Blank())


limit("MAX_JOURNAL_BLOCKS", "malformed")(lambda count: replayed(journal_of(count, b""), BLOCK))
