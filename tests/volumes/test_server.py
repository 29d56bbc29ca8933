"""The server against requests that no kernel would send, and a folder that changes under it."""

import errno
import fcntl
import os
import shutil
import stat
import struct
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from helpers.relay import (
    ESTALE,
    READ_WRITE,
    Relay,
    changes,
    check_harmless,
    create_body,
    export,
    fill,
    frame,
    lock_body,
    setattr_body,
    snapshot,
)
from smolpack import GuestError
from smolpack.limits import MAX_VOLUME_DESCRIPTORS
from smolpack.volumes import protocol, state, tree
from smolpack.volumes.nodes import Export
from smolpack.volumes.protocol import FromGuest, Op, Task
from smolpack.volumes.system import UNLOCK, WRITE_LOCK, Range, set_lock

pytestmark = pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="it expects Linux's errors")


@pytest.fixture(autouse=True)
def outside():
    """Whatever a test does, the folder beside the volume does not change."""
    fill("shared/inner")
    before = snapshot(fill("outside"))
    yield Path("outside").absolute()
    assert snapshot("outside") == before


def every_change(relay, folder="0/inner"):
    file = relay.find(f"{folder}/file")
    is_writable = not relay.exports[0].read_only
    return changes(relay.find(folder), file, relay.open(file, READ_WRITE * is_writable))


def test_every_change_works_and_leaves_nothing_dangerous_on_the_host():
    with Relay(export("shared")) as relay:
        errors = [(each[0].name, relay.error(*each)) for each in every_change(relay)]
        assert [each for each in errors if each[1]] == []
        assert relay.attributes(relay.find("0/inner/new2"))[0] == stat.S_IFIFO | 0o644
        assert relay.attributes(relay.find("0/inner/new")) == (stat.S_IFREG | 0o6755, 5, 5)
        for kind in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFDIR, stat.S_IFLNK):
            body = struct.pack("<II8x", kind | 0o666, 0x103) + b"device\0"
            assert relay.error(Op.MKNOD, relay.find("0"), body) == errno.EPERM
        whiteout = struct.pack("<QI4x", relay.find("0"), 4) + b"inner\0other\0"
        assert relay.error(Op.RENAME2, relay.find("0"), whiteout) == errno.EINVAL
    check_harmless("shared")


@pytest.mark.parametrize("kind", [FromGuest.REQUEST, FromGuest.REPLAYED])
def test_nothing_changes_a_read_only_volume(kind):
    before = snapshot("shared")
    with Relay(export("shared", read_only=True)) as relay:
        errors = {relay.error(*each, kind=kind) for each in every_change(relay)}
        assert kind == FromGuest.REPLAYED or errors == {errno.EROFS, errno.EBADF}
        assert relay.read_file("0/inner/file") == b"in shared/inner"
    assert snapshot("shared") == before


def test_a_writable_volume_is_no_way_into_a_read_only_one():
    before = snapshot("shared")
    with Relay(export("shared", read_only=True), export(fill("writable"))) as relay:
        locked, file, writable = map(relay.find, ("0/inner", "0/inner/file", "1"))
        assert relay.error(Op.LINK, writable, struct.pack("<Q", file) + b"x\0") == errno.EXDEV
        into = struct.pack("<Q", locked) + b"file\0file\0"
        assert relay.error(Op.RENAME, writable, into) == errno.EXDEV
    assert snapshot("shared") == before


@pytest.mark.parametrize("name", [b"..", b".", b"", b"../outside/file", b"inner/file", b"/etc"])
def test_a_name_is_only_ever_an_entry_of_its_folder(name):
    before, ended = snapshot("shared"), name + b"\0"
    with Relay(export("shared")) as relay:
        top, file = relay.find("0"), relay.find("0/inner/file")
        for opcode, body in [
            *((each, ended) for each in (Op.LOOKUP, Op.UNLINK, Op.RMDIR)),
            (Op.CREATE, create_body(name)),
            (Op.MKNOD, struct.pack("<I12x", stat.S_IFREG) + ended),
            (Op.MKDIR, bytes(8) + ended),
            (Op.SYMLINK, ended + b"target\0"),
            (Op.LINK, struct.pack("<Q", file) + ended),
            (Op.RENAME, struct.pack("<Q", top) + ended + b"new\0"),
            (Op.RENAME, struct.pack("<Q", top) + b"inner\0" + ended),
        ]:
            assert relay.error(opcode, top, body) == errno.EINVAL, opcode
    assert snapshot("shared") == before


def test_no_request_follows_a_symlink(outside):
    os.symlink(outside, "shared/to-folder")
    os.symlink(outside / "file", "shared/to-file")
    with Relay(export("shared")) as relay:
        folder, file = relay.find("0/to-folder"), relay.find("0/to-file")
        assert relay.error(Op.LOOKUP, folder, b"file\0") == errno.ENOTDIR
        assert relay.read_file("0/to-file") is None
        for request in [*changes(folder, file, 0), *changes(relay.find("0"), file, 0)]:
            relay.error(*request)
        assert Path("shared/new5").is_symlink()  # a hard link to the symlink itself


@pytest.mark.parametrize("inotify", [True, False])
@pytest.mark.parametrize("swap", ["folder", "file", "moved out"])
def test_a_node_does_not_lead_to_what_has_taken_its_place(outside, swap, inotify):
    with Relay(export("shared"), inotify=inotify) as relay:
        folder, file = relay.find("0/inner"), relay.find("0/inner/file")
        os.rename("shared/inner/file" if swap == "file" else "shared/inner", "away")
        if swap == "file":
            os.symlink(outside / "file", "shared/inner/file")
        elif swap == "folder":
            os.symlink(outside, "shared/inner")
        before = snapshot("away")
        assert relay.error(Op.OPEN, file, bytes(8)) == ESTALE
        for request in changes(folder, file, 0):
            assert relay.error(*request) or swap == "file"
    assert snapshot("away") == before


def test_swapping_in_symlinks_during_requests_reaches_nothing_outside(outside):
    stop = threading.Event()

    def swap():
        while not stop.is_set():
            for path, target in (
                ("shared/inner", outside),
                ("shared/inner/file", outside / "file"),
            ):
                with suppress(OSError):
                    os.rename(path, "shared/aside")
                    os.symlink(target, path)
                    os.unlink(path)
                with suppress(OSError):
                    os.rename("shared/aside", path)

    seen, thread = set(), threading.Thread(target=swap)
    with Relay(export("shared"), inotify=False) as relay:
        thread.start()
        try:
            for number in range(400):
                seen.add(relay.read_file("0/inner/file"))
                with suppress(OSError):
                    nodes = relay.find("0/inner"), relay.find("0/inner/file")
                    for request in changes(*nodes, 0, b"%d-" % number)[:-4]:
                        relay.error(*request)
        finally:
            stop.set()
            thread.join()
    assert b"in outside" not in seen


def test_a_single_file_hides_its_neighbours():
    with Relay(export("shared/inner/file")) as relay:
        assert relay.read_file("0") == b"in shared/inner"
        for node in range(5):
            number, entry = relay.replies.pop(relay.send(Op.LOOKUP, node, b"folder\0"))
            assert (bool(number), entry) == (True, b"")
        Path("shared/inner/neighbour").write_text("private")
        assert relay.events() == []
        os.unlink("shared/inner/file")
        os.symlink("neighbour", "shared/inner/file")
        assert relay.read_file("0") is None


def test_the_hosts_own_fifo_is_never_opened():
    os.mkfifo("shared/fifo")
    with Relay(export("shared")) as relay:
        node = relay.find("0/fifo")
        assert stat.S_ISFIFO(relay.attributes(node)[0])
        assert relay.error(Op.OPEN, node, bytes(8)) == errno.EINVAL
        assert relay.error(Op.SETATTR, node, setattr_body(8)) == errno.EPERM


@pytest.mark.parametrize("at", ["open", "truncate", "write"])
def test_changing_a_hosts_setuid_file_clears_the_bit_even_as_root(at):
    with Relay(export("shared")) as relay:
        node = relay.find("0/inner/file")
        handle = relay.open(node, READ_WRITE)
        os.chmod("shared/inner/file", 0o6755)
        {
            "open": lambda: relay.open(node, READ_WRITE),
            "truncate": lambda: relay.call(Op.SETATTR, node, setattr_body(8)),
            "write": lambda: relay.write(handle, b"x"),
        }[at]()
    check_harmless("shared")


def test_a_guest_cannot_write_the_attribute_that_remembers_owners():
    with Relay(export("shared")) as relay:
        node = relay.find("0/inner/file")
        relay.call(Op.SETXATTR, node, struct.pack("<II", 4, 0) + b"user.smolpack.stat\0" + b"7:7:")
        assert relay.attributes(node)[1:] == (0, 0)
        listed = relay.call(Op.LISTXATTR, node, struct.pack("<I4x", 99))
        assert listed == b"user.smolpack.stat\0"
        acl = struct.pack("<II", 0, 0) + b"system.posix_acl_access\0"
        assert relay.error(Op.SETXATTR, node, acl) == errno.EOPNOTSUPP


def test_a_waiting_lock_is_granted_or_interrupted_and_every_descriptor_is_closed():
    count = len(os.listdir("/proc/self/fd"))
    with Relay(export("shared")) as relay, open("shared/inner/file", "r+") as file:
        handle = relay.open(relay.find("0/inner/file"), READ_WRITE)
        fcntl.lockf(file, fcntl.LOCK_EX)
        first, second = (
            relay.send(Op.SETLKW, 0, lock_body(handle, WRITE_LOCK, owner=each)) for each in (1, 2)
        )
        assert not relay.replies
        relay.send(Op.INTERRUPT, 0, struct.pack("<Q", first))
        fcntl.lockf(file, fcntl.LOCK_UN)
        relay.server.locks.retry()
        relay.settle()
        assert relay.replies == {first: (errno.EINTR, b""), second: (0, b"")}
        with pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        relay.call(Op.SETLK, 0, lock_body(handle, UNLOCK, owner=2))
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        relay.send(Op.RELEASE, 0, struct.pack("<Q16x", handle))
        assert relay.server.tree.spare_descriptors == MAX_VOLUME_DESCRIPTORS
    assert len(os.listdir("/proc/self/fd")) == count


@pytest.mark.parametrize(
    "data", [struct.pack("<IHH", 1 << 30, 0, 0), frame(Op.GETATTR, 1, slot=99), bytes(8)]
)
def test_a_malformed_frame_ends_the_connection(data):
    with Relay(export("shared")) as relay, pytest.raises(GuestError, match="malformed"):
        relay.server.feed(data)


@pytest.mark.parametrize("now", ["same", "read-only", "created again", "copied", "not granted"])
def test_a_resumed_handle_is_the_same_file_or_an_error(now):
    with Relay(export("shared")) as relay:
        handle = relay.open(relay.find("0/inner/file"), READ_WRITE)
        saved = state.Saved(state.save(relay.server))
    if now == "created again":  # many filesystems give it the same inode number
        born = os.stat("shared/inner/file").st_ctime_ns
        while os.stat("shared/inner/file").st_ctime_ns == born:
            os.unlink("shared/inner/file")
            Path("shared/inner/file").write_text("another")
    if now == "copied":
        shutil.copytree("shared", "copy")
    path, is_read_only = "copy" if now == "copied" else "shared", now == "read-only"
    granted = Export(path, None) if now == "not granted" else export(path, read_only=is_read_only)
    with Relay(granted) as relay:
        saved.restore(relay.server)
        if now == "same":
            assert relay.read(handle) == b"in shared/inner"
        else:
            with pytest.raises(OSError, match="ESTALE"):
                relay.write(handle, b"x")
        assert (relay.read_file("0/inner/file") is None) == (now == "not granted")


@pytest.mark.parametrize("flock", [False, True])
@pytest.mark.parametrize("now", ["same", "a copy", "edited", "locked"])
def test_only_the_original_gets_the_lock_on_an_unused_file_back(now, flock):
    with Relay(export("shared")) as relay:
        handle = relay.open(file := relay.find("0/inner/file"), READ_WRITE)
        relay.send(Op.SETLK, file, lock_body(handle, WRITE_LOCK, flock=flock))
        saved = state.Saved(state.save(relay.server))
    with open("shared/inner/file", "a") as ours, Relay(export("shared")) as relay:

        def lock():
            if flock:
                fcntl.flock(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)
            else:  # the server is in this process, so its first close would end a POSIX lock
                set_lock(ours.fileno(), Range(WRITE_LOCK, 0, 0))

        if now == "edited":
            print("more", file=ours, flush=True)
        if now == "locked":
            lock()
        saved.restore(relay.server, is_original=now != "a copy")
        if now == "same":
            relay.write(handle, b"x")
            with pytest.raises(BlockingIOError):
                lock()
        else:
            with pytest.raises(OSError, match="ESTALE"):
                relay.write(handle, b"x")
            lock()


def test_an_open_file_that_has_left_the_volume_gives_no_new_access():
    with Relay(export("shared")) as relay:
        folder, file = relay.find("0/inner"), relay.find("0/inner/file")
        handle = relay.open(file)
        os.mkdir("private")
        os.rename("shared/inner/file", "private/file")
        before = snapshot("private")
        for request in changes(folder, file, handle):
            relay.error(*request)
        assert snapshot("private") == before
        assert relay.read(handle) == b"in shared/inner"


def test_the_names_in_a_folder_that_has_left_the_volume_stay_private_until_it_returns():
    with Relay(export("shared")) as relay:
        folder = relay.find("0/inner")
        os.rename("shared/inner", "private")
        Path("private/secret").touch()
        relay.settle()
        assert b"secret" not in b"".join(data for _, data in relay.tasks)
        os.rename("private", "shared/back")
        assert relay.find("0/back") == folder
        assert ("CREATE", "0/back/secret") in relay.events()


def test_truncating_the_old_handle_of_a_single_file_spares_the_new_file():
    with Relay(export("shared/inner/file")) as relay:
        node = relay.find("0")
        handle = relay.open(node, READ_WRITE)
        Path("shared/inner/new").write_text("new")
        os.rename("shared/inner/new", "shared/inner/file")
        relay.call(Op.SETATTR, node, struct.pack("<I4xQ72x", 8 | 64, handle))
        assert relay.read_file("0") == b"new"


def test_a_new_owner_is_kept_even_if_the_hosts_clock_has_not_moved(monkeypatch):
    monkeypatch.setattr(tree, "stamp_of", lambda _: (0, 0, 0))
    with Relay(export("shared")) as relay:
        for node in map(relay.find, ("0/inner", "0/inner/file")):
            relay.call(Op.SETATTR, node, setattr_body(6 | 48, owner=5))
            relay.call(Op.SETATTR, node, setattr_body(1, mode=0o750))
            assert relay.attributes(node)[1:] == (5, 5)


def test_an_open_does_not_rely_on_news_that_is_still_queued():
    with Relay(export("shared")) as relay:
        node = relay.find("0/inner/file")
        relay.settle()
        Path("shared/inner/file").write_text("short")
        relay.call(Op.OPEN, node, bytes(8))
        assert relay.tasks[0] == (Task.NOTIFY, protocol.invalidate_node(node, pages=False))


def test_a_paused_relay_gets_no_task_until_it_continues():
    with Relay(export("shared")) as relay:
        outbox, paused = relay.server.outbox, []
        outbox.pause(lambda: paused.append(True))
        relay.settle()
        outbox.do(Task.FLUSH)
        relay.settle()
        assert (paused, [task for task, _ in relay.tasks]) == ([True], [Task.PAUSE, Task.NOTIFY])
        outbox.resume()
        relay.settle()
        assert [task for task, _ in relay.tasks[2:]] == [Task.CONTINUE, Task.FLUSH]


def test_a_lock_that_was_never_granted_costs_a_fork_no_handle():
    with Relay(export("shared")) as relay:
        handle = relay.open(relay.find("0/inner/file"), READ_WRITE)
        with open("shared/inner/file", "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            assert relay.error(Op.SETLK, 0, lock_body(handle, WRITE_LOCK)) == errno.EAGAIN
        assert not relay.server.locks.locked_nodes()
        relay.call(Op.SETLK, 0, lock_body(handle, WRITE_LOCK))
        assert relay.server.locks.locked_nodes()


def test_the_second_attempt_at_an_open_succeeds_even_if_the_file_is_replaced_again():
    def replace(text):
        Path("shared/inner/new").write_text(text)
        os.rename("shared/inner/new", "shared/inner/file")

    with Relay(export("shared")) as relay:
        node = relay.find("0/inner/file")
        replace("second")
        assert relay.error(Op.OPEN, node, bytes(8)) == ESTALE
        node = relay.find("0/inner/file")
        replace("third")
        assert relay.read(relay.open(node)) == b"second"
        assert relay.read_file("0/inner/file") == b"third"


def test_a_symlinks_owner_can_be_changed_and_changed_back():
    os.symlink("file", "shared/link")
    with Relay(export("shared")) as relay:
        node = relay.find("0/link")
        for owner in (5, 0):
            relay.call(Op.SETATTR, node, setattr_body(6, owner=owner))
            assert relay.attributes(node)[1:] == (owner, owner)
