"""The flags that configure a machine, which match `MachineOptions`, and their help sections."""

import os
from collections.abc import Callable

import click

from smolpack.cli import options
from smolpack.cli.options import Function, bundle_options, repeatable, with_flags
from smolpack.errors import UsageError
from smolpack.smolfile.settings import DECLARED, plain_type

OWN = "Options"


def variables(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    return dict(map(_variable, texts))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(
            f"{name} has no value, and the variable is not set on this host", "Write NAME=value."
        )
    return name, value if equals else os.environ[name]


def _labels(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise UsageError(f"the label {text!r} has no value", "Write KEY=value.")
    return dict(each.split("=", 1) for each in texts)


def _setting_option(name: str) -> Callable[[Function], Function]:
    setting, kind = DECLARED[name], plain_type(name)
    text = (
        setting.help if setting.default is None else f"{setting.help} Default: {setting.default}."
    )
    if kind is bool:
        return click.option(*setting.flags, name, is_flag=True, default=None, help=text)
    value = str if setting.parse else kind
    return click.option(*setting.flags, name, type=value, metavar=setting.metavar, help=text)


_PER_COMMAND = ("workdir", "user")  # `exec` takes these too

trust_memory_option = click.option(
    "--trust-memory", is_flag=True, help="Resume saved memory even if no trusted key signed it."
)

_WORKSPACE_FLAGS = [
    click.option(
        "--workspace-from",
        metavar="BUNDLE",
        help="Use the workspace and home folders from this bundle.",
    ),
    click.option(
        "--workspace-key",
        metavar="PUBKEY",
        help="Fail unless this key signed the --workspace-from bundle.",
    ),
]

_COMMAND_FLAGS = [
    repeatable(
        "-e",
        "--env",
        metavar="K=V",
        callback=variables,
        help="Set an environment variable. K alone uses the host's value.",
    ),
    repeatable(
        "--env-file",
        metavar="FILE",
        help="Read environment variables from this local file, in Docker's format. -e overrides "
        "them.",
    ),
    *map(_setting_option, _PER_COMMAND),
]
_MACHINE_FLAGS = [
    click.option(
        "-s",
        "--smolfile",
        metavar="SMOLFILE",
        help="Use this Smolfile, including its [dev] table. With a BUNDLE, the file's settings "
        "override the bundle's.",
    ),
    options.grant_option,
    *(
        _setting_option(name)
        for name, setting in DECLARED.items()
        if setting.flags and name not in _PER_COMMAND
    ),
    repeatable(
        "--on-start",
        metavar="COMMAND",
        help="Run this shell command as root at every start, in place of the bundle's on_start "
        "steps.",
    ),
    repeatable(
        "--label", "labels", metavar="K=V", callback=_labels, help="Give the machine a label."
    ),
    *_COMMAND_FLAGS,
    repeatable(
        "-v",
        "--volume",
        "volumes",
        metavar="HOST:GUEST[:ro|staged]",
        help="Share a host folder or file with the guest. Add :uid=N[,gid=N] to choose its owner "
        "there, or :9p to have QEMU serve it.",
    ),
    repeatable(
        "-p",
        "--port",
        "ports",
        metavar="[ADDRESS:]HOST:GUEST",
        help="Publish a guest port on the host's 127.0.0.1, or on ADDRESS. HOST 0 takes a free "
        "port.",
    ),
    click.option(
        "--net/--no-net",
        default=None,
        help="Turn the network on or off. With no network rules, the guest can reach any public "
        "address.",
    ),
    repeatable(
        "--allow-host",
        "allow_hosts",
        metavar="NAME[:PORT]",
        help="Let the guest reach this host name and its subdomains.",
    ),
    repeatable(
        "--allow-cidr",
        "allow_cidrs",
        metavar="CIDR",
        help="Let the guest reach this address range.",
    ),
    repeatable(
        "--allow-loopback",
        type=int,
        metavar="PORT",
        help="Let the guest reach this port on the host's 127.0.0.1, through the address 10.0.2.2.",
    ),
    options.traffic_options,
    options.secret_option,
    click.option(
        "--ssh-agent/--no-ssh-agent",
        default=None,
        help="Let the guest sign with the keys in your SSH agent.",
    ),
    click.option(
        "--docker-socket/--no-docker-socket",
        default=None,
        help="Open a Unix socket on the host that leads to the Docker daemon in the guest.",
    ),
    options.accel_option,
]


def command_options(function: Function) -> Function:
    return with_flags(_COMMAND_FLAGS, function)


def setup_options(function: Function) -> Function:
    return with_flags(_MACHINE_FLAGS, function)


def machine_options(function: Function) -> Function:
    return with_flags(_WORKSPACE_FLAGS, setup_options(function))


def shared_flags() -> dict[str, list[click.Parameter]]:
    return {
        title: click.command(add_flags(lambda: None)).params
        for title, add_flags in (("Machine flags", setup_options), ("Bundle flags", bundle_options))
    }


def sections(flags: list[click.Parameter]) -> dict[str, list[click.Option]]:
    """Group flags by help heading. A shared heading appears only if all of its flags do."""
    options = [each for each in flags if isinstance(each, click.Option) and not each.hidden]
    found = {OWN: options}
    for title, shared in shared_flags().items():
        names = {each.name for each in shared}
        if names <= {each.name for each in options}:
            found[title] = [each for each in options if each.name in names]
            found[OWN] = [each for each in found[OWN] if each.name not in names]
    return found


class Sectioned(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, flags in sections(self.get_params(ctx)).items():
            with formatter.section(title):
                formatter.write_dl(
                    list(filter(None, (each.get_help_record(ctx) for each in flags)))
                )
