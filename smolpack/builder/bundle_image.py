"""Reads a bundle as an image: its files as a machine would see them, and an image's settings."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

from smolpack.builder import rootfs
from smolpack.builder.bases import LIBRARY, Bases, library_name
from smolpack.builder.images import BundleFoundError, Details, Image, exposed_port
from smolpack.builder.recipe import STDIN
from smolpack.builder.sources import ReadImage
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import NotFoundError, TransferError, UnsupportedError
from smolpack.format.config import Config
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.fs.content import InMemory
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.overlay import WORKSPACE
from smolpack.fs.tree import Node, ensure_folder, lookup, new_folder, resolve
from smolpack.fs.upper_tree import read_tree
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.guest.setup import HOSTS_MARK, hosts_file
from smolpack.machine.volumes import kept_folders
from smolpack.smolfile.settings import Settings
from smolpack.stores import is_address, parse_image
from smolpack.stores.files import looks_like_a_store
from smolpack.support import report
from smolpack.support.failures import translated_errors

_DISKS = ("rootfs", *WRITABLE_DISKS)
# The launcher creates these folders if the image lacks them.
_MADE_FOLDERS = (b"proc", b"sys", b"dev", b"tmp", b"run", b"etc", WORKSPACE)
_HOSTS, _RESOLV_CONF = (b"etc", b"hosts"), (b"etc", b"resolv.conf")


def open_base(
    bases: Bases, open_image: Callable[[str | Path], ReadImage], source: str | Path
) -> ReadImage:
    """Open a source that may hold an image or a bundle. Only its manifest can tell which."""
    if (name := library_name(source)) is not None:
        return lambda architecture: image_of(bases.in_library(name, architecture))
    read_image = open_image(source)

    def read(architecture: str | None) -> Image:
        try:
            with translated_errors():
                image = read_image(architecture)
        except BundleFoundError:
            pass
        except (NotFoundError, TransferError) as error:
            is_bare = isinstance(source, str) and not is_address(source)
            if is_bare and bases.library.find(str(source)):
                error.hint = f"To use the library's bundle of that name, write {LIBRARY}{source}."
            raise
        else:
            if bases.key:
                report.note(f"{source} is an image, so --verify-key does not check it")
            return image
        with translated_errors():
            return image_of(bases.in_store(_address_of(source), architecture))

    return read


def _address_of(source: str | Path) -> str:
    if isinstance(source, Path) and looks_like_a_store(source):
        return str(source.absolute())
    if isinstance(source, Path) or source == STDIN:
        raise UnsupportedError(
            "a bundle cannot be read from a pipe or from a compressed file",
            "Save it as an uncompressed file, and give that file's path.",
        )
    return str(parse_image(source))


def image_of(bundle: OpenedBundle) -> Image:
    config, own = bundle.config, bundle.config.settings
    settings = Settings(
        entrypoint=own.entrypoint,
        cmd=own.cmd,
        env=own.env,
        workdir=own.workdir,
        user=own.user,
        stop_signal=own.stop_signal,
    )
    disks = {name: config.parts[name] for name in _DISKS if name in config.parts}
    return Image(
        partial(_read_files, bundle, list(disks)),
        settings,
        config.architecture,
        lambda: [(name, part.index) for name, part in disks.items()],
        partial(_details, config),
        (bundle.digest, bundle.id) if bundle.source and bundle.digest else (bundle.id,),
    )


def _details(config: Config) -> Details:
    requests, health = config.settings.requests, config.settings.health
    volumes = tuple(kept_folders(requests.volumes, ()))
    return Details(
        config.labels,
        config.shell,
        config.onbuild,
        tuple(dict.fromkeys(map(exposed_port, requests.ports))),
        volumes,
        health if health and health.exec else None,
        tuple(each for each in volumes if each not in config.image_volumes),
    )


def _read_files(bundle: OpenedBundle, disks: list[str]) -> Node:
    def read_disk(name: str, folder: bytes, lower: Node | None = None) -> Node:
        disk = Ext4(rootfs.SparseDisk(bundle, name), name)
        top = disk.root.child(folder)
        if top is None or not top.is_folder:
            raise disk.damaged(f"it has no folder {folder.decode()}")
        return read_tree(top, lower)

    with translated_errors():
        bundle.fetch_parts(disks)
    root = image = rootfs.read(bundle)
    if "delta" in disks:
        root = read_disk("delta", b"upper", image)
        _undo_the_launcher(root, image)
    workspace = read_disk("workspace", WORKSPACE) if "workspace" in disks else new_folder()
    if workspace.children or ("workspace" in disks and resolve(root, (WORKSPACE,))):
        point = ensure_folder(root, (WORKSPACE,))
        for field in dataclasses.fields(Node):  # in place, since /workspace may be a symlink to it
            setattr(point, field.name, getattr(workspace, field.name))
    return dataclasses.replace(new_folder(), children=root.children)


def _undo_the_launcher(root: Node, image: Node) -> None:
    """Remove what the launcher wrote to the delta, and keep what the machine's own programs did."""

    def restore(path: tuple[bytes, ...]) -> None:
        if folder := resolve(root, path[:-1]):
            folder.children.pop(path[-1], None)
            if original := lookup(image, path):
                folder.children[path[-1]] = original

    before, after = resolve(image, _HOSTS), resolve(root, _HOSTS)
    if after and after is not before and after.is_file and after.size <= 2 * MAX_BLOCK:
        kept = _without_our_line(after.read())
        old = before.read() if before and before.is_file and before.size < MAX_BLOCK else b""
        if lookup(root, _HOSTS) is after and kept == _without_our_line(hosts_file(old, "")):
            restore(_HOSTS)
        else:
            after.size, after.content = len(kept), InMemory(kept)
    mount_point = lookup(root, _RESOLV_CONF)
    is_blank = mount_point and mount_point.is_file and not mount_point.size
    if is_blank and not resolve(image, _RESOLV_CONF):
        restore(_RESOLV_CONF)
    for name in _MADE_FOLDERS:
        old_folder, folder = image.children.get(name) or new_folder(), root.children.get(name)
        if folder and folder.is_folder and folder.children == old_folder.children:
            if name not in image.children:
                del root.children[name]
            folder.mtime_ns = old_folder.mtime_ns


def _without_our_line(hosts: bytes) -> bytes:
    lines = hosts.splitlines(keepends=True)
    return b"".join(each for each in lines if not each.rstrip(b"\n").endswith(HOSTS_MARK))
