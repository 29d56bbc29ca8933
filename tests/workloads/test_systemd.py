"""systemd boots as PID 1, takes commands and shuts down cleanly."""

import pytest

import smolpack
from helpers.machines import shell

PACKAGES = ["systemd", "systemd-sysv", "dbus", "procps", "kmod"]
SMOLFILE = 'cmd = ["/sbin/init"]\n[smolpack]\npid1 = true\n'
# It is sandboxed as distributions' services are, and takes longer to stop than a workload may.
UNIT = """
[Service]
DynamicUser=yes
StateDirectory=diary
PrivateDevices=yes
MemoryMax=64M
ExecStart=/bin/sh -c 'echo started >> /var/lib/diary/log; exec sleep infinity'
ExecStop=/bin/sh -c 'sleep 11; echo stopped >> /var/lib/diary/log'
[Install]
WantedBy=multi-user.target
"""
READ = "systemctl start diary; timeout 120 sh -c 'until tail -1 $0 | grep -q started; do sleep 1; done; cat $0' /var/lib/diary/log"


@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_a_service_survives_a_stop_a_checkpoint_and_a_suspend(build_debian, suite, monkeypatch):
    build_debian("systemd", PACKAGES, SMOLFILE, suite)
    monkeypatch.setenv("KEY", "value")
    key = smolpack.Credential("api", "KEY", ("example.com",))
    machine = smolpack.Machine.create(
        "systemd", name="server", credentials=[key], allow_loopback=[9]
    )
    # The first command starts the machine, and must already find systemd.
    seen = shell(machine, "systemctl is-system-running --wait; cat /proc/1/comm; hostname")
    assert seen.split() == ["running", "systemd", "server"]
    assert shell(machine, "modprobe wireguard; ls -d /sys/module/wireguard")
    in_service = shell(machine, "systemd-run -qP printenv KEY SSL_CERT_FILE")
    assert in_service.split() == [key.placeholder, "/run/smolpack/ca-bundle.pem"]
    machine.write_file("/etc/systemd/system/diary.service", UNIT)
    assert shell(machine, f"systemctl -q enable diary; {READ}") == "started"

    machine.stop()
    assert machine.info().exit_code in (0, None)
    wait = "systemctl is-system-running --wait; systemctl is-active diary"
    assert shell(machine, f"{wait}; {READ}").split()[2:] == ["started", "stopped", "started"]

    checkpoint, main = machine.checkpoint(), "systemctl show -P MainPID diary"
    pid = shell(machine, main)
    machine.suspend()
    assert shell(machine, f"{main}; {wait}").split() == [pid, "running", "active"]
    assert machine.resumed
    machine.stop()

    copy = smolpack.Machine.create(checkpoint.id, name="copy")
    assert shell(copy, f"{wait}; hostname").split() == ["running", "active", "copy"]
    assert shell(copy, READ).split()[:3] == ["started", "stopped", "started"]


def test_without_pid1_there_is_a_hint(build_debian):
    build_debian("systemd", PACKAGES, 'cmd = ["/sbin/init"]\nstop_on_exit = true\n')
    machine = smolpack.boot("systemd", name="server", detach=True)
    machine.wait()
    assert b"--pid1" in machine.logs()
