import os
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, cli, need, run, save_part
from smolpack.limits import GIB


@pytest.fixture(autouse=True)
def _warm(warm):
    pass


def smolfile(text):
    Path("Smolfile").write_text(SMALL_MACHINE + text)


def part_names(bundle):
    return [part["name"] for part in bundle.inspect()["parts"]]


def stored_bytes(bundle):
    parts = [bundle._opened.part(name) for name in part_names(bundle)[2:]]
    return bundle._opened.config_data + b"".join(
        part.read_extent(each) for part in parts for _, each in part.extents()
    )


def test_init_runs_once_as_root_and_becomes_the_delta():
    smolfile("""
        user = "app"
        workdir = "/srv/app"
        env = ["WHO=world"]
        init = [
          "echo 'app:x:500:500::/home/app:/bin/sh' >> /etc/passwd",
          "echo $WHO $(id -u) $PWD >> /made; echo w > /workspace/w; echo t > /tmp/t; rm /bin/vi",
          "sleep 1000 &",
        ]
        [smolpack]
        on_start = ["echo started >> /run/log"]
    """)
    bundle = smolpack.build()
    assert part_names(bundle) == ["kernel", "initramfs", "rootfs", "delta", "workspace"]
    with smolpack.boot(bundle) as machine:
        seen = machine.exec(
            "cat /made /workspace/w /run/log; ls /tmp /bin/vi; id -un; touch /workspace/mine"
        )
    assert (seen.exit_code, seen.stdout) == (0, b"world 0 /srv/app\nw\nstarted\n/tmp:\napp\n")
    need("e2fsck")
    for name in ("delta", "workspace"):
        assert b"?" not in run("e2fsck", "-fn", save_part(bundle, name, name))


def test_neither_deleted_files_nor_secrets_travel(monkeypatch):
    monkeypatch.setenv("HOST_TOKEN", "s3cr3t-value")
    smolfile("""
        init = ["for n in $(seq 100); do echo $TOKEN > /f$n; done; sync; rm /f*; echo ${#TOKEN} long > /kept",
          "yes $TOKEN | head -c 4000000 > /s; sync; rm /s; sync; fallocate -l 200000000 /reserved"]
        [secrets]
        TOKEN = { from_env = "HOST_TOKEN" }
    """)
    bundle = smolpack.build()
    assert part_names(bundle)[3:] == ["delta"]
    assert b"12 long" in stored_bytes(bundle)
    assert b"s3cr3t" not in stored_bytes(bundle)

    done = cli("boot", bundle.id, "--", "sh", "-c", "echo [$TOKEN]")
    assert done.stdout == b"[]\n"
    assert b"TOKEN was not granted" in done.stderr
    granted = [
        "boot",
        bundle.id,
        "--secret",
        "TOKEN=env:HOST_TOKEN",
        "--",
        "sh",
        "-c",
        "echo $TOKEN",
    ]
    assert cli(*granted).stdout == b"s3cr3t-value\n"
    monkeypatch.delenv("HOST_TOKEN")
    assert b"not set" in cli(*granted, code=125).stderr


def test_a_failing_step_shows_its_output_and_leaves_no_bundle():
    smolfile(
        """init = ["true", "echo out$((1+1)); echo err$((1+2)) >&2; exit 7", "echo never$((1+3))"]"""
    )
    before = smolpack.bundles()
    shown = cli("build", "-t", "broken", "-o", "out.smolmachine", code=1).stderr
    assert b"out2\nerr3\nerror: init step 2 failed with exit code 7" in shown
    assert b"never4" not in shown
    assert smolpack.bundles() == before
    assert os.listdir() == ["Smolfile"]
    with pytest.raises(smolpack.StepError, match="out2"):
        smolpack.build()


def test_no_init_leaves_the_steps_to_the_first_start():
    smolfile("""init = ["echo late > /made"]""")
    bundle = smolpack.build(init=False)
    assert part_names(bundle) == ["kernel", "initramfs", "rootfs"]
    assert smolpack.build(init=False).id == bundle.id
    assert cli("boot", bundle.id, "--", "cat", "/made").stdout == b"late\n"


def test_files_for_the_workspace_land_on_its_disk_and_disks_can_grow():
    Path("src").mkdir()
    Path("src/main.py").write_text("print()\n")
    smolfile("storage = 1\nuser = 'nobody'")
    bundle = smolpack.build(copy=["src:/workspace"])
    assert bundle.inspect()["parts"][3] | {"index": None} == {
        "name": "workspace",
        "size": GIB,
        "index": None,
    }
    with smolpack.boot(bundle, storage=40, overlay=2) as machine:
        assert (
            machine.exec("cd /workspace; echo -n >> main.py && ls -A; cat main.py").stdout
            == b"main.py\nprint()\n"
        )
        sizes = machine.exec("stat -f -c %b /workspace /").stdout.split()
        written = machine.exec("sync; awk '{ sum += $10 } END { print sum }' /proc/diskstats")
    assert int(written.stdout) * 512 < 100 << 20  # the new inode tables would take 640 MiB
    assert [round(int(blocks) * 4096 / GIB / 0.98) for blocks in sizes] == [40, 2]


def test_boot_builds_the_smolfile_here_with_dev_and_only_if_it_changed():
    Path("note").write_text("one ")
    smolfile("""
        cmd = ["cat", "/note", "/mode", "/random"]
        init = ["echo shipped > /mode"]
        [dev]
        init = ["echo dev > /mode; cat /proc/sys/kernel/random/uuid > /random"]
        [smolpack]
        copy = ["note:/"]
    """)
    first = cli("boot").stdout
    assert first.startswith(b"one dev\n")
    assert cli("boot").stdout == first
    Path("note").write_text("two ")
    assert cli("boot").stdout.startswith(b"two dev\n")


def test_an_empty_workspace_keeps_its_owner_and_steps_never_run_twice():
    smolfile("""init = ["chown 5:6 /workspace; echo ran >> /log"]""")
    bundle = smolpack.build()
    Path("Smolfile").write_text("# edited since\n" + Path("Smolfile").read_text())
    with smolpack.boot(bundle, smolfile=".") as machine:
        assert machine.exec("stat -c %u:%g /workspace; cat /log").stdout == b"5:6\nran\n"
