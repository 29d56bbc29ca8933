"""A Debian guest does everyday work, with its packages from a server on loopback."""

import functools
import hashlib
import http.server
import threading
from pathlib import Path

import pytest

import smolpack
from helpers import need, run


@pytest.fixture
def archive():
    need("dpkg-deb")
    control = (
        "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: greets\n"
    )
    for name, text in [("DEBIAN/control", control), ("usr/bin/greet", "#!/bin/sh\necho hello\n")]:
        Path("package", name).parent.mkdir(mode=0o755, parents=True)
        Path("package", name).write_text(text)
    Path("package/usr/bin/greet").chmod(0o755)
    run("dpkg-deb", "--root-owner-group", "--build", "package", "greeter.deb")
    deb = Path("greeter.deb").read_bytes()
    Path("Packages").write_text(
        f"{control}Filename: ./greeter.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_apt_git_sudo_cgroups_and_a_host_name(named, debian, archive):
    Path("Smolfile").write_text("""
        user = "dev"
        workdir = "/workspace"
        init = ["useradd -m dev; echo 'dev ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/dev"]
    """)
    machine = smolpack.Machine.create(debian, name="box", smolfile=".", allow_loopback=[archive])

    def shell(script, **options):
        result = machine.exec(["sh", "-ec", script], **options)
        assert result.exit_code == 0, result
        return result

    shell(
        f"""rm -f /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*prox*
        echo 'deb [trusted=yes] http://10.0.2.2:{archive} ./' > /etc/apt/sources.list
        apt-get -qq update; apt-get -qq install greeter""",
        user="root",
        stop_after=True,
    )
    seen = shell("""greet; sudo id -un; hostname -f
        git init -q -b main; echo x > file; git add file; git -c user.name=dev -c user.email=dev@example.com commit -qm first; git log --format=%s
        sudo sh -ec 'cd /sys/fs/cgroup; echo +pids > cgroup.subtree_control; mkdir job; echo 5 > job/pids.max; echo $$ > job/cgroup.procs; cat /proc/self/cgroup'
        ls /dev/fuse /dev/net/tun /dev/loop-control | wc -l""")
    assert (seen.stdout.split(), seen.stderr) == (
        [b"hello", b"root", b"box", b"first", b"0::/job", b"3"],
        b"",
    )
