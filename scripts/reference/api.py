"""The public API, as stubs in Markdown."""

import ast
import inspect
import subprocess
import sys
from collections import defaultdict

import stubs
from stubs import Definition

import smolpack
from smolpack import aio

INTRODUCTIONS = {
    "Functions": "",
    "Classes": "Only `Identity` and `Reporter` are made directly. Calls give the others.",
    "Results": "These are frozen, and calls make them. Read their fields by name.",
    "Errors": "",
    "Options": "These are the keywords of `**options`. The classes themselves are not public.",
    "Types": "These only shorten the signatures, and are not public.",
}
AIO = (
    "Signatures are as above. `Machine` and `Process` take `async with`, and `Process` takes "
    "`async for`. Each handle's `blocking` is its ordinary twin. Results, errors and `Server` are "
    "those of `smolpack`."
)


class Reference:
    """The exported names, and the options and types that their signatures mention."""

    def __init__(self) -> None:
        self.sections: dict[str, dict[str, str]] = defaultdict(dict)
        self._seen = {*smolpack.__all__, "BundleHandle"}
        for name in smolpack.__all__:
            value = getattr(smolpack, name)
            self._add(_section_of(value), name, stubs.find(value.__module__, name))

    def _add(self, section: str, name: str, definition: Definition) -> None:
        module, node = definition
        if isinstance(node, ast.ClassDef):
            shown, members = _flattened(definition, keep_bases=section == "Options")
            if section == "Results":  # their methods are for our own use
                members = {key: each for key, each in members.items() if "def " not in each[1]}
            pieces = [*members.values(), *((module, each) for each in shown)]
            body = "\n".join([stubs.docstring(node), *(text for _, text in members.values())])
            head = f"class {name}({', '.join(shown)}):" if shown else f"class {name}:"
            text = f"{head}\n{stubs.indent(body.strip() or '...')}"
        else:
            text = (
                stubs.function(node)
                if section == "Functions"
                else f"{name} = {stubs.unquoted(node.value)}"
            )
            pieces = [(module, text)]
        self.sections[section][name] = text.replace("BundleHandle", "Bundle")
        for home, piece in pieces:
            for each in stubs.mentioned(piece):
                if each not in self._seen and (found := stubs.find(home, each)):
                    self._seen.add(each)
                    is_class = isinstance(found.node, ast.ClassDef)
                    self._add("Options" if is_class else "Types", each, found)


def _section_of(value: object) -> str:
    if not inspect.isclass(value):
        return "Functions"
    if issubclass(value, Exception):
        return "Errors"
    return "Results" if hasattr(value, "__match_args__") else "Classes"


def _flattened(
    definition: Definition, keep_bases: bool = False
) -> tuple[list[str], dict[str, tuple[str, str]]]:
    """The bases to show, and the members: its own, and those of the bases that are not shown."""
    shown, members = [], stubs.members(definition)
    for base in stubs.bases(definition):
        if keep_bases or base.node.name in smolpack.__all__:
            shown.append(base.node.name)
        else:
            members |= {
                name: each for name, each in _flattened(base)[1].items() if name not in members
            }
    return shown, members


def awaited_members() -> dict[str, dict[str, list[str]]]:
    """How each name is used in `smolpack.aio`, by the module or class that has it."""
    functions = [
        name for name in smolpack.__all__ if _section_of(getattr(smolpack, name)) == "Functions"
    ]
    owners = {"aio": (aio, functions, vars(aio))}
    for name in ("Bundle", "Checkpoint", "Machine", "Process"):
        blocking, ours = getattr(smolpack, name), getattr(aio, name)
        wanted = _flattened(stubs.find(blocking.__module__, name))[1]
        present = _flattened(stubs.find(ours.__module__, name))[1]
        owners[f"aio.{name}"] = (
            ours,
            [each for each in wanted if each[0] != "_"],
            {*present, *dir(ours)},
        )
    found = {}
    for title, (owner, names, present) in owners.items():
        found[title] = {"Awaited": [], "`async for`": [], "Not awaited": [], "Absent": []}
        for name in names:
            use = _use_of(getattr(owner, name, None)) if name in present else "Absent"
            found[title][use].append(name)
    return found


def _use_of(member: object) -> str:
    if "AsyncIterator" in str(getattr(member, "__annotations__", {}).get("return")):
        return "`async for`"
    return "Awaited" if inspect.iscoroutinefunction(member) else "Not awaited"


def page() -> str:
    blocks, sections = [], Reference().sections
    for title, introduction in INTRODUCTIONS.items():
        texts = sections[title]
        order = sorted(texts, key=lambda name: (name != "Error", name))
        code = _formatted("\n".join(texts[name] for name in order))
        blocks += [f"## {title}", introduction, f"```pyi\n{code}```"]
    owners = awaited_members()
    rows = [["", *owners["aio"]], ["---"] * 5]
    for title, uses in owners.items():
        rows.append(
            [f"`{title}`", *(", ".join(f"`{name}`" for name in each) for each in uses.values())]
        )
    blocks += ["## The names in aio", AIO, "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    return "\n\n".join(filter(None, blocks))


def _formatted(code: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "api.pyi"]
    return subprocess.check_output([*command, "--line-length", "100"], input=code, text=True)
