"""Writes layouts byte by byte, so that each can break one rule of the spec, or stretch one."""

import hashlib
import json
import struct

import zstandard

from helpers import LayoutMaker, digest

TYPE = "application/vnd.smolpack."
HOLE = bytes(32)


def compact(document):
    return json.dumps(document, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def name(chunk):
    return hashlib.sha256(chunk).digest()


def page(level, *entries):
    """Each entry is a size, and the bytes of a chunk or a page, or None for a hole."""
    rows = (struct.pack("<Q32s", size, name(it) if it else HOLE) for size, it in entries)
    return b"SPIX" + struct.pack("<I", level) + b"".join(rows)


def tower(chunk, levels, width=1):
    """The keywords for an index whose every page names the one below, `width` times."""
    chunks, size = [chunk], len(chunk)
    for level in range(levels):
        chunks.append(page(level, *[(size, chunks[-1])] * width))
        size *= width
    return {"chunks": chunks, "size": size}


HELLO = b"hello\n"
ROOT = page(0, (6, HELLO), (10, None))


def _same(value):
    return value


def craft(
    chunks=(HELLO, ROOT),
    size=16,
    frame=zstandard.compress,
    table=_same,
    config=_same,
    text=_same,
    manifest=_same,
    top=lambda layout, entry: entry,
    folder="layout",
):
    """The last chunk is the root of every part. Each function gives what to write in place of
    the sound thing that it is passed: `text` is the config's bytes, and `top` what is tagged."""
    layout, frames = LayoutMaker(folder), [frame(chunk) for chunk in chunks]
    pack = b"".join(frames)
    rows = [name(c) + struct.pack("<I", len(f)) for c, f in zip(chunks, frames, strict=True)]
    listing = b"SPTB\1\0\0\0" + name(pack) + struct.pack("<I", len(rows)) + b"".join(rows)
    kit = {"size": size, "index": digest(chunks[-1])}
    document = {
        "format": 1,
        "requires": [],
        "kind": "machine",
        "platform": {"os": "linux", "architecture": "arm64"},
        "parts": dict.fromkeys(("kernel", "initramfs", "rootfs"), kit),
        "kit": {"release": "0", "modules": {}},
        "settings": {},
    }
    described = layout.blob(TYPE + "config.v1+json", text(compact(config(document))))
    sound = {
        "schemaVersion": 2,
        "config": described,
        "layers": [
            layout.blob(TYPE + "table.v1", table(listing)),
            layout.blob(TYPE + "pack.v1+zstd", pack),
        ],
        "annotations": {"vnd.smolpack.bundle.id": described["digest"]},
    }
    entry = layout.blob("application/vnd.oci.image.manifest.v1+json", manifest(sound))
    return layout.tag(top(layout, entry))


def fields(**changes):
    """An edit of a config or a manifest. A dict is laid over the dict that is there."""
    return lambda old: (
        old
        | {
            key: old.get(key, {}) | value if isinstance(value, dict) else value
            for key, value in changes.items()
        }
    )
