"""For a limit, a function that reads an input of any given size or count."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

_CASES = {}


class Case(NamedTuple):
    read: Callable[[int], object]
    words: str | None  # of the refusal. With none, `read` returns how much it kept.
    lowered: int | None  # the limit to test with, where the real one would take long to reach


def limit(name, words=None, *, lowered=None):
    def register(read):
        _CASES[name] = Case(read, words, lowered)
        return read

    return register


def all_cases():
    for name in ("of_bundles", "of_images", "of_machines"):
        importlib.import_module(f"fuzz.limits.{name}")
    return _CASES
