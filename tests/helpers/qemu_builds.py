"""Provides builds of QEMU other than the host's own."""

import shlex

# What RHEL's build leaves out.
RHEL_LACKS = (b"microvm-machine", b"virtio-9p-", b"neoverse-n1")


def copy_without(source, target):
    """Imitate a cut-down QEMU. The copy finds its firmware and modules in ../share and ../lib."""
    program = source.read_bytes()
    for name in RHEL_LACKS:
        program = program.replace(name, name[:2] + b"x" + name[3:])
    target.write_bytes(program)
    target.chmod(0o755)


def wrap_unpacked(root, target):
    """Write a script that runs the QEMU of the same name from an unpacked Debian."""
    (loader,) = root.glob("usr/lib/*-linux-gnu/ld-linux-*")
    command = [
        *("env", f"QEMU_MODULE_DIR={loader.parent}/qemu"),
        *(loader, "--library-path", loader.parent, root / "usr/bin" / target.name),
        *("-L", root / "usr/share/qemu", "-L", root / "usr/share/seabios"),
    ]
    target.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    target.chmod(0o755)
