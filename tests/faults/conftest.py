import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("faults.trials")


@pytest.fixture
def world(monkeypatch):
    """A folder for all that an operation touches. It is in memory, since it is copied often."""
    if sys.platform != "linux":
        pytest.skip("needs seccomp")
    parent = Path(tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
    (parent / "world").mkdir()
    monkeypatch.setenv("SMOLPACK_HOME", str(parent / "world/home"))
    yield parent / "world"
    shutil.rmtree(parent)
