import shutil

import pytest

from helpers.places import lasting_server_home, place  # noqa: F401 (they are fixtures)
from helpers.ssh import Server, sshd  # noqa: F401
from smolpack.remote.client import disconnect


@pytest.fixture
def server(sshd, tmp_path, monkeypatch):  # noqa: F811
    """With an empty library."""
    monkeypatch.setenv("SMOLPACK_SSH", f"ssh -F {sshd}/ssh_config")
    server = Server(sshd, tmp_path / "server")
    yield server
    disconnect()
    server.clear()
    shutil.rmtree(server.home, ignore_errors=True)


@pytest.fixture
def cloud(server, named, lasting_server_home):  # noqa: F811
    """A server for machines that boot. This side has the `named` library."""
    empty, server.home = server.home, lasting_server_home
    server.on_login()
    yield server
    server.clear()
    server.home = empty
