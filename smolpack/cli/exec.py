from typing import Any

import click
import msgspec

import smolpack
from smolpack.cli import guest_command, options
from smolpack.cli.attach import attach
from smolpack.cli.machine_options import command_options
from smolpack.cli.output import print_json


@click.command(cls=guest_command.WithGuestCommand)
@click.argument("name")
@guest_command.interactive_option
@guest_command.tty_option
@command_options
@guest_command.timeout_option
@click.option("--stop-after", is_flag=True, help="Stop the machine once no command runs in it.")
@options.json_option
@options.debug_option
def exec(
    name: str, command: list[str], interactive: bool, tty: bool, as_json: bool, **how: Any
) -> int:
    """Run a command in a machine, starting it if it is stopped.

    The exit code is the command's; 125 if smolpack failed, and 124 after a time-out. --json keeps
    the last 16 MiB of each stream.

    \b
    smolpack exec agent -it -- bash
    smolpack exec agent --stop-after --timeout 5m --json -- make test
    """
    if not command:
        raise click.UsageError("Give a command, after --.")
    machine = smolpack.Machine.get(name)
    result = attach(machine, command, how, interactive=interactive, tty=tty, capture=as_json)
    if as_json:
        streams = {"stdout": result.stdout, "stderr": result.stderr}
        texts = {key: data.decode(errors="replace") for key, data in streams.items()}
        print_json(msgspec.structs.asdict(result) | texts)
    return result.exit_code
