"""Runs smolpack, and the host's side of each test, as a user who is not root."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import smolpack
from helpers import SMOLPACK, need_namespaces, run


def as_user(*command):
    """Under root, a user namespace gives the command another uid and no capabilities.

    The kernel then checks every permission. The user still owns what root owns, so the checkout,
    the library and pytest's folders need no copies.
    """
    if os.getuid():
        return list(map(str, command))
    need_namespaces()
    return ["unshare", "--map-user=1234", "--map-group=2345", *map(str, command)]


def host_shell(script, folder):
    return run(*as_user("sh", "-ec", script), cwd=folder).decode()


def guest_shell(machine, script, folder=None, **options):
    done = machine.exec(["sh", "-ec", script], workdir=folder, timeout=280, **options)
    assert done.exit_code == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout.decode()


class Machines:
    """The user starts each machine's supervisor, so the test can send commands as anyone."""

    def __init__(self, home):
        self._environment = {**os.environ, "SMOLPACK_HOME": str(home)}
        self._names = []

    def cli(self, *arguments):
        return run(*as_user(*SMOLPACK, *arguments), env=self._environment, stdin=subprocess.DEVNULL)

    def boot(self, bundle, *volumes, user=None):
        flags = [f"--volume={each}" for each in volumes] + ([f"--user={user}"] if user else [])
        self.cli("create", bundle, "--name", name := self._new_name(), *flags)
        return self.start(name)

    def start(self, name):
        self.cli("start", name)
        return self._running(name)

    def fork(self, machine):
        self.cli("fork", machine.name, name := self._new_name())
        return self._running(name)

    def save_memory(self, machine):
        return json.loads(self.cli("checkpoint", machine.name, "--with-memory", "--json"))["id"]

    def delete_all(self):
        for name in reversed(self._names):
            command = as_user(*SMOLPACK, "rm", "--force", "--checkpoints", name)
            subprocess.run(command, env=self._environment, capture_output=True)

    def _new_name(self):
        self._names.append(f"m{os.urandom(4).hex()}")
        return self._names[-1]

    def _running(self, name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SMOLPACK_HOME", self._environment["SMOLPACK_HOME"])
            machine = smolpack.Machine.get(name)
        assert machine.running
        if psutil.LINUX:
            assert f"CapEff:\t{0:016}" in Path(f"/proc/{machine.info().pid}/status").read_text()
        return machine
