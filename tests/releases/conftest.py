"""For each earlier release, a library that it has made and that the current code has not seen."""

import shutil
from types import SimpleNamespace

import pytest

import smolpack
from helpers import SMALL_MACHINE, downloads, eventually, free_port, need, need_qemu
from helpers.distribution import Distribution
from helpers.ssh import Server, sshd  # noqa: F401 (it is a fixture)

pytest.register_assert_rewrite("releases.programs")

from releases.programs import WORKLOAD, current_program, released_program  # noqa: E402


@pytest.fixture(scope="module")
def deleting_registry(tmp_path_factory):
    need("docker-registry")
    server = Distribution(tmp_path_factory.mktemp("registry") / "deleting")
    server.start()
    yield server.address
    server.stop()


@pytest.fixture(scope="module", params=downloads.RELEASES, ids=lambda commit: commit[:7])
def world(request, tmp_path_factory, kit_template, deleting_registry, sshd):  # noqa: F811
    """`old` and `new` share one library. Only the release ever uses the library of `far`.

    The tests share all this, since every cold boot is slow. Each changes its own machines.
    """
    need_qemu()
    folder = tmp_path_factory.mktemp("release")
    old = released_program(request.param, folder).at(folder / "home")
    world = SimpleNamespace(
        folder=folder,
        old=old,
        new=current_program(folder).at(old.home),
        far=old.at(folder / "far"),
        archive=f"{deleting_registry}/releases/r{request.param[:7]}",
        hand_off=lambda *arguments: _hand_off(sshd, *arguments),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_CONFIG", str(folder / "docker"))
        patch.setenv("SMOLPACK_SNAPSHOT_URL", f"http://127.0.0.1:{free_port()}")
        patch.setenv("NO_PROXY", "127.0.0.1,localhost")
        patch.setenv("SMOLPACK_PASSWORD", "")
        patch.setenv("PYTHONPATH", str(world.new.package.parent), prepend=":")  # as a decoy
        try:
            _make_inputs(folder, kit_template)
            _save_a_stopped_machine(world)
            _send_a_machine_away(world)
            _leave_a_machine_running(world)
            yield world
        finally:
            for program in (world.new, world.far):
                if names := program.machines():
                    program("rm", "--force", *names)
            shutil.rmtree(folder)


def _hand_off(sshd_folder, driver, peer, *arguments):
    Server(sshd_folder, peer.home)
    ssh = f"ssh -F {sshd_folder}/ssh_config"
    return driver.json(
        "handoff", *arguments, SMOLPACK_SSH=ssh, SMOLPACK_REMOTE_PROGRAM=str(peer.path)
    )


def _make_inputs(folder, kit_template):
    """Write a Smolfile and a busybox image, so that the release builds without a download."""
    (folder / "Smolfile").write_text(SMALL_MACHINE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(shutil.copytree(kit_template, folder / "builder")))
        smolpack.export(smolpack.build(folder), folder / "image.tar", format="image")


def _save_a_stopped_machine(world):
    old, kernel = world.old, downloads.packages(downloads.NATIVE).kernel
    old("keygen", "signer")
    old("keygen", "owner", "--encryption")
    old("build", ".", "--image", "image.tar", "--kernel", kernel, "-t", "app")
    old("create", "app", "--name", "stopped", "-e", "SETTING=kept")
    old.sh("stopped", "echo root > /etc/note; seq 200000 > /workspace/numbers; rm /bin/yes")
    sign, encrypt = ("--sign-key", "signer.key"), ("--encrypt-to", "owner.pub")
    world.saved = {}
    for name, flags in {
        "plain": ("-o", "plain.smolcheckpoint"),
        "signed": ("-o", "signed.smolcheckpoint", *sign),
        "encrypted": ("-o", "encrypted.smolcheckpoint", *encrypt),
        "first": ("--push", world.archive, *sign, *encrypt),
        "second": ("--push", world.archive, *sign, *encrypt),
    }.items():
        old.sh("stopped", f"echo {name} > /workspace/note")
        world.saved[name] = old.json("checkpoint", "stopped", "-m", name, *flags)
    old.sh("stopped", "echo unsaved > /workspace/note", "--stop-after")
    old("fork", "stopped", "fork")
    old.sh("fork", "echo forked > /workspace/note", "--stop-after")


def _send_a_machine_away(world):
    world.old("fork", "stopped", "traveller")
    world.hand_off(world.old, world.far, "traveller", "ssh://server/traveller")
    world.far.sh("traveller", "echo far >> /workspace/note", "--stop-after")


def _leave_a_machine_running(world):
    old = world.old
    # With PYTHONVERBOSE, the command and its supervisor say where each module comes from.
    started = old(
        "boot", "app", "--name", "running", "-d", "--", "sh", "-c", WORKLOAD, PYTHONVERBOSE="1"
    )
    logs = [path.read_text() for path in old.home.glob("machines/*/supervisor.log")]
    world.imports = {"command": started.stderr.decode(), "supervisor": "".join(logs)}
    eventually(lambda: old("logs", "running").stdout, 120)
    world.token = old.sh("running", "cat /tmp/token").strip()
    world.memory = old.json("checkpoint", "running", "--with-memory")["id"]
    world.supervisor = old.machines()["running"]["pid"]
