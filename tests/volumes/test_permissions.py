"""Owners, modes and special files, and what a guest may never do to the host."""

import os
import stat

import pytest

from volumes.user import guest_shell, host_shell

WRITES = [
    "os.open('file', os.O_WRONLY)",
    "os.open('file', os.O_RDONLY | os.O_TRUNC)",
    "os.open('new', os.O_RDONLY | os.O_CREAT)",
    "os.open('.', os.O_RDWR | os.O_TMPFILE)",
    "os.truncate('file', 0)",
    "os.unlink('file')",
    "os.rename('file', 'new')",
    "os.link('file', 'new')",
    "os.symlink('file', 'new')",
    "os.mkdir('new')",
    "os.rmdir('empty')",
    "os.mkfifo('new')",
    "os.chmod('file', 0o777)",
    "os.chown('file', 1, 1)",
    "os.utime('file', (1, 1))",
    "os.setxattr('file', 'user.a', b'x')",
]


def test_the_kernel_checks_the_host_users_permissions(machine, folder):
    (folder.host / "closed").write_text("secret")
    (folder.host / "closed").chmod(0)
    assert host_shell("id -u", folder.host) != "0\n"
    assert "denied" in host_shell("LC_ALL=C cat closed 2>&1 || true", folder.host)
    assert guest_shell(machine, "stat -c '%u %g %a' closed", folder.guest) == "0 0 0\n"


@pytest.mark.parametrize("user", ["1000:1000", "4321"])
def test_the_hosts_files_belong_to_a_user_whom_the_image_lacks(
    machines, python_bundle, tmp_path, user
):
    for name in ("own", "other"):
        (tmp_path / name).mkdir(0o700)
        (tmp_path / name / "file").write_text("host\n")
    volumes = f"{tmp_path}/own:/own", f"{tmp_path}/other:/other:uid=77,gid=88"
    machine = machines.boot(python_bundle, *volumes, user=user)
    script = "id -u; id -un; id -g; echo $HOME; touch $HOME/file; getent passwd $(id -u)"
    uid, name, gid, home, entry = guest_shell(machine, script).splitlines()
    fields = entry.split(":")
    assert (uid, fields[0], fields[5]) == (user.partition(":")[0], name, home)

    script = "echo guest >> file; mkdir new; git init -q; git add .; stat -c %u:%g . file new"
    assert guest_shell(machine, script, "/own").split() == [f"{uid}:{gid}"] * 3
    assert b"Permission denied" in machine.exec("cat /other/file").stderr
    script = "echo guest >> file; mkdir new; stat -c %u:%g . file new"
    assert guest_shell(machine, script, "/other", user="77:88").split() == ["77:88"] * 3
    for name in ("own", "other"):
        assert (tmp_path / name / "file").read_text() == "host\nguest\n"
        assert (tmp_path / name / "new").stat().st_uid == os.getuid()


def test_owners_setuid_bits_and_fifos_exist_only_in_guests(machine, machines, folder):
    script = """cp /usr/bin/id id; chown 77:88 id; chmod 6755 id; mkfifo fifo
        python3 -Sc 'import socket; socket.socket(socket.AF_UNIX).bind("socket")'
        echo through > fifo & cat fifo"""
    assert guest_shell(machine, script, folder.guest) == "through\n"
    assert guest_shell(machine, "./id -u; ./id -g", folder.guest, user="1000") == "77\n88\n"
    for name in ("id", "fifo", "socket"):
        status = (folder.host / name).lstat()
        assert stat.S_ISREG(status.st_mode)
        assert (status.st_uid, status.st_mode & 0o6000) == (os.getuid(), 0)
        assert (status.st_size == 0) == (name != "id")

    later = machines.boot("busybox", f"{folder.host}:/v")
    listing = guest_shell(later, "stat -c '%A %u:%g' id; stat -c %F fifo socket", "/v")
    assert listing == "-rwsr-sr-x 77:88\nfifo\nsocket\n"


@pytest.mark.parametrize("kind", [stat.S_IFCHR, stat.S_IFBLK])
def test_a_guest_cannot_make_a_device(guest, folder, kind):
    assert guest.attempt(f"os.mknod('device', {kind | 0o666}, os.makedev(1, 3))") == "EPERM"
    assert not os.listdir(folder.host)


def test_the_host_keeps_a_volume_read_only_when_root_remounts_it(guest, folder):
    (folder.host / "file").write_text("host")
    (folder.host / "empty").mkdir()

    def state():
        paths = [folder.host, *folder.host.iterdir()]
        return {path: path.stat().st_ctime_ns for path in paths}

    before, remount = state(), 32
    assert guest(f"libc.mount(None, b'/ro', None, {remount}, None)") == 0
    assert not guest("os.statvfs('/ro').f_flag & os.ST_RDONLY")
    guest(f"os.chdir('/ro/{folder.host.name}')")
    assert {code: guest.attempt(code) for code in WRITES} == dict.fromkeys(WRITES, "EROFS")
    assert guest("Path('file').read_text()") == "host"
    assert state() == before
