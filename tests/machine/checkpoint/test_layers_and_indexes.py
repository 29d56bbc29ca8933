"""What checkpoints are built on. None of these boots."""

import hashlib
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from helpers import need, noise, run
from smolpack.format.index import HOLE, Extent, MisfitError, build_index, patch_index
from smolpack.launcher.qcow2 import CLUSTER, create_overlay
from smolpack.machine.checkpoint.stack import Stack, shortened
from smolpack.machine.layers import new_overlay
from smolpack.machine.record import Chain


class Pages(dict):
    def store(self, page):
        self[name := hashlib.sha256(page).digest()] = page
        return name


def chunk(seed):
    return Extent(10, hashlib.sha256(b"%d" % seed).digest() if seed else HOLE)


@given(
    st.integers(1, 3000),
    st.integers(2, 9),
    st.integers(0, 50),
    st.dictionaries(st.integers(0, 3050), st.integers(0, 2).map(lambda n: n and n + 10**6)),
)
def test_a_patched_index_is_the_one_that_would_be_built(count, gap, growth, edits):
    pages = Pages()
    old = [chunk(n if n // 5 % gap else 0) for n in range(count)]
    new = old + [chunk(0)] * growth
    changes = [
        (10 * at, chunk(seed and seed + 3 * at))
        for at, seed in sorted(edits.items())
        if at < len(new)
    ]
    for offset, extent in changes:
        new[offset // 10] = extent
    patched = patch_index(
        build_index(old, pages.store), 10 * len(new), changes, pages.get, pages.store
    )
    assert patched == build_index(new, Pages().store)


def test_a_patch_reads_few_pages_and_refuses_to_split_a_chunk():
    pages, read = Pages(), []
    root = build_index(map(chunk, range(1, 80_000)), pages.store)
    count = len(pages)
    patch_index(
        root,
        root.size,
        [(400_000, chunk(10**7))],
        lambda name: read.append(name) or pages[name],
        pages.store,
    )
    assert len(read) < count / 20
    assert len(pages) - count < 8
    with pytest.raises(MisfitError):
        patch_index(root, root.size, [(5, Extent(5, HOLE))], pages.get, pages.store)


def test_we_read_what_qemu_writes_and_qemu_reads_what_we_write(tmp_path):
    need("qemu-io", "qemu-img")
    size, far = 2 << 30, 20_000
    Path("base").write_bytes(b"b" * 4 * CLUSTER)
    create_overlay(tmp_path / "top", size)
    writes = ["write -P 7 64k 64k", "write -z 128k 64k", f"write -P 9 {far * CLUSTER} 64k"]
    run("qemu-io", "-f", "qcow2", *(word for each in writes for word in ("-c", each)), "top")
    with Stack(tmp_path, Chain(("top",), "base", size, size)) as stack:
        assert stack.clusters_above("base") == {1, far}
        assert stack.zeros_above("base") == [range(2, 3)]
        assert [stack.read(n * CLUSTER + 5, 2) for n in (0, 1, 2, 5, far)] == [
            b"bb",
            b"\7\7",
            b"\0\0",
            b"\0\0",
            b"\t\t",
        ]
        create_overlay(
            tmp_path / "ours", size, [1, 2, far], lambda n: stack.read(n * CLUSTER, CLUSTER)
        )
    run("qemu-img", "check", "-f", "qcow2", "ours")
    run("qemu-img", "compare", "-f", "qcow2", "-F", "qcow2", "ours", "top")
    assert (
        sum(
            each["length"]
            for each in json.loads(run("qemu-img", "map", "--output=json", "ours"))
            if each["present"]
        )
        == 3 * CLUSTER
    )


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sets(st.integers(0, 11), max_size=5), st.booleans()), min_size=6, max_size=40
    )
)
def test_merging_keeps_the_bytes_and_what_is_unstored_and_keeps_chains_short(rounds):
    size = 12 * CLUSTER
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder, truth, unstored = Path(scratch), [b"b" * CLUSTER] * 12, set()
        (folder / "base").write_bytes(b"".join(truth))
        chain = Chain((new_overlay(folder, "d", size),), "base", size, size, stored="base")
        for seed, (written, is_stored) in enumerate(rounds):
            for number in written:
                truth[number] = noise(CLUSTER, seed) if number % 3 else bytes(CLUSTER)
            layer = new_overlay(folder, "d", size, sorted(written), truth.__getitem__)
            unstored = set() if is_stored else unstored | written
            overlays = (chain.overlays[0], layer, *chain.overlays[1:])
            chain = shortened(
                folder,
                "d",
                Chain(overlays, "base", size, size, layer if is_stored else chain.stored),
            )
            with Stack(folder, chain) as stack:
                assert [stack.read(n * CLUSTER, CLUSTER) for n in range(12)] == truth
                zeros = stack.zeros_above(chain.stored)
                assert stack.clusters_above(chain.stored).union(*zeros) == unstored
            assert len(chain.overlays) <= 6
