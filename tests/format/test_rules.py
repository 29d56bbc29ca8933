"""Both readers must take each odd but sound bundle, and refuse each that breaks one rule."""

import json
from pathlib import Path

import pytest
import zstandard

import smolpack
from format import reader
from format.both import read_with_both
from format.craft import HELLO, ROOT, TYPE, craft, fields, page, tower
from helpers import digest, run

ARM, AMD = ({"os": "linux", "architecture": each} for each in ("arm64", "amd64"))
ABSENT = {"mediaType": "text/plain", "digest": digest(b"absent"), "size": 6}
PART = {"size": 16, "index": digest(ROOT)}
LARGEST = b"x" * (4 << 20)


def compressor(**options):
    return zstandard.ZstdCompressor(**options).compress


def padded(size):
    """Frames of that size, or up to 2 bytes more: a raw block after a run of empty ones."""

    def frame(chunk):
        header = b"\x28\xb5\x2f\xfd\x20" + bytes([len(chunk)])
        block = (len(chunk) << 3 | 1).to_bytes(3, "little") + chunk
        return header + bytes(3 * -((len(header + block) - size) // 3)) + block

    return frame


def layers(edit):
    return lambda manifest: manifest | {"layers": edit(*manifest["layers"])}


def under_indexes(count):
    def nest(layout, entry):
        entry = entry | {"platform": ARM}
        for _ in range(count):
            entry = layout.index([entry])
        return entry

    return nest


def disguise(manifest):
    def hide(blob, kind):
        real = {"vnd.smolpack.media-type": blob["mediaType"]}
        return blob | {"mediaType": f"application/vnd.oci.image.{kind}", "annotations": real}

    hidden = [hide(each, "layer.v1.tar+gzip") for each in manifest["layers"]]
    return manifest | {"config": hide(manifest["config"], "config.v1+json"), "layers": hidden}


def one_chunk(chunk, size=None):
    size = size or len(chunk)
    return {"chunks": [chunk, page(0, (size, chunk))], "size": size}


def root(data, size=16):
    return {"chunks": [HELLO, ROOT, data], "size": size}


GONE_PACK = bytes(32) + b"\1\0\0\0" + bytes(32) + b"\1\0\0\0"
SOUND = {
    "the least there is": {},
    "a part that is one hole": root(page(0, (16, None))),
    "a hole above level 0": root(page(1, (16, ROOT), (99, None), (16, ROOT)), 131),
    "the deepest index": tower(HELLO, 25),
    "the widest page": tower(HELLO, 1, 1024),
    "the largest chunk": one_chunk(LARGEST),
    "a chunk that is also a page": root(page(0, (len(ROOT), ROOT)), len(ROOT)),
    "a chunk listed twice": {"chunks": [HELLO, HELLO, ROOT]},
    "the largest frames": {"frame": padded(4_227_072 - 2)},
    "frames with checksums": {"frame": compressor(write_checksum=True)},
    "a table that outlived a pack": {"table": lambda it: b"SPTB\2" + it[5:] + GONE_PACK},
    "eight tables": {"manifest": layers(lambda table, pack: [pack, *[table] * 8])},
    "a disguise": {"manifest": disguise},
    "white space": {"text": lambda it: json.dumps(json.loads(it), indent=1).encode()},
    "nulls": {"config": fields(smolfile=None, checkpoint=None, settings={"cpus": None})},
    "unknown fields": {"config": fields(new=[1], kit={"new": 1}, settings={"new": {}})},
    "an unknown part": {"config": fields(parts={"x-new": PART})},
    "an unknown layer": {"manifest": layers(lambda *known: [ABSENT, *known])},
    "four indexes": {"top": under_indexes(4)},
    "an entry with no platform": {"top": lambda layout, it: layout.index([it])},
    "an entry that is no bundle, and has no platform": {
        "top": lambda layout, it: layout.index(
            [layout.manifest(ABSENT, []), it | {"platform": ARM}]
        )
    },
    "entries that are not for us": {
        "top": lambda layout, it: layout.index(
            [
                ABSENT | {"platform": ARM},
                it | {"platform": {"os": "linux", "architecture": "riscv64"}},
                it | {"platform": ARM | {"variant": "v8"}},
                it | {"platform": ARM, "digest": ABSENT["digest"]},
            ]
        )
    },
}

# With the rule that the second reader must give, so that no case is refused for a slip of its own.
BROKEN = {
    "a wrong chunk": ("its name", {"frame": lambda it: zstandard.compress(it.replace(b"h", b"j"))}),
    "no content size": ("Bytes in a chunk|header", {"frame": compressor(write_content_size=False)}),
    "bytes after a frame": ("one frame", {"frame": lambda it: zstandard.compress(it) + b"\0"}),
    "a skippable frame": ("header", {"frame": lambda it: b"P*M\x18\0\0\0\0" + zstandard.compress(it)}),
    "too large a chunk": ("Bytes in a chunk", one_chunk(LARGEST + b"x")),
    "too large a frame": ("Bytes in a frame", {"frame": padded(4_227_073)}),
    "a chunk of another size": ("entry's size", one_chunk(HELLO, 7)),
    "a missing chunk": ("no table lists", {"chunks": [ROOT]}),
    "a page's magic": ("not a page", root(b"SPIY" + ROOT[4:])),
    "an empty page": ("not a page", root(ROOT[:8])),
    "bytes after a page": ("not a page", root(ROOT + b"\0")),
    "an empty entry": ("covers nothing", root(page(0, (16, None), (0, None)))),
    "a root of another size": ("add up", {"size": 17}),
    "a page of another size": ("add up", root(page(1, (17, ROOT)), 17)),
    "a skipped level": ("wrong level", root(page(2, (16, ROOT)))),
    "too deep an index": ("Level", tower(HELLO, 26)),
    "too wide a page": ("Entries in a page", tower(HELLO, 1, 1025)),
    "too many entries": ("Entries in one level", tower(b"x", 3, 400)),
    "a table's magic": ("not a table", {"table": lambda it: b"SPTC" + it[4:]}),
    "a short table": ("cut short", {"table": lambda it: it[:-1]}),
    "a long table": ("bytes follow", {"table": lambda it: it + b"\0"}),
    "a table of other sizes": ("add up", {"table": lambda it: it[:-4] + b"\1\0\0\0"}),
    "an empty pack": ("no frames", {"table": lambda it: b"SPTB\2" + it[5:] + bytes(36)}),
    "nine tables": ("Tables", {"manifest": layers(lambda table, pack: [pack, *[table] * 9])}),
    "too large tables": ("tables", {"manifest": layers(lambda table, pack: [pack, *[table | {"size": 300 << 20}] * 2])}),
    "191 blobs": ("Blobs", {"manifest": layers(lambda table, pack: [table, *[pack] * 189])}),
    "an unlisted pack": ("no table lists", {"manifest": layers(lambda table, _: [table])}),
    "another id": ("another id", {"manifest": fields(annotations={"vnd.smolpack.bundle.id": ""})}),
    "a config of another size": ("size is wrong", {"manifest": fields(config={"size": 9})}),
    "too large a manifest": ("Bytes in one manifest", {"manifest": fields(new="x" * (4 << 20))}),
    "five indexes": ("Indexes above", {"top": under_indexes(5)}),
    "a false platform": ("another platform", {"config": fields(platform=AMD), "top": under_indexes(1)}),
    "a repeated key": ("repeated", {"text": lambda it: b'{"format":1,' + it[1:]}),
    "a byte order mark": ("not JSON", {"text": lambda it: b"\xef\xbb\xbf" + it}),
    "NaN": ("not JSON", {"text": lambda it: b'{"new":NaN,' + it[1:]}),
    "half a pair": ("not JSON", {"text": lambda it: b'{"new":"\\ud800",' + it[1:]}),
    "too large a config": ("Bytes in a config", {"config": fields(smolfile="x" * (1 << 20))}),
    "format 0": ("format", {"config": fields(format=0)}),
    "format 1.0": ("format", {"config": fields(format=1.0)}),
    "a size with a fraction": ("integer", {"size": 16.0}),
    "an empty part": ("minimum", {"size": 0}),
    "a root that is a hole": ("no table lists", {"config": fields(parts={"a": PART | {"index": "sha256:" + "0" * 64}})}),
    "no kernel": ("kernel", {"config": lambda it: it | {"parts": {"rootfs": PART, "initramfs": PART}}}),
    "a part's name": ("does not match", {"config": fields(parts={"../a": PART})}),
    "a module's name": ("does not match", {"config": fields(kit={"modules": {"a/b": []}})}),
    "a disk of odd size": ("multiple", {"config": fields(parts={"delta": PART})}),
    "too large a kernel": ("maximum", root(page(0, (2 << 30, None)), 2 << 30)),
    "65 parts": ("too many", {"config": fields(parts={f"p{n}": PART for n in range(62)})}),
}  # fmt: skip

NEWER = {
    "a format": {"config": lambda _: {"format": 2}},
    "a feature": {"config": fields(requires=["new"], settings={"restart": {"policy": "new"}})},
    "a kind": {"config": fields(kind="new")},
    "a transport": {"manifest": fields(config={"mediaType": TYPE + "config.v2+json"})},
}


@pytest.mark.parametrize("case", SOUND)
def test_both_take(case):
    read_with_both(craft(**SOUND[case]), "arm64")


@pytest.mark.parametrize("case", BROKEN)
def test_both_refuse(case):
    rule, changes = BROKEN[case]
    layout = craft(**changes)
    with pytest.raises(reader.RefusedError, match=rule):
        reader.open_bundle(layout, architecture="arm64").check()
    with pytest.raises(smolpack.DamagedError):
        smolpack.check(layout, platform="arm64")


@pytest.mark.parametrize("case", NEWER)
def test_what_is_newer_is_refused_as_that(case):
    layout = craft(**NEWER[case])
    with pytest.raises(reader.RefusedError):
        reader.open_bundle(layout)
    with pytest.raises(smolpack.UnsupportedError, match="Upgrade smolpack"):
        smolpack.open(layout)


@pytest.mark.parametrize(
    ("names", "is_clear"),
    [
        ([None], True),
        (["v1"], True),
        (["v1", "v2"], True),
        (["latest", "other"], True),
        (["v1", "sha256-other", "no name"], True),
        (["v1", "other"], False),
    ],
)
def test_which_entry_of_a_file_is_meant(names, is_clear):
    def entry_of(**changes):
        return json.loads((craft(**changes) / "index.json").read_bytes())["manifests"][0]

    meant, other = entry_of(), entry_of(config=fields(smolfile="other"))
    entries = [
        (meant if name in (None, "latest", "v1", "v2") else other)
        | {"annotations": {} if name in (None, "no name") else {reader.store.NAME: name}}
        for name in reversed(names)
    ]
    Path("layout/index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    run("tar", "-cf", "file", "-C", "layout", ".")
    if is_clear:
        assert "smolfile" not in read_with_both("file")[1].config
    else:
        with pytest.raises(reader.RefusedError, match="which entry"):
            reader.open_bundle("file")
        with pytest.raises(smolpack.NotFoundError):
            smolpack.open("file")
