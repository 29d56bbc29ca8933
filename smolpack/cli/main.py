"""The whole command line, and the one place where errors become exit codes."""

import importlib
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

import click

from smolpack.cli.completion import VARIABLE, add_completions
from smolpack.cli.options import Invocation, debug_option
from smolpack.cli.output import OWN_FAILURE, TerminalReporter, print_error, print_json
from smolpack.errors import Error, GuestError, UsageError, public_name
from smolpack.support.report import reporting
from smolpack.version import VERSION

# Maps each command to its module, which is imported only when the command runs.
SECTIONS = {
    "Bundles": {
        "build": "build",
        "push": "transfer",
        "pull": "transfer",
        "boot": "run",
        "inspect": "browse",
        "check": "library",
        "bundles": "library",
        "gc": "library",
        "doctor": "library",
        "login": "transfer",
        "logout": "transfer",
    },
    "Trust": {
        "keygen": "trust",
        "sign": "trust",
        "attest": "trust",
        "verify": "trust",
        "trust": "trust",
    },
    "Machines": {
        "create": "run",
        "start": "machines",
        "stop": "machines",
        "suspend": "machines",
        "wait": "machines",
        "exec": "run",
        "jobs": "status",
        "ssh": "ssh",
        "ssh-config": "ssh",
        "forward": "machines",
        "update": "machines",
        "ps": "status",
        "logs": "machines",
        "cp": "machines",
        "sync": "sync",
        "rm": "machines",
    },
    "State": {
        "checkpoint": "checkpoints",
        "fork": "checkpoints",
        "rollback": "checkpoints",
        "restore": "checkpoints",
        "handoff": "handoff",
        "archive": "archive",
        "history": "archive",
        "bisect": "archive",
        "prune": "archive",
        "rekey": "archive",
        "files": "browse",
        "cat": "browse",
        "extract": "browse",
        "diff": "browse",
    },
    "Other tools": {
        "export": "build",
        "serve": "transfer",
        "mcp": "machines",
        "api": "api",
        "completion": "completion",
    },
}
MODULES = {name: module for section in SECTIONS.values() for name, module in section.items()}
_HIDDEN = {"pod": "handoff"}
_RUN_GUEST_COMMANDS = ("boot", "exec", "ssh")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (topic := MODULES.get(cmd_name) or _HIDDEN.get(cmd_name)) is None:
            return None
        invocation = ctx.ensure_object(Invocation)
        invocation.name = cmd_name
        module = importlib.import_module(f"smolpack.cli.{topic}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        invocation.command = command
        if VARIABLE in os.environ:
            add_completions(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl(
                    [(each.name or "", each.get_short_help_str(70)) for each in commands]
                )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message="smolpack %(version)s")
@debug_option
def smolpack() -> None:
    """Pack, ship and boot Linux machines.

    A BUNDLE is a file, an OCI layout folder, a name or id in the library, or a registry reference.
    smolvm's packs and checkpoints are also accepted. A machine's NAME may be ssh://HOST/NAME or
    k8s://NAMESPACE/NAME. smolpack keeps all of its state in SMOLPACK_HOME.

    \b
    smolpack build -t agent
    smolpack boot agent -- uname -a
    smolpack push agent registry.example.com/team/agent:v1
    """


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: Any) -> NoReturn:
    raise _Terminated


def run(arguments: list[str]) -> int:
    invocation, reporter = Invocation(), TerminalReporter()

    def report_as_json(kind: str, message: str, hint: str | None = None) -> None:
        with suppress(OSError):  # the exit code still says it, even if stdout is closed
            if invocation.wants_json(arguments) and not invocation.has_printed_json:
                print_json({"error": {"type": kind, "message": message, "hint": hint}})

    try:
        with reporting(reporter):
            code = smolpack.main(
                arguments, "smolpack", VARIABLE, standalone_mode=False, obj=invocation
            )
        sys.stdout.flush()
        return int(code or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return UsageError.exit_code
    except (click.Abort, KeyboardInterrupt) as error:
        cause = error.__cause__ if isinstance(error, click.Abort) else error
        number = signal.SIGTERM if isinstance(cause, _Terminated) else signal.SIGINT
        report_as_json("Interrupted", f"interrupted by {number.name}")
        return 128 + number
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except SystemExit:  # click exits after a completion, or on a closed pipe
        if VARIABLE in os.environ:
            raise
        return 128 + signal.SIGPIPE
    except Exception as error:
        failure = _as_failure(error)
        with suppress(OSError):
            sys.stdout.flush()  # what was printed before the failure, such as a list of conflicts
        report_as_json(public_name(failure), failure.message, failure.hint)
        if invocation.debug:
            import traceback

            traceback.print_exc()
        reporter.end_line()
        return print_failed(invocation.name, failure)


def print_failed(command: str | None, error: Exception) -> int:
    """Print why a command failed, and return its exit code."""
    failure = _as_failure(error)
    console = failure.console if isinstance(failure, GuestError) else ""
    print_error(failure.message, failure.hint, console)
    return OWN_FAILURE if command in _RUN_GUEST_COMMANDS else failure.exit_code


def _as_failure(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else "smolpack"
        return UsageError(error.format_message(), f"See `{path} --help`.")
    if isinstance(error, OSError):
        return Error(str(error))
    return Error(
        f"unexpected {type(error).__name__}: {error}",
        "This is a bug. Pass --debug to see the traceback.",
    )


def run_as_program() -> int:
    signal.signal(signal.SIGTERM, _terminate)  # so that scratch files are removed
    return run(sys.argv[1:])


def main() -> None:
    """The entry point in the scripts that the first release installed."""
    importlib.import_module("smolpack.__main__").main()
