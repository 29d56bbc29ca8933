"""The last 64 bytes of a smolvm file: `payload | manifest | footer`."""

import struct
from typing import NamedTuple

from smolpack.errors import DamagedError, UnsupportedError

MAGIC = b"SMOLPACK"
VERSIONS = range(1, 5)

_LAYOUT = struct.Struct("<8sIQQQQQI8x")
SIZE = _LAYOUT.size


class Footer(NamedTuple):
    version: int
    stub_size: int  # of the program that a single-file pack starts with
    payload_offset: int
    payload_size: int
    manifest_offset: int
    manifest_size: int
    crc: int  # zlib's CRC-32 of the payload and then the manifest


def encode_footer(footer: Footer) -> bytes:
    return _LAYOUT.pack(MAGIC, *footer)


def decode_footer(data: bytes, file_size: int, what: str) -> Footer:
    if len(data) != SIZE or not data.startswith(MAGIC):
        raise DamagedError(f"{what} does not end as a smolvm file does")
    footer = Footer(*_LAYOUT.unpack(data)[1:])
    if footer.version not in VERSIONS:
        raise UnsupportedError(
            f"{what} is a smolvm file of version {footer.version}, "
            f"and smolpack reads versions {VERSIONS[0]} to {VERSIONS[-1]}"
        )
    payload_end = footer.payload_offset + footer.payload_size
    manifest_end = footer.manifest_offset + footer.manifest_size
    if payload_end > footer.manifest_offset or manifest_end > file_size - SIZE:
        raise DamagedError(f"{what} is damaged or cut short: its footer does not fit it")
    return footer
