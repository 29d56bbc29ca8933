"""Tars as short inputs, whose checksums are repaired so that a changed header is still read."""

_BLOCK = 512


def with_checksums(data):
    data = bytearray(data + bytes(-len(data) % _BLOCK))
    for at in range(0, len(data), _BLOCK):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + _BLOCK])
    return bytes(data)


def trimmed(tar):
    """Without the padding after its end marker."""
    size = len(tar.rstrip(b"\0"))
    return tar[: size + -size % _BLOCK + 2 * _BLOCK]
