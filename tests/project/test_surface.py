"""What scripts rely on is pinned in surface.txt. A name that is gone, or is not pinned, fails.

With SMOLPACK_TEST_PIN=1, the test adds what is new to that file.
"""

import importlib
import json
import os
import re
import sys
from pathlib import Path

import click
import pytest

import smolpack
from helpers import run
from helpers.downloads import PROJECT
from smolpack import aio
from smolpack.cli import main

PINNED = Path(__file__).parents[1] / "surface.txt"
MAPS = ("ids", "settings")  # keyed by platform, and as the format's schema says
HOW_TO_PIN = (
    "These are not pinned. Run `SMOLPACK_TEST_PIN=1 scripts/test tests/project/test_surface.py`:"
)


def hold(kind, facts):
    pinned = set(PINNED.read_text().splitlines())
    current = {f"{kind} {each}" for each in facts}
    if os.environ.get("SMOLPACK_TEST_PIN"):
        pinned |= current
        PINNED.write_text("".join(f"{each}\n" for each in sorted(pinned)))
    promised = {each for each in pinned if each.startswith(f"{kind} ")}
    assert not (gone := promised - current), "\n".join(["These were promised:", *sorted(gone)])
    assert not (new := current - promised), "\n".join([HOW_TO_PIN, *sorted(new)])


def commands(command=main.smolpack, path="smolpack"):
    yield path, command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name), f"{path} {name}")


def command_facts(path, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    flags = [each for each in command.params if isinstance(each, click.Option)]
    needed = [each.opts[-1] for each in flags if each.required]
    yield f"{path} needs {sum(each.required for each in arguments)} arguments, and {needed}"
    for position, each in enumerate(arguments):
        yield f"{path} argument {position}"
        if each.nargs == -1:
            yield f"{path} argument {position}..."
    for each in flags:
        for flag in (*each.opts, *each.secondary_opts):
            yield f"{path} {flag}{' VALUE' * (not each.is_flag)}{'...' * each.multiple}"
    for each in command.params:
        for choice in getattr(each.type, "choices", ()):
            yield f"{path} {each.opts[-1] if each in flags else 'argument'} {choice}"


def test_commands_and_flags():
    hold("command", (fact for each in commands() for fact in command_facts(*each)))


def test_the_errors_module_needs_no_import_of_its_own():
    run(sys.executable, "-c", "import smolpack; smolpack.errors.UsageError")


def test_exit_codes():
    errors = {name: getattr(smolpack, name) for name in smolpack.__all__ if name.endswith("Error")}
    facts = [f"{name} {kind.exit_code}" for name, kind in errors.items()]
    for line in ("nonsense", "inspect absent", "boot absent", "exec absent -- true"):
        facts.append(f"smolpack {line}: {main.run(line.split())}")
    hold("exit", facts)


def test_a_flag_that_is_not_pinned_fails_until_it_is_and_then_must_stay(monkeypatch):
    monkeypatch.setitem(globals(), "PINNED", Path("surface.txt"))
    monkeypatch.setenv("SMOLPACK_TEST_PIN", "1")
    PINNED.touch()
    test_commands_and_flags()
    monkeypatch.delenv("SMOLPACK_TEST_PIN")
    gc = dict(commands())["smolpack gc"]
    with monkeypatch.context() as patch:
        patch.setattr(gc, "params", [*gc.params, click.Option(["--novel"], is_flag=True)])
        with pytest.raises(AssertionError, match=r"not pinned.*\s+command smolpack gc --novel"):
            test_commands_and_flags()
        patch.setenv("SMOLPACK_TEST_PIN", "1")
        test_commands_and_flags()
    with pytest.raises(AssertionError, match=r"promised:\s+command smolpack gc --novel"):
        test_commands_and_flags()


@pytest.fixture
def public(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "scripts/reference")
    return importlib.import_module("public")


def signature_facts(public, path, function):
    parameters = public.parameters(function)
    named = [each for each in parameters if not each.kind.name.startswith("var_")]
    positional = [each.name for each in named if each.kind.name != "keyword_only"]
    kind = "".join(f"@{each} " for each in public.decorators(function))
    yield f"{kind}{path}({', '.join(each.name for each in named if each.default is None)})"
    yield from (f"{path} argument {at} is {name}" for at, name in enumerate(positional))
    yield from (f"{path} {each.name}={each.default}" for each in named if each.default is not None)
    if any(each.kind.name == "var_positional" for each in parameters):
        yield f"{path} *"
    if (options := public.options_of(function)) is not None:
        yield from (f"{path} {name}=" for name in public.members(options))


@pytest.mark.tool  # griffe runs git, if it is installed
def test_python_names_and_signatures(public):
    facts = [f"aio.{name}" for name in dir(aio) if name in smolpack.__all__]
    for path, function in public.callables().items():
        facts += signature_facts(public, path, function)
    for name, owner in public.exported().items():
        if owner.is_class:
            ancestors = [each.__name__ for each in getattr(smolpack, name).__mro__]
            facts += [f"{name} is a {each}" for each in ancestors if each in smolpack.__all__]
            members = public.members(owner).values()
            facts += [f"{name}.{each.name}" for each in members if not public.is_callable(each)]
    for owner, uses in public.aio_usage().items():
        del uses["Absent"]
        facts += [f"{owner}.{name}: {use}" for use, names in uses.items() for name in names]
    hold("python", facts)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("python Checkpoint.parent\n", "", r"not pinned.*\s+python Checkpoint.parent"),
        ("python boot cpus=\n", "", r"not pinned.*\s+python boot cpus="),
        ("python gc()\n", "python gc()\npython gone()\n", r"promised:\s+python gone"),
    ],
)
def test_a_python_name_that_is_unpinned_or_removed_fails(public, monkeypatch, old, new, complaint):
    Path("surface.txt").write_text(PINNED.read_text().replace(old, new))
    monkeypatch.setitem(globals(), "PINNED", Path("surface.txt"))
    monkeypatch.delenv("SMOLPACK_TEST_PIN", raising=False)
    with pytest.raises(AssertionError, match=complaint):
        test_python_names_and_signatures(public)


def fields(value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from fields(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if key not in MAPS:
                yield from fields(each, f"{path}.{key}")


@pytest.fixture
def reported(capfd):
    """Runs a command with --json, and keeps the fields that it printed."""
    found = {}

    def report(name, *arguments):
        capfd.readouterr()
        code = main.run([*name.split(), "--json", *arguments])
        shown = capfd.readouterr()
        assert code == 0, shown.err
        found.setdefault(name, set()).update(fields(json.loads(shown.out)))
        return json.loads(shown.out)

    report.found = found
    return report


def test_json_fields_stay_and_are_in_the_manual(named, reported, tiny, new_home, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    smolpack.Machine.create("busybox", name="real")
    reported("exec", "real", "--", "true")
    smolpack.Machine.get("real").start_job(["true"])
    reported("jobs", "real")
    monkeypatch.setattr(smolpack.Forwarding, "wait", lambda _: None)
    reported("forward", "real", "0:80")
    reported("doctor")
    saved = reported("checkpoint", "real")["id"]
    smolpack.Machine.get("real").write_file("/workspace/a", b"")
    reported("restore", "real", saved, "/workspace")
    reported("bisect", "real", "--", "test", "!", "-e", "/workspace/a")
    os.mkdir("code")
    staged = smolpack.boot("busybox", name="staged", volumes=["code:/code:staged"])
    staged.write_file("/code/a", b"")
    reported("sync", "staged")

    new_home()
    tiny({"other": b""}, name="other")
    tiny()
    (kernel,) = map(str, Path().glob("kernel-*"))
    reported("build", "--image", "tiny.tar", "--kernel", kernel, "-t", "app")
    reported("keygen", "key")
    reported("sign", "app", "--key", "key.key")
    Path("sbom").write_text("{}")
    reported("attest", "app", "--key", "key.key", "--type", "spdxjson", "--predicate", "sbom")
    reported("trust add", "key.pub")
    reported("push", "app", "oci:store")
    reported("export", "app", "--format", "image", "-o", "image.tar")
    reported("diff", "app", "other")
    for name in ("pull", "inspect", "check", "verify", "files"):
        reported(name, "oci:store")

    reported("create", "app", "--name", "granted", "-v", ".:/data", "--secret", "A=env:HOME")
    reported("create", "app", "--name", "bound", "--credential", "api=HOME@example.com")
    reported("create", "app", "--name", "a")
    first = reported("checkpoint", "a", "--push", "oci:store")["id"]
    reported("inspect", first)
    reported("rollback", "a", first)
    reported("checkpoint", "a")
    reported("fork", "a", "b")
    reported("handoff", "a", "c", "--dry-run")
    reported("history", "a")
    reported("prune", "a", "--keep-last", "1")
    reported("wait", "a")
    reported("keygen", "owner", "--encryption")
    reported("archive", "b", "oci:archive", "--encrypt-to", "owner.pub")
    reported("rekey", "oci:archive", "--encrypt-to", "owner.pub")
    for name in ("ps", "bundles", "gc", "trust list"):
        reported(name)

    found = reported.found
    with_json = {
        path for path, each in commands() if any("--json" in flag.opts for flag in each.params)
    }
    assert with_json == {f"smolpack {name}" for name in found}
    hold("json", (f"{name} {each}" for name, paths in found.items() for each in paths))

    table = (PROJECT / "docs/commands.md").read_text().partition("## JSON")[2].partition("<!--")[0]
    rows = {
        name: row
        for head, row in re.findall(r"^\| (`.*?) \| (.*)", table, re.M)
        for name in re.findall("`(.*?)`", head)
    }
    for name, other in ("prune", "history"), ("bisect", "history"), ("ps", "archive"):
        rows[name] += rows[other]
    missing = [
        (name, each)
        for name, paths in found.items()
        for each in paths
        if f"`{each.rpartition('.')[2]}`" not in rows[name]
    ]
    assert missing == []
