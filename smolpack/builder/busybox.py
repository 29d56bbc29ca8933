"""The root filesystem of a Smolfile that names no image."""

import re

from smolpack.errors import BuildError
from smolpack.fs.tree import Node, ensure_folder, new_file, new_folder, new_symlink

_FILES = {
    b"passwd": b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    b"group": b"root:x:0:\ntty:x:5:\nnogroup:x:65534:\n",
}


def busybox_root(program: bytes) -> Node:
    # It may be for another CPU, so we cannot ask it. Its sorted list of commands starts with `[`.
    listing = re.search(rb"\[\0\[\[\0(?:[a-z][\w.-]*\0){50,}", program)
    if listing is None:
        raise BuildError("cannot tell which commands this busybox has")
    root = new_folder()
    commands = ensure_folder(root, (b"bin",)).children
    commands.update((name, new_symlink(b"busybox")) for name in listing[0].split(b"\0")[:-1])
    commands[b"busybox"] = new_file(program, 0o755)
    ensure_folder(root, (b"etc",)).children.update(
        (name, new_file(data)) for name, data in _FILES.items()
    )
    ensure_folder(root, (b"usr",)).children[b"bin"] = new_symlink(b"../bin")
    ensure_folder(root, (b"usr", b"local", b"bin"))
    ensure_folder(root, (b"home",))
    ensure_folder(root, (b"var",)).children[b"tmp"] = new_folder(0o1777)
    root.children[b"root"] = new_folder(0o700)
    return root
