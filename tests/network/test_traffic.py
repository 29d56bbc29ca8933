"""Runs each test of the `*_checks.py` files in a new network namespace that has no route out."""

import os
import sys

import pytest

from helpers import need, need_file, need_namespaces, run
from helpers.downloads import DEBIAN, DEBIAN_CLIENTS
from helpers.needs import UNSHARE
from network import credential_checks, proxy_checks, traffic_checks


def checks():
    """List them by their names in pytest, without `test_`. A parametrized one must give `ids`."""
    for module in (traffic_checks, credential_checks, proxy_checks):
        for name, function in vars(module).items():
            if name.startswith("test_"):
                marks = getattr(function, "pytestmark", [])
                ids = [each for mark in marks for each in mark.kwargs.get("ids", ())]
                for suffix in [f"[{each}]" for each in ids] or [""]:
                    test = f"{module.__file__}::{name}{suffix}"
                    yield pytest.param(test, id=name.removeprefix("test_") + suffix)


@pytest.mark.parametrize("check", list(checks()))
def test_traffic(check, warm, tmp_path):
    need_namespaces()
    need("nsenter", "ip", "mount", "git", "dnsmasq", "tinyproxy")
    need_file(DEBIAN)
    need_file(DEBIAN_CLIENTS)
    options = ["--noconftest", "-pno:cacheprovider", f"--basetemp={tmp_path / 'checks'}"]
    variables = {**os.environ, "PYTEST_ADDOPTS": ""}
    assert b" 1 passed" in run(
        *UNSHARE, sys.executable, "-m", "pytest", *options, check, env=variables
    )
