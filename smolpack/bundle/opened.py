"""An open bundle, which reads chunks from the library and fetches missing ones from a store."""

import copy
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from smolpack.bundle.cipher import Cipher
from smolpack.bundle.remote_chunks import RemoteChunks, range_size
from smolpack.errors import DamagedError
from smolpack.format.config import decode_config
from smolpack.format.part import Part, Survey, survey_together
from smolpack.library.library import Library, Tag
from smolpack.stores import Address
from smolpack.support import report
from smolpack.support.threads import in_background
from smolpack_registry import oci
from smolpack_registry.store import Source

if TYPE_CHECKING:
    from smolpack.trust.attestation import Attestation
    from smolpack.trust.keys import PublicKey
    from smolpack.trust.signature import Signature

Data = TypeVar("Data")


class BundleSource:
    """Where a bundle was found in a store.

    Signatures are looked up by these documents and not by the tag, which can move.
    """

    def __init__(
        self, store: Source, address: Address, documents: tuple[bytes, ...], cipher: Cipher
    ) -> None:
        self.store, self.address, self.cipher = store, address, cipher
        self.documents = documents  # any indexes, and then the manifest
        self.signatures: list[Signature] | None = None  # None until they are first read
        self.attestations: list[Attestation] | None = None


class OpenedBundle:
    """A bundle whose config has been read.

    For a bundle from the library, `reopen` finds its remote chunks if they are ever needed.
    """

    def __init__(
        self,
        library: Library,
        config_data: bytes,
        remote: RemoteChunks | None = None,
        tag: Tag | None = None,
        reopen: Callable[[], RemoteChunks | None] = lambda: None,
    ) -> None:
        self.library = library
        self.config_data = config_data
        self.config = decode_config(config_data)
        self.id = oci.digest_of(config_data)
        self.remote = remote
        self.tag = tag
        self.source: BundleSource | None = None  # None if it was found in the library
        self.digest: str | None = None  # of the manifest or index that its reference named
        self.verified_by: PublicKey | None = None  # the key of `--verify-key`, once it has passed
        self._reopen = reopen
        self._repair_lock = threading.Lock()

    def in_library(self) -> "OpenedBundle":
        """Return a copy that uses the library's signatures instead of the store's."""
        other = copy.copy(self)
        other.source = None
        return other

    def part(self, name: str) -> Part:
        return Part(self.config.parts[name].root, self.read_chunk)

    def survey(self, name: str) -> Survey:
        return self.surveys([name])[name]

    def surveys(self, names: Iterable[str]) -> dict[str, Survey]:
        def read_page(page: bytes) -> bytes:
            return self.library.chunks.read(page) or b""

        parts = {name: Part(self.config.parts[name].root, read_page) for name in names}
        return dict(zip(parts, survey_together([*parts.values()], self.fetch_chunks), strict=True))

    def read_chunk(self, name: bytes) -> bytes:
        return self._read(lambda: self.library.chunks.read(name))

    def read_frames(self, names: Sequence[bytes]) -> list[bytes]:
        def read() -> list[bytes] | None:
            frames = self.library.chunks.frames(names)
            return [frames[name] for name in names] if frames.keys() >= set(names) else None

        return self._read(read)

    def fetch_parts(
        self, parts: Iterable[str], meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Fetch the missing chunks. `meanwhile` runs on another thread, after the index is read."""
        surveys = self.surveys(parts).values()
        finish = in_background(meanwhile) if meanwhile else lambda: None
        try:
            self.fetch_chunks({name for survey in surveys for name in survey.chunks}, "Pulling")
        except Exception:  # Ctrl-C does not wait
            with suppress(Exception):
                finish()  # it must not outlast the caller's use of the library
            raise
        finish()

    def pull(self) -> None:
        """Fetch the whole bundle, unless the library lists it, and so should have every chunk."""
        if not self.library.has_whole(self.id):
            self.fetch_parts(self.config.parts)
        self.record()

    def record(self, *, name: bool = True) -> None:
        """Add the bundle to the library. Call this only when the library has every chunk."""
        if self.remote is not None:
            if self.remote.cipher.wrapped_key:
                self.library.mark_decrypted(self.id)
            self.library.add(self.config_data, self.remote.address)
        if name and self.tag is not None:
            self.library.set_name(self.tag.name, {self.config.architecture: self.id}, self.tag)

    def _read(self, read: Callable[[], Data | None]) -> Data:
        data = read()
        if data is None:
            with self._repair_lock:
                # Damage usually affects many chunks, and fetching them one by one is slow.
                if read() is None:
                    self.fetch_parts(self.config.parts)
            data = read()
        if data is None:
            raise self.damaged()
        return data

    def fetch_chunks(self, names: Collection[bytes], label: str | None = None) -> None:
        """Fetch the chunks that are missing or damaged in the library."""
        chunks = self.library.chunks
        absent = chunks.absent(names)
        if not absent:
            return
        remote = self.remote = self.remote or self._reopen()
        if remote is None:
            raise self.damaged()
        ranges = remote.plan(absent)
        reporter = report.current() if label else report.Reporter()
        with (
            chunks.writer() as writer,
            reporter.progress(label or "", sum(map(range_size, ranges))) as advance,
        ):
            remote.fetch(ranges, lambda name, frame, _: writer.add(name, frame), advance)

    def damaged(self) -> DamagedError:
        return DamagedError(
            f"the library's copy of {self.id[:19]} has a damaged or missing chunk",
            "Pull or build the bundle again to repair it.",
        )
