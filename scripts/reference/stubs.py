"""Cuts a definition in the source down to a stub, keeping its docstrings and comments."""

import ast
import importlib.util
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Other modules of ours need these, so they have no underscore. Users may not rely on them.
INTERNAL = {
    "Process": {"close_stream", "started_at", "ended_at"},
    "SigningKey": {"generate", "public", "sign", "to_file"},
}
MADE_BY_USERS = {"Identity"}
_SHOWN_DUNDERS = {"__enter__", "__exit__", "__iter__"}


class Definition(NamedTuple):
    module: str
    node: ast.stmt


@cache
def _source(module: str) -> tuple[list[str], ast.Module]:
    text = Path(importlib.util.find_spec(module).origin).read_text()
    return text.splitlines(), ast.parse(text)


def find(module: str, name: str) -> Definition | None:
    """Follows imports, those for the type checker too. None if the name is not ours."""
    tree = _source(module)[1]
    guarded = [each for node in tree.body if isinstance(node, ast.If) for each in node.body]
    for node in [*tree.body, *guarded]:
        if name in _names(node):
            return Definition(module, node)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("smolpack"):
            for each in node.names:
                if name == (each.asname or each.name):
                    return find(node.module, each.name)
    return None


def _names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    each = [one for target in targets for one in getattr(target, "elts", [target])]
    return [ast.unparse(one).removeprefix("self.") for one in each]


def bases(definition: Definition) -> list[Definition]:
    module, node = definition
    return list(filter(None, (find(module, ast.unparse(each)) for each in node.bases)))


def members(definition: Definition) -> dict[str, tuple[str, str]]:
    """The module and stub of each public member of a class, but for those that it inherits."""
    module, node = definition
    found = {}
    for each, following in zip(node.body, [*node.body[1:], None], strict=True):
        doc = f'\n"""{following.value.value}"""' if isinstance(following, ast.Expr) else ""
        for statement in [each, *_attributes_set_by(each)]:
            for name in _names(statement):
                if _is_public(node.name, name):
                    text = _member(Definition(module, statement), name, statement is not each)
                    found[name] = (module, text + doc)
    return found


def _attributes_set_by(node: ast.stmt) -> list[ast.stmt]:
    body = node.body if _names(node) == ["__init__"] else []
    return [each for each in body if ast.unparse(each).startswith(("self.", "(self."))]


def _is_public(owner: str, name: str) -> bool:
    if name.startswith("_"):
        return name in _SHOWN_DUNDERS or (name == "__init__" and owner in MADE_BY_USERS)
    return name not in INTERNAL.get(owner, ())


def _member(definition: Definition, name: str, is_set_by_init: bool) -> str:
    module, node = definition
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return function(node)
    if isinstance(node, ast.AnnAssign):
        text = f"{name}: {unquoted(node.annotation)}"
    else:
        text = f"{name} = {'...' if is_set_by_init else ast.unparse(node.value)}"
    return text + _source(module)[0][node.end_lineno - 1][node.end_col_offset :]  # its comment


def function(node: ast.FunctionDef) -> str:
    kept = [
        f"@{name}\n"
        for name in map(ast.unparse, node.decorator_list)
        if name in ("property", "classmethod", "contextmanager")
    ]
    arguments = re.sub(r": '([^']*)'", r": \1", ast.unparse(node.args))
    body = docstring(node) or "..."
    return (
        f"{''.join(kept)}def {node.name}({arguments}) -> {unquoted(node.returns)}:\n{indent(body)}"
    )


def unquoted(annotation: ast.expr) -> str:
    return (
        annotation.value
        if isinstance(getattr(annotation, "value", None), str)
        else ast.unparse(annotation)
    )


def docstring(node: ast.stmt) -> str:
    text = ast.get_docstring(node)
    return "" if text is None else f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'


def indent(text: str) -> str:
    return textwrap.indent(text, "    ")


def mentioned(stub: str) -> Iterator[str]:
    return (
        each.id
        for each in ast.walk(ast.parse(stub))
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
    )
