"""Runs the examples in spec/, and holds the code to its schemas and its limits."""

import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import smolpack
from downloads import PROJECT
from helpers import LayoutMaker, digest, need, part_bytes, run
from smolpack import limits
from smolpack.bundle.config import decode_config
from smolpack.chunks.frames import name_of
from smolpack.chunks.index import HOLE, Extent, build_index
from smolpack.fs.ext4_write import write_ext4
from smolpack.smolfile.settings import Settings

SPEC = PROJECT / "spec"
TEXT = "".join(path.read_text() for path in sorted(SPEC.glob("*.md")))
SCHEMAS = {
    path.stem: jsonschema.Draft202012Validator(json.loads(path.read_text()))
    for path in SPEC.glob("schemas/*.json")
}


def examples(name):
    return [
        json.loads(body) if kind == "json" else bytes.fromhex(re.sub("#.*", "", body))
        for kind, body in re.findall(rf"```(hex|json) {name}\n(.*?)```", TEXT, re.S)
    ]


def compact(document):
    return json.dumps(document, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def test_the_examples_make_a_bundle():
    (config,), (manifest,) = examples("config"), examples("manifest")
    SCHEMAS["config"].validate(config)
    SCHEMAS["manifest"].validate(manifest)
    layout = LayoutMaker("layout")
    for blob in [compact(config), *examples("table"), *examples("pack")]:
        layout.blob("", blob)
    layout.tag(layout.blob(manifest["mediaType"], manifest))
    run("tar", "-cf", "example.smolmachine", "-C", "layout", ".")

    assert smolpack.check("example.smolmachine").ids == [digest(compact(config))]
    assert part_bytes(smolpack.open("example.smolmachine"), "rootfs") == bytes(4096).join(
        examples("chunk")
    )


def test_we_write_the_example_page():
    hello, world = (Extent(len(chunk), name_of(chunk)) for chunk in examples("chunk"))
    pages = []
    build_index(
        [hello, Extent(96, HOLE), Extent(4000, HOLE), world],
        lambda page: pages.append(page) or name_of(page),
    )
    assert pages == examples("page")


def test_what_we_write_fits_the_schemas(tiny):
    shutil.copy(Path(__file__).parent / "smolfile/every-key.toml", "Smolfile")
    Path("src").touch()
    tiny({"workspace/a": b"a"}, smolfile=".", init=False).push("oci:layout")
    layout = LayoutMaker("layout")
    manifest = layout.read()
    config = layout.read(manifest["config"])
    SCHEMAS["manifest"].validate(manifest)
    SCHEMAS["config"].validate(config)
    assert layout.path(manifest["config"]).read_bytes() == compact(config)
    described = SCHEMAS["config"].schema["$defs"]["settings"]["properties"]
    assert config["settings"].keys() == described.keys() == set(Settings.__struct_fields__)
    assert all(f"`{key}`" in TEXT for key in described)


junk = st.sampled_from(
    [None, True, -1, 0, 1, 64, 300, 9000, 1.5, "", "a=b", "a\0", [], ["a"], ["a=b"], [1], {}]
)


@settings(max_examples=400)
@given(st.sampled_from(Settings.__struct_fields__), junk)
def test_the_reader_and_the_schema_accept_the_same_settings(key, value):
    config = {**examples("config")[0], "settings": {key: value}}
    if SCHEMAS["config"].is_valid(config):
        decode_config(compact(config))
    else:
        with pytest.raises(smolpack.DamagedError):
            decode_config(compact(config))


def test_the_limits_are_the_ones_stated():
    stated = re.findall(r"\| ([\d,]+) \|\n", (SPEC / "README.md").read_text())
    names = "CHUNK FRAME PAGE_ENTRIES INDEX_LEVEL EXTENTS PART KIT_PART PARTS MODULES CONFIG TABLE TABLES BLOBS"
    assert stated == [f"{getattr(limits, f'MAX_{name}'):,}" for name in names.split()]


def test_the_ext4_features_are_the_ones_stated():
    need("dumpe2fs")
    with open("disk", "wb") as file:
        write_ext4(file.fileno(), limits.GIB, "delta", {})
    features = re.search(r"features: +(.*)", run("dumpe2fs", "-h", "disk").decode())[1].split()
    assert features == re.findall(r"`(\w+)`", re.search(r"\| Features \|.*", TEXT)[0])
