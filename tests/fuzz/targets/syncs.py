"""What a sync reads from a guest: a git index, and the base of a staged volume."""

import functools
import os
import shutil
import struct
from types import SimpleNamespace

from fuzz.target import target
from helpers.trees import copy_of, make_tree, read_tree
from smolpack import Mount
from smolpack.fs.content import InMemory
from smolpack.library.library import Library
from smolpack.machine.sync.apply import Options, apply_to_host
from smolpack.machine.sync.staged import decode_base
from smolpack.machine.sync.versions import Base, Scope, staged_in_index
from smolpack.support import documents

_BEFORE = {"a": "1", "folder/b": "1", "link": "-> ../outside"}


def _indexes():
    entry = bytes(24) + struct.pack(">I", 0o100644) + bytes(12) + b"i" * 20
    return [
        b"DIRC" + struct.pack(">II", 2, 1) + entry + b"\0\1a\0" + b"TREE\0\0\0\2ab",
        b"DIRC" + struct.pack(">II", 4, 1) + entry + b"\x40\1\x20\0\x80\1a\0" + b"link\0\0\0\1a",
    ]


@target(_indexes, rounds=300, refusals=(NotImplementedError,))
def git_index(data):
    staged = staged_in_index(data + bytes(20))  # git allows a checksum of zeros
    if staged is None:
        raise NotImplementedError("it is compared byte for byte")
    assert len(staged) <= len(data)


def as_file(data):
    status = SimpleNamespace(size=len(data))
    return SimpleNamespace(is_file=True, status=status, content=InMemory(data))


@functools.cache
def _copy():
    return copy_of({"a": "2", "link/through": "2"})


@target(lambda: [documents.dump(Base(copy_of(_BEFORE).listing | {"../outside/a": "folder"}))])
def sync_base(data):
    base = decode_base(as_file(data))
    shutil.rmtree("host", ignore_errors=True)
    make_tree("host", _BEFORE | {"ours": "the guest has never seen this"})
    make_tree("outside", {"a": "1"})
    library, mount = Library.default(), Mount(os.path.realpath("host"), "/app")
    apply_to_host(library, mount, Scope(library, mount, ()), _copy(), base.versions, Options())
    assert read_tree("outside") == {"a": "1"}
    assert os.path.isfile("host/ours")
