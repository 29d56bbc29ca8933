"""`diff --patch`, applied by git."""

import os
import random
import shutil
from pathlib import Path

import pytest

import smolpack
from helpers import cli, fake_kernel, need, run
from helpers.downloads import NATIVE

NAMES = [
    b"a",
    b"b",
    b"with space",
    b"ends ",
    b'q"uote\\',
    b"tab\there",
    b"new\nline",
    "é".encode(),
    b"\xff",
]
LINES = [b"one\n", b"two\r\n", b"\n", b"-- a\n", b"\\ x\n", b"\xe9\n", b"cr\ronly", b"\0", b" \n"]


def fill(folder, draw, depth=0):
    os.makedirs(folder)
    for name in draw.sample(NAMES, 5):
        path, kind = os.path.join(folder, name), draw.random()
        if kind < 0.2 and depth < 2:
            fill(path, draw, depth + 1)
        elif kind < 0.35:
            os.symlink(draw.choice([b"missing", b"other"]), path)
        else:
            lines = [b"%d\n" % each for each in range(draw.choice([0, 0, 30]))]
            for _ in range(draw.randint(0, 4)):
                lines.insert(draw.randint(0, len(lines)), draw.choice(LINES))
            Path(os.fsdecode(path)).write_bytes(b"".join(lines))
            os.chmod(path, draw.choice([0o644, 0o755]))


def files_in(folder):
    return {
        path.relative_to(folder): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def build(folder):
    return smolpack.build(image=Path(folder), kernel=fake_kernel(Path(), NATIVE))


@pytest.mark.parametrize("seed", range(12))
def test_git_applies_a_patch_in_both_directions(seed):
    need("git")
    draw = random.Random(f"{os.environ['SMOLPACK_TEST_SEED']} {seed}")
    for side in (b"old", b"new"):
        fill(side + b"/app", draw)
    patch = build("old").patch(build("new"), relative="/app")
    shutil.copytree("old/app", "work", symlinks=True)
    run("git", "apply", input=patch, cwd="work")
    assert files_in("work") == files_in("new/app")
    run("git", "apply", input=build("new").patch(build("old")), cwd="new")
    assert files_in("new") == files_in("old")


def test_the_command_takes_several_paths_and_leaves_out_gits_own_files(tiny):
    names = ["a/1", "b/1", "c/1", "c/.git/HEAD"]
    old, new = (tiny(dict.fromkeys(names, text)).id for text in (b"old\n", b"new\n"))
    done = cli("diff", old, new, "/c", "/a", "/a/1", "--patch")
    assert [line for line in done.stdout.splitlines() if line.startswith(b"+++")] == [
        b"+++ b/a/1",
        b"+++ b/c/1",
    ]
    assert b"left out 1 file" in done.stderr
    assert cli("diff", old, new, "/b", "/a").stdout.split()[1::3] == [b"/a/1", b"/b/1"]
    assert cli("diff", old, old, "--patch").stdout == b""
    cli("diff", old, new, "--patch", "/typo", code=4)
    cli("diff", old, new, "--relative", "/a", code=2)
