"""Which CPU an image's programs are for, whatever its label says."""

import itertools
from collections import Counter
from collections.abc import Iterator

from smolpack.errors import BuildError
from smolpack.fs.tree import Node, resolve, walk
from smolpack.platforms import ARCHITECTURES, host_architecture, platform_name

ELF_HEADER = 20  # the bytes that tell a program's CPU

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


def elf_architecture(header: bytes) -> str | None:
    if len(header) < ELF_HEADER or not header.startswith(b"\x7fELF"):
        return None
    machine = int.from_bytes(header[18:20], "little" if header[5] == 1 else "big")
    return _ELF_MACHINES.get(machine, f"ELF machine {machine}")


def settle_architecture(root: Node, stated: str | None, where: str) -> str:
    """`stated` is the label or the request. With neither, the programs decide, or the host."""
    headers = (node.content.read(0, ELF_HEADER) for node in _executables(root))
    sample = itertools.islice(filter(None, map(elf_architecture, headers)), _SAMPLE)
    counts = Counter(_RUNS_ON.get(each, each) for each in sample)
    if not counts:
        return stated or host_architecture()
    found = counts.most_common(1)[0][0]
    wanted = stated or (found if found in ARCHITECTURES else host_architecture())
    # A few strays, such as a user-mode emulator, do not make it an image for their CPU.
    if 4 * counts[wanted] < counts[found]:
        raise BuildError(
            f"the programs in {where} are for {found}, not {platform_name(wanted)}",
            f"Use an image that was made for {wanted}.",
        )
    return wanted


def _executables(root: Node) -> Iterator[Node]:
    folders = filter(None, (resolve(root, path) for path in _PROGRAM_FOLDERS))
    usual = [folder.children[name] for folder in folders for name in sorted(folder.children)]
    nodes = usual if any(node.is_file for node in usual) else (node for _, node, _ in walk(root))
    return (
        node for node in nodes if node.is_file and node.mode & 0o111 and node.size >= ELF_HEADER
    )
