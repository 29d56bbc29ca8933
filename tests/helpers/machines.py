"""Gives a stopped machine a file, and finds it again, with no guest."""

import os
import tempfile

import smolpack
from smolpack.fs.ext4.write import write_ext4
from smolpack.fs.tree import new_file, new_folder
from smolpack.launcher.qcow2 import CLUSTER, create_overlay
from smolpack.library.library import Library
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.record import find_machine
from smolpack.support.files import data_ranges

WORK = "/workspace/work"


def create(bundle, name="agent"):
    return smolpack.Machine.create(bundle, name=name, storage=1, overlay=1)


def write_work(content, name="agent"):
    """Fills its top overlay, as a guest that wrote WORK and stopped would have."""
    stored = find_machine(Library.default(), name)
    chain, folder = stored.record().disks["workspace"], new_folder()
    folder.children = {b"work": new_file(content)}
    with tempfile.TemporaryFile() as file:
        write_ext4(disk := file.fileno(), chain.size, "workspace", {b"workspace": folder})
        spans = (range(start // CLUSTER, -(-end // CLUSTER)) for start, end in data_ranges(disk))
        create_overlay(
            stored.folder / chain.overlays[0],
            chain.size,
            sorted({number for span in spans for number in span}),
            lambda number: os.pread(disk, CLUSTER, number * CLUSTER),
        )


def disk_holds(content, name="agent"):
    """It changes nothing, as a checkpoint would."""
    stored = find_machine(Library.default(), name)
    with Stack(stored.folder, stored.record().disks["workspace"]) as stack:
        numbers = sorted(stack.clusters_above(None))
        return content in b"".join(stack.read(each * CLUSTER, CLUSTER) for each in numbers)


def history_holds(content, name="agent"):
    return any(smolpack.open(each.id).read_file(WORK) == content for each in smolpack.history(name))


def shell(machine, script, **options):
    """Returns the output of a script that must succeed."""
    result = machine.exec(["sh", "-ec", script], **options)
    assert result.exit_code == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode().strip()
