import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

import smolpack
from helpers import SMALL_MACHINE, downloads, need_file
from volumes import interpreter
from volumes.user import Machines

# scripts/test-volumes sets this.
SLOW = ["test_node.py", "test_suspend.py"]
collect_ignore = [] if os.environ.get("SMOLPACK_TEST_VOLUMES") == "all" else SLOW


class Folder(NamedTuple):
    host: Path
    guest: str


@pytest.fixture(scope="session")
def build_bundle(lasting_home, tmp_path_factory):
    def build(image):
        folder = tmp_path_factory.mktemp("bundle")
        (folder / "Smolfile").write_text(SMALL_MACHINE)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SMOLPACK_HOME", str(lasting_home))
            return smolpack.build(folder, image=need_file(image)).id

    return build


@pytest.fixture(scope="session")
def python_bundle(build_bundle):
    """Debian with Python and git."""
    return build_bundle(downloads.DEBIAN)


@pytest.fixture(scope="module")
def machines(lasting_home):
    """They last until the end of the file, so that many tests can share a boot."""
    started = Machines(lasting_home)
    yield started
    started.delete_all()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared").resolve()


@pytest.fixture(scope="module")
def machine(machines, python_bundle, shared):
    """It has `shared` at /v, and again at /ro, where it is read-only."""
    return machines.boot(python_bundle, f"{shared}:/v", f"{shared}:/ro:ro")


@pytest.fixture
def folder(shared):
    """The test's own folder in the volume."""
    path = Path(tempfile.mkdtemp(dir=shared))
    path.chmod(0o755)
    return Folder(path, f"/v/{path.name}")


@pytest.fixture(scope="module")
def interpreter_in():
    """Call it with a machine, or with None for the host, for a Python process that stays open."""
    with ExitStack() as stack:
        yield lambda machine: stack.enter_context(interpreter.attached(machine))


@pytest.fixture(scope="module")
def lasting_guest(interpreter_in, machine):
    return interpreter_in(machine)


@pytest.fixture
def guest(lasting_guest, folder):
    """A Python process in the guest, in the test's folder."""
    with lasting_guest.working_in(folder.guest):
        yield lasting_guest


@pytest.fixture
def host(folder):
    """The same on the host."""
    with interpreter.attached(None) as python, python.working_in(folder.host):
        yield python
