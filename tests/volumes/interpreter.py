"""Drives programs/evaluate.py, so that a test can interleave the system calls of several processes."""

import ast
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from volumes.user import as_user, guest_shell

PROGRAMS = Path(__file__).with_name("programs")
_PROGRAM = (PROGRAMS / "evaluate.py").read_text()


class Interpreter:
    def __init__(self, write, read_line):
        self._write, self._read_line = write, read_line

    def __call__(self, code):
        """Run a line that must succeed, and return the value of its last expression."""
        succeeded, value = self._run(code)
        assert succeeded, f"{code} failed with {value}"
        return value

    def attempt(self, code):
        """Return the value, or the name of the errno."""
        return self._run(code)[1]

    def send(self, code):
        """Start a line that may block. `receive` waits for its result."""
        self._write(f"{code}\n".encode())

    def receive(self):
        return self._answer()[1]

    @contextmanager
    def working_in(self, folder):
        self(f"os.chdir({str(folder)!r})")
        yield
        self("close_all()")

    def _run(self, code):
        self.send(code)
        return self._answer()

    def _answer(self):
        return ast.literal_eval(self._read_line().decode())


@contextmanager
def attached(machine):
    """Its lines start no new command, which would make the guest look for the host's changes."""
    if machine is None:
        command = as_user(sys.executable, "-S", "-c", _PROGRAM)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, **pipes) as child:
            try:
                yield Interpreter(child.stdin.write, child.stdout.readline)
            finally:
                child.kill()
        return

    def read_line():
        line = errors = b""
        while not line.endswith(b"\n"):
            output = process.read()
            assert any(output), f"Python has ended: {errors.decode()}"
            line, errors = line + output[0], errors + output[1]
        return line

    with machine.spawn(["python3", "-S", "-c", _PROGRAM]) as process:
        yield Interpreter(process.write, read_line)


def start_detached(machine):
    """Start one that no command owns, so that it continues in forks and memory checkpoints."""
    machine.write_file("/tmp/evaluate.py", _PROGRAM)
    guest_shell(machine, "mkfifo in out; setsid python3 -S evaluate.py <>in 1<>out 2>&1 &", "/tmp")
    return detached(machine)


def detached(machine):
    return Interpreter(
        lambda line: guest_shell(machine, "cat > in", "/tmp", stdin=line),
        lambda: guest_shell(machine, "head -n1 out", "/tmp").encode(),
    )
