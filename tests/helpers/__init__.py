"""Makes the inputs that tests need, and runs the command."""

import gzip
import hashlib
import io
import json
import os
import random
import socket
import sqlite3
import stat
import struct
import subprocess
import sys
import tarfile
import time
import zlib
from collections import deque
from contextlib import closing
from functools import partial
from pathlib import Path

from helpers.downloads import NATIVE
from helpers.needs import (
    need,
    need_file as need_file,
    need_namespaces as need_namespaces,
    need_qemu as need_qemu,
    need_root as need_root,
)
from smolpack.fs.tree import walk

SMOLPACK = [sys.executable, "-m", "smolpack"]
SMALL_MACHINE = "cpus = 1\nmemory = 512\n"


_recent_ports = deque(maxlen=16)  # the caller may have yet to bind them


def free_port():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            if (port := listener.getsockname()[1]) not in _recent_ports:
                _recent_ports.append(port)
                return port


def cli(*arguments, code=0, stdin=b"", **options):
    done = subprocess.run(
        [*SMOLPACK, *map(str, arguments)], input=stdin, capture_output=True, **options
    )
    assert done.returncode == code, done.stderr.decode()
    assert b"Traceback" not in done.stderr or "--debug" in arguments
    return done


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout


def database_dump(home):
    with closing(sqlite3.connect(home / "library.db")) as database:
        return list(database.iterdump())


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def flip(path, offset):
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 0xFF]))


def fake_kernel(folder, architecture):
    header = {
        "amd64": elf("amd64") + b"\x04\0\0\0\x04\0\0\0\x12\0\0\0Xen\0",
        "arm64": bytes(56) + b"ARM\x64",
    }[architecture]
    path = folder / f"kernel-{architecture}"
    path.write_bytes(header + b"Linux version 0.0.0-test ")
    return path


def elf(architecture):
    machine = {"amd64": 62, "arm64": 183, "riscv64": 243}[architecture]
    return b"\x7fELF\x02\x01\x01" + bytes(11) + machine.to_bytes(2, "little") + bytes(44)


def elf_with_header(architecture, kind):
    """A program with one program header. The kind 1 loads data, and 3 names a dynamic linker."""
    return elf(architecture)[:32] + struct.pack("<Q14xHH6xI52x", 64, 56, 1, kind)


def member(name, kind, data=b"", **attributes):
    info = tarfile.TarInfo(os.fsdecode(name))
    info.type, info.size, info.mtime = kind, len(data), 1_600_000_000
    info.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, data


def tar_file(name, data=b"", **attributes):
    return member(name, tarfile.REGTYPE, data, **attributes)


def tar_folder(name, **attributes):
    return member(name, tarfile.DIRTYPE, **attributes)


def tar_symlink(name, target, **attributes):
    return member(name, tarfile.SYMTYPE, linkname=target, **attributes)


def tar_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def make_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    Path(path).write_bytes(tar_bytes(members, tar_format))
    return Path(path)


def digest(data, algorithm="sha256"):
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


class LayoutMaker:
    """Writes OCI layouts with no help from the code under test."""

    def __init__(self, folder, algorithm="sha256"):
        self.folder, self.digest = Path(folder), partial(digest, algorithm=algorithm)
        (self.folder / "blobs" / algorithm).mkdir(parents=True, exist_ok=True)
        (self.folder / "oci-layout").write_text('{"imageLayoutVersion":"1.0.0"}')

    def path(self, descriptor):
        return self.folder / "blobs" / descriptor["digest"].replace(":", "/")

    def blob(self, media_type, data, **extra):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        descriptor = {
            "mediaType": media_type,
            "digest": self.digest(data),
            "size": len(data),
        } | extra
        self.path(descriptor).write_bytes(data)
        return descriptor

    def manifest(self, config, layers, **extra):
        kind = "application/vnd.oci.image.manifest.v1+json"
        return self.blob(
            kind,
            {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers, **extra},
        )

    def index(self, manifests):
        kind = "application/vnd.oci.image.index.v1+json"
        return self.blob(kind, {"schemaVersion": 2, "mediaType": kind, "manifests": manifests})

    def image(
        self, tars, architecture=NATIVE, process=None, compress=gzip.compress, suffix="+gzip"
    ):
        config = {
            "os": "linux",
            "architecture": architecture,
            "config": process or {},
            "rootfs": {"type": "layers", "diff_ids": list(map(self.digest, tars))},
        }
        self.layers = [
            self.blob(f"application/vnd.oci.image.layer.v1.tar{suffix}", compress(tar))
            for tar in tars
        ]
        manifest = self.manifest(
            self.blob("application/vnd.oci.image.config.v1+json", config), self.layers
        )
        return {**manifest, "platform": {"os": "linux", "architecture": architecture}}

    def tag(self, descriptor, name="latest"):
        entry = {**descriptor, "annotations": {"org.opencontainers.image.ref.name": name}}
        (self.folder / "index.json").write_text(
            json.dumps({"schemaVersion": 2, "manifests": [entry]})
        )
        return self.folder

    def read(self, descriptor=None):
        """With no descriptor, what the layout's last tag names."""
        descriptor = (
            descriptor or json.loads((self.folder / "index.json").read_bytes())["manifests"][-1]
        )
        return json.loads(self.path(descriptor).read_bytes())


def describe_tree(root):
    """In the form that `list_tree.py` gives for a real folder."""
    first_names, listing = {}, {}
    for path, node, _ in sorted(walk(root), key=lambda each: each[0])[1:]:
        name = os.fsdecode(b"/".join(path))
        listing[name] = {
            "mode": stat.filemode(node.mode),
            "owner": [node.uid, node.gid],
            "mtime": node.mtime_ns,
            "content": zlib.crc32(node.read())
            if node.is_file or node.is_symlink
            else list(node.device),
            "same as": first_names.setdefault(node, name),
            "xattrs": {os.fsdecode(key): value.hex() for key, value in node.xattrs.items()},
        }
    return listing


def without(listing, *keys):
    return {
        name: {key: facts[key] for key in facts if key not in keys}
        for name, facts in listing.items()
    }


def part_bytes(bundle, name):
    part = bundle._opened.part(name)
    return part.read(0, part.size)


def save_part(bundle, name, path):
    part = bundle._opened.part(name)
    with open(path, "wb") as file:
        file.truncate(part.size)
        for offset, extent in part.extents():
            file.seek(offset)
            file.write(part.read_extent(extent))
    return path


def rootfs_index(bundle):
    return next(part["index"] for part in bundle.inspect()["parts"] if part["name"] == "rootfs")


def extract_rootfs(bundle, folder):
    need("fsck.erofs")
    run(
        "fsck.erofs",
        f"--extract={folder}",
        "--preserve-perms",
        save_part(bundle, "rootfs", f"{folder}.erofs"),
    )
    return Path(folder)
