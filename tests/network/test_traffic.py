"""Runs each test of the `*_checks.py` files in a new network namespace that has no route out."""

import os
import sys

import pytest

from helpers import need, need_file, need_namespaces, run
from helpers.downloads import DEBIAN, DEBIAN_CLIENTS
from helpers.needs import UNSHARE
from network import credential_checks, proxy_checks, traffic_checks

# test_slow_traffic.py has these.
SLOW = ("curl_wget", "git_clones", "forks_and", "a_smolfile_grants", "a_dockerfile", "a_build_uses")


def checks(*, slow):
    """List them by their names in pytest, without `test_`. A parametrized one must give `ids`."""
    for module in (traffic_checks, credential_checks, proxy_checks):
        for name, function in vars(module).items():
            if name.startswith("test_") and name.removeprefix("test_").startswith(SLOW) == slow:
                marks = getattr(function, "pytestmark", [])
                ids = [each for mark in marks for each in mark.kwargs.get("ids", ())]
                for suffix in [f"[{each}]" for each in ids] or [""]:
                    test = f"{module.__file__}::{name}{suffix}"
                    yield pytest.param(test, id=name.removeprefix("test_") + suffix)


@pytest.mark.parametrize("check", list(checks(slow=False)))
def test_traffic(check, warm, tmp_path):
    run_check(check, tmp_path)


def run_check(check, tmp_path):
    need_namespaces()
    need("nsenter", "ip", "mount", "git", "dnsmasq", "tinyproxy")
    need_file(DEBIAN)
    need_file(DEBIAN_CLIENTS)
    options = ["--noconftest", "-pno:cacheprovider", f"--basetemp={tmp_path / 'checks'}"]
    variables = {**os.environ, "PYTEST_ADDOPTS": ""}
    assert b" 1 passed" in run(
        *UNSHARE, sys.executable, "-m", "pytest", *options, check, env=variables
    )
