"""This host's end of a handoff, which serves a driver in this process or on another host."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TypeVar, cast

from smolpack.api.machine import Machine
from smolpack.api.resolve import OpenOptions, finder_for
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.errors import Error
from smolpack.library.library import Library
from smolpack.platforms import host_architecture
from smolpack.remote import destination, preflight, protocol, source, stream
from smolpack.remote.chunks import Inbox, Outbox
from smolpack.remote.destination import Drafts
from smolpack.remote.protocol import Done, Failed, Fetch, Frames, Message, Report, Working
from smolpack.support.failures import translated_errors
from smolpack.support.report import Reporter, reporting

Answer = TypeVar("Answer", bound=Message)


class LocalEnd:
    """An end that uses this host's library. It blocks `gc` until it is closed."""

    def __init__(self) -> None:
        self._library = Library.default()
        self._outbox = Outbox()
        with ExitStack() as stack:
            stack.enter_context(self._library.in_use())
            self._inbox = Inbox(self._library, stack.enter_context(self._library.chunks.writer()))
            self._drafts = Drafts(stack.enter_context(self._library.scratch()))
            self._resources = stack.pop_all()

    def ask(self, request: Message, kind: type[Answer]) -> Answer:
        answer = self._answer(request) or Done()
        assert isinstance(answer, kind)
        return answer

    def fetch(self, request: Fetch) -> Iterator[Frames]:
        return self._outbox.frames(request)

    def put(self, frames: Frames) -> None:
        self._inbox.take(frames)

    def offer(self, bundle: OpenedBundle) -> protocol.Offer:
        return self._outbox.offer(bundle)

    def close(self) -> None:
        self._resources.close()

    def _answer(self, request: Message) -> Message | None:
        library, offer = self._library, self._outbox.offer
        match request:
            case protocol.Greet():
                return protocol.Host(host_architecture())  # type: ignore[arg-type]
            case protocol.Describe():
                return source.describe(library, request)
            case protocol.Find(text, _, True):
                return offer(open_record(library, text))
            case protocol.Find(text, options):
                return offer(finder_for(cast(OpenOptions, options)).one(text))
            case protocol.Plan():
                return preflight.check(library, request)
            case protocol.Save():
                return offer(source.save(library, request))
            case protocol.CopyVolumes():
                return offer(source.copy_volumes(library, request))
            case protocol.Expect():
                return self._inbox.lacking(request.offer)
            case protocol.Unpack(bundle_id, parts):
                self._drafts.begin(self._inbox.opened(bundle_id), parts)
            case protocol.Keep(bundle_id):
                self._inbox.keep(bundle_id)
            case protocol.Arrive():
                self._drafts.finish(self._inbox.opened(request.bundle))
                return destination.arrive(library, self._inbox, request)
            case protocol.Mark():
                return source.mark(library, request)
            case protocol.ApplyEdits(name):
                return destination.apply_edits(library, name)
            case protocol.Start(name):
                Machine.get(name).start()
            case protocol.Finish():
                source.finish(library, request)
            case _:
                raise protocol.broken(f"{type(request).__name__} is not a request")
        return None


class _Answers(Reporter):
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write, self._writing = write, threading.Lock()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Send heartbeats, so that the driver can tell a long step from a stuck peer."""
        finished = threading.Event()

        def beat() -> None:
            with suppress(
                OSError, ValueError, Error
            ):  # the driver has gone, or the stream is closed
                while not finished.wait(stream.HEARTBEAT):
                    self.send(Working())

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def send(self, message: Message) -> None:
        with self._writing:
            self._write(protocol.encode(message))

    def note(self, message: str) -> None:
        self._report("note", message)

    def step(self, message: str) -> None:
        self._report("step", message)

    def output(self, data: bytes) -> None:
        self._report("output", data.decode(errors="replace"))

    def _report(self, kind: str, text: str) -> None:
        with suppress(BrokenPipeError):  # finish the current step even if the driver has gone
            self.send(Report(kind, text))


def serve(requests: stream.Reader, write: Callable[[bytes], None]) -> None:
    answers = _Answers(write)
    try:
        with reporting(answers), translated_errors(), closing(_open_end(answers)) as end:
            while (request := protocol.read(requests)) is not None:
                if isinstance(request, Frames):
                    end.put(request)  # Frames have no answer, so a failure ends the connection
                else:
                    _answer(end, request, answers)
    except Error as error:
        answers.send(Failed.of(error))


def _open_end(answers: _Answers) -> LocalEnd:
    with answers.working():  # it may have to wait for a gc
        return LocalEnd()


def _answer(end: LocalEnd, request: Message, answers: _Answers) -> None:
    try:
        with translated_errors(), answers.working():
            if isinstance(request, Fetch):
                for frames in end.fetch(request):
                    answers.send(frames)
                answers.send(Done())
            else:
                answers.send(protocol.shortened(end.ask(request, Message)))
    except Error as error:
        answers.send(Failed.of(error))
