"""The other host's end of a handoff, and the relaying of a bundle from one end to another."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from smolpack.errors import Error
from smolpack.remote import protocol
from smolpack.remote.protocol import Done, Failed, Fetch, Frames, Message, Offer, Report, Working
from smolpack.remote.stream import Stream
from smolpack.support import report
from smolpack.support.text import printable
from smolpack.support.threads import is_cancelled

Answer = TypeVar("Answer", bound=Message)


class Receiver(Protocol):
    def ask(self, request: Message, kind: type[Answer]) -> Answer: ...

    def put(self, frames: Frames) -> None: ...


class RemoteEnd:
    def __init__(self, stream: Stream, host: str) -> None:
        self._stream, self._host, self._is_fetching = stream, host, False

    def ask(self, request: Message, kind: type[Answer]) -> Answer:
        while self._is_fetching:  # drain the rest of an abandoned fetch first
            self._next_frames()
        self._send(protocol.encode(request))
        answer = self._receive()
        if not isinstance(answer, kind):
            raise protocol.broken(f"{type(answer).__name__} came in place of {kind.__name__}")
        return answer

    def fetch(self, request: Fetch) -> Iterator[Frames]:
        self._send(protocol.encode(request))
        while (frames := self._next_frames()) is not None:
            yield frames

    def put(self, frames: Frames) -> None:
        self._send(protocol.encode(frames))

    def close(self) -> None:
        self._stream.close()

    def _next_frames(self) -> Frames | None:
        self._is_fetching = False
        answer = self._receive()
        if isinstance(answer, Done):
            return None
        if not isinstance(answer, Frames):
            raise protocol.broken(f"{type(answer).__name__} came in place of Frames")
        self._is_fetching = True
        return answer

    def _send(self, data: bytes) -> None:
        try:
            self._stream.write(data)
        except BrokenPipeError:
            self._receive()  # the peer may have sent an error
            raise self._stream.lost() from None

    def _receive(self) -> Message:
        while True:
            match message := protocol.read(self._stream):
                case None:
                    raise self._stream.lost()
                case Failed():
                    raise message.error(f"{self._host}: ")
                case Report("output", text):
                    report.current().output(printable(text).encode())
                case Report("note", text):
                    report.note(f"{self._host}: {printable(text)}")
                case Report(_, text):
                    report.step(f"{self._host}: {printable(text)}")
                case Working():
                    pass
                case _:
                    return message


def send_bundle(offer: Offer, fetch: Callable[[Fetch], Iterator[Frames]], to: Receiver) -> int:
    """Send the chunks that the receiver lacks, and return their size."""
    asked: set[bytes] = set()
    moved = 0
    while (lacking := to.ask(protocol.Expect(offer), protocol.Lacking)).names:
        if not asked.isdisjoint(lacking.names):
            raise protocol.broken("a chunk that was asked for has not arrived")
        asked.update(lacking.names)
        reporter = report.current() if lacking.size else report.Reporter()
        with reporter.progress("Sending", lacking.size) as advance:
            # This waits for no replies, to keep a high-latency link busy.
            for frames in fetch(Fetch(offer.id, lacking.names)):
                if is_cancelled():
                    raise Error("the transfer was cancelled")
                to.put(frames)
                moved += sum(len(frame) for _, frame in frames.frames)
                advance(lacking.size * len(frames.frames) // len(lacking.names))
    return moved
