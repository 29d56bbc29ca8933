"""The messages between a machine and its volume server, each one line of JSON."""

from typing import Literal

from msgspec import Struct


class Share(Struct, frozen=True):
    """A volume to serve."""

    key: str  # its path in the guest
    path: str  # on the host, with no symlinks
    read_only: bool = False
    uid: int | None = None
    gid: int | None = None
    is_file: bool = False
    folder: int = -1  # a descriptor of the folder, or of the file's


class Start(Struct, frozen=True):
    """The first message. Its numbers are descriptors that the server has inherited."""

    shares: list[Share]
    port: int
    window: int


class Order(Struct, frozen=True):
    """A request, which is answered with its number once the guest has caught up.

    - begin: start serving, from `state` if the guest has resumed.
    - refresh: tell the guest of every change that the host has made, and who `user` is.
    - flush: carry out every request that the guest has made, and tell it who `user` is.
    - pause: stop the relay, and answer with the state.
    - resume: undo `pause`.
    """

    number: int
    kind: Literal["begin", "refresh", "flush", "pause", "resume"]
    user: tuple[int, int] = (0, 0)
    state: bytes | None = None
    is_original: bool = False  # the guest was suspended, and is not a copy


class Answer(Struct, frozen=True):
    number: int
    state: bytes = b""
    error: str | None = None  # the server is about to exit
