"""When each side sees the other's changes, and what an open handle refers to."""

import itertools
import os
import shutil
import threading

import pytest

from helpers import eventually, noise
from volumes.user import guest_shell


def save_by_rename(path, text):
    path.with_name("swap").write_text(text)
    path.with_name("swap").rename(path)


@pytest.mark.parametrize("renamer", ["guest", "host"])
def test_a_handle_stays_with_its_file_when_another_takes_the_name(guest, host, folder, renamer):
    (folder.host / "log").write_text("old")
    (folder.host / "new").write_text("precious")
    guest("fd = rw('log')")
    {"guest": guest, "host": host}[renamer]("os.rename('new', 'log')")
    assert guest("os.pread(fd, 100, 0)") == b"old"
    guest("os.ftruncate(fd, 0); os.write(fd, b'x'); os.fchmod(fd, 0o600); os.utime(fd, (1, 1))")
    assert guest("os.pread(fd, 100, 0), Path('log').read_text()") == (b"x", "precious")
    status = (folder.host / "log").stat()
    assert (folder.host / "log").read_text() == "precious"
    assert (status.st_mode & 0o044, status.st_mtime > 1) == (0o044, True)


def test_handles_follow_what_the_host_renames_or_deletes(guest, folder):
    (folder.host / "a").mkdir()
    guest("moved, deleted, parent = rw('a/moved'), rw('a/deleted'), os.open('a', os.O_RDONLY)")
    (folder.host / "a/deleted").unlink()
    (folder.host / "a").rename(folder.host / "b")
    (folder.host / "a").mkdir()
    guest("os.write(moved, b'kept'); os.write(deleted, b'unnamed')")
    assert guest("os.pread(deleted, 100, 0)") == b"unnamed"
    guest("os.mkdir('made', dir_fd=parent)")
    assert (folder.host / "b/moved").read_text() == "kept"
    assert sorted(os.listdir(folder.host / "b")) == ["made", "moved"]
    assert os.listdir(folder.host / "a") == []


def test_every_open_sees_the_hosts_last_change(guest, folder):
    path = folder.host / "file"
    for turn in range(20):
        path.write_text(f"in place {turn:02}")
        os.utime(path, (1, 1))  # neither the size nor this time shows the change
        assert guest("Path('file').read_text()") == f"in place {turn:02}"
    for turn in range(20):
        save_by_rename(path, "renamed" * turn)
        assert guest("Path('file').read_text()") == "renamed" * turn
    for turn in range(20):
        path.unlink()
        assert guest.attempt("Path('file').read_text()") == "ENOENT"
        path.write_text(f"created {turn}")
        # The guest has cached that the name is missing, until it hears otherwise.
        eventually(lambda: guest("os.path.exists('file')"))
        assert guest("Path('file').read_text()") == f"created {turn}"


def test_every_command_sees_the_hosts_last_change(machine, folder):
    listing = "find . -mindepth 1 ! -type d -printf '%P %s %m %l\\n' | sort; test ! -e gone"
    deep = folder.host / "a/b"
    for turn in range(1, 6):
        shutil.rmtree(folder.host / "a", ignore_errors=True)
        deep.mkdir(parents=True)
        (deep / f"file{turn}").write_text("x")
        (deep / f"file{turn}").chmod(0o644)
        (deep / "link").symlink_to("y" * turn)
        link = f"a/b/link {turn} {(deep / 'link').lstat().st_mode & 0o777:o} {'y' * turn}\n"
        assert guest_shell(machine, listing, folder.guest) == f"a/b/file{turn} 1 644 \n{link}"
        (folder.host / "gone").touch()
        guest_shell(machine, "test -e gone", folder.guest)
        (folder.host / "gone").unlink()
        (deep / f"file{turn}").write_text("longer")
        (deep / f"file{turn}").chmod(0o700)
        assert guest_shell(machine, listing, folder.guest) == f"a/b/file{turn} 6 700 \n{link}"


def test_writes_to_different_bytes_of_a_page_are_all_kept(guest, host, folder):
    (folder.host / "file").write_bytes(b"....")
    guest("fd = rw('file'); os.pread(fd, 4, 0)")
    host("os.pwrite(rw('file'), b'H', 0)")
    guest("os.pwrite(fd, b'G', 3); os.close(fd)")
    assert (folder.host / "file").read_bytes() == b"H..G"


def test_appends_from_both_sides_overwrite_nothing(guest, host, folder):
    for side in (guest, host):
        side("fd = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)")
    for _ in range(20):
        guest("os.write(fd, b'guest ')")
        host("os.write(fd, b'host ')")
    assert (folder.host / "log").read_text() == "guest host " * 20


def test_a_large_file_crosses_in_both_directions(machine, folder):
    (folder.host / "in").write_bytes(data := noise(20_000_003))
    guest_shell(machine, "cp in /workspace/large; cp /workspace/large out", folder.guest)
    assert (folder.host / "out").read_bytes() == data


def test_one_file_can_be_a_volume(machines, tmp_path):
    (tmp_path / "settings").mkdir()
    one, fixed, private = (tmp_path / "settings" / name for name in ("one", "fixed", "private"))
    for path in (one, fixed, private):
        path.write_text(f"{path.name}\n")
    machine = machines.boot("busybox", f"{one}:/etc/app/conf", f"{fixed}:/fixed:ro")
    script = "cat /etc/app/conf /fixed; ls /etc/app; echo guest >> /etc/app/conf"
    assert guest_shell(machine, script) == "one\nfixed\nconf\n"
    assert one.read_text() == "one\nguest\n"
    assert b"Read-only" in machine.exec("mount -o remount,rw /fixed; echo x > /fixed").stderr

    for turn in range(3):
        save_by_rename(one, f"saved {turn}\n")
        assert guest_shell(machine, "cat /etc/app/conf") == f"saved {turn}\n"
    guest_shell(machine, "echo last > /etc/app/conf")
    contents = {path.name: path.read_text() for path in one.parent.iterdir()}
    assert contents == {"one": "last\n", "fixed": "fixed\n", "private": "private\n"}


def test_a_file_that_the_host_keeps_replacing_can_always_be_read_whole(guest, folder):
    path, stop = folder.host / "status", threading.Event()
    save_by_rename(path, "a")

    def keep_saving():
        for text in itertools.cycle(["bb", "ccc", "a"]):
            save_by_rename(path, text)
            if stop.wait(0.002):
                return

    (saver := threading.Thread(target=keep_saving)).start()
    try:
        seen = guest("{Path('status').read_text() for _ in range(150)}")
    finally:
        stop.set()
        saver.join()
    assert seen == {"a", "bb", "ccc"}


def test_a_write_that_bypasses_the_guests_cache_meets_its_readers_and_mappings(guest, folder):
    guest("writer = os.open('file', os.O_WRONLY | os.O_CREAT); os.write(writer, b'0123456789')")
    guest("fd = rw('file'); mapped = mmap.mmap(fd, 10); mapped[0:1] = b'M'")
    guest("os.pwrite(writer, b'W', 5)")
    assert guest("mapped[:], os.pread(fd, 10, 0)") == (b"M1234W6789",) * 2
    assert guest("os.write(writer, b'tail'); os.pread(fd, 20, 0)") == b"M1234W6789tail"
    guest("mapped.close()")
    assert (folder.host / "file").read_bytes() == b"M1234W6789tail"
