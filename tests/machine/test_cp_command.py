"""`smolpack cp`, on a named machine."""

from pathlib import Path

import smolpack
from helpers import cli


def test_the_command(warm):
    machine = smolpack.Machine.create("busybox", name="cp-test")
    try:
        Path("a:b").write_text("text")
        cli("cp", "-u", "1000", "./a:b", "cp-test:/tmp")
        cli("cp", "cp-test:/tmp/a:b", "cp-test:/workspace/twin")
        assert machine.exec("stat -c %u /tmp/a:b /workspace/twin").stdout == b"1000\n0\n"
        machine.stop()
        cli("cp", "cp-test:workspace/twin", "out")
        assert Path("out").read_text() == "text"
        assert b"/none in the machine" in cli("cp", "cp-test:/none", ".", code=4).stderr
        cli("cp", "a:b", ".", code=4)
        cli("cp", "out", "other", code=2)
    finally:
        machine.delete(force=True)
