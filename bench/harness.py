"""Runs commands, and measures them."""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

from smolpack.builder.kits import install_default_kit
from smolpack.bundle.library import Library
from tests import downloads

SMOLPACK = str(Path(sys.executable).with_name("smolpack"))
MB = 1e6


class Run(NamedTuple):
    seconds: float
    peak_bytes: int


class Row(NamedTuple):
    what: str
    ours: str
    peer: str
    ratio: str
    target: str
    met: bool


class Bench:
    """A scratch folder, with a library that has the kit and nothing else to copy from."""

    def __init__(self, folder):
        self.folder = folder
        self._template = Library(folder / "template")
        install_default_kit(self._template, downloads.NATIVE, downloads.packages(downloads.NATIVE))

    def fresh_library(self):
        home = self.folder / "home"
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(self._template.home, home)
        os.environ["SMOLPACK_HOME"] = str(home)
        os.sync()

    def tenfold_image(self):
        path = self.folder / "tenfold.tar"
        if not path.exists():
            _write_tenfold(path)
        return path

    def run(self, *command):
        # Started by a small process, since a child's peak memory begins at its parent's.
        measured = subprocess.run(
            [sys.executable, "-S", Path(__file__).with_name("measure.py"), *command],
            cwd=self.folder,
            capture_output=True,
            text=True,
        )
        if measured.returncode:
            sys.exit(f"{command} failed:\n{measured.stderr}")
        seconds, peak = measured.stdout.split()[-2:]
        return Run(float(seconds), int(peak))


def median_seconds(runs):
    return statistics.median(run.seconds for run in runs)


def peak_mb(runs):
    return max(run.peak_bytes for run in runs) / MB


def _write_tenfold(path):
    """Each file, then nine copies of it with the bytes renumbered, so that no chunk repeats."""
    renumberings = [bytes((byte + shift) % 256 for byte in range(256)) for shift in range(10)]
    with tarfile.open(downloads.DEBIAN) as source, tarfile.open(path, "w") as tenfold:
        for member in source:
            data = source.extractfile(member).read() if member.isreg() else b""
            member.size = 10 * len(data)
            tenfold.addfile(member, io.BytesIO(b"".join(map(data.translate, renumberings))))
