"""A real SSH agent, a real sshd on loopback, and the second library behind it."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import smolpack
from helpers import eventually, free_port, need, run

SBIN = "/usr/sbin"


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def agent(monkeypatch):
    need("ssh-agent")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        path = f"{folder}/agent"
        with subprocess.Popen(
            ["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL
        ) as process:
            try:
                eventually(lambda: os.path.exists(path))
                monkeypatch.setenv("SSH_AUTH_SOCK", path)
                run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "the-key", "-f", "key")
                run("ssh-add", "key")
                yield path
            finally:
                process.kill()


@pytest.fixture(scope="session")
def sshd():
    need("ssh", "ssh-keygen", shutil.which("sshd") or f"{SBIN}/sshd")
    with running_sshd() as folder:
        yield folder


@contextmanager
def running_sshd():
    """A folder whose `ssh_config` has the host `server`, a real sshd on loopback.

    A session there has the environment in the file `env`.
    """
    program = shutil.which("sshd") or f"{SBIN}/sshd"
    if os.getuid() == 0:
        os.makedirs("/run/sshd", mode=0o755, exist_ok=True)  # as its service would
    folder, port = Path(tempfile.mkdtemp()), free_port()
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "port").write_text(str(port))
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nUsePAM no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
        f'ForceCommand . {folder}/env; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "ssh_config").write_text(
        f"Host server\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"Host *\nIdentityFile {folder}/user\nIdentitiesOnly yes\nBatchMode yes\n"
        f"UserKnownHostsFile {folder}/known_hosts\nKexAlgorithms curve25519-sha256\n"
    )
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen([program, "-D", "-e", "-f", folder / "sshd_config"], stderr=log)
    try:
        eventually(lambda: _listens(port))
        yield folder
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


class Server:
    """The other host: a second library, behind the sshd."""

    def __init__(self, sshd, home):
        self.home, self.sshd = home, sshd
        self.port = int((sshd / "port").read_text())
        self.on_login()

    def on_login(self, script=""):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        code = os.environ.get("PYTHONPATH", "")  # so that both ends run the same checkout
        (self.sshd / "env").write_text(
            f"export SMOLPACK_HOME='{self.home}' PATH='{path}' PYTHONPATH='{code}'\n{script}\n"
        )

    @contextmanager
    def there(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SMOLPACK_HOME", str(self.home))
            yield

    def machines(self):
        with self.there():
            return {each.name: each for each in smolpack.machines()}

    def machine(self, name):
        with self.there():
            return smolpack.Machine.get(name)

    def sh(self, name, script, **options):
        done = self.machine(name).exec(script, **options)
        assert done.exit_code == 0, done.stderr
        return done.stdout

    def clear(self):
        for name in self.machines():
            self.machine(name).delete(force=True)
