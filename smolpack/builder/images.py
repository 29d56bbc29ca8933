"""Container images, from an OCI store or from `docker save`, as a tree and settings."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from smolpack.builder.spool import Spool
from smolpack.bundle.manifest import IMAGE_CONFIG_TYPES, describe, no_such_platform, real_type
from smolpack.bundle.stores import list_offers
from smolpack.errors import DamagedError, UnsupportedError
from smolpack.fs.layers import apply_layer
from smolpack.fs.tree import Node, new_folder, resolve
from smolpack.limits import MAX_IMAGE_JSON, MAX_LAYERS, MIB
from smolpack.platforms import ARCHITECTURES, host_architecture, platform_name
from smolpack.smolfile.settings import Settings, Text, Texts
from smolpack.smolfile.syntax import parse_signal
from smolpack.support import report
from smolpack_registry import oci
from smolpack_registry.layout import Layout
from smolpack_registry.store import Source, fetch_blob


class Image(NamedTuple):
    root: Node
    settings: Settings = Settings()
    architecture: str | None = None  # as labelled


class _Process(msgspec.Struct, rename="pascal"):
    env: Texts | None = None
    user: Text | None = None
    working_dir: Text | None = None
    entrypoint: Texts | None = None
    cmd: Texts | None = None
    stop_signal: str | None = None


class _Rootfs(msgspec.Struct):
    diff_ids: tuple[str, ...] | None = None


class _ImageConfig(msgspec.Struct):
    rootfs: _Rootfs
    os: str = ""
    architecture: str = ""
    config: _Process | None = None

    @property
    def platform(self) -> str:
        return f"{self.os or 'linux'}/{self.architecture or 'unknown'}"


class _SavedImage(msgspec.Struct, rename="pascal"):
    config: str
    layers: tuple[str, ...] | None = None
    repo_tags: tuple[str, ...] | None = None


class _Layer(NamedTuple):
    size: int
    blocks: Iterable[bytes]


class ArchiveFiles(Layout):
    """The files of an image archive. `docker save` links a layer that it has written before."""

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

    def whole(self, path: str) -> _Layer:
        size = self.file_size(path)
        if size is None:
            raise DamagedError(f"{self.name} is incomplete: it has no {path}")
        return _Layer(size, self.read_file(path, 0, size))

    def document(self, path: str) -> bytes:
        size, blocks = self.whole(path)
        if size > MAX_IMAGE_JSON:
            raise UnsupportedError(f"{path} in {self.name} is larger than {MAX_IMAGE_JSON} bytes")
        return b"".join(blocks)

    def _node(self, path: str) -> Node | None:
        return resolve(self._root, posixpath.normpath(path).encode(errors="replace").split(b"/"))


def read_oci_image(
    source: Source, reference: str | None, where: str, architecture: str | None, spool: Spool
) -> Image:
    _, offers = list_offers(source, reference)
    wanted = architecture or host_architecture()
    matching = [each for each in offers if str(each.platform) == platform_name(wanted)]
    matching += [each for each in offers if each.platform is None]
    if not matching:
        raise no_such_platform(where, sorted({str(each.platform) for each in offers}), wanted)
    manifest = matching[0].read(source)
    if real_type(manifest.config) not in IMAGE_CONFIG_TYPES:
        raise UnsupportedError(f"{where} is {describe(manifest)}, not a container image")
    config = oci.decode(
        fetch_blob(source, manifest.config, MAX_IMAGE_JSON), _ImageConfig, "the image's config"
    )

    def blocks(blob: oci.Descriptor) -> Iterator[bytes]:
        yield from oci.verified(blob, source.read_blob(blob))

    for blob in manifest.layers or ():
        if not re.search(r"\.tar([.+](gzip|zstd))?\Z", blob.media_type):
            raise UnsupportedError(f"{where} has a layer of type {blob.media_type}, not a tar")
    layers = [_Layer(blob.size, blocks(blob)) for blob in manifest.layers or ()]
    return _flatten(config, layers, where, architecture, spool)


def is_docker_archive(files: ArchiveFiles) -> bool:
    """A root filesystem could have a manifest.json of another sort."""
    return files.file_size("manifest.json") is not None and b'"Config"' in next(
        iter(files.whole("manifest.json").blocks), b""
    )


def read_docker_archive(files: ArchiveFiles, architecture: str | None, spool: Spool) -> Image:
    images = []
    for saved in oci.decode(files.document("manifest.json"), list[_SavedImage], "manifest.json"):
        data = files.document(saved.config)
        stated = re.search(r"([0-9a-f]{64})(\.json)?\Z", saved.config)
        if stated and oci.digest_of(data) != f"sha256:{stated[1]}":
            raise DamagedError(f"the image's config in {files.name} does not match its digest")
        images.append((saved, oci.decode(data, _ImageConfig, "the image's config")))

    wanted = architecture or host_architecture()
    if len(images) != 1:
        offered = sorted({config.platform for _, config in images})
        images = [each for each in images if each[1].platform == platform_name(wanted)]
        if not images:
            raise no_such_platform(files.name, offered, wanted)
    if len(images) > 1:
        tags = ", ".join(tag for saved, _ in images for tag in saved.repo_tags or ())
        raise UnsupportedError(
            f"{files.name} holds {len(images)} images ({tags})", "Save just one."
        )
    saved, config = images[0]
    return _flatten(
        config, [files.whole(path) for path in saved.layers or ()], files.name, architecture, spool
    )


def _flatten(
    config: _ImageConfig,
    layers: Sequence[_Layer],
    where: str,
    architecture: str | None,
    spool: Spool,
) -> Image:
    usable = [architecture] if architecture else ARCHITECTURES
    if config.os not in ("", "linux") or config.architecture not in ("", *usable):
        raise no_such_platform(where, [config.platform], architecture or host_architecture())
    diff_ids = config.rootfs.diff_ids or ()
    if len(diff_ids) != len(layers):
        raise DamagedError(
            f"{where} has {len(layers)} layers, but its config lists {len(diff_ids)}"
        )
    if len(layers) > MAX_LAYERS:
        raise UnsupportedError(f"{where} has more than {MAX_LAYERS} layers")

    root = new_folder()
    with report.progress("Reading the image", sum(layer.size for layer in layers)) as advance:
        for number, (layer, diff_id) in enumerate(zip(layers, diff_ids, strict=True), start=1):
            what = f"layer {number} of {where}"
            tar, digest = spool.add(report.counted(layer.blocks, advance), what)
            if digest != diff_id:
                raise DamagedError(f"{what} is cut short, or does not match its digest")
            apply_layer(root, tar.entries(what, whole=True))
    return Image(root, _settings(config.config or _Process()), config.architecture or None)


def _settings(process: _Process) -> Settings:
    stop_signal = None
    with suppress(ValueError):
        stop_signal = parse_signal(process.stop_signal or "")
    return Settings(
        entrypoint=process.entrypoint or None,
        cmd=process.cmd or None,
        env=tuple(each for each in process.env or () if each.find("=") > 0),
        workdir=process.working_dir or None,
        user=process.user or None,
        stop_signal=stop_signal,
    )
