"""Copies into and out of a real guest."""

import os
import stat
from pathlib import Path

import pytest

import smolpack
from helpers import noise
from helpers.sparse import HUGE, assert_marked, write_marked
from smolpack.api.files import copy_between
from smolpack.machine.copy.host import HostPath


@pytest.fixture
def machine(warm):
    with smolpack.boot("busybox", workdir="/workspace") as running:
        yield running


def describe(top):
    return {
        path.relative_to(top): (
            stat.filemode(path.lstat().st_mode),
            path.lstat().st_mtime_ns,
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in [Path(top), *Path(top).rglob("*")]
    }


def files(top):
    return sorted(str(path.relative_to(top)) for path in Path(top).rglob("*") if path.is_file())


def test_a_tree_comes_back_as_it_went(machine, caplog):
    for number in range(1200):
        path = Path(f"tree/{number % 40}/{'long' * 20}{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise(number * 2, number))
    Path("tree/large").write_bytes(noise(2_000_000))
    Path("tree/sparse").write_bytes(bytes(1 << 20) + b"x" + bytes(1 << 20))
    Path("tree/é \n\x1b:").write_text("odd")
    Path("tree/empty").mkdir()
    os.symlink("/etc/passwd", "tree/absolute")
    os.symlink("../nowhere", "tree/0/dangling")
    os.chmod("tree/large", 0o751)
    os.chmod("tree/1", 0o555)
    os.utime("tree/large", ns=(0, 1_234_567_890_123_456_789))
    before = describe("tree")

    machine.copy_in("tree", "/tmp", user="1000:1001")
    assert machine.exec("stat -c %u:%g /tmp/tree /tmp/tree/absolute /tmp/tree/large").stdout == (
        b"1000:1001\n" * 3
    )
    assert int(machine.exec("stat -c %b /tmp/tree/sparse").stdout) < 1000
    machine.copy_out("/tmp/tree", "back")
    assert describe("back") == before

    machine.exec("mkdir odd; cd odd; mkfifo fifo; mknod zero c 1 5; echo > suid; chmod 6755 suid")
    machine.copy_out("odd", ".")
    assert {path.name: path.stat().st_mode for path in Path("odd").iterdir()} == {"suid": 0o100755}
    assert "odd/fifo: it is a device, a FIFO or a socket" in caplog.text
    os.mkfifo("fifo")
    with pytest.raises(smolpack.Error, match="FIFO"):
        machine.copy_in("fifo", ".")
    machine.copy_out("/proc/version", ".")
    assert Path("version").read_text().startswith("Linux")


def test_holes_are_not_read_or_sent(machine):
    """Otherwise, this would time out."""
    write_marked("tree/big")
    Path("tree/hole").touch()
    os.truncate("tree/hole", HUGE)
    machine.copy_in("tree", "/workspace")
    copy_between(machine, "/workspace/tree", machine, "/second", None)
    machine.copy_out("/second", "back")
    with open("back/big", "rb") as file:
        assert_marked(lambda at, size: os.pread(file.fileno(), size, at))
    for path in Path("back").iterdir():
        assert path.stat().st_size == HUGE
        assert path.stat().st_blocks < 10_000


def test_where_a_copy_lands(machine):
    Path("src/d").mkdir(parents=True)
    Path("src/d/f").write_text("f")
    machine.copy_in("src", "src")
    cases = [
        ("src/d/f", "new", "new"),
        ("src/d/f", "old", "old"),
        ("src/d/f", "dir", "dir/f"),
        ("src/d/f", "dir/", "dir/f"),
        ("src/d", "new", "new/f"),
        ("src/d", "new/", "new/f"),
        ("src/d", "dir", "dir/d/f"),
        ("src/d/", "dir", "dir/d/f"),
        ("src/d/.", "dir", "dir/f"),
        ("src/d/.", "new", "new/f"),
        ("src/d/..", "dir", "dir/d/f"),
        ("src/d/f", "new/", smolpack.NotFoundError),
        ("src/d/f", "new/f", smolpack.NotFoundError),
        ("src/none", "new", smolpack.NotFoundError),
        ("src/d", "old", smolpack.Error),
        ("src/d/f", "old/", smolpack.Error),
    ]
    for number in range(len(cases)):
        Path(f"host/{number}/dir").mkdir(0o750, parents=True)
        Path(f"host/{number}/old").write_text("old")
    machine.copy_in("host", "guest")
    for number, (source, destination, landing) in enumerate(cases):
        for copy, top in [(machine.copy_in, "guest"), (machine.copy_out, "host")]:
            if isinstance(landing, str):
                copy(source, f"{top}/{number}/{destination}")
            else:
                with pytest.raises(landing):
                    copy(source, f"{top}/{number}/{destination}")
    machine.copy_out("guest", "guest")
    for number, (*_, landing) in enumerate(cases):
        expected = {"old": "old"} | ({landing: "f"} if isinstance(landing, str) else {})
        for top in (Path(f"host/{number}"), Path(f"guest/{number}")):
            assert {name: (top / name).read_text() for name in files(top)} == expected, top
            assert (top / "dir").stat().st_mode & 0o777 == 0o750


def test_a_failed_copy_in_keeps_the_old_file(machine, monkeypatch):
    machine.exec("mkdir small; mount -t tmpfs -o size=256k none small; echo old > small/file")
    Path("file").write_bytes(noise(3_000_000))
    with pytest.raises(smolpack.Error, match=r"small/file in the machine: No space"):
        machine.copy_in("file", "small")
    assert machine.exec("ls -A small; cat small/file").stdout == b"file\nold\n"

    def interrupted(*_):
        yield from [noise(70_000)] * 3
        raise KeyboardInterrupt

    monkeypatch.setattr(HostPath, "_blocks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        machine.copy_in("file", "small")
    assert machine.exec("ls -A small; cat small/file").stdout == b"file\nold\n"
