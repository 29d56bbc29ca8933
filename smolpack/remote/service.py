"""The peer: what smolpack does when another host starts it through ssh or kubectl."""

import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO

from smolpack.errors import Error, UsageError
from smolpack.guest.process import STDERR, STDOUT, Process
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.remote import calls, methods, stream
from smolpack.remote.calls import Control, Data, Done, Failed, Message, Report, Request, Value
from smolpack.remote.channels import BLOCK, Channel, Multiplexer
from smolpack.support import documents
from smolpack.support.failures import translated_errors
from smolpack.support.report import Reporter, reporting
from smolpack.support.threads import Cancellation, on_cancel

_UNUSED = 600  # seconds after which a connection with no calls is closed
_POLL = 0.5


class Tenancy:
    """What a connection means to its host. A pod has other rules than a server."""

    def on_call(self, method: str) -> bool:
        """Return whether the call counts as a use of the connection."""
        return True

    def should_leave(self, unused_for: float) -> bool:
        return unused_for > _UNUSED


def serve_standard_streams(tenancy: Tenancy | None = None) -> None:
    if os.isatty(0):
        raise UsageError("this is only for another smolpack to run, over SSH or kubectl")
    # They are never closed, since that would wait for a thread that is reading.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing else can write between the messages
    serve(requests, answers, tenancy)


def serve(requests: IO[bytes], answers: IO[bytes], tenancy: Tenancy | None = None) -> None:
    def write(data: bytes) -> None:
        answers.write(data)
        answers.flush()

    tenancy = tenancy or Tenancy()
    write(stream.greeting(*stream.VERSIONS))
    chosen, _ = stream.read_greeting(requests)
    if chosen == [stream.MACHINES]:
        _Calls(requests, write, tenancy).serve()
    elif chosen == [stream.HANDOFF]:
        from smolpack.remote import peer  # slow to import

        tenancy.on_call("handoff")
        peer.serve(requests, write)


class _Calls:
    def __init__(self, requests: IO[bytes], write: Callable[[bytes], None], tenancy: Tenancy):
        self._channels, self._tenancy = Multiplexer(requests, write, self._accept), tenancy
        self._threads: set[threading.Thread] = set()
        self._last_used = time.monotonic()

    def serve(self) -> None:
        channels, gone = self._channels, Error("the client has gone")
        reader = threading.Thread(target=channels.run, args=(lambda: gone,), daemon=True)
        reader.start()
        while reader.is_alive() and time.time() - channels.last_heard < stream.TIMEOUT:
            unused_for = 0 if self._threads else time.monotonic() - self._last_used
            if self._tenancy.should_leave(unused_for) and channels.leave_if_unused():
                break
            reader.join(_POLL)
        channels.fail(gone)
        for thread in self._threads.copy():  # a step such as a checkpoint is not cut short
            thread.join()

    def _accept(self, channel: Channel) -> None:
        scope = Cancellation()
        channel.on_close = scope.cancel

        def run() -> None:
            try:
                with suppress(BrokenPipeError, Error), scope:  # the client has closed the channel
                    self._answer(channel)
            finally:
                channel.close()
                self._threads.discard(thread)

        thread = threading.Thread(target=contextvars.Context().run, args=(run,), daemon=True)
        self._threads.add(thread)
        thread.start()

    def _answer(self, channel: Channel) -> None:
        if not isinstance(request := calls.read(channel)[0], Request):
            return
        is_use = self._tenancy.on_call(request.method)
        try:
            self._call(request, channel)
        finally:
            if is_use:
                self._last_used = time.monotonic()

    def _call(self, request: Request, channel: Channel) -> None:
        answers = _Answers(channel)
        if request.method == "transfer":
            from smolpack.remote import peer  # slow to import

            answers.send(Value())
            peer.serve(channel, channel.write)
            return
        try:
            with reporting(answers), translated_errors():
                answers.send_result(methods.call(request))
        except Error as error:
            answers.send(Failed.of(error))
        except BrokenPipeError:
            raise
        except Exception as error:
            problem = f"unexpected {type(error).__name__} on the other host: {error}"
            answers.send(Failed.of(Error(problem, "This is a bug, or an argument is invalid.")))


class _Answers(Reporter):
    def __init__(self, channel: Channel) -> None:
        self._channel, self._writing = channel, threading.Lock()

    def send(self, message: Message | Data) -> None:
        with self._writing:
            self._channel.write(calls.encode(message))

    def send_result(self, result: object) -> None:
        if isinstance(result, Process):
            self._relay(result)
        elif isinstance(result, Iterator | list):
            for each in result:
                if not isinstance(each, bytes):
                    self.send(Value(each))
                    continue
                for start in range(0, len(each), 16 * BLOCK):
                    self.send(Data(STDOUT, each[start : start + 16 * BLOCK]))
            self.send(Done())
        else:
            self.send(Value(result))

    def note(self, message: str) -> None:
        self._report("note", message)

    def step(self, message: str) -> None:
        self._report("step", message)

    def output(self, data: bytes) -> None:
        self._report("output", data.decode("latin-1"))

    def _report(self, kind: str, text: str) -> None:
        with suppress(BrokenPipeError, Error):  # finish the step even if the client has gone
            self.send(Report(kind, text))

    def _relay(self, process: Process) -> None:
        channel = self._channel

        def feed() -> None:
            try:
                while block := channel.read_some(MAX_BLOCK):
                    process.write(block)
            except (Error, OSError):
                channel.refuse()
            process.close_stdin()

        def obey(data: bytes) -> None:
            with suppress(ValueError):
                control: Control = documents.load(data, Control)
                if control.signal is not None:
                    process.send_signal(control.signal)
                if control.size is not None:
                    process.resize(*control.size)
                if control.close is not None:
                    process.close_stream(control.close)

        channel.on_urgent = obey
        on_cancel(process._abandon)
        try:
            self.send(Value(process._pid))
            threading.Thread(target=feed, daemon=True).start()
            for name, data in process:
                self.send(Data(STDOUT if name == "stdout" else STDERR, data))
            code = process.wait()
        finally:
            process._abandon()
        seconds = (process.ended_at or time.monotonic()) - process.started_at
        self.send(Value(calls.Exited(code, process.timed_out, seconds)))
