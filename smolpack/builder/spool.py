"""Decompresses a streamed tar into a scratch file, so that its files can be read in any order."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import zstandard

from smolpack.errors import DamagedError
from smolpack.fs import tar
from smolpack.limits import MAX_LAYER_WINDOW, MIB
from smolpack.support.files import is_zero, write_at
from smolpack_registry import oci

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

    from smolpack.builder.lookahead import Lookahead


_SKIPPABLE_FRAME = b"\x2a\x4d\x18"  # after a byte that varies


class TarFile(NamedTuple):
    descriptor: int
    start: int
    end: int

    def entries(self, what: str, *, whole: bool = False) -> Iterator[tar.Entry]:
        return tar.scan(*self, what, whole=whole)


class Spool:
    """One sparse scratch file, which holds any number of tars end to end."""

    def __init__(self, descriptor: int, lookahead: "Lookahead | None" = None) -> None:
        self._descriptor, self._lookahead = descriptor, lookahead
        self._end = 0

    def entries_of_image(self, file: TarFile, what: str, *, whole: bool) -> Iterator[tar.Entry]:
        """List a tar whose files are likely to be stored in the rootfs."""
        entries = file.entries(what, whole=whole)
        return self._lookahead.watch(entries) if self._lookahead else entries

    def forget_entries(self) -> None:
        """Say that the files listed so far will not be in the rootfs after all."""
        if self._lookahead:
            self._lookahead.restart()

    def add(
        self, blocks: Iterable[bytes], what: str, algorithm: str = oci.SHA256
    ) -> tuple[TarFile, str]:
        """Append a tar, decompressing it if needed. Return it and its uncompressed digest."""
        return self.append(decompressed(blocks, what), algorithm)

    def append(self, blocks: Iterable[bytes], algorithm: str = oci.SHA256) -> tuple[TarFile, str]:
        """Append any bytes as they are. Return their place and their digest."""
        start, hasher = self._end, hashlib.new(algorithm)
        for block in blocks:
            hasher.update(block)
            if not is_zero(block):
                write_at(self._descriptor, block, self._end)
            self._end += len(block)
        os.ftruncate(self._descriptor, self._end)
        return TarFile(self._descriptor, start, self._end), f"{algorithm}:{hasher.hexdigest()}"


def decompressed(blocks: Iterable[bytes], what: str) -> Iterator[bytes]:
    """Detect the compression from the content, and decompress.

    A truncated zstd stream ends without an error, so the caller must verify the result.
    """
    raw = _BlockStream(blocks)
    head = raw.peek(tar.BLOCK)
    stream = io.BufferedReader(raw, MIB)
    reader: io.BufferedIOBase | zstandard.ZstdDecompressionReader = stream
    if tar.is_tar(head):
        pass
    elif head.startswith(b"\x1f\x8b"):
        reader = gzip.GzipFile(fileobj=stream)
    elif head.startswith(zstandard.FRAME_HEADER) or head.startswith(_SKIPPABLE_FRAME, 1):
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_LAYER_WINDOW)
        reader = decompressor.stream_reader(stream, read_across_frames=True)
    elif head.startswith(b"\xfd7zXZ\0"):
        reader = lzma.LZMAFile(stream)  # noqa: SIM115 (it holds nothing to release)
    elif head.startswith(b"BZh"):
        reader = bz2.BZ2File(stream)
    try:
        yield from iter(lambda: reader.read(MIB), b"")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DamagedError(f"{what} is damaged or truncated: {error}") from None
    while stream.read(MIB):  # the source verifies its digest only when read to the end
        pass


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        while len(self._pending) < size and (block := next(self._blocks, b"")):
            self._pending = memoryview(bytes(self._pending) + block)
        return bytes(self._pending[:size])

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._pending = self._pending or memoryview(next(self._blocks, b""))
        room = memoryview(buffer)
        size = min(len(room), len(self._pending))
        room[:size], self._pending = self._pending[:size], self._pending[size:]
        return size
