"""Reads and validates a Smolfile. Each error gives the file, the line and the key."""

import bisect
import codecs
import difflib
import hashlib
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smolpack.errors import NotFoundError, SmolfileError
from smolpack.limits import MAX_SMOLFILE
from smolpack.smolfile.keys import KEYS, Check, ListOf, Named, Rule, describe
from smolpack.smolfile.resolve import Smolfile
from smolpack.support.text import printable

KeyPath = tuple[str | int, ...]

FILE_NAME = "Smolfile"

# tomllib's memory use is quadratic in the number of parts in a key.
_OVERLONG_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){200}"""
)


def find_line(text: str, path: KeyPath) -> int:
    lines = text.split("\n")
    table: KeyPath = ()
    lengths: dict[KeyPath, int] = {}  # the length so far of each array of tables
    for start, end, value in _statements(lines):
        is_header = lines[start].lstrip().startswith("[")
        if is_header:
            table = _header_path(value, lengths)
            if table[: len(path)] == path:
                return start + 1
        elif path[: len(table)] == table and _holds(value, path[len(table) :]):
            return _narrow(lines, start, end, path[len(table) :]) + 1
    return 1


def _statements(lines: list[str]) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield each statement, which is the shortest run of lines that is valid TOML by itself."""
    start = 0
    for end, line in enumerate(lines, start=1):
        can_close = end == start + 1 or any(mark in line for mark in ("]", "}", '"""', "'''"))
        if can_close and (value := _parse(lines[start:end])) is not None:
            yield start, end, value
            start = end


def _narrow(lines: list[str], start: int, end: int, path: KeyPath) -> int:
    """Find the line of an item in a list that spans several lines."""

    def holds_by(last: int) -> bool:
        # A list that is cut inside an item does not parse, so continue to the end of the item.
        for stop in range(last + 1, end):
            if (value := _parse([*lines[start:stop], "]"])) is not None:
                return _holds(value, path)
        return True

    return bisect.bisect_left(range(end), True, lo=start, hi=end - 1, key=holds_by)


def _parse(lines: list[str]) -> dict[str, Any] | None:
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError:
        return None


def _header_path(value: Any, lengths: dict[KeyPath, int]) -> KeyPath:
    path: KeyPath = ()
    while isinstance(value, dict) and value:
        ((key, value),) = value.items()
        path += (key,)
        if isinstance(value, list):
            lengths[path] = lengths.get(path, 0) + 1
        if path in lengths:
            path += (lengths[path] - 1,)
    return path


def _holds(value: Any, path: KeyPath) -> bool:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return False
    return True


class _ValidationError(Exception):
    def __init__(self, path: KeyPath, problem: str, hint: str | None = None) -> None:
        self.path, self.problem, self.hint = path, problem, hint


def load_smolfile(path: Path) -> Smolfile:
    """Load a Smolfile, given the file or the folder that contains it."""
    if path.is_dir():
        path /= FILE_NAME
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SMOLFILE + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(
            f"{path} does not exist",
            "Write a Smolfile or a Dockerfile, or pass an image with --image.",
        ) from None
    return parse_smolfile(data, path)


def parse_smolfile(data: bytes, path: Path) -> Smolfile:
    text = _decode(data, path)
    if overlong := _OVERLONG_KEY.search(text):
        line = text.count("\n", 0, overlong.start()) + 1
        raise SmolfileError(f"{path}:{line}: a key has too many parts")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise _syntax_error(str(error), text, path) from None
    try:
        _validate(document, KEYS, ())
        if "branch" in document and "fork" in document:
            raise _ValidationError(
                ("fork",), "it is another name for [branch]", "Keep one of them."
            )
        if "image" in document and "dockerfile" in document.get("smolpack", {}):
            raise _ValidationError(
                ("smolpack", "dockerfile"), "it replaces `image`", "Keep one of them."
            )
        lists_names = document.get("network", {}).keys() & {"allow_hosts", "allow_host_patterns"}
        if document.get("smolpack", {}).get("check_sni") and not lists_names:
            raise _ValidationError(
                ("smolpack", "check_sni"),
                "there is no list of names to check against",
                "Add `allow_hosts` to [network].",
            )
    except _ValidationError as invalid:
        key = ".".join(step for step in invalid.path if isinstance(step, str))
        message = f"{path}:{find_line(text, invalid.path)}: {key}: {invalid.problem}"
        raise SmolfileError(printable(message), invalid.hint) from None
    return Smolfile(text, path, document, "sha256:" + hashlib.sha256(data).hexdigest())


def credential_variables(text: str) -> list[str]:
    """List the variables that `network.credentials` names.

    The text may be a bundle's, with keys from a newer release, so the rest is not validated.
    """
    if len(text) > MAX_SMOLFILE or _OVERLONG_KEY.search(text):
        return []
    try:
        entries = tomllib.loads(text)["network"]["credentials"]
        return [str(each.get("environment_variable", "")) for each in entries]
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return []


def _decode(data: bytes, path: Path) -> str:
    """Decode the text, normalising the BOM and line ends so that Windows builds the same bundle."""
    if len(data) > MAX_SMOLFILE:
        raise SmolfileError(
            f"{path} is larger than {MAX_SMOLFILE} bytes, so it cannot be a Smolfile",
            "To build from an image, pass it with --image.",
        )
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SmolfileError(
            f"{path}:{line}: this is not UTF-8", "Save the file as UTF-8."
        ) from None


def _syntax_error(message: str, text: str, path: Path) -> SmolfileError:
    lines = text.rstrip("\n").split("\n")
    match = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", message)
    number = min(int(match[1]), len(lines)) if match and match[1] else len(lines)
    problem = message[: match.start()] if match else message
    return SmolfileError(
        f"{path}:{number}: this is not valid TOML: {printable(problem)}",
        f"The line is: {printable(lines[number - 1].strip()[:120])}",
    )


def _validate(value: Any, rule: Rule, path: KeyPath) -> None:
    if isinstance(rule, ListOf):
        if not isinstance(value, list):
            raise _ValidationError(path, f"expected a list in [ ], found {describe(value)}")
        for position, item in enumerate(value):
            _validate(item, rule.item, (*path, position))
            _check(item, rule.each, (*path, position))
        _check(value, rule.whole, path)
    elif callable(rule):
        _check(value, rule, path)
    elif not isinstance(value, dict):
        raise _ValidationError(path, f"expected a table, found {describe(value)}")
    else:
        for key, item in value.items():
            if isinstance(rule, Named):
                _check(key, rule.key, (*path, key))
                _validate(item, rule.value, (*path, key))
                _check(item, rule.whole, (*path, key))
            elif key in rule:
                _validate(item, rule[key], (*path, key))
            else:
                raise _ValidationError((*path, key), "unknown key", _suggest(key, rule))


def _check(value: Any, check: Check | None, path: KeyPath) -> None:
    try:
        if check is not None:
            check(value)
    except ValueError as error:
        raise _ValidationError(path, str(error)) from None


def _suggest(key: str, table: dict[str, Rule]) -> str:
    if key in KEYS and not isinstance(KEYS[key], dict | Named):
        return f"`{key}` belongs at the top of the file, before any [table]."
    if home := next((name for name, keys in _tables() if key in keys), None):
        return f"`{key}` belongs in [{home}]."
    nearest = difflib.get_close_matches(key.lower()[:80], table, n=1, cutoff=0)[0]
    return f"The nearest valid key is `{nearest}`."


def _tables() -> Iterator[tuple[str, dict[str, Rule]]]:
    return ((name, rule) for name, rule in KEYS.items() if isinstance(rule, dict))
