"""Listing, collecting and checking a library reads each index page once."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

import smolpack
from smolpack.format import packs
from smolpack.format.config import PartRef, encode_config
from smolpack.format.index import Extent, build_index
from smolpack.format.part import Part
from smolpack.library import chunk_store, reach
from smolpack.library.library import Library
from smolpack_registry import oci


@pytest.fixture
def versions(tiny):
    """Thirty bundles, each with a part that differs a little from the one before."""
    base, library, draw = tiny()._opened.config, Library.default(), random.Random(1)
    with library.chunks.writer() as writer:
        names = writer.store([b"%08d" % number for number in range(3000)])
        chosen, configs = draw.choices(names, k=2000), []
        for _ in range(30):
            chosen[draw.randrange(2000)] = draw.choice(names)
            root = build_index(
                (Extent(8, each) for each in chosen), lambda page: writer.store([page])[0]
            )
            configs.append(replace(base, parts={**base.parts, "extra": PartRef.of(root)}))
    for config in configs:
        library.add(data := encode_config(config), None)
        library.pin(oci.digest_of(data))
    return library


def test_sizes_are_exact_even_beside_a_damaged_bundle(versions, monkeypatch):
    monkeypatch.setattr(reach, "_BUNDLES_AT_ONCE", 7)

    def size_of(info):
        parts = smolpack.open(info.id)._opened.config.parts.values()
        surveys = [Part(each.root, versions.chunks.read).survey() for each in parts]
        names = {name for each in surveys for name in (*each.pages, *each.chunks)}
        return sum(versions.chunks.frame_sizes(names).values())

    listed = smolpack.bundles()
    sizes = list(map(size_of, listed))
    assert [each.size for each in listed] == sizes
    root = smolpack.open(listed[9].id)._opened.config.parts["extra"].root
    versions.database.run("DELETE FROM chunks WHERE name = ?", root.name)
    assert [each.size for each in smolpack.bundles()] == [*sizes[:9], 0, *sizes[10:]]


@pytest.mark.parametrize("command", [smolpack.bundles, smolpack.gc, smolpack.check])
def test_no_chunk_is_read_twice(versions, monkeypatch, command):
    reads = Counter()
    for module in (reach, chunk_store):
        monkeypatch.setattr(
            module, "expand", lambda name, frame: reads.update([name]) or packs.expand(name, frame)
        )
    command()
    assert set(reads.values()) == {1}
