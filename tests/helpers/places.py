"""The places where a machine can be: this host, a real sshd, or a real cluster."""

import os
import shutil

import pytest

import smolpack
from helpers.ssh import Server
from smolpack.remote.client import disconnect

# scripts/test-kubernetes asks for the cluster.
PLACES = [
    pytest.param(each, marks=[pytest.mark.root] * (each == "k8s"))
    for each in os.environ.get("SMOLPACK_TEST_PLACES", "local,ssh").split(",")
]


@pytest.fixture(scope="session")
def lasting_server_home(tmp_path_factory, lasting_home):
    """It starts with no bundle, but with the saved guests, so that boots are warm."""
    home = tmp_path_factory.mktemp("server")
    for cache in ("warm", "host"):
        shutil.copytree(lasting_home / cache, home / cache, copy_function=os.link)
    yield home
    shutil.rmtree(home)


@pytest.fixture(scope="module", params=PLACES)
def place(request, lasting_home):
    """What goes before a machine's name. The machines that are left there are removed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(lasting_home))
        prefix = {"local": "", "ssh": "ssh://server/", "k8s": "k8s://team/"}[request.param]
        if request.param == "ssh":
            sshd = request.getfixturevalue("sshd")
            patch.setenv("SMOLPACK_SSH", f"ssh -F {sshd}/ssh_config")
            Server(sshd, request.getfixturevalue("lasting_server_home"))
        elif request.param == "k8s":
            for name, value in request.getfixturevalue("cluster").variables.items():
                patch.setenv(name, value)
        yield prefix
        for each in smolpack.machines([prefix] if prefix else []):
            smolpack.Machine.get(each.name).delete(force=True, checkpoints=True)
        disconnect()
