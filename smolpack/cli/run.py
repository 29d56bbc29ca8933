"""The commands that run something in a guest: boot, create and exec."""

import os
import shlex
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click
import msgspec

import smolpack
from smolpack.api.commands import Result, stop_when_unused
from smolpack.cli import options
from smolpack.cli.attach import attach
from smolpack.cli.machine_options import (
    Sectioned,
    command_options,
    machine_options,
    trust_memory_option,
)
from smolpack.cli.output import (
    OWN_FAILURE,
    print_failure,
    print_json,
    print_manifests,
    say,
    transfer_summary,
)
from smolpack.support.text import parse_duration

# Most boots use neither, so they are imported late.
if TYPE_CHECKING:
    from smolpack.api.failure_push import FailurePush
    from smolpack.cli.copy_out import Copy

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

_image_option = click.option(
    "--image",
    metavar="SOURCE",
    help="Build a bundle from this container image, and use that bundle.",
)

_ATTACHED_ONLY = ("interactive", "tty", "timeout", "entrypoint", "copy_out", "push_on_failure")


class WithGuestCommand(Sectioned):
    """A command that takes `-- COMMAND...` after its own arguments.

    click drops the `--`, and then cannot tell whether an argument is BUNDLE or COMMAND.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.allow_extra_args = True
        if extra := super().parse_args(ctx, args[:split]):
            ctx.fail(f"Put -- before the guest's command: -- {' '.join(extra)}")
        ctx.params["command"] = args[split + 1 :]
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command(cls=WithGuestCommand)
@click.argument("bundle", required=False)
@_image_option
@click.option(
    "--name", metavar="NAME", help="Give the machine a name, and keep it after the command exits."
)
@click.option("-d", "--detach", is_flag=True, help="Leave the command running in the background.")
@interactive_option
@tty_option
@timeout_option
@click.option(
    "--entrypoint",
    metavar="PROGRAM",
    help="Run this program, with COMMAND as its arguments, instead of the bundle's entrypoint and "
    "cmd.",
)
@options.repeatable(
    "--copy-out",
    metavar="GUEST:HOST",
    help="Copy this file or folder to the host when the command ends, even if it failed.",
)
@click.option(
    "--push-on-failure",
    metavar="DEST",
    help="If the command fails, push a checkpoint of the machine, and print the command that opens "
    "it. The checkpoint includes the variables from -e and --env-file.",
)
@click.option(
    "--record-reads",
    is_flag=True,
    help="Note which chunks the command reads. `push` publishes the list, which makes a boot from "
    "the registry quicker. It cannot be used with --name.",
)
@options.sign_key_option
@options.encrypt_to_option
@options.no_encrypt_option
@options.cold_option
@machine_options
@trust_memory_option
@options.bundle_options
@options.debug_option
def boot(
    command: list[str],
    detach: bool,
    interactive: bool,
    tty: bool,
    timeout: float | None,
    entrypoint: str | None,
    copy_out: tuple[str, ...],
    push_on_failure: str | None,
    **rest: Any,
) -> int:
    """Boot a machine and run a command in it.

    Without --name, the machine is deleted when the command exits. With no BUNDLE, smolpack boots
    the Smolfile in the current folder, and builds it first if it has changed. COMMAND replaces the
    bundle's cmd.

    The exit code is the command's own, or 125 if smolpack failed, or 124 after a timeout.
    --sign-key, --encrypt-to and --no-encrypt apply to --push-on-failure.

    \b
    smolpack boot agent.smolmachine -- uname -a
    smolpack boot -it registry.example.com/team/agent:v1 -- bash
    smolpack boot --name agent -d --idle-timeout 10m
    smolpack boot app --env-file ci.env --copy-out /workspace/reports:. -- make test
    """
    if detach:
        _refuse_with_detach()
    if entrypoint == "":
        raise click.UsageError("--entrypoint needs a program.")
    copies, push = _copies(copy_out), _failure_push(push_on_failure, rest)
    if detach:
        print(smolpack.boot(detach=True, command=command or None, **rest).name)
        return 0
    # A named machine would store the command. An ephemeral machine just uses it to start faster.
    cmd = None if rest["name"] or entrypoint else command or None
    with smolpack.boot(command=cmd, **rest) as machine:
        if push:
            _check_machine(machine, push)
        workload = [entrypoint, *command] if entrypoint else machine.workload(command)
        if not workload:  # fall back to a shell, which needs input
            workload, interactive, tty = ["/bin/sh"], True, tty or (os.isatty(0) and os.isatty(1))
        stops = bool(machine.name and machine.info().settings.stop_on_exit)
        # A stop would lose the files in /tmp, so it has to follow the copies.
        stops_later = stops and bool(copies)
        how = {"timeout": timeout, "stop_after": stops and not stops_later}
        try:
            result = attach(
                machine, workload, how, interactive=interactive, tty=tty, is_workload=True
            )
        finally:
            copied = _copy_out(machine, copies)
            if stops_later and machine.running:
                stop_when_unused(machine)
        if push and result.exit_code:
            _push(machine, push, result)
    if machine.name and not stops:
        say(f"{machine.name} is still running; stop it with `smolpack stop {machine.name}`")
    return result.exit_code or (0 if copied else OWN_FAILURE)


def _refuse_with_detach() -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        source = context.get_parameter_source(flag.name or "")
        if flag.name in _ATTACHED_ONLY and source == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"-d cannot be used with {flag.opts[0]}.")


def _copies(texts: tuple[str, ...]) -> "list[Copy]":
    if not texts:
        return []
    from smolpack.cli.copy_out import parse_copies

    return parse_copies(texts)


def _copy_out(machine: "smolpack.Machine", copies: "list[Copy]") -> bool:
    if not copies:
        return True
    from smolpack.cli.copy_out import copy_all

    if not machine.running:  # a copy would start a named machine again
        say("Nothing was copied out, because the machine is no longer running.")
        return False
    return copy_all(machine, copies)


def _failure_push(destination: str | None, rest: dict[str, Any]) -> "FailurePush | None":
    """Check the flags of --push-on-failure, and remove those that are only its own from `rest`."""
    how: Any = {name: rest.pop(name) for name in ("sign_key", "encrypt_to", "no_encrypt")}
    if destination is None:
        if any(how.values()):
            raise click.UsageError(
                "--sign-key, --encrypt-to and --no-encrypt need --push-on-failure."
            )
        return None
    from smolpack.api.failure_push import FailurePush

    return FailurePush(destination, how | {name: rest[name] for name in ("identity", "plain_http")})


def _check_machine(machine: "smolpack.Machine", push: "FailurePush") -> None:
    with ExitStack() as on_failure:
        if machine.name:  # as after any boot that fails, the name must be free again
            on_failure.callback(machine.delete, force=True)
        push.check_machine(machine)
        on_failure.pop_all()


def _push(machine: "smolpack.Machine", push: "FailurePush", result: Result) -> None:
    what = "timed out" if result.timed_out else f"failed with exit code {result.exit_code}"
    try:
        pushed = push.push(machine, f"the command {what}")
    except smolpack.Error as error:
        print_failure("could not push the failed machine", error)
        return
    say(transfer_summary(pushed.transfer, f"Pushed {pushed.reference}", "sent"))
    key = ", set SMOLPACK_IDENTITY to your private key's file, and" * pushed.is_encrypted
    say(f"To open the failed machine{key or ','} run:\n  {shlex.join(pushed.opener)}")


@click.command(cls=WithGuestCommand)
@click.argument("bundle", required=False)
@_image_option
@click.option("--name", required=True, metavar="NAME", help="The name of the new machine.")
@click.option(
    "--dry-run", is_flag=True, help="For a k8s:// name, only print the Kubernetes manifests."
)
@machine_options
@trust_memory_option
@options.bundle_options
@options.json_option
@options.debug_option
def create(command: list[str], as_json: bool, dry_run: bool, **rest: Any) -> None:
    """Create a named machine, without starting it.

    The machine keeps its disks until you remove it. With no BUNDLE, smolpack uses the Smolfile in
    the current folder. COMMAND replaces the bundle's cmd, which runs in the background each time
    the machine starts.

    \b
    smolpack create agent.smolmachine --name agent --idle-timeout 10m
    smolpack create agent.smolmachine --name ssh://server/agent
    """
    if dry_run:
        print_manifests(rest["name"])
        return
    machine = smolpack.Machine.create(command=command or None, **rest)
    if as_json:
        print_json(machine.info())
    else:
        print(machine.name)


@click.command(cls=WithGuestCommand)
@click.argument("name")
@click.option(
    "-d", "--detach", is_flag=True, help="Run the command as a background job, and print its id."
)
@interactive_option
@tty_option
@command_options
@timeout_option
@click.option(
    "--stop-after", is_flag=True, help="Stop the machine when its last running command exits."
)
@options.json_option
@click.option(
    "--base64", is_flag=True, help="With --json, give the exact bytes of the output, in base64."
)
@options.debug_option
def exec(
    name: str,
    command: list[str],
    detach: bool,
    interactive: bool,
    tty: bool,
    as_json: bool,
    base64: bool,
    **how: Any,
) -> int:
    """Run a command in a machine, starting the machine if needed.

    The exit code is the command's own, or 125 if smolpack failed, or 124 after a timeout. --json
    keeps the last 16 MiB of stdout and of stderr.

    \b
    smolpack exec agent -it -- bash
    smolpack exec agent --stop-after --timeout 5m --json -- make test
    smolpack exec -d agent -- make all
    """
    if not command:
        raise click.UsageError("Give a command after --.")
    if detach and (interactive or tty or base64):
        raise click.UsageError("-d cannot be used with -i, -t or --base64.")
    if base64 and not as_json:
        raise click.UsageError("--base64 needs --json.")
    machine = smolpack.Machine.get(name)
    if detach:
        job = machine.start_job(command, **how)
        if as_json:
            print_json(job)
        else:
            print(job.id)
        return 0
    result = attach(machine, command, how, interactive=interactive, tty=tty, capture=as_json)
    if as_json:
        streams = {"stdout": result.stdout, "stderr": result.stderr}
        texts = {key: data.decode(errors="replace") for key, data in streams.items()}
        print_json(result if base64 else msgspec.structs.asdict(result) | texts)
    return result.exit_code
