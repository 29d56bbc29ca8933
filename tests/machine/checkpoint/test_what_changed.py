"""diff, rollback and restore cost what changed, and give what a full comparison would."""

import os
import random

import pytest

import smolpack
from helpers import cli
from helpers.machines import shell
from smolpack.bundle import diff, disk_cache
from smolpack.fs.ext4.read import Ext4Inode
from smolpack.library.library import Library
from smolpack.machine.checkpoint.stack import Stack
from smolpack.support.files import disk_usage

FILL = """for top in /workspace /opt/t; do for d in $(seq 6); do
  mkdir -p $top/d$d/sub; cd $top/d$d; seq 150 | sed 's/^/a-long-name-for-f/' | xargs touch
  for f in 1 2 3; do seq 2000 > f$f; echo $f > sub/g$f; done; done; done"""
LIST = "cd /; find workspace opt | sort | xargs stat -c '%N %a %u %g %h %F'; find workspace opt -type f | sort | xargs md5sum"


@pytest.fixture
def machine(named):
    return smolpack.boot("busybox", name="agent")


def edits(draw):
    def path():
        folder = f"{draw.choice(['/workspace', '/opt/t'])}/d{draw.randint(1, 6)}"
        return folder + draw.choice(["", "/sub", *["/f1", "/f2", "/sub/g1", "/sub/new"] * 2])

    forms = [
        *("echo more >> {}", "echo X | dd of={} conv=notrunc", "rm -r {}", "mv {} {}", "ln {} {}"),
        *("chmod 4711 {}", "chown 7:8 {}", "mkdir -p {}/n/m", "ln -s f3 {}", "cat {}", "touch {}"),
        "rm /bin/yes; rm -r {0}; echo file > {0}",
    ]
    return "; ".join(draw.choice(forms).format(path(), path()) for _ in range(draw.randint(1, 5)))


def test_a_guided_diff_equals_a_full_one(machine, monkeypatch):
    draw, guided = random.Random(os.environ["SMOLPACK_TEST_SEED"]), []
    real = diff.changed_names
    monkeypatch.setattr(diff, "changed_names", lambda *all: guided.append(real(*all)) or guided[-1])

    def both_ways(old, new):
        found = []
        for threshold in (-1, 1 << 60):
            monkeypatch.setattr(diff, "_QUICK_TO_LIST", threshold)
            found.append(old.diff(new))
        assert found[0] == found[1]

    shell(machine, FILL)
    taken = [machine.checkpoint()]
    for _ in range(15):
        machine.exec(edits(draw))
        both_ways(taken[-1], smolpack.open("agent"))
        taken.append(machine.checkpoint())
        both_ways(*taken[-2:])
        both_ways(taken[-1], draw.choice(taken))
    assert guided
    assert None not in guided


def test_one_edit_among_many_files_reads_few_inodes(machine, monkeypatch):
    shell(machine, FILL)
    before, read, real = machine.checkpoint(), [], Ext4Inode.__init__
    monkeypatch.setattr(Ext4Inode, "__init__", lambda *all: read.append(1) or real(*all))
    shell(machine, "cat /workspace/d2/f1 > /dev/null")
    assert not machine.checkpoint(if_changed=True).changed
    shell(machine, "echo X | dd of=/workspace/d5/sub/g2 conv=notrunc 2>&1")
    assert [each.path for each in before.diff(machine.checkpoint())] == ["/workspace/d5/sub/g2"]
    assert len(read) < 1200 < 4 * 2 * 6 * 150


def test_data_that_changes_under_an_unchanged_inode_is_found(tiny, monkeypatch):
    monkeypatch.setattr(diff, "_QUICK_TO_LIST", -1)
    os.mkdir("work")
    built = []
    for text in ("old", "new"):  # a build gives every file the same time
        with open("work/file", "w") as file:
            file.write(text)
        built.append(tiny(copy=["work:/workspace/work"]))
    assert [each.path for each in built[0].diff(built[1])] == ["/workspace/work/file"]


def test_a_rollback_writes_the_difference_and_is_exact(machine, named):
    shell(machine, "head -c 30000000 /dev/urandom > /workspace/big; seq 9999 > /workspace/a")
    first = machine.checkpoint()
    shell(machine, "rm /workspace/a; seq 5 9999 > /workspace/b; sync; rm /workspace/b; echo c > /c")
    second = machine.checkpoint()
    machine.stop()
    stored = machine._backend.stored
    for target, files in ((first, "a big"), (second, "big c"), (first, "a big")):
        before = disk_usage(named)
        machine.rollback(target)
        assert disk_usage(named) - before < 3_000_000
        for name, chain in stored.record().disks.items():
            part = target._opened.part(name)
            with Stack(stored.folder, chain) as stack:
                offsets = {*(n << 16 for n in stack.clusters_above(None)), *dict(part.extents())}
                assert all(stack.read(at, 1 << 16) == part.read(at, 1 << 16) for at in offsets)
        assert shell(machine, "ls /workspace; ls / | grep -x c || true").split() == files.split()
        machine.stop()
    assert not machine.checkpoint(if_changed=True).changed


def test_cached_disks_are_bounded(monkeypatch):
    monkeypatch.setenv("SMOLPACK_CACHE_SIZE", "20kB")
    monkeypatch.setattr(disk_cache, "_ABOUT_TO_BE_OPENED", 0)
    library = Library.default()

    def use(number):
        name = f"{number:064}-8192"
        return disk_cache.cached_file(library, name, lambda file: os.write(file, b"x" * 8192))

    paths = list(map(use, (0, 1)))
    os.link(paths[1], "a-machines-base")
    paths += [use(2), use(3), use(0), use(4)]
    assert [each.exists() for each in paths] == [True, True, False, True, True, True]


def test_restore_puts_back_exactly_the_paths(machine):
    draw = random.Random(os.environ["SMOLPACK_TEST_SEED"])
    shell(
        machine,
        FILL.replace("150", "2") + "; truncate -s 9G /workspace/holes; chmod 4755 /opt/t/d1/f3",
    )
    listing = LIST.replace("-type f", "-type f -size -99999")
    good, wanted = machine.checkpoint(), shell(machine, listing)
    for _ in range(4):
        machine.exec(
            "; ".join(edits(draw) for _ in range(4)) + "; rm /workspace/holes /opt/t/d1/f3"
        )
        damaged = shell(machine, listing)
        restored = machine.restore(good, ["/workspace", "/opt", "/opt/t/d1"])
        assert shell(machine, listing) == wanted != damaged
    assert machine.restore(good, "/opt").changes == []
    machine.restore(restored.replaced, ["/workspace", "/opt"])
    assert shell(machine, listing) == damaged

    shell(machine, "rm -r /opt; echo kept > /workspace/kept")
    machine.stop()
    assert b"added    /opt/t/d1/f3" in cli("restore", "agent", good.id, "/opt/t/d1/f3").stdout
    assert not machine.running
    assert shell(machine, "find /opt -type f; cat /workspace/kept").split() == [
        "/opt/t/d1/f3",
        "kept",
    ]
    assert b"not in the bundle" in cli("restore", "agent", good.id, "/opt", "/typo", code=4).stderr
    assert b"in memory" in cli("restore", "agent", good.id, "/tmp", code=2).stderr


def test_bisect_boots_few_and_skips_what_a_rollback_undid(machine):
    taken = []
    for number in range(9):
        machine.write_file("/workspace/n", str(number))
        taken.append(machine.checkpoint(push="oci:archive"))
    found = smolpack.bisect("oci:archive", "test $(cat /workspace/n) -lt 6")
    assert (found.first_failing.id, found.last_passing.id) == (taken[6].id, taken[5].id)
    assert found.boots <= 5
    machine.rollback(taken[1])
    machine.write_file("/workspace/n", "7")
    last = machine.checkpoint()
    found = smolpack.bisect("agent", "test $(cat /workspace/n) -lt 6")
    assert (found.first_failing.id, found.last_passing.id) == (last.id, taken[1].id)
    assert b"nothing to find" in cli("bisect", "agent", "--", "true", code=1).stderr
