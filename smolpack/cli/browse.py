"""The commands that read a bundle, or a machine's current state, without booting it."""

import posixpath
import shlex
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
import msgspec

import smolpack
from smolpack.api.arguments import is_remote
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned
from smolpack.cli.output import print_changes, print_json, print_log, print_table
from smolpack.limits import GIB
from smolpack.support.text import format_duration, format_size, one_line, short_id, timestamp

if TYPE_CHECKING:
    from smolpack import Entry


_DURATIONS = (
    "idle_timeout",
    "stop_timeout",
    "interval",
    "timeout",
    "startup_grace",
    "startup_interval",
    "max_backoff",
)

_KIND_LETTERS = {"file": "-", "folder": "d", "symlink": "l", "special": "?"}
_LATEST_SECOND = 253_402_300_799  # the end of the year 9999


@click.command(cls=Sectioned)
@click.argument("bundle", metavar="BUNDLE|NAME")
@options.bundle_options
@options.json_option
@options.debug_option
def inspect(bundle: str, as_json: bool, **rest: Any) -> None:
    """Show a bundle's contents, settings and requests.

    Only the bundle's config, signatures and attestations are read. A machine's name shows the
    settings that the machine has now.

    \b
    smolpack inspect agent.smolmachine
    smolpack inspect registry.example.com/team/agent:v1 --json
    """
    from smolpack.api.bundle import describe  # `--help` imports every command

    details = describe(bundle, **rest)
    if as_json:
        print_json(details)
        return
    rows = [
        (key, str(details[key])) for key in ("id", "kind", "platform", "kernel") if details[key]
    ]
    lineage = details["checkpoint"] or {}
    if details["kind"] == "state":
        del lineage["created"]  # it is the present time, and would be taken for the machine's age
    rows += [
        (key, lineage[key])
        for key in ("created", "machine", "message", "parent")
        if lineage.get(key)
    ]
    rows += [("encrypted", "yes")] if details["encrypted"] else []
    rows += _listed("parts", [f"{each['name']:<10} {_size(each):>9}" for each in details["parts"]])
    for key, value in details["settings"].items():
        rows += _listed(key, _lines(key, value))
    rows += [] if "network" in details["settings"] else [("network", "none")]
    rows += _listed("requests", list(_requests(details["requests"])) or ["none"])
    rows += _listed("signatures", list(map(_signature, details["signatures"])) or ["none"])
    attested = [f"{each['type']} {_signature(each)}" for each in details["attestations"]]
    print_table(rows + _listed("attestations", attested))


def _size(part: dict[str, Any]) -> str:
    """Format a part's size. Disks and RAM are mostly holes, so show their nominal size in GiB."""
    if part["name"] in ("delta", "workspace", "memory"):
        return f"{part['size'] / GIB:.4g} GiB"
    return format_size(part["size"])


def _signature(details: dict[str, Any]) -> str:
    if details["trusted"]:
        signer = f"by the trusted key {short_id(details['key'])}"
    else:
        signer = "unchecked" + (
            f", said to be by {short_id(details['key'])}" if details["key"] else ""
        )
    return f"of {details['digest'][:19]}, {signer}"


def _listed(key: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if position else key, line) for position, line in enumerate(lines)]


def _lines(key: str, value: Any) -> list[str]:
    if key in ("entrypoint", "cmd", "exec"):
        return [shlex.join(value)]
    if key in _DURATIONS:
        return [format_duration(value)]
    if isinstance(value, dict):
        pairs = (
            f"{name}: {', '.join(_lines(name, each)) or 'none'}" for name, each in value.items()
        )
        return list(pairs) or ["any public address" if key == "network" else "on"]
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    unit = {"memory": " MiB", "storage": " GiB", "overlay": " GiB"}.get(key, "")
    return value if isinstance(value, list) else [f"{value}{unit}"]


def _requests(requests: dict[str, Any]) -> Iterator[str]:
    yield from (f"volume {each}" for each in requests["volumes"])
    yield from (f"port {each}" for each in requests["ports"])
    yield from (
        f"secret {each['name']}, from {each['source']} {each['key']}"
        for each in requests["secrets"]
    )
    yield from (
        f"credential {each['name']}, for {', '.join(each['hosts'])}"
        for each in requests["credentials"]
    )
    yield from (f"private range {each}" for each in requests["private_ranges"])
    if requests["ssh_agent"]:
        yield "the SSH agent"
    if requests["docker_socket"]:
        yield "the Docker socket"


@click.command(cls=Sectioned)
@click.argument("bundle", metavar="BUNDLE|NAME")
@click.argument("path", default="/")
@click.option(
    "-r", "--recursive", is_flag=True, help="List everything under PATH, with absolute paths."
)
@options.bundle_options
@options.json_option
@options.debug_option
def files(bundle: str, path: str, recursive: bool, as_json: bool, **rest: Any) -> None:
    """List the files of a bundle or a machine, without booting it.

    The listing shows what the guest would see: the rootfs, the delta and the workspace, merged.
    PATH defaults to /.

    \b
    smolpack files agent.smolcheckpoint /workspace -r
    smolpack files agent /workspace
    """
    found = smolpack.open(bundle, **rest).walk(path, recursive=recursive)
    if as_json:
        print_json([{"path": where, **msgspec.structs.asdict(entry)} for where, entry in found])
        return
    for where, entry in found:
        print(_line(where if recursive else posixpath.basename(where), entry))


@click.command(cls=Sectioned)
@click.argument("bundle", metavar="BUNDLE|NAME")
@click.argument("path")
@options.bundle_options
@options.debug_option
def cat(bundle: str, path: str, **rest: Any) -> None:
    """Print a file from a bundle or a machine, without booting it.

    Output to a pipe or a file is byte for byte. On a terminal, control characters are escaped or
    removed.

    \b
    smolpack cat agent.smolcheckpoint /workspace/notes.md
    """
    print_log(smolpack.open(bundle, **rest).stream_file(path))


@click.command(cls=Sectioned)
@click.argument("bundle", metavar="BUNDLE|NAME")
@click.argument("path")
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    required=True,
    help="The folder to copy into, which is created if needed.",
)
@options.bundle_options
@options.debug_option
def extract(bundle: str, path: str, output: str, **rest: Any) -> None:
    """Copy a file or a folder out of a bundle or a machine.

    Nothing outside DIR is changed. End PATH with /. to copy only a folder's contents.

    \b
    smolpack extract step1.smolcheckpoint /workspace/report.md -o results
    smolpack extract step1.smolcheckpoint /workspace/. -o results
    """
    if output == "-":
        raise smolpack.UsageError(
            "extract writes to a folder", "Use `smolpack cat` to write to stdout."
        )
    smolpack.open(bundle, **rest).extract(path, output)


@click.command(cls=Sectioned)
@click.argument("first", metavar="BUNDLE|NAME")
@click.argument("second", metavar="[BUNDLE|NAME]", required=False)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--patch", is_flag=True, help="Print a patch that `git apply` accepts.")
@click.option(
    "--relative",
    metavar="FOLDER",
    help="With --patch, show only this guest folder, and name its files from there.",
)
@options.bundle_options
@options.json_option
@options.debug_option
def diff(
    first: str,
    second: str | None,
    paths: tuple[str, ...],
    patch: bool,
    relative: str | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """List the files that differ between two bundles or machines.

    Each file is shown as added, removed or changed, going from the first to the second. A machine
    or a checkpoint alone is compared with the checkpoint before it, or else with the bundle that
    the machine came from. The exit code is 0 even if there are differences.

    \b
    smolpack diff agent
    smolpack diff agent /workspace
    smolpack diff before.smolcheckpoint after.smolcheckpoint /workspace
    smolpack diff agent --patch --relative /workspace/project
    """
    from smolpack.api.readable import lone_machine  # `--help` imports every command

    if (as_json and patch) or (relative is not None and not patch):
        raise click.UsageError("--patch cannot go with --json, and --relative needs --patch.")
    if is_remote(first) or is_remote(second):
        if is_remote(first) and second is not None and second.startswith("/"):
            paths, second = (second, *paths), None
        from smolpack.remote.browse import Comparison

        compared = Comparison(first, second, paths or "/", rest)  # type: ignore[arg-type]
        if patch:
            print_log(compared.patch(relative))
        else:
            (print_json if as_json else print_changes)(compared.changes())
        return
    if machine := lone_machine(first, second):
        first, second, paths = machine, None, (*filter(None, [second]), *paths)
    opened = smolpack.open(first, **rest)
    other = None if second is None else smolpack.open(second, **rest)
    if patch:
        print_log(opened._patch_blocks(other, paths or "/", relative))
    else:
        (print_json if as_json else print_changes)(opened.diff(other, paths or "/"))


def _line(name: str, entry: "Entry") -> str:
    mode = _KIND_LETTERS[entry.kind] + stat.filemode(entry.mode)[1:]
    time = timestamp(max(0, min(entry.mtime_ns // 10**9, _LATEST_SECOND)))
    text = one_line(name if entry.target is None else f"{name} -> {entry.target}")
    return f"{mode} {entry.uid:>5} {entry.gid:>5} {entry.size:>11} {time} {text}"
