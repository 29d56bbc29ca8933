"""Finds the first checkpoint in which a command fails."""

from typing import Unpack

import msgspec

from smolpack.api.archive import CheckpointInfo, checkpoint_info, list_checkpoints
from smolpack.api.arguments import StrPath, check_options, is_remote
from smolpack.api.bundle import Bundle
from smolpack.api.commands import Command, checked_call
from smolpack.api.create import boot
from smolpack.api.env_files import with_env_files
from smolpack.api.machine_options import MachineOptions
from smolpack.api.resolve import OpenOptions
from smolpack.bundle.cipher import GIVE_AN_IDENTITY
from smolpack.bundle.disk_cache import cached_path
from smolpack.catalog.audit import ancestry
from smolpack.catalog.history import Archived
from smolpack.catalog.retention import When
from smolpack.errors import Error, IdentityError, NotFoundError, UsageError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.library.library import Library
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.text import printable, short_id


class BisectOptions(MachineOptions, OpenOptions, total=False):
    """How to open and boot each checkpoint."""


class Bisected(msgspec.Struct, frozen=True):
    """The result of `smolpack.bisect`.

    Attributes:
        first_failing: The first checkpoint in which the command fails.
        last_passing: The checkpoint before it, or None if the command fails even in the oldest.
        boots: How many checkpoints were booted.
    """

    first_failing: CheckpointInfo
    last_passing: CheckpointInfo | None
    boots: int


@translated_errors()
def bisect(
    source: StrPath,
    command: Command,
    *,
    since: When | None = None,
    until: When | None = None,
    machine: str | None = None,
    timeout: float | None = None,
    **options: Unpack[BisectOptions],
) -> Bisected:
    """Find the first checkpoint in which a command fails, by booting about log2(n) of them.

    The command must fail in the newest checkpoint, and is assumed to keep failing once it has
    begun to. Each boot is a machine with no name, which has only the grants in `options`.

    Args:
        source: A machine's name or a repository, as for `smolpack.history`.
        command: The program and its arguments, or a string to run with `sh -c`.
        since: Search only the checkpoints from this time onwards.
        until: Search only the checkpoints up to this time.
        machine: Whose checkpoints to search, if the repository has those of several machines.
        timeout: A time limit for each run, in seconds. Reaching it counts as a failure.
        **options: How to open and boot each checkpoint.

    Returns:
        The checkpoints on each side of the first failure.

    Raises:
        UsageError: An argument is invalid, or the repository needs `machine`.
        NotFoundError: There are no checkpoints to search.
        IdentityError: A checkpoint cannot be decrypted.
        Error: The command succeeds in the newest checkpoint, or a checkpoint could not boot.
    """
    check_options(options, BisectOptions)
    words = checked_call(command, None, None, None, timeout).command
    if is_remote(source):
        from smolpack.api.elsewhere import addresses

        options["env"] = with_env_files(options.get("env"), options.pop("env_file", None))
        search = {"since": since, "until": until, "machine": machine, "timeout": timeout}
        found: Bisected = addresses.call_at(
            source, Bisected, "bisect", command=words, **search, **options
        )
        return found
    identity, plain_http = options.get("identity"), options.get("plain_http", False)
    listing = list_checkpoints(Library.default(), source, since, until, identity, plain_http)
    line = ancestry(_of_one_machine(listing.selected, machine, listing.is_repository))
    boots = 0

    def fails(place: int) -> bool:
        nonlocal boots
        boots += 1
        return _fails(line[place], command, timeout, options)

    passing, failing = -1, len(line) - 1
    if not fails(failing):
        raise Error("the command succeeds in the newest checkpoint, so there is nothing to find")
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(middle) else (middle, failing)
    before = checkpoint_info(line[passing]) if passing >= 0 else None
    return Bisected(checkpoint_info(line[failing]), before, boots)


def _of_one_machine(found: list[Archived], machine: str | None, is_shared: bool) -> list[Archived]:
    for each in found:
        if each.opened is None:
            raise IdentityError(f"{each.reference} is encrypted", GIVE_AN_IDENTITY)
    found = [each for each in found if machine in (None, each.lineage.machine)]
    names = sorted({printable(each.lineage.machine or "-") for each in found})
    if not found:
        raise NotFoundError("there are no checkpoints to search")
    if is_shared and len(names) > 1:
        raise UsageError(
            f"the repository has checkpoints of several machines: {', '.join(names)}",
            "Choose one with --machine.",
        )
    return found


def _fails(
    checkpoint: Archived, command: Command, timeout: float | None, options: BisectOptions
) -> bool:
    bundle, reporter = checkpoint.opened, report.current()
    assert bundle is not None
    disks = (cached_path(bundle, each) for each in WRITABLE_DISKS if each in bundle.config.parts)
    new_files = [each for each in disks if not each.exists()]
    report.step(f"Trying {short_id(bundle.id)}, from {checkpoint.created:%Y-%m-%d %H:%M:%S}")
    try:
        with boot(checkpoint.reference if bundle.remote else Bundle(bundle), **options) as booted:
            show = reporter.output
            code = booted.exec(command, timeout=timeout, on_stdout=show, on_stderr=show).exit_code
    finally:
        for path in new_files:  # each is as large as the machine's data
            path.unlink(missing_ok=True)
    report.step(f"It fails, with exit code {code}" if code else "It passes")
    return code != 0
