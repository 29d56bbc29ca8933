"""After 200 edits, each checkpointed and pushed, the archive is as healthy as it began."""

import random
import shutil
from contextlib import suppress
from statistics import median

import pytest

import smolpack
from helpers import need, noise, run, save_part
from quirks import quirky_registry
from smolpack.api.archive import history, prune

EDITS = 200
PATHS = [f"{folder}/file{number}" for folder in ("/etc", "/workspace") for number in range(12)]


def edit(machine, files, number):
    """Writes, overwrites or deletes one file. The second edit and the last are alike."""
    chooser = random.Random(number)
    if number in (1, EDITS - 1):
        path = "/workspace/file0"
    elif files and chooser.random() < 0.25:
        path = chooser.choice(sorted(files))
        machine.remove(path)
        return {each: data for each, data in files.items() if each != path}
    else:
        path = chooser.choice(PATHS)
    machine.write_file(path, noise(4096, number))
    return files | {path: noise(4096, number)}


def archived_files(bundle):
    files = {}
    for path in PATHS:
        with suppress(smolpack.NotFoundError):
            files[path] = bundle.read_file(path)
    return files


def assert_restores(reference, files):
    with smolpack.boot(reference) as machine:
        listed = machine.exec(["sh", "-c", "ls -d /etc/file* /workspace/file*"]).stdout.decode()
        assert {path: machine.read_file(path) for path in listed.split()} == files
    bundle = smolpack.open(reference)
    for disk in {"delta", "workspace"} & {part["name"] for part in bundle.inspect()["parts"]}:
        run("e2fsck", "-fn", save_part(bundle, disk, f"{disk}.ext4"))


@pytest.mark.timeout(900)
def test_two_hundred_edits(named, new_home, tmp_path):
    need("e2fsck")
    with quirky_registry(tmp_path / "served") as server:
        repository = f"{server.address}/team/agent"
        machine = smolpack.Machine.create("busybox", name="edited")
        files, expected, costs = {}, {}, []
        for number in range(EDITS):
            files, before = edit(machine, files, number), server.bytes_in
            expected[machine.checkpoint(message=str(number), push=repository).id] = files
            costs.append(server.bytes_in - before)
            server.log.clear()
        machine.delete(force=True)
        prune("edited", keep_last=0)
        print("COSTS", costs)

        assert costs[-1] <= 2 * costs[1]
        assert median(costs[-50:]) <= 2 * median(costs[1:51])
        assert max(costs[1:]) <= 256 * 1024

        # Saved guests are only a cache of the kit's boot, and hold nothing of a checkpoint.
        shutil.copytree(named / "warm", new_home() / "warm")
        found = history(repository)[::-1]
        assert [each.id for each in found] == list(expected)
        for each in found:
            assert archived_files(smolpack.open(each.reference)) == expected[each.id]
        for each in (found[0], found[77], found[150], found[-1]):
            assert_restores(each.reference, expected[each.id])
