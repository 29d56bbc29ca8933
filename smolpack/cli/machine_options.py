"""The flags that shape a machine. They match `MachineOptions`."""

import os
from functools import partial
from typing import Any

import click

from smolpack.cli import options
from smolpack.cli.options import Function
from smolpack.errors import UsageError


def _variables(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    return dict(map(_variable, texts))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(f"-e {name} has no value, and is not set here", "Write -e NAME=value.")
    return name, value if equals else os.environ[name]


repeatable = partial(click.option, multiple=True)
_number = partial(click.option, type=int)

trust_memory_option = click.option(
    "--trust-memory", is_flag=True, help="Resume saved memory that no trusted key has signed."
)

_COMMAND_FLAGS = [
    repeatable(
        "-e",
        "--env",
        metavar="K=V",
        callback=_variables,
        help="Set a variable. K alone passes ours.",
    ),
    click.option("-w", "--workdir", metavar="DIR", help="Where commands run."),
    click.option("-u", "--user", metavar="USER", help="A name, or uid[:gid]."),
]
_MACHINE_FLAGS = [
    click.option("-s", "--smolfile", metavar="SMOLFILE", help="Apply this Smolfile, with [dev]."),
    options.grant_option,
    _number("--cpus", metavar="N", help="Default: the host's cores, up to 4."),
    _number("--memory", metavar="MIB", help="Default: half of the host's, up to 8192."),
    _number("--storage", metavar="GIB", help="The size of /workspace. Default: 20."),
    _number("--overlay", metavar="GIB", help="Room for changes under /. Default: 10."),
    *_COMMAND_FLAGS,
    repeatable("-v", "--volume", "volumes", metavar="HOST:GUEST[:ro]", help="Share a folder."),
    repeatable("-p", "--port", "ports", metavar="HOST:GUEST", help="Publish one on 127.0.0.1."),
    click.option("--net/--no-net", default=None, help="Give a network, or take it away."),
    repeatable("--allow-host", "allow_hosts", metavar="NAME", help="Allow it and its subdomains."),
    repeatable("--allow-cidr", "allow_cidrs", metavar="CIDR", help="Allow these addresses."),
    repeatable(
        "--allow-loopback", type=int, metavar="PORT", help="Allow this port of the host's own."
    ),
    options.secret_option,
    click.option("--ssh-agent/--no-ssh-agent", default=None, help="Let it sign with your keys."),
    click.option("--idle-timeout", metavar="10m", help="Stop it when idle so long. 0 is never."),
    options.accel_option,
    click.option("--workspace-from", metavar="BUNDLE", help="Take its workspace and home folders."),
]


def _with_flags(flags: list[Any], function: Function) -> Function:
    for flag in reversed(flags):
        function = flag(function)
    return function


def command_options(function: Function) -> Function:
    return _with_flags(_COMMAND_FLAGS, function)


def machine_options(function: Function) -> Function:
    return _with_flags(_MACHINE_FLAGS, function)
