"""The messages between the handoff driver and each end. See spec/handoff.md.

The ends may run different releases, so give new fields defaults, and never change an existing
field.
"""

import struct
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from smolpack import errors
from smolpack.errors import UnsupportedError
from smolpack.limits import (
    MAX_CREDENTIALS,
    MAX_MESSAGE,
    MAX_NAMES,
    MAX_SEEN,
    MAX_SIGNATURES,
    MAX_VOLUMES,
)
from smolpack.machine.sync.apply import Synced
from smolpack.remote.stream import Reader, broken as broken
from smolpack.smolfile.credentials import Credential, Secret
from smolpack.smolfile.settings import Settings
from smolpack.smolfile.values import Text
from smolpack.support import documents
from smolpack.support.text import printable
from smolpack.trust.signature import Signature
from smolpack_registry import oci

Volumes = Literal["copy", "omit"]
Identity = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
GuestPath = Annotated[str, Meta(pattern=r"^/[^\x00]+\Z")]
Names = Annotated[
    list[Annotated[bytes, Meta(min_length=32, max_length=32)]], Meta(max_length=MAX_NAMES)
]
Signatures = Annotated[list[Signature], Meta(max_length=MAX_SIGNATURES)]
# Maps each of a machine's earlier copies to the checkpoint that it was last handed off as.
Seen = Annotated[dict[Identity, oci.Digest], Meta(max_length=MAX_SEEN)]


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Done(Message, frozen=True):
    pass


class Report(Message, frozen=True):
    """Progress or a note. Any number of these may come before an answer."""

    kind: str  # note, step or output
    text: str


class Working(Message, frozen=True):
    """A heartbeat: the answer is still to come."""


class Failed(Message, frozen=True):
    kind: str
    message: str
    hint: str | None = None

    @classmethod
    def of(cls, error: errors.Error) -> "Failed":
        return cls(errors.public_name(error), error.message, error.hint)

    def error(self, prefix: str = "") -> errors.Error:
        kind = errors.class_named(self.kind)
        return kind(prefix + printable(self.message), self.hint and printable(self.hint))


# To the source.


class Describe(Message, frozen=True):
    name: str
    volumes: Volumes | None = None
    omitted: list[str] = []  # guest paths that need no copy
    discard_edits: bool = False  # a copy may replace edits that came back with the machine
    sync: bool = False  # with "copy", the edits are to be applied when the machine returns


class Description(Message, frozen=True):
    identity: Identity
    host: str
    architecture: Literal["amd64", "arm64"]
    running: bool  # also true if an unfinished handoff stopped it
    seen: Seen = {}
    checkpoint: oci.Digest | None = None  # the checkpoint that matches its current state, if known
    signatures: Signatures = []  # of that checkpoint
    volumes: Annotated[list[GuestPath], Meta(max_length=MAX_VOLUMES)] = []
    secrets: list[Secret] = []
    ports: list[Text] = []
    ssh_agent: bool = False
    neighbours: list[str] = []  # the loopback ports and private ranges that it may reach
    settings: Settings = Settings()  # the settings that override its bundle's
    problems: list[Failed] = []
    contents: dict[str, str] = {}  # a fingerprint of each volume that is to be copied
    staged: Annotated[list[GuestPath], Meta(max_length=MAX_VOLUMES)] = []
    can_sync: bool = False  # an older source would ignore `sync`
    docker_socket: bool = False
    credentials: Annotated[list[Credential], Meta(max_length=MAX_CREDENTIALS)] = []


class Save(Message, frozen=True):
    name: str
    to: str
    stop: bool = False
    sync: bool = False
    discard_edits: bool = False


class CopyVolumes(Message, frozen=True):
    name: str
    checkpoint: oci.Digest
    paths: list[GuestPath]
    sync: bool = False


class Find(Message, frozen=True):
    """Asks either end for a bundle, such as that of `--onto`."""

    bundle: str
    options: dict[str, Any] = {}
    is_id: bool = False  # look only in the library, even if a file has that name


class Offer(Message, frozen=True):
    """A bundle on offer. An end sends only the chunks of bundles that it has offered."""

    config: bytes
    signatures: Signatures = []
    came_encrypted: bool = False  # the bundle or an ancestor was encrypted

    @property
    def id(self) -> str:
        return oci.digest_of(self.config)


class Fetch(Message, frozen=True):
    """Asks for chunks. Frames follow, and then Done."""

    bundle: oci.Digest
    names: Names


class Mark(Message, frozen=True):
    name: str
    to: str
    checkpoint: oci.Digest


class Marked(Message, frozen=True):
    unchanged: bool  # if false, the source was not marked


class Finish(Message, frozen=True):
    name: str
    restart: bool = False  # the handoff has failed


# To the destination.


class Greet(Message, frozen=True):
    pass


class Host(Message, frozen=True):
    architecture: Literal["amd64", "arm64"]


class Plan(Message, frozen=True):
    """Asks the destination to check for problems."""

    name: str
    source: Description
    carry_grants: bool = False  # true only if the source is local to the driver
    same_library: bool = False
    options: dict[str, Any] = {}
    remove_secrets: list[str] = []
    remove_ports: list[str] = []
    copied: list[GuestPath] = []
    onto: Offer | None = None
    emulate: bool = False
    signer: str | None = None  # the fingerprint of the key that will sign
    signs_onto: bool = False
    sync: bool = False
    remove_credentials: list[str] = []


class Verdict(Message, frozen=True):
    problems: list[Failed] = []
    has_arrived: bool = False
    awaits_edits: bool | None = None  # whether it has sent a volume to be synced; None if too old
    knows_network: bool = False  # an older destination would drop credentials, and misread rules


class Expect(Message, frozen=True):
    """Asks which chunks are missing. It is repeated after each round of Frames until none are."""

    offer: Offer


class Lacking(Message, frozen=True):
    names: Names = []
    size: Annotated[int, Meta(ge=0, lt=1 << 62)] = 0  # uncompressed, and not counting index pages


class Unpack(Message, frozen=True):
    """Asks for parts to be unpacked early. They may still change a little."""

    bundle: oci.Digest
    parts: list[str]


class Keep(Message, frozen=True):
    """Asks for a bundle that has arrived to be added to the library."""

    bundle: oci.Digest


class Arrive(Message, frozen=True):
    plan: Plan
    checkpoint: oci.Digest  # the source's final state
    bundle: oci.Digest  # the same, or with its volumes copied


class Arrived(Message, frozen=True):
    left_behind: list[str] = []


class ApplyEdits(Message, frozen=True):
    """Asks the destination to merge the edits that came back. Only it knows into which folders."""

    name: str


class Applied(Message, frozen=True):
    synced: Synced = Synced()


class Start(Message, frozen=True):
    name: str


class Frames(Message, frozen=True):
    """Chunk data. This is the only message that is not JSON, and it has no answer."""

    frames: list[tuple[bytes, bytes]]  # each chunk's name and frame


_HEADER = struct.Struct("<cI")
_FRAME_HEADER = struct.Struct("<32sI")
_JSON, _FRAMES = b"J", b"F"
_ANY_JSON = reduce(or_, [each for each in Message.__subclasses__() if each is not Frames])


def encode(message: Message) -> bytes:
    if isinstance(message, Frames):
        pieces = (_FRAME_HEADER.pack(name, len(frame)) + frame for name, frame in message.frames)
        kind, body = _FRAMES, b"".join(pieces)
    else:
        kind, body = _JSON, documents.dump(message)
    if len(body) > MAX_MESSAGE:
        raise UnsupportedError(f"a handoff message can be at most {MAX_MESSAGE} bytes")
    return _HEADER.pack(kind, len(body)) + body


def shortened(message: Message) -> Message:
    """Cut the lists of an `Applied` until they fit in a message. A conflict always remains."""
    while isinstance(message, Applied) and len(documents.dump(message)) > MAX_MESSAGE:
        changes, conflicts = message.synced.changes, message.synced.conflicts
        kept = conflicts if changes else conflicts[: (len(conflicts) + 1) // 2]
        message = Applied(Synced(changes[: len(changes) // 2], kept))
    return message


def read(stream: Reader) -> Message | None:
    """Read a message. Return None if the stream ends, even in the middle of a message."""
    header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    kind, size = _HEADER.unpack(header)
    if kind not in (_JSON, _FRAMES) or size > MAX_MESSAGE:
        raise broken(f"it sent {header!r}")
    body = stream.read(size)
    if len(body) < size:
        return None
    try:
        if kind == _FRAMES:
            return Frames(list(_split(body)))
        message: Message = documents.load(body, _ANY_JSON)
    except (ValueError, struct.error) as error:
        raise broken(ascii(str(error)[:200])) from None
    return message


def _split(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = 0
    while end < len(body):
        name, size = _FRAME_HEADER.unpack_from(body, end)
        start = end + _FRAME_HEADER.size
        end = start + size
        if end > len(body):
            raise ValueError("a frame is truncated")
        yield name, body[start:end]
