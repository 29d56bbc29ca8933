"""The fields of smolvm's JSON that smolpack reads. Like smolvm, it ignores other keys."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from smolpack.errors import UnsupportedError
from smolpack.limits import MAX_LAYERS, MAX_PART, MAX_SMOLVM_CHAIN
from smolpack.platforms import ARCHITECTURES
from smolpack.smolfile.settings import Cpus, Gibibytes, Mebibytes
from smolpack.smolfile.values import Text, Texts

Size = Annotated[int, Meta(ge=0, le=MAX_PART)]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Asset(Struct):
    path: str
    size: Size
    sha256: str | None = None
    digest: str | None = None  # a layer's name, which need not be the digest of its bytes


class Assets(Struct):
    agent_rootfs: Asset
    layers: Annotated[tuple[Asset, ...], Meta(max_length=MAX_LAYERS)]
    storage_template: Asset | None = None
    storage_logical_size: Size | None = None
    overlay_template: Asset | None = None
    overlay_logical_size: Size | None = None
    workspace_seed: Asset | None = None


class DiskFile(Struct):
    asset: Asset
    format: Literal["raw", "qcow2"]


class Chain(Struct):
    role: str
    files: Annotated[tuple[DiskFile, ...], Meta(min_length=1, max_length=MAX_SMOLVM_CHAIN)]


class Workload(Struct):
    image: str | None = None
    user: Text | None = None
    overlay_owner: str | None = None


class Checkpoint(Struct):
    disks: Annotated[tuple[Chain, ...], Meta(max_length=8)]
    payload: Literal["assets", "chunked"] | None = None
    cpus: Cpus | None = None
    memory_mib: Mebibytes | None = None
    storage_gib: Gibibytes | None = None
    overlay_gib: Gibibytes | None = None
    state: Asset | None = None
    memory: Asset | None = None
    layout: Asset | None = None
    credential_ca: Asset | None = None
    network: dict[str, Any] | None = None
    workload: Workload | None = None
    packed_layers: Any = None


class Ports(Struct):
    start: int
    end: int


class EgressRule(Struct):
    action: str
    transport: str | None = None
    cidr: str | None = None
    ports: Ports | None = None


class Egress(Struct, kw_only=True):
    allowed_cidrs: Texts | None = None
    dns_filter_hosts: Texts | None = None
    block_private: Texts | bool | None = None  # a list gives the exceptions
    egress_rules: tuple[EgressRule, ...] | None = None


class Manifest(Egress, kw_only=True):
    platform: str
    cpus: Cpus
    mem: Mebibytes
    assets: Assets
    mode: Literal["container", "vm"] = "container"
    entrypoint: Texts | None = None
    cmd: Texts | None = None
    env: Texts | None = None
    workdir: Text | None = None
    user: Text | None = None
    secret_refs: dict[Text, dict[str, Text | None]] | None = None
    network: bool = False
    gpu: bool = False
    cuda: bool = False
    checkpoint: Checkpoint | None = None

    @property
    def architecture(self) -> str:
        system, _, rest = self.platform.partition("/")
        if system != "linux" or rest.partition("/")[0] not in ARCHITECTURES:
            raise UnsupportedError(
                f"the pack is for {self.platform[:80]!r}, not linux/amd64 or linux/arm64"
            )
        return rest.partition("/")[0]


class StoredFile(Struct):
    path: str
    size: Size
    chunks: tuple[Sha256 | None, ...]


class StoreIndex(Struct):
    version: Literal[1]
    chunk_size: Literal[1048576]
    manifest: Manifest
    files: tuple[StoredFile, ...]
