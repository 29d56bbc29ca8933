"""Locks hold between a guest, the host and another machine."""

import sys

import pytest

from helpers import eventually
from volumes.interpreter import start_detached
from volumes.user import guest_shell

KINDS = ["flock", "fcntl", "ofd"]
pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the host's side uses Linux's calls"
)


@pytest.fixture(scope="module")
def lasting_neighbour(machines, python_bundle, shared, interpreter_in):
    return interpreter_in(machines.boot(python_bundle, f"{shared}:/v"))


@pytest.fixture(params=["guest, host", "host, guest", "guest, other machine"])
def pair(request, guest, host, lasting_neighbour, folder):
    """Two processes that each have the same file open, as `fd`."""
    with lasting_neighbour.working_in(folder.guest):
        everyone = {"guest": guest, "host": host, "other machine": lasting_neighbour}
        chosen = [everyone[name] for name in request.param.split(", ")]
        for each in chosen:
            each("fd = rw('file')")
        yield chosen


@pytest.mark.parametrize("kind", KINDS)
def test_only_shared_locks_are_held_together(pair, kind):
    first, second = pair
    first(f"lock({kind!r}, fd)")
    assert second.attempt(f"lock({kind!r}, fd)") == "EAGAIN"
    assert second.attempt(f"lock({kind!r}, fd, 'shared')") == "EAGAIN"
    first(f"lock({kind!r}, fd, 'shared')")
    second(f"lock({kind!r}, fd, 'shared')")
    assert second.attempt(f"lock({kind!r}, fd)") == "EAGAIN"
    first(f"lock({kind!r}, fd, 'unlock')")
    second(f"lock({kind!r}, fd)")
    assert first.attempt(f"lock({kind!r}, fd, 'shared')") == "EAGAIN"


@pytest.mark.parametrize("kind", ["fcntl", "ofd"])
def test_a_lock_covers_only_its_bytes(pair, kind):
    first, second = pair
    first(f"lock({kind!r}, fd, start=10, length=20)")
    assert second("conflict(fd)") == (10, 20)
    tries = [f"lock({kind!r}, fd, start={start}, length=1)" for start in (9, 10, 29, 30)]
    assert list(map(second.attempt, tries)) == ["done", "EAGAIN", "EAGAIN", "done"]
    first(f"lock({kind!r}, fd, 'unlock', 10, 5)")
    assert list(map(second.attempt, tries)) == ["done", "done", "EAGAIN", "done"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_waiter_gets_the_lock_at_close_and_sees_what_was_written(pair, kind):
    first, second = pair
    first(f"lock({kind!r}, fd); os.pwrite(fd, b'old', 0)")
    second("os.pread(fd, 100, 0)")  # it is now cached
    second.send(f"lock({kind!r}, fd, wait=True); os.pread(fd, 100, 0), os.fstat(fd).st_size")
    first("time.sleep(0.2); os.pwrite(fd, b'newer', 0); os.close(fd)")
    assert second.receive() == (b"newer", 5)


@pytest.mark.parametrize("kind", KINDS)
def test_edits_of_one_mapped_page_are_all_kept_under_a_lock(pair, folder, kind):
    pair[0]("os.ftruncate(fd, 4096)")
    for each in pair:
        each(f"lock({kind!r}, fd); page = mmap.mmap(fd, 4096); lock({kind!r}, fd, 'unlock')")
    for turn in range(10):
        edit = f"page[{turn * 100}] = 1; total = sum(page[:])"
        line = f"lock({kind!r}, fd); {edit}; lock({kind!r}, fd, 'unlock'); total"
        assert pair[turn % 2](line) == turn + 1
    assert (folder.host / "file").read_bytes() == (b"\1".ljust(100, b"\0") * 10).ljust(4096, b"\0")


@pytest.mark.parametrize("kind", KINDS)
def test_a_wait_blocks_nothing_else_and_a_signal_ends_it(guest, host, machine, folder, kind):
    host(f"fd = rw('file'); lock({kind!r}, fd)")
    guest("fd = rw('file')")
    assert guest.attempt(f"interrupt_after(0.2); lock({kind!r}, fd, wait=True)") == "EINTR"
    host(f"lock({kind!r}, fd, 'unlock'); time.sleep(0.2)")
    host(f"lock({kind!r}, fd)")  # the wait that was given up must not have taken it

    guest.send(f"lock({kind!r}, fd, wait=True)")
    done = machine.exec("echo more > other; cat other file", workdir=folder.guest, timeout=60)
    host("os.close(fd)")
    assert (done.stdout, guest.receive()) == (b"more\n", "done")


def test_closing_any_handle_releases_an_fcntl_lock_but_no_other_kind(guest, host):
    for kind in KINDS:
        guest(f"lock({kind!r}, rw({kind!r})); os.close(rw({kind!r}))")
    outcomes = [host.attempt(f"lock({kind!r}, rw({kind!r}))") for kind in KINDS]
    assert outcomes == ["EAGAIN", "done", "EAGAIN"]


@pytest.mark.parametrize("victim", ["process", "machine"])
def test_locks_end_with_their_holder(machines, python_bundle, shared, folder, host, victim):
    machine = machines.boot(python_bundle, f"{shared}:/v")
    holder = start_detached(machine)
    for kind in KINDS:
        holder(f"lock({kind!r}, rw('{folder.guest}/{kind}'))")
        assert host.attempt(f"{kind}_fd = rw({kind!r}); lock({kind!r}, {kind}_fd)") == "EAGAIN"
    if victim == "process":
        guest_shell(machine, f"kill -9 {holder('os.getpid()')}")
    else:
        machine.stop(timeout=0)
    for kind in KINDS:
        eventually(lambda kind=kind: host.attempt(f"lock({kind!r}, {kind}_fd)") == "done")
