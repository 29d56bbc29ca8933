"""Holds the boundaries that import-linter cannot see."""

import ast
import functools
import re

import pytest

from helpers.downloads import PROJECT

SOURCE = PROJECT / "smolpack"

# Each rule is a pattern for one expression, and the paths that may have it.
RULES = {
    "SQL": (r"""f?['"](SELECT|INSERT|UPDATE|DELETE FROM|CREATE TABLE|PRAGMA) .*""", ["library/"]),
    # Python 3.12.0 to 3.12.3 warn about these, and Ubuntu 24.04 has 3.12.3.
    "a numbered SQL parameter": (r"""f?['"](SELECT|INSERT|UPDATE|DELETE) .*\?[0-9].*""", []),
    "the database": (r".*\.database\.run|.*\.executemany", ["library/"]),
    "a library's folder by name": (r""".*(\.folder\(f?['"].*|library\.home / f?['"].*)""", []),
    "the user's library": (r"Library\.default", ["api/", "cli/", "e2b/server.py", "remote/"]),
    "a kind of store": (
        r"Layout(Folder|Archive|Address)|FolderStore|Repository|RegistryAddress|'oci:'",
        # A Smolfile's `image` has its own syntax, in a layer beneath the stores.
        ["stores/", "smolfile/"],
    ),
}


@functools.lru_cache(1)
def expressions(text):
    kinds = ast.Constant | ast.JoinedStr | ast.Name | ast.Attribute | ast.Call | ast.BinOp
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, kinds))
    return [(node.lineno, ast.unparse(node)) for node in nodes]


def offences(rule, text):
    pattern = re.compile(RULES[rule][0], re.S)
    return sorted({line for line, code in expressions(text) if pattern.fullmatch(code)})


def test_each_rule_holds():
    found = [
        f"{name}:{line} has {rule}"
        for path in SOURCE.rglob("*.py")
        for rule, (_, allowed) in RULES.items()
        if not (name := str(path.relative_to(SOURCE))).startswith(tuple(allowed))
        for line in offences(rule, path.read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("SQL", 'run(f"SELECT id FROM {table}")'),
        ("a numbered SQL parameter", 'run("DELETE FROM names WHERE name = ?1", name)'),
        ("the database", "library.database.run(statement)"),
        ("a library's folder by name", 'library.folder("warm")'),
        ("a library's folder by name", 'self._library.home / "keys"'),
        ("the user's library", "admit(Library.default(), bundle)"),
        ("a kind of store", "isinstance(store, LayoutFolder)"),
        ("a kind of store", 'text.startswith("oci:")'),
    ],
)
def test_each_rule_catches_an_offence(rule, text):
    assert offences(rule, text) == [1]
