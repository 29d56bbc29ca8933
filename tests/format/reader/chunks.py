"""spec/chunks.md and spec/transport.md: tables, frames and pages."""

import hashlib
import io
import struct
from collections import Counter
from functools import cache

import zstandard

from .rules import RefusedError, require, within

HOLE = bytes(32)


def table_rows(table, pack_sizes):
    """Yields each chunk's name, with its pack's digest and its frame's offset and size."""
    stream = io.BytesIO(table)

    def take(layout):
        data = stream.read(struct.calcsize(layout))
        require(len(data) == struct.calcsize(layout), "a table is cut short")
        return struct.unpack(layout, data)

    magic, packs = take("<4sI")
    require(magic == b"SPTB", "not a table")
    for _ in range(packs):
        pack, frames = take("<32sI")
        pack, offset = "sha256:" + pack.hex(), 0
        require(frames >= 1, "a pack has no frames")
        for _ in range(frames):
            name, size = take("<32sI")
            require(size >= 1, "a frame is empty")
            within(size, "Bytes that a table gives")
            if pack in pack_sizes:
                yield name, (pack, offset, size)
            offset += size
        require(pack_sizes.get(pack, offset) == offset, "frames do not add up to their pack")
    require(not stream.read(), "bytes follow a table's last pack")


def decompress(name, frame):
    within(len(frame), "Bytes in a frame")
    try:
        header = zstandard.get_frame_parameters(frame)
        require(header.content_size >= 1 and not header.dict_id, "a frame's header is wrong")
        within(header.content_size, "Bytes in a chunk")
        chunk = zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise RefusedError(f"not one frame: {error}") from None
    require(hashlib.sha256(chunk).digest() == name, "a chunk does not have its name")
    return chunk


def _page(chunk, name, size, level):
    page = chunk(name)
    require(page[:4] == b"SPIX" and len(page) > 8 and len(page) % 40 == 8, "not a page")
    own_level = int.from_bytes(page[4:8], "little")
    entries = list(struct.iter_unpack("<Q32s", page[8:]))
    within(own_level, "Level of a page")
    within(len(entries), "Entries in a page")
    require(level in (None, own_level), "a page is at the wrong level")
    require(all(covered for covered, _ in entries), "an entry covers nothing")
    require(sum(covered for covered, _ in entries) == size, "a page's sizes do not add up")
    return own_level, entries


def count_entries(chunk, root, size):
    """By level. A shared page counts each time that it is used, but is read only once."""

    @cache
    def beneath(name, size, level):
        level, entries = _page(chunk, name, size, level)
        counts = Counter({level: len(entries)})
        for covered, child in entries:
            if child != HOLE and level > 0:
                counts += beneath(child, covered, level - 1)
        return counts

    return beneath(root, size, None)


def walk(chunk, name, size, level=None):
    """Yields the size and name of each chunk and hole beneath a page."""
    level, entries = _page(chunk, name, size, level)
    for covered, child in entries:
        if child == HOLE or level == 0:
            yield covered, child
        else:
            yield from walk(chunk, child, covered, level - 1)
