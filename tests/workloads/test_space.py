"""Space and memory go back to the host at full size, and at the pace that a user sees."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import smolpack
from helpers import eventually
from helpers.processes import qemu_of
from helpers.qemu_builds import copy_without
from helpers.space import check_disks, fill, folder_mib, resident_mib, shell
from smolpack.launcher import argv, ram_guard
from smolpack.machine import reclaim
from smolpack.support.files import data_ranges

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hosts get memory back")

PATIENCE = 240
SIZES = {"overlay": 2, "storage": 2}
# 200 MiB that are not zeros, which a merge or a save of memory would leave out anyway
BIG = "head -c 1048576 /dev/urandom > /tmp/a; for n in $(seq 200); do cat /tmp/a; done > /big"


@pytest.mark.parametrize("path", ["/big", "/workspace/big"])
def test_writing_and_deleting_does_not_grow_the_folder_for_good(named, path):
    machine = smolpack.boot("busybox", name="agent", **SIZES)
    limit = folder_mib(machine) + 8
    churn = f"for n in 1 2 3; do rm -f {path}; {fill(path, 200)}; done"
    for finish in (
        lambda: eventually(lambda: folder_mib(machine) < limit, PATIENCE),
        lambda: shell(machine, "sync; fstrim /workspace"),
        machine.stop,
    ):
        shell(machine, churn)
        assert folder_mib(machine) > 200
        shell(machine, f"rm {path}")
        finish()
        eventually(lambda: folder_mib(machine) < limit, PATIENCE * machine.running)
    check_disks(machine)


def test_a_kill_after_trims_loses_nothing_and_the_next_start_returns_the_rest(named):
    machine = smolpack.boot("busybox", name="agent", workdir="/workspace", **SIZES)
    limit = folder_mib(machine) + 8
    shell(machine, f"{fill('big', 50)}; rm big; sync; fstrim /workspace; {fill('big', 50)}")
    kept = shell(machine, "seq 100000 > kept; rm big; sync; md5sum kept")
    os.kill(qemu_of(machine._backend.store.status().pid), signal.SIGKILL)
    eventually(lambda: not machine.running)
    assert shell(machine, "md5sum kept") == kept
    eventually(lambda: folder_mib(machine) < limit, PATIENCE)
    machine.stop()
    check_disks(machine)


def test_fstrim_and_many_small_files(named):
    machine = smolpack.boot("busybox", name="agent", workdir="/workspace")
    shell(machine, "mkdir d; for n in $(seq 3000); do printf %20000s $n > d/$n; done; seq 9 > kept")
    first = machine.checkpoint()
    full = folder_mib(machine)
    shell(machine, "rm -r d; sync; fstrim .")
    eventually(lambda: folder_mib(machine) < full - 48, PATIENCE)
    second = machine.checkpoint()
    assert len(list(second._opened.part("workspace").extents())) < 100
    assert len(smolpack.open(first.id).read_file("/workspace/d/1")) == 20000
    assert smolpack.open(second.id).read_file("/workspace/kept").split()[-1] == b"9"


def test_data_that_running_forks_share_returns_when_the_last_deletes_it(named):
    source = smolpack.boot("busybox", name="source", **SIZES)
    limit = folder_mib(source) + 20
    shell(source, f"seq 100000 > /kept; {BIG}; {fill('/own', 50)}")
    sums = shell(source, "md5sum /kept /big")
    for _ in range(6):  # enough for layers to be merged under the running guest
        source.checkpoint()
    (fork,) = source.fork(["fork"])
    shell(source, "rm /big /own")
    shell(fork, "rm /own")
    eventually(lambda: folder_mib(source) < limit + 200, PATIENCE)
    assert shell(fork, "echo 3 > /proc/sys/vm/drop_caches; md5sum /kept /big") == sums
    shell(fork, "rm /big")
    eventually(lambda: folder_mib(source) < limit and folder_mib(fork) < limit, PATIENCE)
    shell(source, f"{fill('/own', 50)}; rm /own")
    eventually(lambda: folder_mib(source) < limit, PATIENCE)
    for each in (source, fork):
        each.stop()
        check_disks(each)
        assert shell(each, "md5sum /kept") in sums


def test_a_throw_away_machine_returns_what_its_checkpoint_froze(warm):
    with smolpack.boot("busybox") as machine:
        shell(machine, fill("/workspace/big", 100))
        machine.checkpoint()
        full = folder_mib(machine)
        shell(machine, "rm /workspace/big")
        eventually(lambda: folder_mib(machine) < full - 95, PATIENCE)


def check_memory_returns(machine, pid):
    before = resident_mib(pid)
    shell(machine, fill("/tmp/big", 400))
    assert resident_mib(pid) > before + 300
    shell(machine, "rm /tmp/big")
    eventually(lambda: resident_mib(pid) < before + 50, PATIENCE)


@on_linux
@pytest.mark.parametrize("kind", ["microvm", "q35", "virt"])
def test_memory_returns_after_every_kind_of_start(kits, tmp_path, monkeypatch, kind):
    if kind == "q35":
        (tmp_path / "bin").mkdir()
        for name in ("share", "lib", "lib64"):
            (tmp_path / name).symlink_to(f"/usr/{name}")
        program = argv.PROGRAMS["amd64"]
        copy_without(Path(shutil.which(program)), tmp_path / "bin" / program)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    Path("Smolfile").write_text("cpus = 1\nmemory = 1024\n")
    bundle = smolpack.build(".", platform="arm64" if kind == "virt" else "amd64")

    def check(machine):
        vm = machine._backend.running.vm
        assert vm.hardware.row.machine.startswith(kind)
        saved = os.fstat(vm.ram_file).st_mtime_ns, list(data_ranges(vm.ram_file))
        check_memory_returns(machine, vm.pid)
        assert saved == (os.fstat(vm.ram_file).st_mtime_ns, list(data_ranges(vm.ram_file)))

    with smolpack.boot(bundle) as machine:
        check(machine)
        kept = shell(machine, "seq 300000 > /tmp/kept; md5sum /tmp/kept")
        saved = machine.checkpoint(with_memory=True)
        first, second = machine.fork(2)
        with first, second:
            shell(first, "rm /tmp/kept")
            check(first)
            assert shell(second, "md5sum /tmp/kept") == kept
    with smolpack.boot(saved.id) as restored:
        check(restored)
        (again,) = restored.fork(1)
        with again:
            assert shell(again, "md5sum /tmp/kept") == kept


@on_linux
def test_a_cold_named_machine_returns_memory_and_its_idle_cache(named):
    machine = smolpack.boot("busybox", name="agent", memory=1024, cold=True)
    pid = qemu_of(machine._backend.store.status().pid)
    check_memory_returns(machine, pid)
    shell(machine, fill("/big", 400))
    full = resident_mib(pid)
    eventually(lambda: resident_mib(pid) < full - 280, PATIENCE)


@on_linux
def test_a_suspend_keeps_neither_deleted_files_nor_freed_memory(named):
    machine = smolpack.boot("busybox", name="agent", memory=1024, **SIZES)
    shell(machine, f"seq 100000 | tee /kept > /tmp/kept; {BIG}; cp /big /tmp")
    sums = shell(machine, "md5sum /kept /tmp/kept")
    machine.suspend()
    full = folder_mib(machine)
    shell(machine, "rm /tmp/big /big")
    # The guest reports its free pages at its own pace, so try until it has.
    for _ in range(10):
        shell(machine, "sleep 15")
        machine.suspend()
        if folder_mib(machine) < full - 500:
            break
    assert folder_mib(machine) < full - 500
    check_disks(machine)
    assert shell(machine, "echo 3 > /proc/sys/vm/drop_caches; md5sum /kept /tmp/kept") == sums


@on_linux
def test_an_idle_guest_is_asked_nothing(warm, monkeypatch):
    monkeypatch.setattr(reclaim, "_PERIOD", 0.5)
    with smolpack.boot("busybox") as machine:
        shell(machine, f"{fill('/big', 100)}; sync")
        running, log = machine._backend.running, []
        call, usage = running.channel.call, reclaim._usage
        monkeypatch.setattr(running.channel, "call", lambda *all: log.append("ask") or call(*all))
        monkeypatch.setattr(reclaim, "_usage", lambda pid: log.append("round") or usage(pid))
        eventually(lambda: "ask" in log and log[-40:] == ["round"] * 40, PATIENCE)


@on_linux
def test_a_host_without_the_filter_has_no_balloon_and_resumes_from_a_copy(warm, monkeypatch):
    with smolpack.boot("busybox") as machine:
        shell(machine, "echo kept > /tmp/file")
        saved = machine.checkpoint(with_memory=True)
    monkeypatch.setattr(ram_guard, "is_available", lambda: False)
    with smolpack.boot(saved.id) as restored:
        running = restored._backend.running
        assert Path(running.vm.ram.path).parent == running.folder
        assert restored.read_file("/tmp/file") == b"kept\n"
    with smolpack.boot("busybox") as machine:
        assert not machine._backend.running.vm.hardware.balloon
