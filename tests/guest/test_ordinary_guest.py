"""A guest has what programs expect of Linux. tests/workloads runs the real programs."""

import pytest

import smolpack
from helpers import cli, eventually
from helpers.machines import shell


def test_devices_settings_modules_and_variables(warm):
    with smolpack.boot("busybox") as machine:
        as_user = """exec 3<> /dev/fuse 4<> /dev/net/tun; httpd -p 80
            cat /proc/sys/vm/max_map_count; ulimit -u; grep -c mqueue /proc/mounts"""
        assert shell(machine, as_user, user="1234").split() == ["1048576", "unlimited", "1"]

        loaded = "cut -d' ' -f1 /proc/modules | grep -x 'bridge\\|br_netfilter\\|dummy' | sort"
        assert shell(machine, loaded) == ""
        shell(machine, "ip link add one type dummy; ip link add two type bridge")
        assert shell(machine, loaded).split() == ["br_netfilter", "bridge", "dummy"]
        assert machine.exec(["ip", "link", "add", "three", "type", "none"]).exit_code

        names = "echo $USER $LOGNAME $SHELL $HOSTNAME ${LANG-none}"
        assert shell(machine, names) == "root root /bin/sh smolpack none"
        with machine.spawn(["sh", "-c", f"{names}; stty -a"], terminal=(24, 80)) as process:
            words = b"".join(each.data for each in process).split()
        assert {b"C.UTF-8", b"iutf8"} <= set(words)


def test_containers_data_moves_to_ext4_as_soon_as_an_engine_is_installed(named):
    machine = smolpack.Machine.create("busybox", name="box")
    shell(
        machine,
        """test ! -e /var/lib/docker; mkdir -p /var/lib/containers/storage /home/dev
        echo dev:x:1000:1000::/home/dev:/bin/sh >> /etc/passwd; echo dev:100000:65536 > /etc/subuid
        echo old > /var/lib/containers/storage/file; chown 1000 /home/dev
        mkdir -p /home/dev/.local/share /opt/roots; chown -R 1000 /home/dev
        ln -s /opt/roots /home/dev/.local/share/docker""",
    )
    nested = """mkdir lower upper work merged; echo kept > lower/file
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged"""
    shell(
        machine,
        f"""mkdir -p /usr/local/bin; touch /usr/local/bin/dockerd
        timeout 60 sh -c 'until grep -q /var/lib/docker /proc/mounts; do sleep 0.1; done'
        cd /var/lib/docker; {nested}""",
    )
    shell(machine, "cd; echo own > .local/share/containers/file; touch .local/x", user="dev")
    # A link is left alone, and a further engine adds no second mount.
    assert shell(machine, "touch /usr/local/bin/podman; stat -c %u /opt/roots") == "0"
    assert shell(machine, "grep -c /containers/ /proc/self/mountinfo") == "3"
    machine.stop()
    first = machine.checkpoint()
    seen = shell(
        machine,
        """cd /var/lib; cat docker/lower/file containers/storage/file; echo new > docker/new
        cd /home/dev/.local/share/containers; cat file; stat -fc %T .""",
    )
    assert seen.split() == ["kept", "old", "own", "ext2/ext3"]
    assert machine.checkpoint(if_changed=True).id != first.id
    with pytest.raises(smolpack.UnsupportedError, match="Docker or Podman"):
        smolpack.export(first.id, "image.tar", format="image")


def test_a_workload_as_pid_1(named):
    script = """trap 'echo stopped > /workspace/end; exit' TERM; echo $$ $container ${USER-none}
        mkdir /sys/fs/cgroup/own; (echo 0 > /sys/fs/cgroup/own/cgroup.procs; sleep 999) & wait"""
    machine = smolpack.Machine.create(
        "busybox", name="box", command=["sh", "-c", script], pid1=True
    )
    assert shell(machine, "head -c2 /proc/1/cmdline; readlink /proc/self > /dev/null") == "sh"
    assert eventually(machine.logs) == b"1 smolpack none\n"

    (fork,) = machine.fork(["fork"])
    assert shell(fork, "head -c2 /proc/1/cmdline; cat /sys/fs/cgroup/own/cgroup.freeze") == "sh0"
    machine.stop()
    machine.start(workload=False)
    assert shell(machine, "cat /workspace/end") == "stopped"

    # Another command is PID 1 when `boot` runs it in place of the workload.
    assert (
        cli("boot", "busybox", "--pid1", "--name", "other", "--", "sh", "-c", "echo $$").stdout
        == b"1\n"
    )

    shell(machine, "printf '#!/bin/sh\\nexit 1' > /init; chmod +x /init")
    result = machine.exec(["/init"])
    assert (result.exit_code, b"--pid1" in result.stderr) == (1, True)


def test_a_login_shell_is_not_taken_for_the_workload(named):
    machine = smolpack.Machine.create("busybox", name="box", command=["/bin/sh"])
    first = machine.spawn(["/bin/sh"], terminal=(24, 80))
    first.read()
    machine.suspend()
    with machine.spawn(["/bin/sh"], terminal=(24, 80), user="1234", timeout=60) as second:
        second.write(b"exit $(id -u | cut -c3-)\n")
        assert second.wait() == 34
