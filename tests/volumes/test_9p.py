"""9p remains as an option, and for kits that have no FUSE."""

from pathlib import Path

import smolpack
from helpers import SMALL_MACHINE, downloads, need_file
from smolpack.builder import modules
from volumes.user import guest_shell


def types_of(machine):
    mounts = map(str.split, guest_shell(machine, "cat /proc/mounts").splitlines())
    return {path: kind.partition(".")[0] for _, path, kind, *_ in mounts}


def test_the_option_selects_9p_for_one_volume(machines, folder):
    machine = machines.boot("busybox", f"{folder.host}:/old:9p", f"{folder.host}:/new")
    assert [types_of(machine)[path] for path in ("/old", "/new")] == ["9p", "fuse"]
    guest_shell(machine, "echo 9p > /old/file")
    assert guest_shell(machine, "cat /new/file") == "9p\n"


def test_a_kit_without_fuse_gets_9p(warm, machines, folder, monkeypatch):
    others = [each for each in modules._FOR_LAUNCHERS if each != "fuse"]
    monkeypatch.setattr(modules, "_FOR_LAUNCHERS", others)
    Path("Smolfile").write_text(SMALL_MACHINE)
    bundle = smolpack.build(kernel=need_file(downloads.packages(downloads.NATIVE).kernel))
    (folder.host / "in").write_text("host\n")
    machine = machines.boot(bundle.id, f"{folder.host}:/v")
    assert types_of(machine)["/v"] == "9p"
    guest_shell(machine, "cp /v/in /v/out")
    assert (folder.host / "out").read_text() == "host\n"
