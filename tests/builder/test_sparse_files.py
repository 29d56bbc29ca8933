"""A build's cost follows a file's data. Without that, these sizes would make the tests time out."""

import errno
import os
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, need, run
from helpers.sparse import HUGE, assert_marked, write_marked
from smolpack.fs.content import InMemory, OnHost, data_between
from smolpack.fs.tree import Node, new_file, tree_digest
from smolpack.limits import GIB, MIB

DISKS = f"storage = {2 * HUGE // GIB}\noverlay = {2 * HUGE // GIB}\n"


@pytest.fixture(autouse=True)
def few_reads(monkeypatch):
    """Fail at once, instead of at the timeout, if holes are read."""
    pread, total = os.pread, [0]

    def counting(descriptor, size, offset):
        total[0] += size
        assert total[0] < 2 * GIB
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", counting)


def check(bundle, *paths):
    for path in paths:
        assert_marked(lambda at, size, path=path: bundle.read_file(path, offset=at, size=size))


def build(text):
    Path("Smolfile").write_text(SMALL_MACHINE + text)
    return smolpack.build(".")


@pytest.mark.parametrize("source", ["root", "root.tar"])
def test_an_image_with_a_huge_file(kits, source):
    need("tar")
    write_marked("root/big")
    run("tar", "--sparse", "-cf", "root.tar", "-C", "root", ".")
    check(smolpack.build(image=source), "/big")


def test_copies_before_and_after_init(warm):
    write_marked("big")
    Path("small").write_text("small")
    bundle = build(
        f'{DISKS}init = ["truncate -s {HUGE} /made /workspace/made"]\n[smolpack]\n'
        'copy = ["big:/opt/", "big:/workspace/"]\n'
        'copy_after_init = ["big:/late", "small:/workspace/big"]\n'
    )
    check(bundle, "/opt/big", "/late")
    assert bundle.read_file("/workspace/big") == b"small"
    assert bundle.read_file("/workspace/made", offset=HUGE - 2) == bytes(2)


def test_a_dockerfile_that_copies_and_makes_huge_files(warm):
    write_marked("app/big")
    Path("app/Smolfile").write_text(SMALL_MACHINE)
    smolpack.build("app", output="base.smol")
    Path("app/Smolfile").write_text(SMALL_MACHINE + DISKS)
    Path("app/Dockerfile").write_text(
        f"FROM base AS first\nCOPY big /\nRUN truncate -s {HUGE} /made && tail -c 3 /big >> /made\n"
        "FROM base\nCOPY --from=first /made /\nCOPY --from=first /big /workspace/\n"
    )
    options = {"dockerfile": "app/Dockerfile", "build_contexts": {"base": "base.smol"}}
    bundle = smolpack.build("app", net=False, **options)
    check(bundle, "/workspace/big")
    assert bundle.read_file("/made", offset=HUGE - 1) == b"\0end"


def test_holes_and_written_zeros_give_the_same_bundle(warm):
    text = '[smolpack]\ncopy = ["f:/opt/", "f:/workspace/"]\ncopy_after_init = ["f:/late"]\n'
    write_marked("f", 9 * MIB + 1)
    os.truncate("f", 12 * MIB + 7)
    with_holes = build('init = ["true"]\n' + text).id, build(text).id
    Path("f").write_bytes(Path("f").read_bytes())
    # The first is the same only if `init` is cached, so this checks the keys too.
    assert (build('init = ["true"]\n' + text).id, build(text).id) == with_holes


def test_a_digest_depends_on_where_the_zeros_are():
    data, zeros = b"x" * MIB, bytes(MIB)
    contents = [data + zeros + zeros, zeros + data + zeros, zeros + zeros + data, zeros * 3]
    assert len({tree_digest(new_file(each)) for each in contents}) == len(contents)
    Path("f").write_bytes(data)
    os.truncate("f", 3 * MIB)
    on_host = Node(0o100644, size=3 * MIB, content=OnHost(b"f"))
    in_memory = Node(0o100644, size=3 * MIB, content=InMemory(contents[0]))
    assert tree_digest(on_host) == tree_digest(in_memory)


def test_the_lost_end_of_a_file_is_not_taken_for_a_hole():
    write_marked("f", 4 * MIB)
    os.truncate("f", MIB)
    with pytest.raises(smolpack.BuildError, match="shrank"):
        tree_digest(Node(0o100644, size=4 * MIB, content=OnHost(b"f")))


def test_a_filesystem_that_cannot_find_holes_is_read_whole(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    write_marked("f", 4 * MIB)
    with monkeypatch.context() as patch:
        patch.setattr(os, "lseek", refuse)
        assert data_between(OnHost(b"f"), 0, 4 * MIB) == [(0, 4 * MIB)]
