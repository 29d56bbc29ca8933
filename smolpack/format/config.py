"""The bundle config, whose digest is the bundle's id. spec/config.md defines it."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from smolpack.errors import DamagedError, UnsupportedError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.format.index import Extent
from smolpack.limits import GIB, MAX_CONFIG, MAX_KIT_PART, MAX_MODULES, MAX_PART, MAX_PARTS
from smolpack.platforms import ARCHITECTURES
from smolpack.smolfile.settings import Network, Settings
from smolpack.smolfile.values import Texts
from smolpack.support.failures import translated_errors
from smolpack_registry import oci

FORMAT = 1
KINDS = ("machine", "checkpoint")
PID1, HOST_PORTS, CHECK_SNI = "pid1", "host-ports", "check-sni"
FEATURES = frozenset({PID1, HOST_PORTS, CHECK_SNI})

KIT_PARTS = ("kernel", "initramfs")
MEMORY, DEVICES = "memory", "devices"
# The order in which a writer packs the parts. Any other parts follow, sorted by name.
PART_ORDER = (*KIT_PARTS, "rootfs", *WRITABLE_DISKS)

_UPGRADE = "Upgrade smolpack."

PartName = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9-]{0,31}\Z")]
ModuleName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_]{1,64}\Z")]


class PartRef(Struct, frozen=True):
    size: Annotated[int, Meta(ge=1, le=MAX_PART)]
    index: oci.Digest

    @classmethod
    def of(cls, root: Extent) -> "PartRef":
        return cls(root.size, "sha256:" + root.name.hex())

    @property
    def root(self) -> Extent:
        return Extent(self.size, bytes.fromhex(self.index.removeprefix("sha256:")))


class KitInfo(Struct, frozen=True):
    release: str
    # Each module in the initramfs, with the modules that must be loaded before it.
    modules: Annotated[dict[ModuleName, tuple[ModuleName, ...]], Meta(max_length=MAX_MODULES)]


class Step(Struct, frozen=True, omit_defaults=True):
    """The command or the tool call that a checkpoint was taken after."""

    command: tuple[str, ...]
    exit_code: int
    hosts: tuple[str, ...] = ()
    tool: str | None = None


class Lineage(Struct, frozen=True, omit_defaults=True):
    created: str
    parent: oci.Digest | None = None
    message: str | None = None
    machine: str | None = None
    # What a host must match to resume the saved RAM, if there is any.
    memory: dict[str, str] | None = None
    confidential: bool = False  # if set, the checkpoint must be encrypted to leave a library
    held_secrets: bool = False  # whether the machine's RAM has held secrets
    automatic: bool = False  # whether a schedule took it
    starts_chain: bool = False  # whether its parent is not a checkpoint of the same machine
    step: Step | None = None


class CachedSteps(Struct, frozen=True, omit_defaults=True):
    # For each step's key, the part that holds each of its disks.
    results: dict[str, dict[PartName, PartName]]
    sources: tuple[oci.Digest, ...] = ()  # the imported caches that these results build on


class Config(Struct, frozen=True, omit_defaults=True):
    format: int
    requires: tuple[str, ...]
    kind: str
    platform: oci.Platform
    parts: Annotated[dict[PartName, PartRef], Meta(max_length=MAX_PARTS)]
    kit: KitInfo
    settings: Settings
    smolfile: str | None = None
    init_ran: Texts = ()
    checkpoint: Lineage | None = None
    labels: dict[str, str] = {}
    # These two apply to a Dockerfile that has this bundle as its base.
    shell: Texts = ()
    onbuild: Texts = ()
    cache: CachedSteps | None = None  # set if this is a build cache, which cannot boot
    image_volumes: Texts = ()  # the requested volumes that only the image declares

    @property
    def architecture(self) -> str:
        return self.platform.architecture

    @property
    def has_saved_memory(self) -> bool:
        lineage = self.checkpoint
        return bool(lineage and lineage.memory) and {MEMORY, DEVICES} <= self.parts.keys()

    def part_names(self) -> list[str]:
        known = [name for name in PART_ORDER if name in self.parts]
        return known + sorted(self.parts.keys() - known)


def encode_config(config: Config) -> bytes:
    # Without these, a reader would start an init system as an ordinary process, or misread a rule.
    network = config.settings.network or Network()
    used = {
        PID1: config.settings.pid1,
        HOST_PORTS: network.names_ports,
        CHECK_SNI: network.check_sni,
    }
    features = {*config.requires}.difference(used).union(filter(used.get, used))
    data = oci.encode(replace(config, requires=tuple(sorted(features))))
    try:
        decode_config(data)
    except DamagedError as error:
        raise UnsupportedError(f"the bundle would not be valid: {error.message}") from None
    return data


def decode_config(data: bytes) -> Config:
    if len(data) > MAX_CONFIG:
        raise DamagedError(f"the bundle's config is larger than {MAX_CONFIG} bytes")
    with translated_errors():
        document = oci.parse_json(data, "the bundle's config")
        _check_version(document)
        config = oci.convert(document, Config, "the bundle's config")
    if config.kind not in KINDS:
        raise UnsupportedError(
            f"the bundle is a {config.kind!r}, not a machine or a checkpoint", _UPGRADE
        )
    if config.platform.os != "linux" or config.architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"the bundle is for {str(config.platform)!r}, not linux/amd64 or linux/arm64"
        )
    _check_parts(config.parts)
    for disks in config.cache.results.values() if config.cache else ():
        if not ("rootfs" in disks and config.parts.keys() >= {*disks.values()}):
            raise DamagedError("the build cache lists a result that it does not have")
    return config


class Outline(Struct, frozen=True):
    """The few fields that are needed to list a bundle, and to find its chunks."""

    format: int
    requires: tuple[str, ...]
    kind: str
    platform: oci.Platform
    parts: dict[str, PartRef]
    cache: CachedSteps | None = None


def decode_outline(data: bytes) -> Outline | Config:
    """Decode a config that was checked when it was stored, several times faster than in full."""
    with suppress(msgspec.MsgspecError, RecursionError, UnicodeDecodeError):
        outline = msgspec.json.decode(data, type=Outline)
        is_known = outline.format == FORMAT and FEATURES.issuperset(outline.requires)
        if is_known and outline.kind in KINDS and outline.parts.keys() >= {*KIT_PARTS, "rootfs"}:
            return outline
    return decode_config(data)  # which explains the problem


def _check_version(document: Any) -> None:
    """Check the version before other fields, since a newer config may have different ones."""
    fields = document if isinstance(document, dict) else {}
    version, requires = fields.get("format"), fields.get("requires")
    if type(version) is not int or version < 1:
        raise DamagedError("the bundle's config has no format version")
    if version > FORMAT:
        raise UnsupportedError(
            f"the bundle has format {version}, and this smolpack reads format {FORMAT}", _UPGRADE
        )
    if isinstance(requires, list) and (unknown := sorted(set(map(str, requires)) - FEATURES)):
        raise UnsupportedError(
            f"the bundle requires features that this smolpack lacks: {unknown}", _UPGRADE
        )


def _check_parts(parts: dict[str, PartRef]) -> None:
    for name in (*KIT_PARTS, "rootfs"):
        if name not in parts:
            raise DamagedError(f"the bundle has no {name}")
    for name, part in parts.items():
        if name in (*KIT_PARTS, DEVICES) and part.size > MAX_KIT_PART:
            raise DamagedError(f"the bundle's {name} is larger than {MAX_KIT_PART} bytes")
        if name in WRITABLE_DISKS and part.size % GIB:
            raise DamagedError(f"the bundle's {name} is not a whole number of GiB")
