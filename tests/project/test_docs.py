"""Runs the examples in the README and the docs, and holds the pages to the code."""

import ast
import importlib
import itertools
import os
import re
import shlex
import sys
from pathlib import Path

import click
import pytest

import smolpack
from helpers import SMALL_MACHINE, guides, run
from helpers.downloads import PROJECT
from helpers.guides import MANUAL, NOT_RUN, RUN_BY, all_examples, examples, run_python, run_shell
from smolpack.cli.main import smolpack as root
from smolpack.smolfile.parse import parse_smolfile

PAGES = [*MANUAL, *sorted(f"spec/{page.name}" for page in PROJECT.glob("spec/*.md"))]
UNCLAIMED = [each for each in all_examples() if not each.is_excused and not each.test]

# What a page's examples must print, besides succeeding. Its shell blocks run before its Python.
PRINTED = {
    "README.md": rb"Hello from Linux.*kept\n\Z",
    "docs/agents.md": rb"agent +stopped [^\n]* idle\n.*- \[ ] Say hello\n- \[x] Said hello\n"
    rb"exit code 0\n4 notes\.md\n\n# Notes\n- \[x] Said hello\n\Z",
    "docs/checkpoints.md": rb"(plan A\n){3}\Z",
    "docs/credentials.md": rb"^SMOL_PLACEHOLDER_API_\w+\n\Z",
    "docs/grants.md": rb"^not granted\n(from the host\n){2}token: ignored\ntoken: example\n\Z",
    "docs/machines.md": rb"^Linux box ",
    "docs/sync.md": rb"^first draft\n(changed  /project/notes.md\n){2}second draft\n.*the host\n\Z",
    "docs/python.md": rb"^stdout b'Buy milk\\n'\n\Z",
}


@pytest.mark.parametrize("page", sorted({each.page for each in UNCLAIMED} | PRINTED.keys()))
def test_the_examples_succeed_in_a_clone(named, page):
    os.symlink(PROJECT / "examples", "examples")
    ours = [each for each in UNCLAIMED if each.page == page]
    shown = run_shell(*(each for each in ours if each.language == "sh"))
    if program := "".join(each.text for each in ours if each.language == "python"):
        shown += run(sys.executable, "-c", program)
    if page in PRINTED:
        assert re.search(PRINTED[page], shown, re.S | re.M), shown


def test_the_readmes_smolfile():
    (text,) = re.findall(r"```toml\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)
    assert parse_smolfile(text.encode(), Path("Smolfile")).settings(dev=False).cmd


def test_the_guide_to_signing(kits, repository, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    Path("Smolfile").write_text(SMALL_MACHINE + 'cmd = ["echo", "booted"]')
    Path("sbom.json").write_text('{"spdxVersion": "SPDX-2.3"}')
    smolpack.build(".", name="agent")
    shown = run_shell(
        *examples("docs/signing.md", "sh"), replace={"registry.example.com/team": repository}
    )
    assert re.search(rb"\nbooted\n.*\nrelease +sha256:", shown, re.S)


def test_the_fragments_of_python(tiny):
    names = {"smolpack": smolpack, "bundle": tiny(name="agent")}
    for page in ("docs/serving.md", "docs/interop.md"):
        run_python(*examples(page, "python"), names=names)
    assert Path("bundles/team/agent/index.json").exists()
    assert names["done"].size == Path("agent.tar").stat().st_size


def test_each_claim_and_each_excuse_still_applies():
    found = all_examples()
    assert {each.test for each in found if not each.is_excused} >= set(RUN_BY.values())
    for test in RUN_BY.values():
        path, name = test.split(".py::")
        assert hasattr(importlib.import_module(path.replace("/", ".")), name), test
    for page, start in NOT_RUN:
        assert any(each.page == page and each.text.startswith(start) for each in found), start


def test_a_test_fails_unless_the_examples_that_it_claims_have_succeeded(monkeypatch):
    good, bad = (guides.Example("page", "sh", text) for text in ("echo > ran\n", "false\ntrue\n"))
    monkeypatch.setattr(guides, "all_examples", lambda: [good, bad])
    monkeypatch.setattr(
        guides, "RUN_BY", {("page", "sh", "echo"): "one", ("page", "sh", ""): "two"}
    )
    with pytest.raises(AssertionError, match="did not run"):
        guides.check_that_examples_ran("one")
    run_shell(good)
    assert Path("ran").exists()
    guides.check_that_examples_ran("one")
    with pytest.raises(AssertionError):
        run_shell(bad)
    with pytest.raises(AssertionError, match="did not run"):
        guides.check_that_examples_ran("two")


def command_lines(script):
    for line in script.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^|[ (])smolpack (?!env )(.*)", line):
            rest = match[1].partition(")")[0] if "$(smolpack" in line else match[1]
            words = shlex.split(rest, comments=True)
            yield list(itertools.takewhile(lambda word: word[:1] not in ("|", ">", "&"), words))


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
    unrun = [each.text for each in all_examples() if each.is_excused and each.language == "sh"]
    lines = [words for each in unrun for words in command_lines(each) if words != ["smolpack"]]
    assert len(lines) > 60
    for words in lines:
        parse(root, words, None, monkeypatch)
    for each in all_examples():
        if each.language == "python":
            ast.parse(each.text)


@pytest.mark.tool  # griffe runs git, if it is installed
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
    tops = (PROJECT / "smolpack", PROJECT)
    assert [path for path in paths if not any((top / path).exists() for top in tops)] == []
