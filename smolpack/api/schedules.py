"""Sets, shows and ends the schedule on which a named machine is archived."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, TypedDict

import msgspec

from smolpack.api.arguments import StrPath, check_options
from smolpack.api.keys import IdentityLike, KeyLike, RecipientsLike, signing_key
from smolpack.errors import (
    DamagedError,
    Error,
    IdentityError,
    NotFoundError,
    TransferError,
    UsageError,
)
from smolpack.library.library import Library
from smolpack.library.paths import ARCHIVE_KEY, Folder
from smolpack.machine.record import all_machines
from smolpack.machine.schedule import (
    Progress,
    Retention,
    Schedule,
    ScheduleStore,
    login_variables,
    stop_mark,
)
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.stores import Address, parse_address, parse_destination
from smolpack.support import report
from smolpack.support.text import parse_duration, timestamp
from smolpack_registry.durable import atomic_write, locked

if TYPE_CHECKING:
    from smolpack.catalog.retention import Span
    from smolpack.trust.keys import SigningKey

_USUAL_INTERVAL, _SHORTEST_INTERVAL, _LONGEST_INTERVAL = 300, 1, 366 * 86400
_GRACE = 30  # seconds that a run may take before the archive counts as behind
# These choose the service and the account. They are recorded, so that the shell which happens to
# start the machine cannot send its checkpoints elsewhere.
_SETTINGS = (
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_DEFAULT_PROFILE"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ROLE_ARN", "AWS_EC2_METADATA_DISABLED"),
    *("AWS_MAX_ATTEMPTS", "AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT"),
)
_PATH_SETTINGS = (
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("DOCKER_CONFIG", "XDG_CONFIG_HOME"),
)


class ArchiveOptions(TypedDict, total=False):
    """When to take checkpoints, how to sign and encrypt them, and which to keep."""

    every: "Span | None"
    """The interval, as seconds, a `timedelta` or a duration such as `30s`. The default is `5m`."""
    each_exec: bool
    """Also take a checkpoint after each command, job and MCP tool call, and record it there."""
    sign_key: "KeyLike | None"
    """Sign with this key, which is kept unlocked with the machine. Default: the library's."""
    encrypt_to: RecipientsLike | None
    """Encrypt to these recipients. The default is those last used at the destination."""
    no_encrypt: bool
    """Push unencrypted, even if the destination or the machine has been encrypted before."""
    keep_last: int | None
    """Keep this many of the newest checkpoints. With no rule, every checkpoint is kept."""
    keep_daily: int | None
    """Keep the newest checkpoint of each day, for this many days that have one."""
    keep_monthly: int | None
    """Keep the newest checkpoint of each month, for this many months that have one."""
    keep_within: "Span | None"
    """Keep every checkpoint within this long of the newest."""
    verify_key: StrPath | None
    """Continue with the destination's data key, if this public key signed its `latest`."""
    identity: IdentityLike | None
    """The private keys that open that data key."""
    plain_http: bool
    """Use HTTP instead of TLS to reach the registry."""


class ArchiveInfo(msgspec.Struct, frozen=True):
    """A machine's schedule, and how far its archive has got.

    Attributes:
        destination: The repository that its checkpoints go to.
        every: The seconds between checkpoints.
        each_exec: Whether each command also gets a checkpoint.
        signer: The fingerprint of the key that signs them.
        encrypt_to: The recipients that they are encrypted to.
        keep_last: The rule of that name, or None.
        keep_daily: The rule of that name, or None.
        keep_monthly: The rule of that name, or None.
        keep_within: The rule of that name in seconds, or None.
        reference: The last checkpoint that was pushed, or None.
        archived: The archive has the machine's state as of this time, in RFC 3339 format.
        lag_seconds: The time since then, or 0 if the machine is stopped and the archive has it all.
        waiting: The number of checkpoints that have yet to be pushed.
        behind: Whether the last run failed, or a run is overdue.
        error: Why the last run failed, or None.
    """

    destination: str
    every: float
    each_exec: bool
    signer: str
    encrypt_to: list[str]
    keep_last: int | None
    keep_daily: int | None
    keep_monthly: int | None
    keep_within: float | None
    reference: str | None
    archived: str | None
    lag_seconds: float
    waiting: int
    behind: bool
    error: str | None


def describe_archive(machine: NamedMachine) -> ArchiveInfo | None:
    stored = machine.stored
    if (schedule := (store := ScheduleStore(stored)).schedule()) is None:
        return None
    # The queue is read first, since a run records a push before it takes that off the queue.
    waiting, progress, is_running = len(store.queue()), store.progress(), machine.is_running()
    has_stop = (progress.stop, progress.checkpoint) == (stop_mark(stored), stored.record().head)
    is_whole = has_stop and not (is_running or waiting)
    lag = 0 if is_whole else round(max(time.time() - progress.archived, 0), 3)
    # Time for which it was stopped does not make a run overdue.
    since_start = time.time() - _seconds_of(stored.status().started)
    is_overdue = min(lag, since_start) > 2 * schedule.every + _GRACE if is_running else not is_whole
    keep = schedule.keep or Retention()
    return ArchiveInfo(
        schedule.destination,
        schedule.every,
        schedule.each_exec,
        schedule.signer,
        list(schedule.recipients),
        keep.last,
        keep.daily,
        keep.monthly,
        keep.within,
        reference=progress.reference,
        archived=timestamp(progress.archived) if progress.archived else None,
        lag_seconds=lag if progress.archived else 0,
        waiting=waiting,
        behind=is_overdue or progress.error is not None,
        error=progress.error,
    )


def _seconds_of(when: str | None) -> float:
    return datetime.fromisoformat(when).timestamp() if when else 0


def set_schedule(
    machine: NamedMachine, destination: StrPath, options: ArchiveOptions
) -> ArchiveInfo:
    """Set a schedule, and run it here, so that a mistake fails now and changes nothing."""
    from smolpack.api.archiver import Run  # slow to import

    check_options(options, ArchiveOptions)
    stored, store, earlier = machine.stored, ScheduleStore(machine.stored), None
    with suppress(DamagedError):
        earlier = store.schedule()
    schedule = _make_schedule(machine, _repository(destination), options, earlier)
    with store.lock():
        progress, queue = store.progress(), store.queue()
        try:
            store.set_schedule(schedule)
            store.set_progress(Progress(swept=progress.swept))
            machine.reload_schedule()
            Run(stored, schedule).complete(takes_checkpoint=True)
        except BaseException:
            store.set_schedule(earlier)
            store.set_progress(progress)
            if progress.checkpoint:
                store.dequeue(progress.checkpoint)
            for each in queue:
                store.enqueue(each)
            with suppress(Error):
                machine.reload_schedule()
            raise
    if schedule.destination.startswith("s3://") and "AWS_SECRET_ACCESS_KEY" in os.environ:
        report.note(
            "AWS keys in the environment are not stored, so every command that may start "
            f"{stored.name} needs them too; a profile in ~/.aws has no such limit"
        )
    return require_archive(machine)


def run_now(machine: NamedMachine) -> ArchiveInfo:
    store, name = ScheduleStore(machine.stored), machine.stored.name
    require_archive(machine)
    machine.reload_schedule()  # this also hands over any new AWS keys
    if store.start_archiver(login_variables(), takes_checkpoint=True).wait():
        raise TransferError(f"cannot archive {name}: {store.progress().error or 'it was killed'}")
    return require_archive(machine)


def end_schedule(machine: NamedMachine) -> None:
    ScheduleStore(machine.stored).set_schedule(None)
    machine.reload_schedule()


@contextmanager
def pausing_schedules(library: Library, destination: str) -> Iterator[dict[str, ScheduleStore]]:
    """Hold up the runs of the schedules that push to a repository, and yield them by machine."""
    with ExitStack() as stack:
        found = {}
        for machine in all_machines(library):
            schedule = (store := ScheduleStore(machine)).schedule()
            if schedule and parse_address(schedule.destination).identity == destination:
                stack.enter_context(store.lock())
                found[machine.name] = store
        yield found


def require_archive(machine: NamedMachine) -> ArchiveInfo:
    if info := describe_archive(machine):
        return info
    name = machine.stored.name
    raise NotFoundError(f"{name} is not being archived", f"Run `smolpack archive {name} DEST`.")


def refuse_if_behind(machine: NamedMachine) -> None:
    ScheduleStore(machine.stored).await_last_run()
    if (info := describe_archive(machine)) and info.behind and (info.waiting or info.lag_seconds):
        name = machine.stored.name
        raise Error(
            f"the archive of {name} lacks its last changes",
            f"Run `smolpack archive {name} --now` first, or remove it with -f.",
        )


def _repository(destination: StrPath) -> Address:
    address = parse_destination(destination)
    if address.tag:
        raise UsageError(
            "a schedule tags each checkpoint itself, so DEST cannot have a tag",
            f"Write just {address.name}",
        )
    return parse_address(address.path) if address.path else address  # which makes it absolute


def _make_schedule(
    machine: NamedMachine, address: Address, options: ArchiveOptions, earlier: Schedule | None
) -> Schedule:
    from smolpack.api.checkpoints import ancestors_of
    from smolpack.api.transfers import PushOptions, push_recipients
    from smolpack.trust.keys import decode_unlocked, encode_unlocked

    library, plain_http = machine.stored.library, options.get("plain_http", False)
    every, keep = _interval(options.get("every")), _retention(options)
    key = signing_key(options.get("sign_key"))
    how = PushOptions(
        encrypt_to=options.get("encrypt_to"),
        no_encrypt=options.get("no_encrypt", False),
        plain_http=plain_http,
    )
    recipients = push_recipients(ancestors_of(machine.stored), address, how)
    if options.get("verify_key") or options.get("identity"):
        _adopt_data_key(library, address, options)
    if key is None and earlier and earlier.destination == address.name:
        key = decode_unlocked(earlier.key)
    key = key or library_key(library, create=True)
    assert key is not None
    paths = {n: os.path.abspath(os.environ[n]) for n in _PATH_SETTINGS if os.environ.get(n)}
    return Schedule(
        address.name,
        every,
        encode_unlocked(key),
        key.fingerprint,
        options.get("each_exec", False),
        recipients.spellings if recipients else (),
        options.get("no_encrypt", False),
        keep,
        plain_http,
        {name: os.environ[name] for name in _SETTINGS if name in os.environ} | paths,
    )


def _interval(given: "Span | None") -> float:
    seconds: object = _USUAL_INTERVAL if given is None else given
    with suppress(ValueError):
        seconds = parse_duration(seconds) if isinstance(seconds, str) else seconds
    seconds = seconds.total_seconds() if hasattr(seconds, "total_seconds") else seconds
    if isinstance(seconds, int | float) and _SHORTEST_INTERVAL <= seconds <= _LONGEST_INTERVAL:
        return float(seconds)
    raise UsageError(f"--every takes a duration from 1s to 366d, such as 5m, not {given!r}")


def _retention(options: ArchiveOptions) -> Retention | None:
    from smolpack.catalog.retention import make_policy

    counts = options.get("keep_last"), options.get("keep_daily"), options.get("keep_monthly")
    within = options.get("keep_within")
    if all(each is None for each in (*counts, within)):
        return None
    policy = make_policy(counts[0] or 0, *counts[1:], within)
    if policy.keeps_nothing:
        raise UsageError("these rules would keep no checkpoint", "Use --keep-last 1 or more.")
    return Retention(*counts, None if within is None else policy.within.total_seconds())


def _adopt_data_key(library: Library, address: Address, options: ArchiveOptions) -> None:
    from smolpack.api.resolve import Finder, OpenOptions
    from smolpack.transfer.data_keys import keep_if_vouched

    opening = OpenOptions(
        pull="always",
        verify_key=options.get("verify_key"),
        identity=options.get("identity"),
        plain_http=options.get("plain_http", False),
    )
    finder = Finder(library, opening)
    with suppress(NotFoundError, *([] if finder.key else [IdentityError])):
        keep_if_vouched(finder.one(str(address.at(tag="latest"))))


def library_key(library: Library, *, create: bool) -> "SigningKey | None":
    """Return the key that signs for the schedules that name none."""
    from smolpack.trust.keys import SigningKey, decode_unlocked, encode_unlocked

    path = library.folder(Folder.KEYS) / ARCHIVE_KEY
    with locked(path.parent):
        if not (create or path.exists()):
            return None
        if not path.exists():
            with atomic_write(path, mode=0o600) as file:
                file.write(encode_unlocked(SigningKey.generate(str(path))))
        key, public = decode_unlocked(path.read_bytes()), path.with_suffix(".pub")
        if create:
            with atomic_write(public) as file:
                file.write(key.public.to_file())
            report.note(f"signing with this library's key; keep a copy of {public} elsewhere")
    return key
