"""The `completion` command, and shell completion of machines, bundles and paths."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import smolpack
from smolpack.cli.options import debug_option
from smolpack.errors import Error

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

VARIABLE = "_SMOLPACK_COMPLETE"

_PATH_PLACEHOLDERS = ("FILE", "SMOLFILE", "SOURCE", "PUBKEY", "KEY", "DIR", "RECIPIENT", "PREFIX")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@debug_option
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    The script completes commands, flags, machine names and bundle names.

    \b
    eval "$(smolpack completion bash)"
    smolpack completion fish > ~/.config/fish/completions/smolpack.fish
    """
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind is not None
    print(kind(context.find_root().command, {}, "smolpack", VARIABLE).source())


def add_completions(command: click.Command) -> None:
    """Add a completer to each of the command's parameters, chosen by the parameter's metavar."""
    for parameter in command.params:
        words = (parameter.metavar or (parameter.name or "").upper()).strip("[].").split("|")
        is_new_name = isinstance(parameter, click.Option) and "NAME" in words
        finders: list[Callable[[], list[str]]] = []
        if {"NAME", "MACHINE", "FROM"}.intersection(words) and not is_new_name:
            finders.append(_machines)
        if "BUNDLE" in words:
            finders.append(_bundles)
        with_files = bool({"BUNDLE", "SRC", "DEST", *_PATH_PLACEHOLDERS}.intersection(words))
        if finders or with_files:
            parameter._custom_shell_complete = _completer(finders, with_files)


def _completer(finders: list[Callable[[], list[str]]], with_files: bool) -> Callable[..., Any]:
    def complete(_: click.Context, __: click.Parameter, typed: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        names: list[str] = []
        with suppress(Error):  # never print an error in the middle of a prompt
            names = [name for find in finders for name in find() if name.startswith(typed)]
        # A shell that is told to list files drops every other suggestion.
        if with_files and not (names and typed):
            return [CompletionItem(typed, type="file")]
        return list(map(CompletionItem, dict.fromkeys(names)))

    return complete


def _machines() -> list[str]:
    return [each.name for each in smolpack.machines()]


def _bundles() -> list[str]:
    from smolpack.library.library import Library  # `smolpack.bundles` also computes sizes
    from smolpack.support.failures import translated_errors

    with translated_errors():
        return Library.default().names()
