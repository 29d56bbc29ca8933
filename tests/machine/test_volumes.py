import os
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, cli


@pytest.fixture(autouse=True)
def folders(named):
    for each in ("project,x=y", "shared", "private", "project,x=y/inner"):
        Path(each).mkdir()
        Path(each, "file").write_text(f"{each}\n")


def test_volumes_nest_and_a_lone_path_stays_on_the_machines_disk():
    volumes = [
        "shared:/workspace/inner:ro",
        "project,x=y:/workspace",
        "/workspace/cache",
        "/tmp/kept",
    ]
    machine = smolpack.Machine.create("busybox", name="a", volumes=volumes, workdir="/workspace")
    script = "cat file inner/file; mkdir d; echo made > d/new; chmod +x d/new; ln -s d/new link; echo own | tee cache/x > /tmp/kept/x"
    assert machine.exec(script).stdout == b"project,x=y\nshared\n"
    made = Path("project,x=y/link")
    assert (made.is_symlink(), made.read_text(), made.stat().st_uid) == (
        True,
        "made\n",
        os.getuid(),
    )
    assert os.access(made, os.X_OK)
    assert not os.listdir("project,x=y/cache")
    Path("project,x=y/file").write_text("edited\n")
    assert machine.exec(["cat", "file"], stop_after=True).stdout == b"edited\n"
    assert machine.exec("cat cache/x /tmp/kept/x").stdout == b"own\nown\n"

    # Root in the guest can remount it, but the host still refuses.
    attempts = "mount -o remount,rw inner; grep -c 'inner fuse.smolpack rw' /proc/mounts; echo x > inner/file; rm inner/file; mkdir inner/d; chmod 0 inner"
    refused = machine.exec(attempts)
    assert (refused.stdout, refused.stderr.count(b"Read-only")) == (b"1\n", 4)
    assert [each.read_text() for each in Path("shared").iterdir()] == ["shared\n"]

    outward = f"cat {Path('private/file').absolute()}; ln -s {Path('private').absolute()} out; cat out/file ../private/file"
    assert machine.exec(outward).stdout == b""


def test_init_has_the_smolfiles_volumes_and_a_bundle_cannot_give_itself_one():
    Path("Smolfile").write_text(
        SMALL_MACHINE + 'volumes = ["shared:/in:ro"]\ninit = ["cp /in/file /copied"]'
    )
    bundle = smolpack.build()
    done = cli("boot", bundle.id, "--", "sh", "-c", "cat /copied; ls /in")
    assert done.stdout == b"shared\n"
    assert b"the volume /in was not granted" in done.stderr
    done = cli("boot", bundle.id, "-v", "private:/in", "--", "cat", "/in/file")
    assert (done.stdout, done.stderr) == (b"private\n", b"")


def test_a_symlink_that_a_guest_left_leads_to_no_other_host_folder():
    volumes = ["project,x=y:/p", "project,x=y/inner:/inner"]
    machine = smolpack.Machine.create("busybox", name="a", volumes=volumes)
    machine.exec("mv /p/inner /p/old; ln -s ../private /p/inner", stop_after=True)
    with pytest.raises(smolpack.UsageError, match="has become a symlink"):
        machine.start()
    with pytest.raises(smolpack.UsageError, match="a guest could have made"):
        smolpack.boot("busybox", volumes=volumes)
    with pytest.raises(smolpack.UsageError, match="a guest could have made"):
        smolpack.boot("busybox", secrets=["S=file:project,x=y/inner/file"])
    machine.update(remove_volumes=["/inner"])
    assert machine.exec("cat /p/file").exit_code == 0
