"""Makes an empty qcow2 overlay. Doing it here saves starting `qemu-img`, and needing it."""

import struct
from pathlib import Path

from smolpack.support.files import write_at

_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
_BYTES_PER_L1_ENTRY = _CLUSTER // 8 * _CLUSTER
_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")
_REFCOUNT_TABLE, _REFCOUNT_BLOCK, _L1_TABLE = (_CLUSTER * n for n in (1, 2, 3))


def create_overlay(path: Path, size: int) -> None:
    """It names no backing file. The launcher tells QEMU what lies beneath."""
    l1_entries = -(-size // _BYTES_PER_L1_ENTRY)
    cluster_count = _L1_TABLE // _CLUSTER + -(-l1_entries * 8 // _CLUSTER)
    header = _HEADER.pack(
        *(b"QFI\xfb", 3, 0, 0, _CLUSTER_BITS, size, 0, l1_entries, _L1_TABLE, _REFCOUNT_TABLE, 1),
        *(0, 0, 0, 0, 0),  # no snapshots, and no features
        *(4, _HEADER.size),  # reference counts have 2 ** 4 bits
    )
    with path.open("wb") as file:
        file.truncate(cluster_count * _CLUSTER)
        write_at(file.fileno(), header, 0)
        write_at(file.fileno(), struct.pack(">Q", _REFCOUNT_BLOCK), _REFCOUNT_TABLE)
        write_at(file.fileno(), struct.pack(">H", 1) * cluster_count, _REFCOUNT_BLOCK)
