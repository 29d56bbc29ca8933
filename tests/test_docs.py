"""Runs the examples in the README and the docs."""

import os
import re
import sys
from pathlib import Path

import pytest

from downloads import PROJECT
from helpers import run
from smolpack.smolfile.parse import parse_smolfile

PAGES = [PROJECT / "README.md", *PROJECT.glob("docs/*.md"), *PROJECT.glob("spec/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.S)


@pytest.fixture
def as_in_a_clone(warm, monkeypatch):
    os.symlink(PROJECT / "examples", "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


def test_the_readmes_commands(as_in_a_clone):
    (commands,) = (block for block in blocks("README.md", "sh") if block.startswith("smolpack"))
    assert b"Hello from Linux" in run("sh", "-ec", commands)


def test_the_readmes_smolfile():
    (text,) = blocks("README.md", "toml")
    assert parse_smolfile(text.encode(), Path("Smolfile")).settings(dev=False).cmd


def test_the_python_example(as_in_a_clone):
    (program,) = blocks("docs/python.md", "python")
    run(sys.executable, "-c", program)
    assert Path("hello.smolmachine").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings
            ]
