"""Commands that end in `-- COMMAND`, for the guest."""

import click

from smolpack.cli.sections import Sectioned
from smolpack.support.text import parse_duration

interactive_option = click.option(
    "-i", "--interactive", is_flag=True, help="Pass standard input to the command."
)
tty_option = click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
timeout_option = click.option(
    "--timeout",
    type=parse_duration,
    metavar="DURATION",
    help="Kill the command after this long, such as 5m.",
)


class WithGuestCommand(Sectioned):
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
