"""Exports a bundle as a smolvm container-mode pack: `payload | manifest | footer`."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Network
from pathlib import Path
from typing import BinaryIO

import zstandard

from smolpack.errors import UsageError
from smolpack.format.config import Config
from smolpack.fs.overlay import WORKSPACE, View, walk
from smolpack.fs.tar import BLOCK, is_tar
from smolpack.interop.export_tar import END, Omissions, member_header, padding, tar_of
from smolpack.interop.smolvm_file import Footer, encode_footer
from smolpack.limits import MIB
from smolpack.network.addresses import parse_cidr
from smolpack.smolfile.settings import Network
from smolpack.support import report

Rule = dict[str, object]

_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
_LOCAL = ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")
# smolpack's guests can never reach these, and smolvm's block_private may not cover them.
_NEVER = ("168.63.129.16/32", "192.0.0.0/24", "::/0")
_DNS_PORTS = (53, 853)
_NAME = r"[a-z0-9_-]+(\.[a-z0-9_-]+)*"
_ADDRESS = r"[0-9]+(\.[0-9]+){3}"

_AGENT, _SEED = "agent-rootfs.tar", "layers/workspace-seed/workspace.tar"
_SMOLVM_VERSION = "1.37.3"  # for a version below 1.8.1, smolvm would drop the files' owners
_DEFAULT_CPUS, _DEFAULT_MEMORY = 4, 8192  # smolvm's defaults for a pack
# A zstd frame with a 1 KiB window and one stored block, so its size is known before its content.
_STORED_FRAME = zstandard.FRAME_HEADER + b"\0\0" + (BLOCK << 3 | 1).to_bytes(3, "little")


def egress_fields(network: Network | None) -> dict[str, object]:
    if network is None:
        return {"network": False}
    # A bundle can only request a private range, but a pack would grant it, so it is dropped.
    dropped = list(network.allow_private)
    denied = [str(parse_cidr(each)) for each in network.deny_cidrs]
    rules: list[Rule] = [{"cidr": each, "action": "deny"} for each in (*denied, *_NEVER)]
    fields: dict[str, object] = {"network": True, "block_private": [], "egress_rules": rules}
    if network.check_sni:
        report.note("the pack has no network, since smolvm cannot check TLS server names")
        return {"network": False}
    if not network.is_open:
        names, addresses = _names(network, dropped)
        cidrs = _public([*(network.allow_cidrs or ()), *addresses], dropped)
        if _lists_names(network):
            rules += [_rule("deny", "tcp", ports=(port, port)) for port in _DNS_PORTS]
        rules += _udp_rules(network, dropped)
        fields |= {"dns_filter_hosts": names} | ({"allowed_cidrs": cidrs} if cidrs else {})
        if not names and not cidrs:
            report.note(
                "the pack has no network, since smolvm may treat an empty list as unrestricted"
            )
            fields = {"network": False}
        elif not names:
            report.note("with only addresses listed, smolvm may still answer DNS queries for names")
    if dropped:
        report.note(f"the pack does not allow {', '.join(dropped)}, which the bundle requests")
    return fields


def _lists_names(network: Network) -> bool:
    return network.allow_hosts is not None or network.allow_host_patterns is not None


def _names(network: Network, dropped: list[str]) -> tuple[list[str], list[str]]:
    """Return names and addresses. smolvm uses `name` (with subdomains), `=name` or `*.name`."""
    names, addresses = [], []
    for mark, listed in (("", network.allow_hosts), ("=", network.allow_host_patterns)):
        for name in (each.lower().removesuffix(".") for each in listed or ()):
            if re.fullmatch(_ADDRESS, name):
                addresses.append(name)
            elif re.fullmatch(_NAME, name):
                names.append(mark + name)
            elif mark and re.fullmatch(rf"\*\.{_NAME}", name):
                names.append(name)
            else:
                dropped.append(name)
    return names, addresses


def _udp_rules(network: Network, dropped: list[str]) -> list[Rule]:
    """Return rules that allow only the listed UDP. Denials come first, as smolvm orders them."""
    allowed: list[Rule] = []
    for text in network.allow_udp:
        match = re.fullmatch(r"([0-9.]+|.*/[0-9]+):([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
        ports = (int(match[2]), int(match[3] or match[2])) if match else None
        if ports and not ports[0] <= ports[1] < 1 << 16:
            dropped.append(text)
            continue
        for cidr in _public([match[1] if match else text], dropped):
            allowed.append(_rule("allow", "udp", cidr, ports))
    denied = [_rule("deny", "udp", cidr) for cidr in (*_PRIVATE, *_LOCAL)]
    if _lists_names(network):
        denied += [_rule("deny", "udp", ports=(port, port)) for port in _DNS_PORTS]
    return [*(denied if allowed else ()), *allowed, _rule("deny", "udp")]


def _rule(
    action: str, transport: str, cidr: str = "0.0.0.0/0", ports: tuple[int, int] | None = None
) -> Rule:
    limited = {"ports": {"start": ports[0], "end": ports[1]}} if ports else {}
    return {"transport": transport, "cidr": cidr, **limited, "action": action}


def _public(cidrs: Iterable[str], dropped: list[str]) -> list[str]:
    kept = []
    for text in cidrs:
        listed = parse_cidr(text)
        if isinstance(listed, IPv4Network) and not any(
            listed.subnet_of(IPv4Network(each)) for each in (*_PRIVATE, *_LOCAL)
        ):
            kept.append(str(listed))
        else:
            dropped.append(text)
    return kept


class _Payload:
    """A tar in zstd frames. A member's header is written after its data, once its size is known."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._compressor = zstandard.ZstdCompressor(level=3)

    def add(self, blocks: Iterable[bytes], name: str) -> tuple[dict[str, object], str]:
        """Add a member, and return its asset and digest. The hex digest replaces `{}` in `name`."""
        file, frame = self._file, self._compressor.compressobj()
        start, hasher, size = file.tell(), hashlib.sha256(), 0
        file.write(_STORED_FRAME + bytes(BLOCK))
        for block in blocks:
            hasher.update(block)
            size += len(block)
            file.write(frame.compress(block))
        file.write(frame.compress(padding(size)) + frame.flush())
        name = name.format(hasher.hexdigest())
        file.seek(start + len(_STORED_FRAME))
        file.write(member_header(name, size))
        file.seek(0, os.SEEK_END)
        return {"path": name, "size": size}, f"sha256:{hasher.hexdigest()}"

    def finish(self) -> int:
        self._file.write(self._compressor.compress(END))
        return self._file.tell()


def write_pack(
    file: BinaryIO,
    view: View,
    config: Config,
    name: str,
    agent: Path | None,
    omitted: Omissions,
    advance: report.Advance,
) -> str:
    """Write the pack, and return the digest of its layer."""
    egress = egress_fields(config.settings.network)
    payload = _Payload(file)
    assets: dict[str, object] = {"libraries": []}
    assets["agent_rootfs"], _ = payload.add(_agent_tar(agent), _AGENT)

    blocks = report.counted(tar_of(walk(view.root), omitted), advance)
    layer, digest = payload.add(blocks, "layers/{}.tar")
    assets["layers"] = [{"digest": digest, **layer}]
    # smolvm can mount a /workspace of its own over the layer's, and fills that from a seed.
    workspace = view.get(WORKSPACE)
    if workspace.names():
        again = Omissions(allowed=True)  # already reported for the layer
        seed = tar_of(walk(workspace), again, workspace.path, is_layer=False)
        assets["workspace_seed"], _ = payload.add(report.counted(seed, advance), _SEED)
    size = payload.finish()

    manifest = {
        "mode": "container",
        "image": name,
        "digest": digest,
        "image_size": layer["size"],
        **_settings(config),
        **egress,
        "smolvm_version": _SMOLVM_VERSION,
        "assets": assets,
    }
    manifest_size = file.write(json.dumps(manifest, indent=2).encode())
    # Older readers would ignore the network limits, so use version 4, which they reject.
    version = 4 if egress["network"] else 1
    file.write(encode_footer(Footer(version, 0, 0, size, size, manifest_size, _crc(file))))
    return digest


def _settings(config: Config) -> dict[str, object]:
    settings = config.settings
    fields = {
        "platform": str(config.platform),
        "entrypoint": settings.entrypoint,
        "cmd": settings.cmd,
        "env": settings.env,
        "workdir": settings.workdir,
        "user": settings.user,
        "cpus": settings.cpus or _DEFAULT_CPUS,
        "mem": settings.memory or _DEFAULT_MEMORY,
    }
    return {key: value for key, value in fields.items() if value}


def _agent_tar(path: Path | None) -> Iterator[bytes]:
    if path is None:
        report.note(
            "the pack has no agent: `smolvm machine create --from` imports it, "
            "but `smolvm pack run` needs one made with --agent-rootfs"
        )
        yield END
        return
    not_an_agent = UsageError(
        f"{path} is not a tar of smolvm's agent", "Pass smolvm's agent-rootfs.tar or .tar.zst."
    )
    if path.is_dir():
        raise not_an_agent
    with path.open("rb") as file:
        is_packed = file.peek(4).startswith(zstandard.FRAME_HEADER)
        unpacker = zstandard.ZstdDecompressor()
        source = unpacker.stream_reader(file, read_across_frames=True) if is_packed else file
        try:
            block, tail = source.read(MIB), b""
            if not is_tar(block[:BLOCK]):
                raise not_an_agent
            while block:
                yield block
                tail, block = (tail + block)[-len(END) :], source.read(MIB)
        except zstandard.ZstdError:
            raise not_an_agent from None
        if tail != END:
            raise not_an_agent


def _crc(file: BinaryIO) -> int:
    file.flush()
    crc = 0
    with open(file.name, "rb") as written:
        while block := written.read(MIB):
            crc = zlib.crc32(block, crc)
    return crc
