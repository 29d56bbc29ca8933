"""Writes and reads small folders as dicts. A symlink is "-> TARGET", and an empty folder is {}."""

import os
import stat
import weakref
from pathlib import Path
from tempfile import TemporaryFile

from smolpack import Mount
from smolpack.builder.writable import FileDisk
from smolpack.bundle.view import disk_root
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.ext4.write import write_ext4
from smolpack.fs.tree import new_file, new_folder, new_symlink
from smolpack.library.library import Library
from smolpack.limits import GIB
from smolpack.machine.sync.copies import Copy
from smolpack.machine.sync.versions import Base, Scope


def make_tree(top, files):
    os.makedirs(top, exist_ok=True)
    for name, content in files.items():
        path = Path(top, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content == {}:
            path.mkdir(exist_ok=True)
        elif content.startswith("-> "):
            path.symlink_to(content[3:])
        else:
            path.write_text(content)


def read_tree(top):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *files)):
            name = str(path.relative_to(top))
            if path.is_symlink():
                found[name] = f"-> {os.readlink(path)}"
            elif not path.is_dir():
                found[name] = path.read_text()
            elif not os.listdir(path):
                found[name] = {}
    return found


def disk_with(files, modes=None):
    """Return a folder of these files on a real ext4 disk."""
    top = new_folder()
    for name, content in files.items():
        *parents, last = os.fsencode(name).split(b"/")
        folder = top
        for each in parents:
            folder = folder.children.setdefault(each, new_folder())
        if content == {}:
            folder.children.setdefault(last, new_folder())
        elif content.startswith("-> "):
            folder.children[last] = new_symlink(content[3:].encode())
        else:
            folder.children[last] = node = new_file(content.encode())
            node.mode = stat.S_IFREG | (modes or {}).get(name, 0o644)
    file = TemporaryFile()  # noqa: SIM115 (it is closed with the disk)
    write_ext4(file.fileno(), GIB, "workspace", {b"copy": top})
    weakref.finalize(disk := FileDisk(file.fileno()), file.close)
    return disk_root(Ext4(disk, "workspace")).child(b"copy")


def copy_of(files, modes=None):
    """Return a machine's copy of /app, in which another volume is mounted at /app/hole."""
    scope = Scope(Library.default(), Mount("/absent", "/app"), ["/app/hole"])
    return Copy(disk_with(files, modes), scope, Base())
