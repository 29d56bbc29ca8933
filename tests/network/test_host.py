import queue
import socket
import threading

import pytest

from smolpack.errors import LaunchError, UsageError
from smolpack.network import host
from smolpack.smolfile.syntax import parse_ports


def check(*ports):
    host.check_ports_are_free(list(map(parse_ports, ports)))


def test_ports_that_cannot_be_published_are_named():
    with pytest.raises(UsageError, match="at most"):
        check("20000-24000")
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        with pytest.raises(LaunchError, match=f"{port}/udp: it is already in use"):
            check(f"{port}/udp")


def test_a_stalled_resolver_holds_up_nobody_and_is_asked_only_so_much(monkeypatch):
    may_answer, answers = threading.Event(), queue.Queue()

    def stalled(*_):
        may_answer.wait()
        raise socket.gaierror(socket.EAI_AGAIN, "try again")

    monkeypatch.setattr(socket, "getaddrinfo", stalled)
    resolver, before = host.Resolver(), set(threading.enumerate())
    for _ in range(3 * host.MAX_LOOK_UPS):
        resolver.look_up("example.com", 1, answers.put)
    threads = set(threading.enumerate()) - before
    may_answer.set()
    for thread in threads:
        thread.join()
    assert list(answers.queue) == [None] * host.MAX_LOOK_UPS
