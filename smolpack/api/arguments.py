"""Validates the arguments that several API functions share."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

from smolpack.errors import UsageError
from smolpack.smolfile import syntax

StrPath = str | os.PathLike[str]
Parsed = TypeVar("Parsed")


def parsed(parse: Callable[[str], Parsed], texts: Iterable[str] | None) -> tuple[Parsed, ...]:
    """Parse None, one string or several. A ValueError from `parse` becomes a UsageError."""
    try:
        return tuple(map(parse, [texts] if isinstance(texts, str) else texts or ()))
    except ValueError as error:
        raise UsageError(str(error)) from None


def is_remote(name: object) -> TypeGuard[str]:
    """Return whether a machine's name is the address of one on another host."""
    return isinstance(name, str) and name.startswith(("ssh://", "k8s://"))


def checked_env(env: Mapping[str, str] | None) -> tuple[str, ...]:
    if any("=" in name for name in env or ()):
        raise UsageError("a variable's name cannot contain an equals sign")
    return parsed(syntax.check_assignment, [f"{key}={value}" for key, value in (env or {}).items()])


def check_utf8(what: str, *texts: str | None) -> None:
    """Reject text that cannot be stored in a bundle's config."""
    try:
        "".join(filter(None, texts)).encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"{what} is not UTF-8, so a checkpoint could not record it",
            "Convert it to UTF-8, or put it in a file.",
        ) from None


def check_output(path: StrPath) -> Path:
    """Check an output path, and resolve its symlinks so that the write does not replace a link."""
    resolved = Path(os.path.realpath(path))
    if os.fspath(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError(f"cannot write a bundle to {path}, which is not a regular file")
    if not resolved.parent.is_dir():
        raise UsageError(f"cannot write {path}: its folder does not exist")
    if not os.access(resolved.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: its folder is not writable")
    return resolved


def check_options(options: Mapping[str, object], known: Any) -> None:
    """Reject keys that are not in the TypedDict `known`, so that a typo is never ignored."""
    if unknown := options.keys() - known.__optional_keys__:
        raise UsageError(f"there is no option called {min(unknown)}")
