import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, print_table


@click.command()
@options.json_option
@options.debug_option
def doctor(as_json: bool) -> int:
    """Say what this host can do, and how to mend what it cannot.

    The exit code is 1 if it cannot boot a guest of its own architecture.

    \b
    smolpack doctor
    """
    findings = smolpack.doctor()
    if as_json:
        print_json(findings)
    else:
        rows: list[tuple[str, str, str]] = []
        for each in findings:
            rows.append((each.status, each.subject, each.detail))
            if each.remedy:
                rows.append(("", "", each.remedy))
        print_table(rows)
    return int(any(each.status == "error" for each in findings))
