"""Runs the examples in the README and the docs, and holds the pages to the code."""

import ast
import os
import re
import shlex
import sys
from pathlib import Path

import click
import pytest

from downloads import PROJECT
from helpers import SMALL_MACHINE, run
from smolpack.cli.main import smolpack as root
from smolpack.smolfile.parse import parse_smolfile

MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in PROJECT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(f"spec/{page.name}" for page in PROJECT.glob("spec/*.md"))]

# The test file that runs a page's blocks of a language, but for those in NOT_RUN.
RUN_BY = {
    ("README.md", "sh"): "test_docs.py",
    ("docs/agents.md", "sh"): "test_docs.py",
    ("docs/agents.md", "python"): "test_docs.py",
    ("docs/archive.md", "sh"): "archive/test_guide.py",
    ("docs/checkpoints.md", "sh"): "test_docs.py",
    ("docs/encryption.md", "sh"): "trust/test_encryption.py",
    ("docs/files.md", "sh"): "bundle/test_browse.py",
    ("docs/files.md", "python"): "machine/test_files.py",
    ("docs/handoff.md", "sh"): "handoff/test_machines.py",
    ("docs/interop.md", "python"): "test_docs.py",
    ("docs/python.md", "python"): "test_docs.py",
    ("docs/serving.md", "python"): "test_docs.py",
    ("docs/signing.md", "python"): "trust/test_gate.py",
    ("docs/signing.md", "sh"): "test_docs.py",
}

# By a page, and how the block starts.
NOT_RUN = {
    ("README.md", "scripts/demo"): "these install packages, and run these very tests",
    ("README.md", "sudo apt"): "it installs packages; test_install.py installs smolpack",
    ("docs/benchmarks.md", "scripts/bench"): "it takes minutes, and installs packages",
    ("docs/ci.md", "python3 -m venv"): "it changes the host, as root",
    ("docs/ci.md", "systemctl"): "it needs a running systemd",
    ("docs/commands.md", ""): "the help's examples are forms, with made-up names",
    ("docs/files.md", "smolpack cp"): "made-up names; machine/test_cp.py has these cases",
    ("docs/interop.md", "smolpack boot"): "smolvm needs a hypervisor to make these files",
    ("docs/interop.md", "smolpack export"): "it needs Docker",
    ("docs/limits.md", "scripts/fuzz"): "it takes minutes; tests/fuzz runs the same targets",
    ("docs/network.md", "smolpack boot"): "it would open the guest to the outside",
    ("docs/registries.md", "smolpack login"): "it asks for a password",
    ("docs/serving.md", "smolpack serve"): "it takes a fixed port, and does not end",
    ("docs/serving.md", "htpasswd"): "it listens beyond loopback",
    ("docs/signing.md", "cosign"): "a form; trust/test_cosign.py runs cosign",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.S)


def is_excused(page, block):
    return any(page == each and block.startswith(start) for each, start in NOT_RUN)


def examples(page, language):
    return "".join(each for each in blocks(page, language) if not is_excused(page, each))


@pytest.fixture
def on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")


@pytest.fixture
def as_in_a_clone(named, on_path):
    os.symlink(PROJECT / "examples", "examples")


def test_the_readmes_commands(as_in_a_clone):
    shown = run("sh", "-ec", examples("README.md", "sh"))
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


def test_the_guide_for_agents(as_in_a_clone):
    shown = run("sh", "-ec", examples("docs/agents.md", "sh"))
    assert re.search(rb"agent +stopped .* idle\n", shown)
    assert shown.endswith(b"- [ ] Say hello\n- [x] Said hello\n")
    shown = run(sys.executable, "-c", examples("docs/agents.md", "python"))
    assert shown == b"exit code 0\n4 notes.md\n\n# Notes\n- [x] Said hello\n"


def test_the_guide_to_checkpoints(as_in_a_clone):
    assert run("sh", "-ec", examples("docs/checkpoints.md", "sh")).endswith(b"plan A\n" * 3)


def test_the_guide_to_signing(kits, on_path, repository, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    Path("Smolfile").write_text(SMALL_MACHINE + 'cmd = ["echo", "booted"]')
    commands = examples("docs/signing.md", "sh").replace("registry.example.com/team", repository)
    shown = run("sh", "-ec", f"smolpack build -t agent\n{commands}")
    assert re.search(rb"\nbooted\n.*\nrelease +sha256:", shown, re.S)


def test_the_fragments_of_python(tiny):
    names = {"bundle": tiny(name="agent")}
    exec("import smolpack\n" + examples("docs/serving.md", "python"), names)
    exec(examples("docs/interop.md", "python"), names)
    assert Path("bundles/team/agent/index.json").exists()
    assert names["done"].size == Path("agent.tar").stat().st_size


def test_every_example_is_run_or_has_a_reason_not_to_be():
    kinds = ("sh", "bash", "shell", "console", "python", "py")
    found = [(page, kind, each) for page in MANUAL for kind in kinds for each in blocks(page, kind)]
    assert {(page, kind) for page, kind, each in found if not is_excused(page, each)} == set(RUN_BY)
    for (page, _), test in RUN_BY.items():
        source = (PROJECT / "tests" / test).read_text().partition("\ndef test_")[2]
        assert f'"{page}"' in source, f"{test} no longer reads {page}"
    for page, start in NOT_RUN:
        assert any(where == page and each.startswith(start) for where, _, each in found), start


def command_lines(script):
    for line in script.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^|[ (])smolpack (?!env )(.*)", line):
            rest = match[1].partition(")")[0] if "$(smolpack" in line else match[1]
            yield shlex.split(re.split(r" [|>&]", rest)[0], comments=True)


def parse(command, words, parent, monkeypatch):
    for parameter in command.params:  # these read keys and variables
        monkeypatch.setattr(parameter, "callback", None)
    context = click.Context(command, parent)
    if isinstance(command, click.Group) and words and not words[0].startswith("-"):
        chosen = command.get_command(context, words[0])
        assert chosen, f"there is no command {words[0]}"
        parse(chosen, words[1:], context, monkeypatch)
    else:
        command.parse_args(context, words)


def test_the_examples_that_are_not_run_parse(monkeypatch):
    unrun = [each for page in MANUAL for each in blocks(page, "sh") if is_excused(page, each)]
    lines = [words for each in unrun for words in command_lines(each) if words != ["smolpack"]]
    assert len(lines) > 60
    for words in lines:
        parse(root, words, None, monkeypatch)
    for page in MANUAL:
        for each in blocks(page, "python"):
            ast.parse(each)


def test_the_references_are_as_the_code_would_generate_them():
    run(sys.executable, PROJECT / "scripts/reference", "--check")


def test_the_readme_leads_to_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [page for page in MANUAL[1:] if f"]({page})" not in readme] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PROJECT / name
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings
            ]


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|c))`", (PROJECT / "docs/architecture.md").read_text())
    assert len(paths) > 20
    assert [path for path in paths if not (PROJECT / "smolpack" / path).exists()] == []
