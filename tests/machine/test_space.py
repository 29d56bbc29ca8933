"""Space and memory go back to the host. tests/workloads/test_space.py has the longer cases."""

import os
import sys

import pytest

import smolpack
from helpers import eventually
from helpers.space import check_disks, fill, folder_mib, resident_mib, shell
from smolpack.machine import reclaim
from smolpack.support.files import data_ranges

BOTH = f"{fill('/big', 12)}; {fill('/workspace/big', 12)}"


def test_a_stop_returns_what_was_deleted_even_from_a_checkpoints_overlay(named):
    machine = smolpack.boot("busybox", name="agent", overlay=1, storage=1)
    before = folder_mib(machine)
    kept = shell(machine, f"seq 30000 | tee /kept > /workspace/kept; {BOTH}; md5sum < /kept")
    machine.checkpoint()
    shell(machine, fill("/new", 12))
    assert folder_mib(machine) > before + 36
    shell(machine, "rm /big /workspace/big /new")
    machine.stop()
    assert folder_mib(machine) < before + 6
    check_disks(machine)
    assert shell(machine, "md5sum < /kept; md5sum < /workspace/kept") == 2 * kept


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hosts get memory back")
def test_a_running_machine_returns_space_memory_and_cache(warm, monkeypatch):
    for name, value in {"_PERIOD": 0.2, "_REST": 0, "_QUIET_ROUNDS": 3, "_KEPT_CACHE": 0}.items():
        monkeypatch.setattr(reclaim, name, value)
    with smolpack.boot("busybox") as machine:
        vm, space = machine._backend.running.vm, folder_mib(machine)
        saved = os.fstat(vm.ram_file).st_mtime_ns, list(data_ranges(vm.ram_file))
        memory = resident_mib(vm.pid)
        shell(machine, f"{fill('/tmp/big', 60)}; {fill('/big', 60)}")
        assert resident_mib(vm.pid) > memory + 100
        shell(machine, "rm /tmp/big")
        eventually(lambda: resident_mib(vm.pid) < memory + 50, 120)
        assert saved == (os.fstat(vm.ram_file).st_mtime_ns, list(data_ranges(vm.ram_file)))
        assert folder_mib(machine) > space + 60
        shell(machine, "rm /big; sync")
        eventually(lambda: folder_mib(machine) < space + 4)
