"""Hashes and compresses an image's large files on a spare core, while its tars are being listed.

Those files' chunks do not depend on the rest of the tree. The results stay in memory, so a file
that a later layer deletes never reaches the library.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import SimpleQueue

from smolpack.errors import Error
from smolpack.format.packs import compress, name_of
from smolpack.fs import erofs
from smolpack.fs.content import InOpenFile
from smolpack.fs.tar import Entry
from smolpack.limits import MIB
from smolpack.support.files import is_zero
from smolpack.support.threads import usable_cores

_MOST_HELD = 24 * MIB

Packed = tuple[bytes, bytes]  # a chunk's name and its frame


class _Watched:
    """A file's content, with whichever of its chunks are ready."""

    def __init__(self, content: InOpenFile, lookahead: "Lookahead") -> None:
        self.read, self.lookahead = content.read, lookahead
        self.packed: dict[tuple[int, int], Packed] = {}  # by offset and size


class Lookahead:
    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._start()

    def _start(self) -> None:
        self._files: SimpleQueue[tuple[_Watched, int] | None] = SimpleQueue()
        self._room = _MOST_HELD if usable_cores() > 1 else 0
        self._is_closed = False
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def watch(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            node = entry.node
            is_wanted = node.size >= erofs.LARGE_FILE and self._room > 0
            if is_wanted and isinstance(node.content, InOpenFile):
                node.content = watched = _Watched(node.content, self)
                self._watched.append(watched)
                self._files.put((watched, node.size))
            yield entry

    def restart(self) -> None:
        """Forget the files so far, and give their room to later ones."""
        self.close()
        while self._watched:
            self._watched.pop().packed.clear()
        self._start()

    def close(self) -> None:
        """Stop working. The chunks that are ready can still be taken."""
        if not self._is_closed:
            self._is_closed = True
            self._files.put(None)
            self._worker.join()

    def _work(self) -> None:
        with suppress(Error, OSError):  # the build will meet the same failure
            for file, size in iter(self._files.get, None):
                for cut in erofs.cut_large_file(file, size):
                    if self._is_closed or self._room <= 0:
                        return
                    if not is_zero(chunk := cut.read()):
                        frame = compress(chunk)
                        file.packed[cut.pieces[0][1:]] = name_of(chunk), frame
                        self._room -= len(frame)


def take_packed(cut: erofs.Cut) -> Packed | None:
    """Return a cut's chunk if it is ready. Every core is now needed, so the lookahead ends."""
    if len(cut.pieces) == 1 and isinstance(content := cut.pieces[0].content, _Watched):
        content.lookahead.close()
        return content.packed.pop(cut.pieces[0][1:], None)
    return None
