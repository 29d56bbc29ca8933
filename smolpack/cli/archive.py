"""The commands that fill, list, search, prune and rekey an archive of checkpoints."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned, setup_options
from smolpack.cli.options import Function
from smolpack.cli.output import print_json, print_table, say
from smolpack.cli.run import timeout_option
from smolpack.cli.status import archive_summary
from smolpack.support.text import format_count, format_duration, format_size, one_line, short_id

if TYPE_CHECKING:
    from smolpack import ArchiveInfo, CheckpointInfo, Pruned

_MESSAGE_WIDTH = 50

_source_argument = click.argument("source", metavar="NAME|REPOSITORY")
_DATE_FLAGS = [
    click.option(
        "--since",
        metavar="DATE",
        help="Only the checkpoints from this time on: 2026-01-02, 2026-01-02T15:04, or 3d for "
        "three days ago.",
    ),
    click.option(
        "--until",
        metavar="DATE",
        help="Only the checkpoints up to this time, or up to the end of this day.",
    ),
]


def _date_options(function: Function) -> Function:
    return options.with_flags(_DATE_FLAGS, function)


_KEEP_FLAGS = [
    click.option(
        "--keep-last",
        type=int,
        metavar="N",
        help="Keep the newest N checkpoints.",
    ),
    click.option(
        "--keep-daily",
        type=int,
        metavar="N",
        help="Keep the newest checkpoint of each of the last N days.",
    ),
    click.option(
        "--keep-monthly",
        type=int,
        metavar="N",
        help="Keep the newest checkpoint of each of the last N months.",
    ),
    click.option(
        "--keep-within",
        metavar="DURATION",
        help="Keep checkpoints taken within this time of the newest checkpoint, such as 30d.",
    ),
]


def _keep_options(function: Function) -> Function:
    return options.with_flags(_KEEP_FLAGS, function)


@click.command()
@click.argument("name")
@click.argument("destination", metavar="[DEST]", required=False)
@click.option("--every", metavar="DURATION", help="The time between checkpoints. Default: 5m.")
@click.option(
    "--each-exec",
    is_flag=True,
    help="Also take a checkpoint after each command, job and MCP tool call, and record it there.",
)
@click.option(
    "--sign-key",
    metavar="KEY",
    callback=options.unlock_key,
    help="Sign with this private key, which is then kept with the machine without its password. "
    "Default: a key that the library makes.",
)
@options.encrypt_to_option
@options.no_encrypt_option
@_keep_options
@click.option(
    "--verify-key",
    metavar="PUBKEY",
    help="Continue with DEST's data key, if this key signed its latest checkpoint.",
)
@options.identity_option
@options.plain_http_option
@click.option("--now", is_flag=True, help="Run the schedule now, and wait for it.")
@click.option("--off", is_flag=True, help="End the schedule.")
@options.json_option
@options.debug_option
def archive(
    name: str, destination: str | None, now: bool, off: bool, as_json: bool, **rest: Any
) -> None:
    """Archive a machine on a schedule, or show how far that has got.

    The machine gets a checkpoint now, at each interval and at every stop, unless nothing has
    changed. Each is signed and pushed to DEST, which is HOST/NAME, s3://BUCKET/PREFIX or oci:DIR.
    With a --keep rule, the archive and the machine's own history are also pruned.

    \b
    smolpack archive agent s3://backups/agent --every 5m --encrypt-to owner.pub --keep-daily 30
    smolpack archive agent
    """
    context, default = click.get_current_context(), click.core.ParameterSource.DEFAULT
    has_flags = any(context.get_parameter_source(each) != default for each in rest)
    if now + off + (destination is not None) > 1:
        raise click.UsageError("Give only one of DEST, --now and --off.")
    if has_flags and destination is None:
        raise click.UsageError("To change the schedule, give DEST and all of its flags again.")
    machine, info = smolpack.Machine.get(name), None
    if off:
        machine.archive_off()
    elif destination is not None:
        info = machine.archive(destination, **rest)
    else:
        info = machine.archive_now() if now else machine._archive_info()
    if as_json:
        print_json(info)
    elif info:
        print_table(_schedule_rows(info))


def _schedule_rows(info: "ArchiveInfo") -> list[tuple[str, str]]:
    within = info.keep_within and format_duration(info.keep_within)
    rules = {"last": info.keep_last, "daily": info.keep_daily, "monthly": info.keep_monthly}
    kept = [f"{rule} {value}" for rule, value in {**rules, "within": within}.items() if value]
    return [
        ("destination", info.destination),
        ("every", format_duration(info.every) + ", and after each command" * info.each_exec),
        ("signed by", short_id(info.signer)),
        ("encrypted to", ", ".join(each[:24] for each in info.encrypt_to) or "nobody: it is plain"),
        ("keeps", ", ".join(kept) or "everything"),
        ("newest", info.reference or "-"),
        ("state", archive_summary(info)),
    ]


@click.command()
@_source_argument
@_date_options
@click.option(
    "--path", metavar="PATH", help="List only the checkpoints in which this file or folder changed."
)
@click.option(
    "--verify",
    is_flag=True,
    help="Check each signature against the trusted keys, and report gaps in the chain of parents.",
)
@options.repeatable("--verify-key", metavar="PUBKEY", help="Do the same with this key instead.")
@options.identity_option
@options.plain_http_option
@options.json_option
@options.debug_option
def history(source: str, as_json: bool, verify_key: tuple[str, ...], **rest: Any) -> None:
    """List the checkpoints of a machine or a repository.

    The newest comes first, and times are in UTC. A REPOSITORY is HOST/NAME, s3://BUCKET/PREFIX or
    oci:DIR.

    \b
    smolpack history agent --path /workspace/plan.md
    smolpack history registry.example.com/team/agent --since 2026-01-01
    """
    found = smolpack.history(source, verify_key=verify_key or None, **rest)
    if as_json:
        print_json(found)
    elif found:
        columns = _columns(found)
        if any(each.has_memory for each in found):
            columns["MEMORY"] = ["yes" if each.has_memory else "-" for each in found]
        if any(each.command is not None for each in found):
            columns["EXIT"] = ["-" if e.exit_code is None else str(e.exit_code) for e in found]
        if any(each.hosts for each in found):
            columns["HOSTS"] = [_shortened(",".join(each.hosts or ())) for each in found]
        if found[0].signed is not None:
            columns["CHECK"] = list(map(_verdict, found))
        if any(
            each.tags for each in found
        ):  # a machine's checkpoints have no tags, and are booted by id
            columns["REFERENCE"] = [each.reference for each in found]
        _print_columns(columns)
    else:
        say("No checkpoints")
    if gaps := sum(bool(each.after_gap) for each in found):
        say(f"The chain has {format_count(gaps, 'gap')}, where checkpoints were pruned or deleted")
    if unsigned := sum(each.signed is False for each in found):
        raise smolpack.UntrustedError(f"the keys have not signed {unsigned} of these checkpoints")


def _verdict(checkpoint: "CheckpointInfo") -> str:
    return ("signed" if checkpoint.signed else "UNSIGNED") + ",gap" * bool(checkpoint.after_gap)


@click.command()
@_source_argument
@_keep_options
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option(
    "--by-tag",
    is_flag=True,
    help="Prune encrypted checkpoints without --identity: date them by their tags, and assume "
    "that they all come from the same machine.",
)
@options.identity_option
@options.plain_http_option
@options.json_option
@options.debug_option
def prune(source: str, as_json: bool, **rest: Any) -> None:
    """Remove old checkpoints, except those that a --keep rule matches.

    The rules apply to each machine's checkpoints separately. Days and months are in UTC, and count
    only if they have a checkpoint. In a repository, a checkpoint with a tag that you chose is
    always kept. `--keep-last 0` with no other rule removes all the others.

    \b
    smolpack prune agent --keep-last 10 --keep-daily 7 --dry-run
    """
    pruned = smolpack.prune(source, **rest)
    if as_json:
        print_json(pruned)
        return
    verdicts = {each.reference: f"keep: {', '.join(each.reasons)}" for each in pruned.kept}
    every = sorted([*pruned.kept, *pruned.removed], key=lambda each: each.created, reverse=True)
    if every:
        actions = [verdicts.get(each.reference, "remove") for each in every]
        _print_columns(_columns(every) | {"ACTION": actions})
    print(_summary(pruned))


def _summary(pruned: "Pruned") -> str:
    kept, removed = len(pruned.kept), len(pruned.removed)
    if pruned.dry_run:
        return f"Would keep {kept} and remove {removed}"
    done = f"Kept {kept} and removed {removed}"
    if pruned.bytes_freed is not None:
        return f"{done}; freed {format_size(pruned.bytes_freed)}"
    if not removed:
        return done
    collector = "the registry's collector" if pruned.removed[0].tags else "`smolpack gc`"
    return f"{done}; {collector} frees their space"


def _columns(found: Sequence["CheckpointInfo"]) -> dict[str, list[str]]:
    columns = {
        "TIME (UTC)": [each.created[:19].replace("T", " ") for each in found],
        "ID": [short_id(each.id or "-") for each in found],
    }
    if len({each.machine for each in found}) > 1:
        columns["MACHINE"] = [_shortened(each.machine) for each in found]
    return columns | {"MESSAGE": list(map(_description, found))}


def _description(checkpoint: "CheckpointInfo") -> str:
    words = checkpoint.command
    if words is None:
        scheduled = "(scheduled)" if checkpoint.automatic else None
        return _shortened(checkpoint.message or scheduled) if checkpoint.id else "(encrypted)"
    if checkpoint.tool:
        return _shortened(f"{checkpoint.tool} {shlex.join(words)}")
    is_script = len(words) == 3 and words[0].endswith("sh") and words[1] == "-c"
    return _shortened(f"$ {words[2] if is_script else shlex.join(words)}")


def _shortened(text: str | None) -> str:
    whole = (text or "").strip() or "-"
    line = whole.splitlines()[0][:_MESSAGE_WIDTH].replace("\t", " ")
    return line if len(line) == len(whole) else f"{line}..."


def _print_columns(columns: dict[str, list[str]]) -> None:
    print_table([tuple(columns), *zip(*columns.values(), strict=True)])


@click.command(cls=Sectioned)
@_source_argument
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@_date_options
@click.option("--machine", metavar="MACHINE", help="Search only this machine's checkpoints.")
@timeout_option
@setup_options
@options.bundle_options
@options.json_option
@options.debug_option
def bisect(source: str, command: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Find the first checkpoint in which a command fails.

    smolpack boots about log2(n) of the checkpoints, each as a machine with no name, and prints the
    one that it finds. The command's output goes to stderr.

    \b
    smolpack bisect agent -- make test
    """
    found = smolpack.bisect(source, command, **rest)
    if as_json:
        print_json(found)
        return
    first, before = found.first_failing, found.last_passing
    say(f"It first fails at {first.created}: {_description(first)}")
    say(f"It last passes in {before.reference}" if before else "That is the oldest checkpoint")
    print(one_line(first.reference))


@click.command()
@click.argument("repository")
@options.encrypt_to_option
@click.option(
    "--force", is_flag=True, help="Add recipients even if another repository has the same data key."
)
@options.identity_option
@options.plain_http_option
@options.json_option
@options.debug_option
def rekey(repository: str, as_json: bool, **rest: Any) -> None:
    """Change who can read an encrypted repository.

    Give every recipient that is to read it from now on. No data is sent again, so a removed
    recipient who kept a data key can still read what is there now, but nothing that comes later.

    \b
    smolpack rekey s3://backups/agent --encrypt-to owner.pub --encrypt-to colleague.pub
    """
    done = smolpack.rekey(repository, **rest)
    if as_json:
        print_json(done)
        return
    readers = format_count(len(done.encrypt_to), "recipient")
    print(f"Rewrapped the keys of {format_count(done.bundles, 'bundle')} for {readers}")
    for name in done.schedules:
        print(f"The schedule of {name} now encrypts to the same")
