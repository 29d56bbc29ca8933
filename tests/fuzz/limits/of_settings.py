"""The limits of a machine's labels and of its Docker socket."""

import socket
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

from fuzz.limits.case import limit
from helpers import eventually
from smolpack import LaunchError, Settings
from smolpack.machine.docker_socket import DockerSocket
from smolpack.machine.setup import check_labels

limit("MAX_LABELS", "labels take")(
    lambda size: check_labels(Settings(labels=("a=1", "b=".ljust(size - 3, "x"))))
)


@limit("MAX_FORWARDED", lowered=5)
def docker_connections(count):
    calls, over = [], threading.Event()

    def spawn(call):
        calls.append(call)
        over.wait()
        raise LaunchError("the machine has stopped")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        relay = stack.enter_context(closing(DockerSocket(folder, spawn)))
        stack.callback(over.set)
        for _ in range(count):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(relay.path))
        eventually(lambda: len(calls) >= min(count, 5))
        time.sleep(0.1)  # long enough for one more to be accepted
        return len(calls)
