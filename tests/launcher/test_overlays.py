"""The qcow2 files that we write."""

import json

import pytest

from helpers import need, run
from smolpack.launcher.qcow2 import create_overlay


@pytest.mark.parametrize("size", [1 << 30, 8192 << 30])
def test_qemu_img_finds_our_overlay_sound(tmp_path, size):
    need("qemu-img")
    create_overlay(tmp_path / "o", size)
    run("qemu-img", "check", "-f", "qcow2", "o")
    assert json.loads(run("qemu-img", "info", "--output=json", "o"))["virtual-size"] == size
