"""A machine keeps running while its installation is upgraded in place."""

import shutil
import sysconfig
from pathlib import Path

import psutil
import pytest

import smolpack
import smolpack_registry
from helpers import SMALL_MACHINE, eventually
from helpers.processes import process_table
from releases.programs import WORKLOAD, installed, program_in

# Its supervisor imports its checkpoint code late, from modules that have since moved.
RELEASE = "309b8f914d793c642129f41d100d7ff42357818c"


@pytest.fixture
def program(kits, tmp_path):
    """The command of a private copy of the release, and a bundle file for it to boot."""
    Path("Smolfile").write_text(SMALL_MACHINE)
    smolpack.build("Smolfile").save("app.smolmachine")
    environment = shutil.copytree(installed(RELEASE), tmp_path / "venv", symlinks=True)
    program = program_in(environment, tmp_path).at(tmp_path / "library")
    yield program
    if names := program.machines():
        program("rm", "--force", *names)
    shutil.rmtree(environment)
    shutil.rmtree(program.home)


def upgrade(site_packages):
    """Do what `pip install --upgrade` does: delete the old files, then write the new ones."""
    for package in (smolpack, smolpack_registry):
        shutil.rmtree(site_packages / package.__name__)
        shutil.copytree(Path(package.__file__).parent, site_packages / package.__name__)
    # This stands in for installing the dependencies that have been added since.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def test_a_running_machine_survives_an_upgrade_in_place(program):
    program("boot", "app.smolmachine", "--name", "agent", "-d", "--", "sh", "-c", WORKLOAD)
    eventually(lambda: program("logs", "agent").stdout, 120)
    token = program.sh("agent", "echo before > /workspace/note; cat /tmp/token")
    supervisor = psutil.Process(program.machines()["agent"]["pid"])

    upgrade(program.package.parent)

    script = "echo upgraded >> /workspace/note; cat /tmp/token; exit 123"
    assert program("exec", "agent", "--", "sh", "-c", script, code=123).stdout.decode() == token
    refusal = program("checkpoint", "agent", code=1).stderr.decode()
    assert "restart" in refusal
    assert "smolpack stop agent" in refusal
    assert program.history("agent") == []
    assert program.sh("agent", "echo refused >> /workspace/note; cat /tmp/token") == token
    assert program.machines()["agent"]["pid"] == supervisor.pid

    assert program("stop", "agent").stderr == b""
    eventually(lambda: supervisor.pid not in process_table())
    after = program.machines()["agent"]
    assert (after["state"], after["stop_reason"], after["error"]) == ("stopped", "stopped", None)

    program("start", "agent")
    notes = "before\nupgraded\nrefused\n"
    assert program.sh("agent", "cat /workspace/note /workspace/farewell") == notes + token
    taken = program.json("checkpoint", "agent")["id"]
    assert program("cat", taken, "/workspace/note").stdout.decode() == notes
