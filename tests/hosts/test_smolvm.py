"""Exchanges files with the real smolvm, which needs KVM to boot, pack an image or checkpoint."""

from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, cli, need_file, need_qemu
from helpers.smolvm import IN_HOST
from hosts import emulated
from hosts.images import Image

pytestmark = pytest.mark.xdist_group("smolvm")

IMAGE = Image(13, "amd64")
SMALL = "--cpus 1 --mem 512 --storage 1"
SMOLFILE = """
env = ["GREETING=hello"]
workdir = "/workspace"
cmd = ["sh", "-c", "echo $GREETING $PWD; cat note /etc/notes/old"]
smolpack.copy = ["note:/workspace/note", "note:/etc/notes/old"]
"""
EMULATED = ("--platform", "amd64", "--accel", "emulate", "--cold")
PRINTED = "hello /workspace\nseed\nseed\n"


@pytest.fixture(scope="module")
def smolvm_host(tmp_path_factory):
    need_qemu()
    need_file(IMAGE.folder)
    folder = tmp_path_factory.mktemp("smolvm")
    (shared := folder / "shared").mkdir()
    shared.chmod(0o777)
    # smolvm gives up on a guest that takes 30 seconds to boot, so this needs a core to itself.
    # QEMU's -icount would slow the clock, but that guest sometimes hangs under it.
    with emulated.running(IMAGE, shared, folder / "console") as host:
        yield host


@pytest.fixture
def export(smolvm_host, kits):
    """Call it to share a bundle with that host, in another format."""
    Path("note").write_text("seed\n")
    Path("Smolfile").write_text(SMALL_MACHINE + SMOLFILE)
    bundle = smolpack.build(".", platform="amd64")

    def write(name, **options):
        smolpack.export(bundle, smolvm_host.shared / name, **options)
        (smolvm_host.shared / name).chmod(0o644)

    return write


def test_smolvm_starts_a_machine_from_our_export(smolvm_host, export):
    export("plain.smolmachine", format="smolvm")
    done = smolvm_host.run(f"""{IN_HOST}
        smolvm machine create --name a --from /shared/plain.smolmachine --storage 1 --overlay 1 >&2
        smolvm machine start --name a >&2
        smolvm machine exec --name a -- sh -c 'echo $GREETING $PWD; cat note /etc/notes/old'
        smolvm machine delete --name a --force >&2
    """)
    assert done.stdout == PRINTED


def test_smolvm_runs_our_export_that_has_its_agent(smolvm_host, export):
    smolvm_host.run("cat smolvm/smol/agent-rootfs.tar.zst > /shared/agent.tar.zst")
    export("whole.smolmachine", format="smolvm", agent_rootfs=smolvm_host.shared / "agent.tar.zst")
    command = "smolvm pack run --sidecar /shared/whole.smolmachine --storage 1 --overlay 1"
    assert smolvm_host.run(IN_HOST + command).stdout == PRINTED


def test_we_boot_a_container_pack_that_smolvm_made(smolvm_host, export):
    export("image.tar", format="image", tag="app:test")
    # It packs in a VM with several CPUs, which sometimes misses its deadline on this host's one.
    pack = f"smolvm pack create --image /shared/image.tar {SMALL} -o theirs"
    smolvm_host.run(f"""{IN_HOST}
        {pack} || {pack} || {pack}
        cat theirs.smolmachine > /shared/theirs.smolmachine
    """)
    assert (
        cli("boot", smolvm_host.shared / "theirs.smolmachine", *EMULATED).stdout.decode() == PRINTED
    )


def test_we_read_a_checkpoint_that_smolvm_made(smolvm_host, export):
    export("image.tar", format="image", tag="app:test")
    work = "rm -r /etc/notes /bin/vi; mkdir /etc/notes; echo new > /etc/notes/new; echo work > work"
    smolvm_host.run(f"""{IN_HOST}
        smolvm machine create --name b --image /shared/image.tar {SMALL} --overlay 1 -- sleep 9999
        smolvm machine start --name b --branchable
        smolvm machine exec --name b -- sh -c '{work}; sync'
        smolvm machine checkpoint --name b -o saved.checkpoint
        smolvm machine delete --name b --force
        cat saved.checkpoint > /shared/saved.checkpoint
    """)
    look = "echo $GREETING; cat work; ls /etc/notes; ls /bin/vi || true"
    seen = cli("boot", smolvm_host.shared / "saved.checkpoint", *EMULATED, "--", "sh", "-c", look)
    assert seen.stdout == b"hello\nwork\nnew\n"
