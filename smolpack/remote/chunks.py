"""Transfers chunks between two libraries. The receiver asks for the chunks that it is missing."""

from collections.abc import Collection, Iterator
from itertools import islice

from smolpack.bundle.cleartext import encrypted_ancestor
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.bundle.signatures.signing import keep_signatures, signatures_to_pass_on
from smolpack.format.index import Extent
from smolpack.format.packs import expand
from smolpack.format.part import Part, Survey
from smolpack.library.chunk_store import ChunkWriter
from smolpack.library.library import Library
from smolpack.limits import MAX_FRAME, MAX_NAMES, MIB
from smolpack.remote import protocol
from smolpack.remote.protocol import Fetch, Frames, Lacking, Offer
from smolpack.support.threads import batches
from smolpack.trust.rules import claim_on

# Any origin marks a bundle as not built here. A fixed placeholder means that a peer cannot name a
# location for us to fetch from.
_ORIGIN = "(handoff)"


class Outbox:
    def __init__(self) -> None:
        self._offered: dict[str, OpenedBundle] = {}
        self._names: dict[Extent, set[bytes]] = {}  # by each part's root

    def offer(self, opened: OpenedBundle) -> Offer:
        self._offered[opened.id] = opened
        signatures = signatures_to_pass_on(opened)
        return Offer(opened.config_data, signatures, encrypted_ancestor(opened) is not None)

    def frames(self, request: Fetch) -> Iterator[Frames]:
        opened = self._offered.get(request.bundle)
        if opened is None or set(request.names).difference(*self._names_in(opened)):
            raise protocol.broken("it asked for a chunk that is not part of the machine")
        chunks = opened.library.chunks
        held = chunks.frame_sizes(request.names)
        opened.fetch_chunks([name for name in request.names if name not in held], "Pulling")
        sizes = chunks.frame_sizes(request.names)
        for names in batches(request.names, lambda name: sizes.get(name, MAX_FRAME), MIB):
            yield Frames(list(zip(names, opened.read_frames(names), strict=True)))

    def _names_in(self, opened: OpenedBundle) -> Iterator[set[bytes]]:
        for name, part in opened.config.parts.items():
            if part.root not in self._names:
                survey = opened.survey(name)
                self._names[part.root] = {*survey.pages, *survey.chunks}
            yield self._names[part.root]


def keep_offered(library: Library, offer: Offer) -> None:
    """Add a bundle to the library, which must have all of its chunks."""
    if offer.came_encrypted:
        library.mark_decrypted(offer.id)
    if not library.has(offer.id):
        library.add(offer.config, _ORIGIN)
    sound = [each for each in offer.signatures if claim_on(offer.id, each)]
    keep_signatures(library, offer.id, sound)


def check_frame(name: bytes, frame: bytes, asked: set[bytes]) -> None:
    """Check a chunk that has arrived, and take it out of `asked`."""
    if name not in asked or len(frame) > MAX_FRAME:
        raise protocol.broken("it sent a chunk that was not asked for")
    expand(name, frame)
    asked.remove(name)


class _PagesAbsentError(Exception):
    def __init__(self, names: list[bytes]) -> None:
        self.names = names


class Inbox:
    """Receives bundles. It remembers what it has already checked, to keep the last round short."""

    def __init__(self, library: Library, writer: ChunkWriter) -> None:
        self._library, self._writer = library, writer
        self._held: set[bytes] = set()
        self._asked: set[bytes] = set()
        self._surveys: dict[Extent, Survey] = {}
        self._whole: dict[str, Offer] = {}

    def lacking(self, offer: Offer) -> Lacking:
        self._writer.commit()
        sizes: dict[bytes, int] = {}
        for part in OpenedBundle(self._library, offer.config).config.parts.values():
            try:
                chunks = self._survey(part.root).chunks
                sizes |= {name: chunks[name] for name in self._absent(chunks)}
            except _PagesAbsentError as error:
                sizes |= dict.fromkeys(error.names, 0)
        names = list(islice(sizes, MAX_NAMES))
        self._asked = set(names)
        if not names:
            self._whole[offer.id] = offer
        return Lacking(names, sum(map(sizes.__getitem__, names)))

    def take(self, frames: Frames) -> None:
        for name, frame in frames.frames:
            check_frame(name, frame, self._asked)
            self._writer.add(name, frame)
            self._held.add(name)

    def opened(self, bundle_id: str) -> OpenedBundle:
        if bundle_id not in self._whole:
            raise protocol.broken(f"{bundle_id[:19]} has not arrived")
        return OpenedBundle(self._library, self._whole[bundle_id].config)

    def keep(self, bundle_id: str) -> OpenedBundle:
        """Add a fully received bundle to the library."""
        keep_offered(self._library, self._whole[self.opened(bundle_id).id])
        return open_record(self._library, bundle_id)

    def _survey(self, root: Extent) -> Survey:
        def require(pages: Collection[bytes]) -> None:
            if absent := self._absent(pages):
                raise _PagesAbsentError(absent)

        if root not in self._surveys:
            part = Part(root, lambda name: self._library.chunks.read(name) or b"")
            self._surveys[root] = part.survey(require)
        return self._surveys[root]

    def _absent(self, names: Collection[bytes]) -> list[bytes]:
        unknown = [name for name in names if name not in self._held]
        absent = self._library.chunks.absent(unknown)
        self._held.update(set(unknown).difference(absent))
        return absent
