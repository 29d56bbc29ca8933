"""Help that lists a command's own flags first, and those that it shares under headings."""

import click

from smolpack.cli.machine_options import setup_options
from smolpack.cli.options import bundle_options

OWN = "Options"


def shared_flags() -> dict[str, list[click.Parameter]]:
    return {
        title: click.command(add_flags(lambda: None)).params
        for title, add_flags in (("Machine flags", setup_options), ("Bundle flags", bundle_options))
    }


def sections(flags: list[click.Parameter]) -> dict[str, list[click.Option]]:
    """A command has a heading only if it has every flag of it."""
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
