"""The limits of a synced volume."""

import struct

from fuzz.limits.case import limit
from fuzz.targets.syncs import as_file
from helpers.trees import copy_of
from smolpack import Entry, UnsupportedError
from smolpack.machine.sync.staged import decode_base
from smolpack.machine.sync.versions import version_of


@limit("MAX_SYNCED_SIZE", "has more than", lowered=9999)
def synced_size(size):
    copy_of({"a": "x", "b": "x" * (size - 1)})


@limit("MAX_SYNC_BASE", "too large", lowered=9999)
def sync_base(size):
    decode_base(as_file(b"{}".ljust(size)))


@limit("MAX_GIT_INDEX", "byte for byte", lowered=9999)
def git_index(size):
    def version(filler):
        cache = filler * max(size - 40, 0)
        data = b"DIRC" + struct.pack(">II4sI", 2, 0, b"TREE", len(cache)) + cache + bytes(20)
        return version_of(".git/index", Entry("index", "file", size, 0o644, 0, 0, 0), [data])

    if version(b"a") != version(b"b"):
        raise UnsupportedError("it was compared byte for byte")
