"""QEMU's command line."""

import itertools
import json

import pytest

from smolpack import LaunchError
from smolpack.launcher.argv import (
    TABLE,
    BootFiles,
    Devices,
    Drive,
    Hardware,
    Layer,
    RamFile,
    Sockets,
    Target,
    hardware_accelerator,
    qemu_arguments,
)
from smolpack.launcher.initramfs import load_order

HARDWARE_ROWS = [
    ("linux", "amd64", "amd64", "kvm", "microvm", "host"),
    ("linux", "arm64", "arm64", "kvm", "virt", "host"),
    ("darwin", "amd64", "amd64", "hvf", "microvm", "host"),
    ("darwin", "arm64", "arm64", "hvf", "virt", "host"),
    ("windows", "amd64", "amd64", "whpx", "microvm", "Nehalem"),
]
EMULATED_ROWS = [
    (system, host, guest, "tcg", machine, cpu)
    for system in ("linux", "darwin", "windows")
    for host in ("amd64", "arm64")
    for guest, machine, cpu in [("amd64", "microvm", "max"), ("arm64", "virt", "neoverse-n1")]
]
LINUX = Target("linux", "amd64", "amd64", "tcg")


def arguments(target=LINUX, drives=(), tsc_khz=None, **options):
    options.setdefault("boot", BootFiles("kernel", "initramfs"))
    return qemu_arguments(
        Hardware(target, 3, 768, tsc_khz), Devices(drives), Sockets(4, 5, 6), **options
    )


def values(argv, option):
    return [value for name, value in itertools.pairwise(argv) if name == option]


@pytest.mark.parametrize("row", HARDWARE_ROWS + EMULATED_ROWS, ids=lambda row: "-".join(row[:4]))
def test_each_row(row):
    _, _, guest, accelerator, machine, cpu = row
    argv = arguments(Target(*row[:4]))
    chosen = [
        values(argv, option)[0].split(",")[0]
        for option in ("-accel", "-machine", "-cpu", "-smp", "-m")
    ]
    assert chosen == [accelerator, machine, cpu, "3", "768M"]
    kernel_options = values(argv, "-append")[0].split()
    assert {"amd64": "console=ttyS0", "arm64": "console=ttyAMA0"}[guest] in kernel_options
    assert ("mitigations=off" in kernel_options) == (accelerator == "tcg")
    assert "-nodefaults" in argv
    assert "-mon" not in argv  # QEMU 11.1 deprecates it
    assert not any("net" in word for word in argv)


def test_the_table_has_no_other_rows():
    assert set(TABLE) == {row[:4] for row in HARDWARE_ROWS + EMULATED_ROWS}
    assert [hardware_accelerator(*row[:2]) for row in HARDWARE_ROWS] == [
        row[3] for row in HARDWARE_ROWS
    ]
    assert hardware_accelerator("windows", "arm64") is None
    with pytest.raises(LaunchError, match="kvm cannot run an arm64 guest"):
        arguments(Target("linux", "amd64", "arm64", "kvm"))


def test_a_path_never_becomes_an_option_and_formats_are_stated():
    path = '/a,file.driver=nbd "b"'
    argv = arguments(
        drives=[Drive("delta", False, (Layer(path, "qcow2"), Layer(path, "raw")))],
        ram=RamFile(path, False),
    )
    top = json.loads(values(argv, "-blockdev")[0])
    assert (top["driver"], top["file"]["filename"], top["read-only"]) == ("qcow2", path, False)
    assert (top["backing"]["driver"], top["backing"]["read-only"]) == ("raw", True)
    assert json.loads(values(argv, "-object")[0])["mem-path"] == path


def test_options_that_depend_on_the_host():
    assert values(arguments(sandbox=True), "-sandbox")[0].startswith("on,")
    assert "-sandbox" not in arguments()
    assert "tsc_early_khz=2000000" in values(arguments(tsc_khz=2_000_000), "-append")[0]
    assert values(arguments(boot=None), "-incoming") == ["defer"]
    assert "pdpe1gb=off" in values(arguments(Target("darwin", "amd64", "amd64", "hvf")), "-cpu")[0]


def test_modules_load_after_what_they_need_even_if_a_bundle_lists_a_loop():
    modules = {"a": ["b", "built_in"], "b": ["c"], "c": ["a"], "unused": []}
    assert load_order(modules, ["a", "absent", "c"]) == ["c", "b", "a"]
