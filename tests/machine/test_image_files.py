"""An image's /run, /tmp, VOLUME and HEALTHCHECK in a running machine."""

import tarfile
from pathlib import Path

import smolpack
from helpers import (
    SMALL_MACHINE,
    LayoutMaker,
    eventually,
    member,
    noise,
    tar_bytes,
    tar_file,
    tar_folder,
    tar_symlink,
)

OVERLAY = "794c7630"
DB = {"uid": 70, "gid": 71}
FILES = [
    tar_folder("run/db", mode=0o2775, **DB),
    tar_file("run/db/tool", b"text", mode=0o4750, **DB),
    tar_file("run/db/stale.pid", b"1"),
    tar_symlink("run/db/link", "/nowhere", **DB),
    member("run/db/pipe", tarfile.FIFOTYPE),
    member("run/db/device", tarfile.CHRTYPE, devmajor=1, devminor=3),
    tar_folder("run/modprobe.d"),
    tar_symlink("var/run", "/run"),
    tar_file("tmp/a/b.pid", b"seed"),
    tar_folder("data", mode=0o700, **DB),
    tar_file("data/seed", b"old", **DB),
    tar_folder("roots"),
]
PROCESS = {
    "User": "70:71",
    "Volumes": {"/data": {}, "/roots": {}},
    "Cmd": ["sh", "-c", "touch /var/run/db/up; exec sleep 9999"],
    "Healthcheck": {"Test": ["CMD-SHELL", "test -O /run/db/up"], "Interval": 10**9},
}
INIT = (
    "mkdir -p /run/made/inner /run/lock/held /run/mount /tmp/made; chown 70 /run/made; "
    "chmod 710 /run/made; echo secret > /run/made/file; mount -t tmpfs a /run/mount"
)


def build(files, process=None, smolfile=""):
    smolpack.export("busybox", "busybox.tar", format="image")
    with tarfile.open("busybox.tar") as archive:
        base = archive.extractfile(max(archive, key=lambda each: each.size)).read()
    maker = LayoutMaker("layout")
    maker.tag(maker.image([base, tar_bytes(files)], process=process, compress=bytes, suffix=""))
    Path("Smolfile").write_text(SMALL_MACHINE + smolfile)
    return smolpack.build("Smolfile", image="layout")


def sh(machine, script):
    done = machine.exec(script, user="0")
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode().splitlines()


def test_each_start_has_the_images_files_and_the_volumes_outlive_the_bundle(named):
    bundle = build(FILES, PROCESS, f"init = [{INIT!r}]\nvolumes = ['/own']")
    machine = smolpack.boot(bundle, name="a", detach=True)
    eventually(lambda: machine.info().health == "healthy", 120)
    status = "stat -c '%n %A %u %g'"
    assert sh(machine, f"cd /run; {status} db db/* made made/* /tmp /data /roots /own") == [
        "db drwxrwsr-x 70 71",
        "db/link lrwxrwxrwx 70 71",
        "db/pipe prw-r--r-- 0 0",
        "db/tool -rwsr-x--- 70 71",
        "db/up -rw-r--r-- 70 71",
        "made drwx--x--- 70 0",
        "made/inner drwxr-xr-x 0 0",
        "/tmp drwxrwxrwt 0 0",
        "/data drwx------ 70 71",
        "/roots drwxr-xr-x 0 0",
        "/own drwxr-xr-x 70 71",
    ]
    script = "stat -fc %T /run /tmp; stat -c %Y /run/db/tool; readlink /run/db/link; cat /tmp/a/*"
    assert sh(machine, script) == ["tmpfs", "tmpfs", "1600000000", "/nowhere", "seed"]
    assert sh(machine, "ls -d /run/mount /run/lock/* /tmp/* 2>&-; true") == ["/tmp/a"]

    sh(machine, "echo own > /data/row; rm -r /tmp/a; touch /tmp/lost /lost")
    files = [*FILES, tar_file("data/seed", b"new"), tar_file("roots/added")]
    machine.update(bundle=build(files, PROCESS))
    assert sh(machine, "cat /data/row /data/seed; echo; ls /tmp /roots /lost 2>&-; true") == [
        *("own", "old", "/roots:", "added", "", "/tmp:", "a")
    ]


def test_too_much_to_copy_stays_on_the_disk(named):
    large = noise(5 << 20)
    files = [tar_symlink("tmp", "/var/scratch"), tar_file("var/scratch/large", large, **DB)]
    files += [tar_file(f"run/many/{number}") for number in range(600)]
    machine = smolpack.Machine.create(build(files), name="a")
    Path("Smolfile").write_text("init = ['mkdir /run/made']")
    machine.update(smolfile="Smolfile")
    check = "ls /run/many | wc -l; stat -Lc '%a %u' /tmp /tmp/* /run /run/made; stat -fc %t /tmp/"
    for _ in range(2):
        assert sh(machine, check) == ["600", "1777 0", "644 70", "755 0", "755 0", OVERLAY]
        assert machine.read_file("/tmp/large") == large
        sh(machine, "mv /run/many /run/moved; echo > /tmp/large; touch /tmp/lost")
        machine.stop()
