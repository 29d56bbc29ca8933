import os
import signal

import smolpack
from helpers import cli, cli_json, eventually
from helpers.processes import qemu_of


def test_machines_are_chosen_by_name_and_by_label(tiny):
    bundle = tiny()
    for name, labels in (("a", {"team": "x", "tier": ""}), ("b", {"team": "y=z"}), ("c", {})):
        smolpack.Machine.create(bundle, name=name, labels=labels)

    def listed(**labels):
        return "".join(each.name for each in smolpack.machines(labels=labels))

    assert [listed(team=each) for each in (None, "y=z", "")] == ["ab", "b", ""]
    assert listed(team=None, tier="") == "a"
    (shown,) = cli_json("ps", "a", "c", "--label", "team")
    assert shown["labels"] == {"team": "x", "tier": ""}
    assert (shown["cpu_percent"], shown["memory_bytes"]) == (None, None)
    assert shown["disk_bytes"] > 0
    assert b"team=y=z" in cli("ps", "--label", "team=y=z").stdout
    cli("ps", "absent", code=smolpack.NotFoundError.exit_code)
    cli("ps", "--label", "=x", code=2)


def test_use_is_measured_and_a_normal_stop_has_no_exit_code(named):
    def measured():  # a guest that is slow to answer has no figures
        return eventually(lambda: (info := machine.info(usage=True)).memory_bytes and info)

    machine = smolpack.boot("busybox", name="a", detach=True, command=["sleep", "600"])
    before = measured()
    machine.exec("head -c 50m /dev/zero > /tmp/big; head -c 9m /dev/urandom > /big; sync")
    machine.start_job("while :; do :; done")
    eventually(lambda: measured().cpu_percent > 20)
    after = measured()
    assert after.memory_bytes - before.memory_bytes > 40e6
    assert after.disk_bytes - before.disk_bytes > 8e6

    os.kill(qemu := qemu_of(after.pid), signal.SIGSTOP)
    (stuck,) = cli_json("ps")
    os.kill(qemu, signal.SIGCONT)
    assert (stuck["state"], stuck["cpu_percent"]) == ("running", None)

    machine.stop()
    assert machine.info().exit_code is None
