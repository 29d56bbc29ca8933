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
def as_in_a_clone(named, monkeypatch):
    os.symlink(PROJECT / "examples", "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


def test_the_readmes_commands(as_in_a_clone):
    commands = [block for block in blocks("README.md", "sh") if block.startswith("smolpack")]
    shown = run("sh", "-ec", "".join(commands))
    assert b"Hello from Linux" in shown
    assert shown.endswith(b"kept\n")


def test_the_readmes_smolfile():
    (text,) = blocks("README.md", "toml")
    assert parse_smolfile(text.encode(), Path("Smolfile")).settings(dev=False).cmd


def test_the_python_example(as_in_a_clone):
    blocking, awaited = blocks("docs/python.md", "python")
    run(sys.executable, "-c", blocking)
    assert Path("hello.smolmachine").exists()
    assert run(sys.executable, "-c", awaited) == b"stdout b'Buy milk\\n'\n"


def test_the_agents_workspace_is_edited_idles_out_and_wakes_with_its_files(as_in_a_clone):
    (commands,) = blocks("docs/machines.md", "sh")
    shown = run("sh", "-ec", commands)
    assert re.search(rb"agent +stopped .* idle\n", shown)
    assert shown.endswith(b"- [ ] Say hello\n- [x] Said hello\n")


def test_the_guide_to_checkpoints(as_in_a_clone):
    (commands,) = blocks("docs/checkpoints.md", "sh")
    assert run("sh", "-ec", commands).endswith(b"plan A\n" * 3)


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
