"""What a target is: a parser that takes bytes, the valid inputs that it starts from, and an oracle.

A target may refuse its input with one of our errors. Any other exception is a fault, and so is a
failed assertion about what it accepted. It may use the current folder and the library.
"""

import functools
import importlib
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from smolpack import Error
from smolpack_registry.errors import StoreError

CUT = b"\n--cut--\n"  # between the sections of an input that stands for several files

_MODULES = (
    "bundles",
    "disks",
    "dockerfiles",
    "guests",
    "images",
    "interception",
    "keys",
    "network",
    "remote",
    "smolvm",
    "sockets",
    "syncs",
    "texts",
    "volumes",
)
_TARGETS = {}


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]
    refusals: tuple[type[Exception], ...]
    rounds: int  # of the seeded mutator, in the test suite

    def accepts(self, data):
        try:
            self.parse(data)
        except self.refusals:
            return False
        return True


def target(seeds, *, rounds=150, refusals=(Error, StoreError)):
    def register(parse):
        _TARGETS[parse.__name__.replace("_", "-")] = Target(
            parse, functools.cache(seeds), refusals, rounds
        )
        return parse

    return register


def all_targets():
    for name in _MODULES:
        importlib.import_module(f"fuzz.targets.{name}")
    return dict(sorted(_TARGETS.items()))


def sections(data, count):
    return (data.split(CUT, count - 1) + [b""] * count)[:count]


@contextmanager
def descriptor_of(data, name="input"):
    with Path(name).open("wb+") as file:
        file.write(data)
        file.flush()
        yield file.fileno()
