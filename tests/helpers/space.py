"""Measures what a machine takes from its host, and checks its disks with QEMU's and ext4's tools."""

import json
import re
from pathlib import Path

from helpers import need, run
from smolpack.launcher.qcow2 import CLUSTER
from smolpack.limits import MIB
from smolpack.machine.checkpoint.stack import Stack
from smolpack.support.files import disk_usage


def shell(machine, script):
    result = machine.exec(["sh", "-ec", script])
    assert result.exit_code == 0, result
    return result.stdout


def fill(path, mib):
    return f"dd if=/dev/zero of={path} bs=1M count={mib} conv=fsync 2>&-"


def folder_mib(machine):
    """The blocks that the machine's folder has been allocated."""
    backend = machine._backend
    return disk_usage(backend.store.folder if machine.name else backend.running.folder) / MIB


def resident_mib(pid):
    """QEMU's memory, but for the pages of files, which the host can take back at any time."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def as_image(folder, chain):
    node = {"driver": "raw", "file": {"driver": "file", "filename": str(folder / chain.base)}}
    for name in reversed(chain.overlays):
        file = {"driver": "file", "filename": str(folder / name)}
        node = {"driver": "qcow2", "file": file, "backing": node}
    return "json:" + json.dumps(node)


def check_chain(folder, chain, flat):
    """Our reader and QEMU must agree about sound overlays. Their bytes are left in `flat`."""
    need("qemu-img")
    for name in chain.overlays:
        run("qemu-img", "check", "-f", "qcow2", folder / name)
    with Stack(folder, chain) as stack, open(flat, "wb") as file:
        file.truncate(chain.size)
        for number in stack.clusters_above(None):
            file.seek(number * CLUSTER)
            file.write(stack.read(number * CLUSTER, CLUSTER))
    run("qemu-img", "compare", "-F", "raw", as_image(folder, chain), flat)


def check_disks(machine):
    need("e2fsck")
    store = machine._backend.store
    for name, chain in store.record().disks.items():
        check_chain(store.folder, chain, name)
        assert b"?" not in run("e2fsck", "-fn", name)
        Path(name).unlink()
