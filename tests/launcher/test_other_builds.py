"""Boots on a newer QEMU, and on one that lacks what RHEL's lacks."""

import shutil
from pathlib import Path

import pytest
import requests

import smolpack
from helpers import SMALL_MACHINE, cli, downloads, free_port, need_file, noise
from helpers.qemu_builds import copy_without, wrap_unpacked
from smolpack.launcher import argv

pytestmark = pytest.mark.skipif(not Path("/usr/share/qemu").exists(), reason="needs Linux's QEMU")


@pytest.fixture
def build(kits, tmp_path, monkeypatch):
    """Call it to put a cut-down QEMU first on PATH, and get a bundle for it."""

    def cut_down(architecture):
        program = argv.PROGRAMS[architecture]
        (tmp_path / "bin").mkdir()
        for name in ("share", "lib", "lib64"):
            (tmp_path / name).symlink_to(f"/usr/{name}")
        copy_without(Path(shutil.which(program)), tmp_path / "bin" / program)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
        Path("Smolfile").write_text(SMALL_MACHINE)
        return smolpack.build(".", platform=architecture, name="app")

    return cut_down


def test_a_machine_lives_its_whole_life_on_q35(build, caplog):
    bundle = build("amd64")
    findings = {each.subject: each for each in smolpack.doctor()}
    assert "machine type q35" in findings["amd64 QEMU"].detail
    assert findings["amd64 9p volumes"].status == "warning"
    port = free_port()
    machine = smolpack.boot(bundle, name="a", cpus=2, ports=[f"{port}:80"], accel="emulate")
    try:
        assert b"Q35" in machine.read_file("/sys/class/dmi/id/product_name")
        machine.exec("echo disk > /file; echo memory > /tmp/file; httpd -h /tmp")
        assert requests.get(f"http://127.0.0.1:{port}/file", timeout=60).text == "memory\n"
        saved = machine.checkpoint(with_memory=True)
        machine.stop()
        assert machine.exec("cat /file").stdout == b"disk\n"
    finally:
        machine.delete(force=True)
    with smolpack.boot(saved.id, ports=[f"{port}:80"], accel="emulate") as copy:
        assert copy.exec("cat /tmp/file").stdout == b"memory\n"
        assert requests.get(f"http://127.0.0.1:{port}/file", timeout=60).text == "memory\n"
    assert "booted cold" not in caplog.text


def test_an_arm64_guest_is_emulated_on_another_cpu(build):
    with smolpack.boot(build("arm64"), accel="emulate", cold=True) as machine:
        assert machine.exec("uname -m").stdout == b"aarch64\n"


def test_only_a_9p_volume_is_refused_if_there_is_no_9p(build):
    build("amd64")
    Path("data").mkdir()
    boot = ("boot", "app", "--platform", "amd64", "-v")
    said = cli(*boot, "data:/data:9p", "--", "true", code=125).stderr
    assert b"built without 9p" in said
    assert b"Leave out `:9p`" in said
    cli(*boot, "data:/data", "--", "dd", "if=/dev/zero", "of=/data/file", "bs=1M", "count=2")
    assert Path("data/file").read_bytes() == bytes(2 << 20)


@pytest.mark.parametrize("architecture", argv.PROGRAMS)
def test_a_newer_qemu_emulates_a_machine(kits, tmp_path, monkeypatch, caplog, architecture):
    """Its CPUs have features that the kernel's options must allow for."""
    (tmp_path / "bin").mkdir()
    wrap_unpacked(need_file(downloads.NEWER_QEMU), tmp_path / "bin" / argv.PROGRAMS[architecture])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    findings = {each.subject: each for each in smolpack.doctor()}
    assert " 10." in findings[f"{architecture} QEMU"].detail
    Path("Smolfile").write_text(SMALL_MACHINE)
    bundle, data = smolpack.build(".", platform=architecture), noise(3_000_000)
    with smolpack.boot(bundle, accel="emulate") as machine:
        machine.write_file("/tmp/file", data)
        saved = machine.checkpoint(with_memory=True)
    with smolpack.boot(saved.id, accel="emulate") as copy:
        assert copy.read_file("/tmp/file") == data
    assert "booted cold" not in caplog.text
