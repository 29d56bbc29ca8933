"""Reads a container image into a file tree and settings, and detects its architecture."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from smolpack.builder.spool import Spool
from smolpack.bundle.resolve import PlatformManifest, list_platform_manifests
from smolpack.errors import BuildError, DamagedError, UnsupportedError
from smolpack.format.manifest import (
    IMAGE_CONFIG_TYPES,
    describe,
    is_bundle,
    no_such_platform,
    real_type,
)
from smolpack.fs.layers import apply_layer
from smolpack.fs.tally import Tally
from smolpack.fs.tree import Node, new_folder, resolve, tree_digest, walk
from smolpack.limits import MAX_BUILD_SETTINGS, MAX_IMAGE_JSON, MAX_LAYERS
from smolpack.platforms import ARCHITECTURES, host_architecture, platform_name
from smolpack.smolfile.settings import Count, Health, Requests, Settings
from smolpack.smolfile.syntax import parse_ports, parse_signal
from smolpack.smolfile.values import Text, Texts
from smolpack.support import report
from smolpack.support.text import printable
from smolpack_registry import oci
from smolpack_registry.errors import StoreError
from smolpack_registry.store import Source, fetch_blob

DEFAULT_SHELL = ("/bin/sh", "-c")
ELF_HEADER = 20  # enough bytes to identify a program's CPU

_ELF_MACHINES = {
    3: "386",
    8: "mips",
    21: "ppc64",
    22: "s390x",
    40: "arm",
    62: "amd64",
    183: "arm64",
    243: "riscv64",
}
_RUNS_ON = {"386": "amd64"}
_PROGRAM_FOLDERS = ((b"bin",), (b"usr", b"bin"), (b"sbin",), (b"usr", b"local", b"bin"))
_SAMPLE = 64

_DOCKERS_START_INTERVAL = 5.0
# Images that run systemd declare these to get what every machine already has.
_NEVER_ON_DISK = r"/(?:run|run/lock|(?:proc|sys|dev)(?:/.*)?)"
_MAX_CANDIDATES = 16  # each costs two requests

_Nanoseconds = Annotated[int, msgspec.Meta(ge=0)]


class BundleFoundError(UnsupportedError):
    """The manifest that was read as an image's is a bundle's."""


def elf_architecture(header: bytes) -> str | None:
    if len(header) < ELF_HEADER or not header.startswith(b"\x7fELF"):
        return None
    machine = int.from_bytes(header[18:20], "little" if header[5] == 1 else "big")
    return _ELF_MACHINES.get(machine, f"ELF machine {machine}")


def settle_architecture(root: Node, stated: str | None, where: str) -> str:
    """Choose the architecture, and check it against the image's programs.

    `stated` is the image's label or the user's request. Without it, the programs decide, and
    failing that the host does.
    """
    headers = (node.content.read(0, ELF_HEADER) for node in _executables(root))
    sample = itertools.islice(filter(None, map(elf_architecture, headers)), _SAMPLE)
    counts = Counter(_RUNS_ON.get(each, each) for each in sample)
    if not counts:
        return stated or host_architecture()
    found = counts.most_common(1)[0][0]
    target = stated or (found if found in ARCHITECTURES else host_architecture())
    # A few foreign programs, such as a user-mode emulator, do not change the architecture.
    if 4 * counts[target] < counts[found]:
        raise BuildError(
            f"the programs in {where} are for {found}, not {platform_name(target)}",
            f"Use an image that was made for {target}.",
        )
    return target


def _executables(root: Node) -> Iterator[Node]:
    folders = filter(None, (resolve(root, path) for path in _PROGRAM_FOLDERS))
    usual = [folder.children[name] for folder in folders for name in sorted(folder.children)]
    nodes = usual if any(node.is_file for node in usual) else (node for _, node, _ in walk(root))
    return (
        node for node in nodes if node.is_file and node.mode & 0o111 and node.size >= ELF_HEADER
    )


class Details(msgspec.Struct, frozen=True):
    """What a Dockerfile inherits from its base, apart from the plain settings."""

    labels: dict[str, str] = {}
    shell: Texts = ()
    onbuild: Texts = ()
    ports: Texts = ()
    volumes: Texts = ()
    health: Health | None = None
    users_volumes: Texts = ()  # those of `volumes` that a base bundle's own Smolfile requested

    @property
    def settings(self) -> Settings:
        health = self.health
        if health and health.startup_grace and not health.startup_interval:
            health = msgspec.structs.replace(health, startup_interval=_DOCKERS_START_INTERVAL)
        volumes = tuple(each for each in self.volumes if not re.fullmatch(_NEVER_ON_DISK, each))
        return Settings(health=health, requests=Requests(volumes, self.ports))


@dataclass
class Image:
    """An image. Its files are read at first use, so a build that is cached never reads them."""

    read_root: Callable[[], Node]
    settings: Settings
    architecture: str | None  # as labelled
    identify: Callable[[], object]  # returns something that changes whenever the files do
    details: Callable[[], Details]
    # For provenance: what its reference named, and last the manifest or id of this platform.
    digests: tuple[str, ...] = ()
    plain_details: Callable[[], Details] = Details  # those that apply without a Dockerfile

    @classmethod
    def of_tree(
        cls,
        root: Node,
        settings: Settings | None = None,
        architecture: str | None = None,
        details: Details | None = None,
    ) -> Self:
        identify = cache(partial(tree_digest, root))
        return cls(
            lambda: root,
            settings or Settings(),
            architecture,
            identify,
            lambda: details or Details(),
        )

    @cached_property
    def root(self) -> Node:
        return self.read_root()


class _Process(msgspec.Struct, rename="pascal"):
    env: Texts | None = None
    user: Text | None = None
    working_dir: Text | None = None
    entrypoint: Texts | None = None
    cmd: Texts | None = None
    stop_signal: str | None = None
    # These are checked as `_Extras`, and only when they are used.
    labels: Any = None
    shell: Any = None
    on_build: Any = None
    exposed_ports: Any = None
    volumes: Any = None
    healthcheck: Any = None


class _Healthcheck(msgspec.Struct, rename="pascal"):
    test: Texts | None = None
    interval: _Nanoseconds = 0
    timeout: _Nanoseconds = 0
    start_period: _Nanoseconds = 0
    start_interval: _Nanoseconds = 0
    retries: Count = 0


class _Extras(msgspec.Struct, rename="pascal"):
    labels: dict[str, str] | None = None
    shell: Texts | None = None
    on_build: Texts | None = None
    exposed_ports: dict[Text, Any] | None = None
    volumes: dict[Text, Any] | None = None
    healthcheck: _Healthcheck | None = None


class _Rootfs(msgspec.Struct):
    type: str = "layers"
    diff_ids: tuple[str, ...] | None = None


class ImageConfig(msgspec.Struct):
    rootfs: _Rootfs
    os: str = ""
    architecture: str = ""
    config: _Process | None = None

    @property
    def platform(self) -> str:
        return f"{self.os or 'linux'}/{self.architecture or 'unknown'}"

    @property
    def settings(self) -> Settings:
        return _settings(self.config or _Process())


class Layer(NamedTuple):
    size: int
    blocks: Iterable[bytes]


def read_oci_image(
    source: Source, reference: str | None, where: str, architecture: str | None, spool: Spool
) -> Image:
    manifest, config, digests = _choose(
        source, reference, where, architecture or host_architecture()
    )

    def blocks(blob: oci.Descriptor) -> Iterator[bytes]:
        yield from oci.verified(blob, source.read_blob(blob))

    for blob in manifest.layers or ():
        if not re.search(r"\.tar([.+](gzip|zstd))?\Z", blob.media_type):
            raise UnsupportedError(f"{where} has a layer of type {blob.media_type}, not a tar")
    layers = [Layer(blob.size, blocks(blob)) for blob in manifest.layers or ()]
    return flatten(config, layers, where, architecture, spool, digests)


def _choose(
    source: Source, reference: str | None, where: str, architecture: str
) -> tuple[oci.Manifest, ImageConfig, tuple[str, str]]:
    """Choose the image for the architecture, or else one with no platform in the index."""
    digest, entries = list_platform_manifests(source, reference)
    target = platform_name(architecture)
    stated = sorted((each for each in entries if str(each.platform) == target), key=_cpu_level)
    candidates = [*stated, *(each for each in entries if each.platform is None)]
    if not candidates:
        raise no_such_platform(
            where, sorted({str(each.platform) for each in entries}), architecture
        )
    images: list[tuple[oci.Manifest, ImageConfig, tuple[str, str]]] = []
    for entry in candidates[:_MAX_CANDIDATES]:
        manifest = entry.read(source)
        if is_bundle(manifest) and not images:
            raise BundleFoundError(f"{where} is {describe(manifest)}, not a container image")
        if real_type(manifest.config) in IMAGE_CONFIG_TYPES:
            data = fetch_blob(source, manifest.config, MAX_IMAGE_JSON)
            config = oci.decode(data, ImageConfig, "the image's config")
            images.append((manifest, config, (digest, entry.digest)))
            if entry.platform or images[-1][1].platform == target:
                return images[-1]
    if not images:
        raise UnsupportedError(f"{where} is {describe(manifest)}, not a container image")
    return images[0]


def _cpu_level(entry: PlatformManifest) -> str:
    """Sort by CPU level (amd64 v1 to v4, arm64 v8 to v9). The lowest runs on the most hosts."""
    return (entry.platform and entry.platform.variant) or ""


def flatten(
    config: ImageConfig,
    layers: Sequence[Layer],
    where: str,
    architecture: str | None,
    spool: Spool,
    digests: tuple[str, ...] = (),
) -> Image:
    usable = [architecture] if architecture else ARCHITECTURES
    if config.os not in ("", "linux") or config.architecture not in ("", *usable):
        raise no_such_platform(where, [config.platform], architecture or host_architecture())
    if config.rootfs.type != "layers":
        raise UnsupportedError(f"{where} has a rootfs of type {config.rootfs.type!r}, not layers")
    diff_ids = config.rootfs.diff_ids or ()
    if len(diff_ids) != len(layers):
        raise DamagedError(
            f"{where} has {len(layers)} layers, but its config lists {len(diff_ids)}"
        )
    if len(layers) > MAX_LAYERS:
        raise UnsupportedError(f"{where} has more than {MAX_LAYERS} layers")

    process = config.config or _Process()
    check_settings_fit(settings := _settings(process))
    read_root = partial(_apply_layers, layers, diff_ids, where, spool)
    details, plain = partial(_details, process, where), partial(_plain_details, process, where)
    return Image(
        read_root, settings, config.architecture or None, lambda: diff_ids, details, digests, plain
    )


def _apply_layers(
    layers: Sequence[Layer], diff_ids: Sequence[str], where: str, spool: Spool
) -> Node:
    root, tally = new_folder(), Tally()
    with report.progress("Reading the image", sum(layer.size for layer in layers)) as advance:
        for number, (layer, diff_id) in enumerate(zip(layers, diff_ids, strict=True), start=1):
            what = f"layer {number} of {where}"
            blocks = report.counted(layer.blocks, advance)
            tar, digest = spool.add(blocks, what, oci.algorithm_of(diff_id))
            if digest != diff_id:
                raise DamagedError(f"{what} is truncated, or does not match its digest")
            apply_layer(root, spool.entries_of_image(tar, what, whole=True), tally)
    return root


def check_settings_fit(settings: Settings, smolfile: str | None = None) -> None:
    """Check the size of the settings early, so that a build does not fail at its last step."""
    if (size := len(oci.encode((settings, smolfile)))) > MAX_BUILD_SETTINGS:
        raise UnsupportedError(
            f"the settings take {size} bytes, and a bundle has room for {MAX_BUILD_SETTINGS}",
            "Put large values in files, and not in the image's or the Smolfile's variables.",
        )


def _settings(process: _Process) -> Settings:
    stop_signal = None
    with suppress(ValueError):
        stop_signal = parse_signal(process.stop_signal or "")
    return Settings(
        # Docker treats [""] as no entrypoint, and images use that to clear their base's.
        entrypoint=None if process.entrypoint == ("",) else process.entrypoint or None,
        cmd=process.cmd or None,
        env=tuple(each for each in process.env or () if each.find("=") > 0),
        workdir=process.working_dir or None,
        user=process.user or None,
        stop_signal=stop_signal,
    )


def _details(process: _Process, where: str) -> Details:
    extras = oci.convert(msgspec.to_builtins(process), _Extras, f"the config of {where}")
    check, shell = extras.healthcheck or _Healthcheck(), extras.shell or ()
    kind, *words = check.test or ("NONE",)
    times = check.interval, check.timeout, check.start_period, check.start_interval
    interval, timeout, grace, early = (each / 1e9 or None for each in times)
    command = (*(shell or DEFAULT_SHELL), *words) if kind == "CMD-SHELL" else tuple(words)
    has_check = kind in ("CMD", "CMD-SHELL") and words
    return Details(
        extras.labels or {},
        shell,
        extras.on_build or (),
        tuple(map(exposed_port, extras.exposed_ports or ())),
        tuple(volume_path(each) for each in extras.volumes or () if ":" not in each),
        Health(command, interval, timeout, grace, check.retries or None, early)
        if has_check
        else None,
    )


def _plain_details(process: _Process, where: str) -> Details:
    """Return the volumes and the health check. An image runs without them, so errors are notes."""
    wanted = _Process(shell=process.shell, volumes=process.volumes, healthcheck=process.healthcheck)
    try:
        details = _details(wanted, where)
    except StoreError as error:
        report.note(f"the image's VOLUME and HEALTHCHECK are ignored: {printable(str(error))}")
        return Details()
    return Details(volumes=details.volumes, health=details.health)


def volume_path(text: str) -> str:
    return "/" + posixpath.normpath(posixpath.join("/", text)).lstrip("/")


def exposed_port(text: str) -> str:
    """Turn a port that an image exposes into a request. It raises ValueError for a bad one."""
    ports, _, protocol = text.lower().partition("/")
    request = ports.rpartition(":")[2] + (f"/{protocol}" if protocol not in ("", "tcp") else "")
    parse_ports(request)
    return request
