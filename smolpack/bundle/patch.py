"""Writes the differences between files as a patch in git's format."""

import base64
import difflib
import hashlib
import io
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from smolpack.bundle.diff import Compared
from smolpack.bundle.view import read_sparsely
from smolpack.errors import UnsupportedError
from smolpack.fs.overlay import File, shown_path
from smolpack.fs.tree import TreePath
from smolpack.limits import MAX_PATCHED_FILE
from smolpack.support import report
from smolpack.support.text import format_count, format_size

_CONTEXT = 3
_MAX_MATCHED_LINES = 20_000  # matching can be quadratic, so a longer change is written whole
_BINARY_LINE = 52
_LINK, _NO_FILE = 0o120000, "0" * 40
# git applies nothing from a patch that has one of these, in any of NTFS's spellings.
_REFUSED_NAME = re.compile(rb"(?is)(.*\\)?(\.git|git~1)[. ]*([:\\].*)?")
_REFUSED_LINK = re.compile(rb"(?is)(\.gitmodules|gitmod~[1-4])[. ]*(:.*)?")


class _Version(NamedTuple):
    mode: int
    data: bytes

    @property
    def object_id(self) -> str:
        header = b"blob %d\0" % len(self.data)
        return hashlib.sha1(header + self.data, usedforsecurity=False).hexdigest()


def write_patch(changes: Iterable[Compared], top: TreePath = ()) -> Iterator[bytes]:
    """Return the patch of the changes below `top`, in blocks. Too large a file raises at once."""
    pairs, refused = [], 0
    for change, *files in changes:
        old, new = (each if each and (each.is_file or each.is_symlink) else None for each in files)
        is_shown = not change.aspects or {"type", "content", "mode"}.intersection(change.aspects)
        if not ((file := new or old) and is_shown and file.path[: len(top)] == top != file.path):
            continue
        names = file.path[len(top) :]
        is_link = any(each.is_symlink for each in (old, new) if each)
        if any(map(_REFUSED_NAME.fullmatch, names)) or (
            is_link and any(map(_REFUSED_LINK.fullmatch, names))
        ):
            refused += 1
            continue
        if max(each.status.size for each in (old, new) if each) > MAX_PATCHED_FILE:
            raise UnsupportedError(
                f"{shown_path(file.path)} is larger than {format_size(MAX_PATCHED_FILE)}, which is "
                "too large for a patch",
                "Give paths that leave it out, and copy it with `smolpack extract`.",
            )
        pairs.append((b"/".join(names), old, new))
    if refused:
        report.note(f"left out {format_count(refused, 'file')} of git's own, such as in .git")
    return (
        block for name, old, new in pairs for block in _file_patch(name, _read(old), _read(new))
    )


def _read(file: File | None) -> _Version | None:
    if file is None:
        return None
    if (target := file.target()) is not None:
        return _Version(_LINK, target)
    blocks = read_sparsely(file.content, 0, file.status.size)
    mode = 0o100755 if file.status.mode & stat.S_IXUSR else 0o100644
    return _Version(mode, b"".join(map(bytes, blocks)))


def _file_patch(name: bytes, old: _Version | None, new: _Version | None) -> Iterator[bytes]:
    if old == new:
        return
    if old and new and (old.mode == _LINK) != (new.mode == _LINK):
        yield from (*_file_patch(name, old, None), *_file_patch(name, None, new))
        return
    sides = _quoted(b"a/" + name), _quoted(b"b/" + name)
    lines = [b"diff --git %s %s" % sides]
    if not (old and new):
        lines.append(b"%s file mode %o" % ((b"new", new.mode) if new else (b"deleted", old.mode)))  # type: ignore[union-attr]
    elif old.mode != new.mode:
        lines += [b"old mode %o" % old.mode, b"new mode %o" % new.mode]
    before, after = (each.data if each else b"" for each in (old, new))
    if before != after or not (old and new):
        ids = "..".join(each.object_id if each else _NO_FILE for each in (old, new))
        same_mode = b" %o" % old.mode if old and new and old.mode == new.mode else b""
        lines.append(b"index " + ids.encode() + same_mode)
    yield b"\n".join([*lines, b""])
    if before == after:
        return
    if b"\0" in before or b"\0" in after:
        yield b"GIT binary patch\n" + _literal(after) + _literal(before)
        return
    for mark, side, version in ((b"---", sides[0], old), (b"+++", sides[1], new)):
        yield b"%s %s\n" % (mark, side if version else b"/dev/null")
    yield from _hunks(io.BytesIO(before).readlines(), io.BytesIO(after).readlines())


def _quoted(name: bytes) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name)
    # git does not quote a name for its spaces, but then cannot parse some such names.
    return name if escaped == name and b" " not in name else b'"%s"' % escaped


def _literal(data: bytes) -> bytes:
    packed, lines = zlib.compress(data), [b"literal %d" % len(data)]
    for at in range(0, len(packed), _BINARY_LINE):
        size = len(piece := packed[at : at + _BINARY_LINE])
        letter = ord("A") + size - 1 if size <= 26 else ord("a") + size - 27
        lines.append(bytes([letter]) + base64.b85encode(piece, pad=True))
    return b"\n".join(lines) + b"\n\n"


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Matches only the lines between the common start and the common end."""

    def __init__(self, old: Sequence[bytes], new: Sequence[bytes]) -> None:
        super().__init__(None, (), ())
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        start = _common_count(old, new)
        end = _common_count(old[start:][::-1], new[start:][::-1])
        middles = old[start : len(old) - end], new[start : len(new) - end]
        blocks = [(0, 0, start)]
        if sum(map(len, middles)) <= _MAX_MATCHED_LINES:
            found = difflib.SequenceMatcher(None, *middles).get_matching_blocks()
            blocks += [(a + start, b + start, size) for a, b, size in found]
        blocks.append((len(old) - end, len(new) - end, end))
        return [difflib.Match(*each) for each in blocks if each[2]] + [
            difflib.Match(len(old), len(new), 0)
        ]


def _common_count(old: Sequence[bytes], new: Sequence[bytes]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    def span(start: int, end: int) -> bytes:
        return b"%d,%d" % (start + (end > start), end - start)

    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        first, last = group[0], group[-1]
        lines = [b"@@ -%s +%s @@\n" % (span(first[1], last[2]), span(first[3], last[4]))]
        for kind, old_start, old_end, new_start, new_end in group:
            lines += [(b" " if kind == "equal" else b"-") + e for e in old[old_start:old_end]]
            lines += [b"+" + each for each in new[new_start:new_end] if kind != "equal"]
        no_newline = b"\n\\ No newline at end of file\n"
        yield b"".join(each if each.endswith(b"\n") else each + no_newline for each in lines)
