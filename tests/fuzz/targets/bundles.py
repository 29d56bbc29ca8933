"""A bundle: as a file, as its documents, and as its pages, tables and frames."""

import functools
import itertools
import json
import shutil
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path

import zstandard
from msgspec.structs import replace

import smolpack
import smolpack_registry.archive  # noqa: F401 (or it is imported too late to be instrumented)
from fuzz.target import CUT, sections, target
from fuzz.tars import with_checksums
from helpers import LayoutMaker, digest, fake_kernel, make_tar, noise, tar_bytes, tar_file
from helpers.downloads import NATIVE
from smolpack.format import packs
from smolpack.format.config import decode_config, encode_config
from smolpack.format.index import HOLE, Extent, Page, decode_page, encode_page
from smolpack.format.manifest import describe, require_bundle, with_image_types
from smolpack.format.packs import PackListing, decode_table, encode_table
from smolpack.format.part import Part
from smolpack.library.backup import Backup
from smolpack.library.recovery import find_frames
from smolpack.transfer import read_hints
from smolpack_registry import oci

_SMOLFILE = """
cmd = ["sh"]
env = ["A=b"]
ports = ["8080:80"]
volumes = ["./here:/there:ro"]
[network]
allow_hosts = ["example.com"]
allow_cidrs = ["192.0.2.0/24"]
"""
_CHUNK = b"a chunk " * 40 + noise(60)


@functools.cache
def _built():
    """A bundle's id, its file, its manifest and its blobs by digest."""
    Path("Smolfile").write_text(_SMOLFILE)
    image, kernel = make_tar("image.tar", [tar_file("a", b"b")]), fake_kernel(Path(), NATIVE)
    bundle = smolpack.build("Smolfile", image=image, kernel=kernel, output="built")
    bundle.push("oci:built.layout")
    blobs = [each.read_bytes() for each in Path("built.layout/blobs/sha256").iterdir()]
    by_digest = {digest(each): each for each in blobs}
    return bundle.id, Path("built").read_bytes(), LayoutMaker("built.layout").read(), by_digest


def _documents():
    _, _, manifest, blobs = _built()
    first_blobs = (blobs[each["digest"]] for each in (manifest["config"], manifest["layers"][0]))
    return json.dumps(manifest).encode(), *first_blobs


def _files():
    """Ours, and as another tool might pack it, with PAX and GNU headers."""
    long_name = tar_bytes([tar_file("n" * 101)], tarfile.GNU_FORMAT)[: 3 * 512]
    pax = tarfile.TarInfo.create_pax_global_header({"comment": "a"})
    return [_built()[1], pax + long_name + _built()[1]]


@target(_files, rounds=40)
def bundle_file(data):
    if data[257:262] == b"ustar":  # or else it may pass for smolvm's, which has its own target
        Path("file").write_bytes(with_checksums(data))
        assert smolpack.check("./file").ids == [_built()[0]]


@target(lambda: [CUT.join(_documents())], rounds=40)
def bundle(data):
    """A manifest, a config and a table. The manifest is given the others' digests and sizes."""
    manifest, *changed = sections(data, 3)
    shutil.rmtree("layout", ignore_errors=True)
    layout = LayoutMaker("layout")
    for blob in _built()[3].values():
        layout.blob("", blob)
    for old, new in zip(_documents()[1:], changed, strict=True):
        manifest = manifest.replace(digest(old).encode(), layout.blob("", new)["digest"].encode())
        manifest = manifest.replace(b'"size": %d}' % len(old), b'"size": %d}' % len(new))
    layout.tag(layout.blob(oci.MANIFEST, manifest))
    opened = smolpack.open("oci:layout")
    json.dumps(opened.inspect())
    assert smolpack.check("oci:layout").ids == [digest(changed[0])]


def _configs():
    machine = json.loads(_documents()[1])
    lineage = {"created": "2026-01-01T00:00:00Z", "parent": digest(b""), "memory": {"qemu": "7.2"}}
    kit = {"release": "6.1", "modules": {"a": ["b"], "b": []}}
    checkpoint = {**machine, "kind": "checkpoint", "checkpoint": lineage, "kit": kit}
    return [json.dumps(each).encode() for each in (machine, checkpoint)]


@target(_configs)
def config(data):
    found = decode_config(data)
    again = decode_config(encode_config(found))  # which works `requires` out from the settings
    assert replace(again, requires=found.requires) == found


def _manifests():
    plain = _documents()[0]
    entry = {"mediaType": oci.MANIFEST, "digest": digest(plain), "size": len(plain)}
    entry["platform"] = {"os": "linux", "architecture": "arm64"}
    index = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    return [plain, oci.encode(with_image_types(oci.decode_manifest(plain))), index]


@target(_manifests)
def manifest(data):
    found = oci.decode_manifest(data)
    assert oci.decode_manifest(oci.encode(found)) == found
    if isinstance(found, oci.Manifest):
        describe(found)
        require_bundle(found, "it")


def _pages():
    """Here a name is a number: a section's for a page, and a size for a chunk."""

    def page(level, *entries):
        extents = (Extent(size, bytes([name]) + bytes(31)) for size, name in entries)
        return encode_page(Page(level, tuple(extents)))

    top, middle = page(2, (430, 1), (215, 2), (9, 0)), page(1, (215, 3), (215, 3))
    return [CUT.join([top, middle, page(1, (215, 3)), page(0, (7, 7), (200, 0), (8, 8))])]


@target(_pages, rounds=300)
def index(data):
    pages = data.split(CUT)

    def read(name):
        return pages[name[0]] if name[0] < len(pages) else name[:1] * name[0]

    def flattened(page):
        for size, name in page.extents:
            if name == HOLE:
                yield from itertools.repeat(0, size)
            else:
                yield from flattened(decode_page(read(name))) if page.level else read(name)

    root = decode_page(pages[0])
    assert encode_page(root) == pages[0]
    part = Part(Extent(root.size, b"\0" + b"root".ljust(31)), read)
    with suppress(smolpack.DamagedError):  # a lazy reader does not survey first
        part.read(200, 300)
    part.survey()
    assert part.read(0, 700) == bytes(itertools.islice(flattened(root), 700))


def _tables():
    frames = [(noise(32, each), 100 + each) for each in range(3)]
    return [encode_table([PackListing(digest(b"a"), frames), PackListing(digest(b""), frames[:1])])]


@target(_tables, rounds=300)
def table(data):
    assert encode_table(decode_table(data)) == data


@target(lambda: [packs.name_of(_CHUNK) * 3])
def read_hint(data):
    names = read_hints.decode(data)
    assert data.startswith(b"".join(names))
    assert {len(each) for each in names} <= {32}


@target(lambda: [packs.compress(_CHUNK)], rounds=300)
def frame(data):
    assert packs.expand(packs.name_of(_CHUNK), data) == _CHUNK


@target(lambda: [packs.compress(_CHUNK) + b"junk" + packs.compress(noise(99))])
def pack_scan(data):
    """Whatever is recovered from a pack is a whole frame of the chunk that it is named for."""
    for name, start, end in find_frames(data):
        assert packs.name_of(zstandard.decompress(data[start:end])) == name


@target(lambda: [b"SELECT 1; -- %08x\n" % zlib.crc32(b"SELECT 1") * 3])
def database_backup(data):
    """A line that has changed is never run."""
    backup = Backup(Path())
    backup.path.write_bytes(data)
    assert set(backup.statements()) <= {"SELECT 1"}
    backup.serial()
