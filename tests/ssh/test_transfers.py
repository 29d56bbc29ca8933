"""scp and sftp, with a guest that has neither program."""

import inspect
import os
from pathlib import Path

import asyncssh

import smolpack
from helpers import noise
from helpers.ssh_clients import Clients
from smolpack.ssh.guest_files import GuestFiles

HOST = "m.smolpack"


def test_scp_and_sftp(named):
    machine = smolpack.Machine.create("busybox", name="m", user="1000:1000", workdir="/workspace")
    clients, data = Clients(), noise(700_000)

    def sh(command):
        done = machine.exec(f"cd; {command}")
        assert done.exit_code == 0, done.stderr
        return done.stdout.decode()

    def sftp(script, code=0):
        return clients.run("sftp", "-b", "-", HOST, stdin=script.encode(), code=code)

    odd = os.fsdecode(b"a b\xff")
    Path("tree/sub").mkdir(parents=True)
    for name, content, mode in [("big", data, 0o444), (f"sub/{odd}", b"", 0o755)]:
        Path("tree", name).write_bytes(content)
        Path("tree", name).chmod(mode)
    os.utime("tree/big", (1000, 1000))
    with clients.sharing(HOST):
        for name, *flags in [("new",), ("old", "-O")]:

            def scp(*arguments, flags=flags, **options):
                return clients.run("scp", *flags, *arguments, **options)

            scp("-r", "tree", f"{HOST}:~/{name}")
            scp("-p", "tree/big", f"{HOST}:{name}/dated")
            assert (
                sh(f"cd {name}; stat -c '%a %u' big sub/*; stat -c %Y dated")
                == "444 1000\n755 1000\n1000\n"
            )
            sh(f"cd {name}; echo longer > kept; chmod 600 kept; ln -s big link")
            scp(f"tree/sub/{odd}", f"{HOST}:{name}/kept")
            assert sh(f"stat -c '%a %s' {name}/kept") == "600 0\n"
            scp("-r", f"{HOST}:{name}", name)
            assert Path(name, "big").read_bytes() == Path(name, "link").read_bytes() == data
            assert os.access(f"{name}/sub/{odd}", os.X_OK)
            scp("-p", f"{HOST}:{name}/dat*", name)
            assert os.stat(f"{name}/dated").st_mtime == 1000
            assert b"denied" in scp("tree/big", f"{HOST}:/etc/", code=1).stderr
            scp(f"{HOST}:{Path('tree/big').absolute()}", "x", code=1)  # a file of the host

        sh("head -c 1000 new/big > part; mkdir many; cd many; seq 300 | xargs touch")
        shown = sftp(
            "reput -f tree/big part\nmkdir d\nrename part d/a\ncd d\npwd\nln a hard\nln -s a soft\n"
            "cp a copy\nchmod 640 a\nchgrp 1000 a\nls -l\nls -1 ../many\ndf .\nrm hard\nmkdir e\nrmdir e\n"
        ).stdout.decode()
        assert "/home/user1000/d\n" in shown
        assert shown.count("many/") == 300
        assert sh("stat -f -c %b . | awk '{print $1 * 4}'").strip() in shown.split()
        assert (
            sh("cd d; ls; readlink soft; stat -c %a a; cmp a copy; cmp a ../new/big")
            == "a\ncopy\nsoft\na\n640\n"
        )
        for script in (
            "rename -l d/a d/copy",
            "rmdir d",
            "chown 0 d/a",
            "get /dev/nothing",
            "cd d/a",
        ):
            sftp(script, code=1)

        assert (
            machine.exec(
                "mkdir -p /mnt/small; mount -t tmpfs -o size=64k,mode=777 none /mnt/small", user="0"
            ).exit_code
            == 0
        )
        for flags in ([], ["-O"]):
            upload = (
                "scp",
                "-oControlPath=none",
                *flags,
                "tree/big",
                f"{HOST}:/mnt/small/{len(flags)}",
            )
            assert b"No space left" in clients.run(*upload, code=1).stderr


def test_no_operation_is_left_to_the_class_that_serves_the_hosts_files():
    methods = inspect.getmembers(asyncssh.SFTPServer, inspect.isfunction)
    inherited = {name for name, _ in methods if name[0] != "_"} - set(vars(GuestFiles))
    harmless = {"convert_attrs", "format_longname", "map_path", "reverse_map_path"}
    assert inherited - harmless == {"lock", "unlock", "open56"}  # these are not in version 3
