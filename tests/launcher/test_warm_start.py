import os
import shlex
import shutil
import time
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE
from helpers.downloads import NATIVE
from smolpack.launcher import argv, boot_modes, host, launch, qmp
from smolpack.launcher.warm import SavedGuests
from smolpack.support.files import data_ranges


def boots(count, bundle="busybox", **options):
    for _ in range(count):
        with smolpack.boot(bundle, **options) as machine:
            yield machine


def test_each_resumed_guest_has_the_time_its_own_random_numbers_and_clean_disks(warm):
    draws = set()
    for machine in boots(4):
        before = time.time()
        seen = machine.exec(
            "date +%s; head -c 16 /dev/urandom | md5sum; ls /mark /workspace; touch /mark /workspace/mark"
        )
        clock, draw, *files = seen.stdout.splitlines()
        assert machine.warm
        assert before - 2 <= int(clock) <= time.time() + 1
        assert files == [b"/workspace:"]
        draws.add(draw)
    assert len(draws) == 4


def test_the_guests_clock_runs_at_the_hosts_rate(warm):
    def bounds_of_offset(machine):
        before = time.time()
        shown = machine.exec("adjtimex | awk '/tv_/ {printf \"%s \", $2}'").stdout
        seconds, microseconds = map(int, shown.split())
        clock = seconds + microseconds / 1e6
        return clock - time.time(), clock - before

    for machine in boots(1):
        least, most = bounds_of_offset(machine)
        time.sleep(4)
        later_least, later_most = bounds_of_offset(machine)
        assert later_least - 0.2 <= most
        assert least <= later_most + 0.2


def test_one_saved_guest_serves_disks_of_any_size(warm):
    Path("Smolfile").write_text(SMALL_MACHINE)
    Path("big").write_bytes(b"x" * 30_000_000 + b"end")
    Path("small").write_bytes(os.urandom(9))
    list(boots(1, smolpack.build(copy=["small:/"])))  # other tests may have evicted that guest
    saved_before = set(os.listdir(warm / "warm"))
    for machine in boots(1, smolpack.build(copy=["big:/"])):
        assert machine.warm
        assert machine.exec(["tail", "-c", "4", "/big"]).stdout == b"xend"
    assert set(os.listdir(warm / "warm")) <= saved_before


def test_a_bundle_booted_again_has_its_first_program_in_memory_and_nothing_else_running(warm):
    Path("Smolfile").write_text(SMALL_MACHINE)
    for name in ("first", "other"):
        Path(name).write_text(f"#!/bin/sh\nexit\n{name * 100_000}")
        os.chmod(name, 0o755)
    bundle = smolpack.build(copy=["first:/usr/bin/", "other:/usr/bin/"])
    assert [machine.exec(["first"]).exit_code for machine in boots(1, bundle)] == [0]
    for machine in boots(1, bundle):
        sectors = "awk '{ sum += $6 } END { print sum }' /proc/diskstats"
        counts = f"for name in first other; do cat /usr/bin/$name >/dev/null; {sectors}; done"
        start, first, other = map(int, machine.exec(f"{sectors}; {counts}").stdout.split())
        assert first - start < 100 < other - first
        assert machine.exec("pidof init; hostname").stdout == b"1\nsmolpack\n"


def saved_bytes(library):
    for path in [*library.glob("warm/*/*"), *library.glob("host/*")]:
        with path.open("rb") as file:
            for start, end in data_ranges(file.fileno()):
                yield os.pread(file.fileno(), end - start, start)


def test_named_machines_share_a_saved_guest_that_has_none_of_their_files(bundle, kits):
    queues = "cd /sys/block; cat vd*/size vd*/ro vd*/queue/write_cache vd*/queue/discard_max_bytes"
    first = smolpack.Machine.create(bundle, name="first")
    script = f"echo very-private | tee /etc/hostname /workspace/mine >/dev/null; {queues}"
    as_probed = first.exec(script, stop_after=True).stdout
    assert not list(kits.glob("warm/*/disks.json"))
    assert first.exec(queues, stop_after=True).stdout == as_probed
    (saved,) = kits.glob("warm/*/disks.json")
    assert not any(b"very-private" in each for each in saved_bytes(kits))

    second = smolpack.Machine.create(bundle, name="second")
    seen = second.exec("hostname; ls /workspace; echo other > /workspace/mine", stop_after=True)
    assert seen.stdout == b"second\n"
    assert first.exec("cat /workspace/mine", stop_after=True).stdout == b"very-private\n"
    assert list(kits.glob("warm/*/disks.json")) == [saved]

    first.update(storage=64)
    fill = "df -m /workspace | awk 'NR == 2 { print $2 }'"
    for _ in range(2):
        assert int(first.exec(fill, stop_after=True).stdout) > 60_000
    saved.write_text("[")
    assert second.exec("cat /workspace/mine", stop_after=True).stdout == b"other\n"
    assert not saved.exists()


def test_no_saved_guest_holds_an_environment(warm):
    for machine in boots(3, overlay=3, env={"MARK": "very-private-value"}):
        # Meant for a shell, and so taken for the name of a program.
        assert machine.exec(["MARK=very-private-value", "true"]).exit_code == 127
        assert machine.exec("echo $MARK").stdout == b"very-private-value\n"
    assert not any(b"very-private" in each for each in saved_bytes(warm))


@pytest.fixture
def bundle(kits):
    Path("Smolfile").write_text(SMALL_MACHINE)
    return smolpack.build()


def test_cold_uses_no_saved_guest_and_makes_none(bundle, kits):
    assert [machine.warm for machine in boots(1, bundle, cold=True)] == [False]
    assert not os.listdir(kits / "warm")


def test_the_initramfs_is_whole_pages_so_that_it_spares_the_acpi_tables(warm, monkeypatch):
    def measure(*_, boot, **__):
        raise smolpack.Error(f"{os.path.getsize(boot.initramfs) % 4096} bytes are left over")

    monkeypatch.setattr(boot_modes, "Vm", measure)
    with pytest.raises(smolpack.Error, match=r"^0 bytes"):
        smolpack.boot("busybox", cold=True, accel="emulate")


def test_a_saved_guest_that_is_off_gives_a_cold_boot_and_is_dropped(bundle, kits, caplog):
    list(boots(1, bundle))
    (devices,) = (kits / "warm").glob("*/devices")
    devices.write_bytes(devices.read_bytes()[:5000])
    for machine in boots(1, bundle):
        assert not machine.warm
        assert machine.exec("exit 5").exit_code == 5
    assert "booted cold" in caplog.text
    assert not os.listdir(kits / "warm")


def test_another_shape_has_its_own_saved_guest_and_gc_spares_a_running_one(bundle, kits):
    list(boots(1, bundle))
    for machine in boots(1, bundle, cpus=2, memory=64):
        assert len(os.listdir(kits / "warm")) == 2
        smolpack.gc()
        assert not list(kits.glob("warm/*"))
        assert machine.exec(["nproc"]).stdout == b"2\n"


def test_only_the_most_recently_used_are_kept(tmp_path):
    os.mkdir("warm")
    os.mkdir("scratch")
    saved = SavedGuests(tmp_path / "warm", tmp_path / "scratch")
    for number in range(12):
        os.utime(saved.save(f"{number:032}", lambda _: None), (number, number))
        assert saved.find("0" * 32)
    assert sorted(map(int, os.listdir("warm"))) == [0, *range(5, 12)]


@pytest.mark.parametrize(
    "failure", ["exec sleep 1000", "echo no such ioctl >&2; exit 1"], ids=["hangs", "fails"]
)
def test_useless_hardware_is_tried_once_and_then_remembered(
    bundle, tmp_path, monkeypatch, caplog, failure
):
    program = argv.PROGRAMS[NATIVE]
    Path(program).write_text(
        f'#!/bin/sh\ncase "$*" in *"-accel {host.hypervisor()}"*) echo >> {tmp_path}/tries; {failure};; esac\n'
        f'exec {shlex.quote(shutil.which(program))} "$@"\n'
    )
    os.chmod(program, 0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(host, "hardware_obstacle", lambda *_: None)
    monkeypatch.setattr(launch, "_HARDWARE_BOOT_TIMEOUT", 1)

    assert [machine.accelerator for machine in boots(1, bundle)] == ["tcg"]
    tries = Path("tries").read_text()
    assert [machine.exec("exit 9").exit_code for machine in boots(1, bundle)] == [9]
    assert Path("tries").read_text() == tries
    assert caplog.text.count("does not guarantee isolation") == 1
    assert any("failed to boot" in finding.detail for finding in smolpack.doctor())

    monkeypatch.setenv("SMOLPACK_GUEST_TIMEOUT", "1")
    with pytest.raises(smolpack.LaunchError):
        smolpack.boot(bundle, accel="hardware")


def test_the_users_timeout_covers_a_slow_hardware_boot_resume_and_monitor(
    bundle, tmp_path, monkeypatch, caplog
):
    program = argv.PROGRAMS[NATIVE]
    Path(program).write_text(
        '#!/bin/sh\ncase "$*" in *-chardev*) sleep 2;; esac\n'
        f'exec {shlex.quote(shutil.which(program))} "$@"\n'
    )
    os.chmod(program, 0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(host, "hardware_obstacle", lambda *_: None)
    monkeypatch.setattr(host, "hypervisor", lambda: argv.EMULATION)
    monkeypatch.setattr(launch, "_HARDWARE_BOOT_TIMEOUT", 1)
    monkeypatch.setattr(boot_modes, "_RESUME_TIMEOUT", 1)
    monkeypatch.setattr(qmp, "_TIMEOUT", 1)
    monkeypatch.setenv("SMOLPACK_GUEST_TIMEOUT", "2m")
    assert [machine.exec("exit 9").exit_code for machine in boots(1, bundle)] == [9]
    assert "booted cold" not in caplog.text
    assert "failed to boot" not in caplog.text
