import os
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.attach import attach
from smolpack.cli.machine_options import machine_options
from smolpack.support.text import parse_duration


class _WithGuestCommand(click.Command):
    """click drops the `--`, and then could not tell a missing BUNDLE from a COMMAND."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.allow_extra_args = True
        if extra := super().parse_args(ctx, args[:split]):
            ctx.fail(f"Put -- before the guest's command: -- {' '.join(extra)}")
        ctx.params["command"] = args[split + 1 :]
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command(cls=_WithGuestCommand)
@click.argument("bundle", required=False)
@click.option("--image", metavar="SOURCE", help="Build this image, and boot it.")
@machine_options
@click.option("-i", "--interactive", is_flag=True, help="Pass standard input to the command.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.option("--timeout", type=parse_duration, metavar="5m", help="Kill the command after this.")
@click.option("--cold", is_flag=True, help="Boot the kernel afresh, with no saved RAM.")
@options.bundle_options
@options.debug_option
def boot(
    command: list[str],
    interactive: bool,
    tty: bool,
    timeout: float | None,
    **rest: Any,
) -> int:
    """Boot a machine, run a command in it, and throw it away.

    With no BUNDLE, the Smolfile in this folder is built if it has changed. COMMAND replaces the
    bundle's cmd. The exit code is the command's; 125 if smolpack failed, and 124 after a time-out.

    \b
    smolpack boot agent.smolmachine -- uname -a
    smolpack boot -it registry.example.com/team/agent:v1 -- bash
    """
    with smolpack.boot(**rest) as machine:
        workload = machine.workload(command)
        if not workload:  # a shell is all that is left to run, and it is no use without input
            workload, interactive, tty = ["/bin/sh"], True, tty or (os.isatty(0) and os.isatty(1))
        return attach(machine, workload, interactive=interactive, tty=tty, timeout=timeout)
