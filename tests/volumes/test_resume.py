"""Forks and memory checkpoints of a machine whose process has files open in a volume."""

import shutil
from types import SimpleNamespace

import pytest

from volumes import interpreter
from volumes.user import guest_shell

NAMES = ["same", "replaced", "recreated", "deleted", "flock", "fcntl", "ofd"]
LOCKS = NAMES[-3:]


def open_files(machines, bundle, folder):
    """Return a machine with a process that has each of NAMES open, in `fds`."""
    (folder / "inner").mkdir()
    for name in NAMES:
        (folder / name).write_text(name)
    machine = machines.boot(bundle, f"{folder}:/v")
    process = interpreter.start_detached(machine)
    process(f"os.chdir('/v/inner'); fds = {{name: rw('/v/' + name) for name in {NAMES}}}")
    process(f"[lock(kind, fds[kind]) for kind in {LOCKS}]")
    return machine


def write_to(process, names):
    """A write has to reach the host, whereas a read may be served from the guest's memory."""
    return {name: process.attempt(f"os.pwrite(fds[{name!r}], b'!', 0)") for name in names}


@pytest.fixture(scope="module")
def saved(machines, python_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved").resolve()
    machine = open_files(machines, python_bundle, folder)
    checkpoint = machines.save_memory(machine)
    after = write_to(interpreter.detached(machine), LOCKS)
    machine.stop(timeout=0)
    return SimpleNamespace(id=checkpoint, folder=folder, writes_after=after)


def resume(machines, saved, *volumes):
    machine = machines.boot(saved.id, *volumes)
    assert machine.resumed
    return machine, interpreter.detached(machine)


def test_a_fork_keeps_its_files_but_not_the_sources_locks(machines, python_bundle, folder, host):
    source = open_files(machines, python_bundle, folder.host)
    original = interpreter.detached(source)
    original("page = mmap.mmap(fds['same'], 0); events = watch('/v')")
    fork = machines.fork(source)
    assert fork.resumed
    copy = interpreter.detached(fork)

    assert write_to(copy, ["same", *LOCKS]) == {"same": 1, **dict.fromkeys(LOCKS, "ESTALE")}
    assert [(folder.host / kind).read_text() for kind in LOCKS] == LOCKS
    assert write_to(original, LOCKS) == dict.fromkeys(LOCKS, 1)
    copy("[libc.close(fds[kind]) for kind in ('flock', 'fcntl', 'ofd')]")
    for kind in LOCKS:
        assert host.attempt(f"lock({kind!r}, rw({kind!r}))") == "EAGAIN"
        assert copy.attempt(f"lock({kind!r}, rw('/v/{kind}'))") == "EAGAIN"

    copy("page[1:2] = b'?'; page.flush(); Path('relative').write_text('fork')")
    assert (folder.host / "same").read_text() == "!?me"
    assert original("Path('relative').read_text()") == "fork"
    (folder.host / "new").touch()
    for process in (original, copy):
        assert process("missing_events(events, 'create new')") == []


def test_a_checkpoint_leaves_the_sources_handles_working(saved):
    assert saved.writes_after == dict.fromkeys(LOCKS, 1)


def test_only_the_same_files_are_reopened(machines, saved):
    folder = saved.folder
    (folder / "same").write_text("edited meanwhile")
    (folder / "recreated").unlink()
    (folder / "recreated").write_text("another")  # it often gets the same inode number
    (folder / "swap").write_text("another")
    (folder / "swap").rename(folder / "replaced")
    (folder / "deleted").unlink()

    machine, process = resume(machines, saved, f"{folder}:/v")
    assert process("os.pread(fds['same'], 100, 0)") == b"edited meanwhile"
    assert write_to(process, NAMES) == {**dict.fromkeys(NAMES, "ESTALE"), "same": 1}
    assert process.attempt("os.pread(fds['recreated'], 100, 0)") == "ESTALE"
    assert guest_shell(machine, "cat same recreated replaced", "/v") == (
        "!dited meanwhileanotheranother"
    )
    assert not (folder / "deleted").exists()
    process("Path('relative').touch(); lock('flock', rw('/v/flock'))")
    assert (folder / "inner/relative").exists()


def test_a_copy_of_the_folder_has_other_files(machines, saved, tmp_path):
    copy = shutil.copytree(saved.folder, tmp_path / "copy")
    (copy / "same").write_text("a copy")
    machine, process = resume(machines, saved, f"{copy}:/v")
    assert write_to(process, ["same"]) == {"same": "ESTALE"}
    assert guest_shell(machine, "cat /v/same") == "a copy"


def test_a_read_only_grant_stops_the_handles_that_could_write(machines, saved):
    before = (saved.folder / "same").stat().st_ctime_ns
    _, process = resume(machines, saved, f"{saved.folder}:/v:ro")
    assert write_to(process, ["same"])["same"] in ("ESTALE", "EROFS")
    assert process.attempt("rw('/v/same')") == "EROFS"
    assert (saved.folder / "same").stat().st_ctime_ns == before


def test_with_no_grant_the_memory_resumes_and_the_volume_gives_errors(machines, saved):
    before = (saved.folder / "same").stat().st_ctime_ns
    machine, process = resume(machines, saved)
    assert process("sorted(fds)") == sorted(NAMES)
    for code in ("os.pwrite(fds['same'], b'?', 0)", "rw('/v/same')", "os.listdir('/v')"):
        assert process.attempt(code) in ("ESTALE", "EIO", "ENOTCONN", "EACCES"), code
    assert machine.exec("echo lost > /v/new").exit_code != 0
    assert (saved.folder / "same").stat().st_ctime_ns == before
