"""`boot` resumes the guest that it is likely to need, before it has checked anything."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, cli, eventually, need_qemu
from helpers.downloads import NATIVE
from helpers.processes import process_table
from smolpack.bundle.disk_cache import cached_path
from smolpack.launcher import argv, head_start
from smolpack.library.library import Library
from smolpack.support.threads import usable_cores

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="a head start needs a spare core")

WORDS = ["app", "-e", "KEY=very-private"]


class Host:
    """A library in which `boot app` has a plan, and a QEMU that notes each VM's process id."""

    def __init__(self, folder):
        self.home, self.log, self.programs = folder / "home", folder / "launches", folder / "bin"
        self.programs.mkdir()
        (program := self.programs / argv.PROGRAMS[NATIVE]).write_text(
            f'#!/bin/sh\ncase "$*" in *-chardev*) echo $$ >> {shlex.quote(str(self.log))};; esac\n'
            f'exec {shlex.quote(shutil.which(program.name))} "$@"\n'
        )
        program.chmod(0o755)
        self.folder = folder

    def use(self, patch):
        patch.setenv("SMOLPACK_HOME", str(self.home))
        patch.setenv("PATH", str(self.programs), prepend=":")

    def build(self, mark):
        (self.folder / "Smolfile").write_text(SMALL_MACHINE)
        (self.folder / "mark").write_text(mark)
        smolpack.build(self.folder, name="app", copy=[f"{self.folder}/mark:/"])

    def boot(self, script="cat /mark", words=WORDS, code=0):
        """Return the output, and how many VMs were started, which have all ended."""
        self.log.write_text("")
        output = cli("boot", *words, "--", "sh", "-c", script, code=code).stdout
        launched = set(map(int, self.log.read_text().split()))
        assert not launched & process_table().keys()
        assert not os.listdir(self.home / "tmp")
        return output, len(launched)

    def plan(self):
        return max(self.home.glob("warm/*/head-start.json"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def lasting_host(tmp_path_factory, kit_template):
    need_qemu()
    host = Host(tmp_path_factory.mktemp("head-start"))
    shutil.copytree(kit_template, host.home)
    with pytest.MonkeyPatch.context() as patch:
        host.use(patch)
        host.build("first")
        host.boot(), host.boot()
    yield host
    shutil.rmtree(host.folder)


@pytest.fixture
def host(lasting_host, monkeypatch):
    lasting_host.use(monkeypatch)
    yield lasting_host
    smolpack.trust_require(False)


def guessed_vm(early):
    return early._guess and early._guess[1]


def test_the_machine_is_the_vm_that_was_started_early(host):
    with head_start.for_command([*WORDS[:-1], "KEY=other", "--", "another command"]):
        vm = guessed_vm(head_start._unclaimed[0])
        eventually(lambda: vm.execute("query-status")["running"])
        with smolpack.boot("app", env={"KEY": "other"}) as machine:
            assert machine._backend.running.vm is vm
            assert machine.exec("echo $KEY").stdout == b"other\n"
            assert machine.checkpoint().read_file("/mark") == b"first"
    assert b"very-private" not in host.plan().read_bytes()


def test_each_boot_has_one_vm_with_clean_disks_and_its_own_random_numbers(host):
    script = "ls /workspace; touch /workspace/left; head -c 16 /dev/urandom | md5sum"
    (first, launches), (second, _) = host.boot(script), host.boot(script)
    assert (first != second, len(second.splitlines()), launches) == (True, 1, 1)


def test_a_vm_that_died_while_it_waited_is_replaced(host):
    with head_start.for_command(WORDS):
        early = head_start._unclaimed[0]
        eventually(lambda: early._is_resumed)
        (vm := guessed_vm(early)).kill()
        eventually(vm.channel.is_broken)
        with smolpack.boot("app") as machine:
            assert machine.exec("cat /mark").stdout == b"first"


def test_a_wrong_guess_is_dropped(host):
    host.build("second")
    try:
        assert host.boot() == (b"second", 2)
    finally:
        host.build("first")


@pytest.mark.parametrize("flags", [["--verify-key=key.pub"], []], ids=["a key", "trust require"])
def test_no_guest_code_runs_before_a_required_signature_is_checked(host, flags):
    words, plan = [*WORDS, *flags], host.plan()
    usual = plan.read_text()
    smolpack.trust_require(not flags)
    with head_start.for_command(words):
        command = head_start.claim()._command
    plan.write_text(f"[{command},{usual.partition(',')[2]}")
    try:
        with head_start.for_command(words):
            early = head_start._unclaimed[0]
            vm = guessed_vm(early)
            assert (early._resuming, vm.execute("query-status")["running"]) == (None, False)
            with smolpack.boot("app") as machine:
                assert (machine._backend.running.vm, machine.exec("exit 7").exit_code) == (vm, 7)
    finally:
        plan.write_text(usual)


def test_a_refused_bundle_leaves_nothing_behind(host):
    smolpack.trust_require(True)
    Library.default().database.run("DELETE FROM made")
    try:
        assert host.boot(code=125)[0] == b""
    finally:
        host.build("first")


def test_a_damaged_disk_that_the_launcher_replaces_is_not_used(host):
    rootfs = cached_path(smolpack.open("app")._opened, "rootfs")
    rootfs.chmod(0o600)
    os.truncate(rootfs, 8192)
    assert host.boot() == (b"first", 2)


@pytest.mark.parametrize("damage", ["", "null", "[1]", "{}", "half", "no drives", "no QEMU"])
def test_a_damaged_plan_costs_only_time(host, damage):
    plan = host.plan()
    whole = plan.read_text()
    changed = {
        "half": whole[: len(whole) // 2],
        "no drives": whole[: whole.index('[["rootfs"')] + "[7]]",
        "no QEMU": whole.replace(str(host.programs), str(Path.cwd())),
    }
    plan.write_text(changed.get(damage, damage))
    assert host.boot() == (b"first", 1)
    assert plan.read_text().startswith(whole[: whole.index("qcow2") - 50])


def test_a_machine_with_a_network_device_gets_no_head_start(host):
    words = ["app", "--allow-loopback", "9"]
    for _ in range(2):
        host.boot(words=words)
    with head_start.for_command(words):
        assert guessed_vm(head_start.claim()) is None
