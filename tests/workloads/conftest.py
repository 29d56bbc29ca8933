from pathlib import Path

import pytest

import smolpack
from helpers import downloads, need


@pytest.fixture
def build_debian(named):
    """Builds a bundle from Debian with these packages, and the text of a Smolfile."""

    def build(name, packages, smolfile="", suite="bookworm"):
        need("mmdebstrap")
        Path(name).mkdir(exist_ok=True)
        Path(name, "Smolfile").write_text(f"cpus = 1\nmemory = 1024\n{smolfile}")
        return smolpack.build(name, image=downloads.debian_image(name, packages, suite), name=name)

    return build
