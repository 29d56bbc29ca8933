"""Lists and prunes the checkpoints of a machine or a repository."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from smolpack.api.arguments import StrPath, is_remote
from smolpack.api.keys import IdentityLike, public_key, unwrapper
from smolpack.bundle.cipher import Unwrap
from smolpack.catalog.history import (
    Archived,
    checkpoints_between,
    machine_checkpoints,
    read_tags,
    store_checkpoints,
)
from smolpack.catalog.prune import Pruner, decide_what_stays
from smolpack.catalog.retention import Policy, Span, When, make_policy, moment
from smolpack.errors import Error, NotFoundError, UsageError
from smolpack.library.library import Library
from smolpack.library.machines import drop_checkpoints, folder_of, has_machine_or_history
from smolpack.library.trust_store import trusted_keys
from smolpack.machine.record import find_machine
from smolpack.machine.schedule import Origin, ScheduleStore
from smolpack.stores import Address, Store, files, is_address, open_store, parse_address
from smolpack.support import report
from smolpack.support.failures import translated_errors

if TYPE_CHECKING:
    from smolpack.trust.keys import PublicKey

REPOSITORY_FORMS = "Give a repository as HOST/NAME, s3://BUCKET/PREFIX or oci:DIR."


class _Details(msgspec.Struct, frozen=True, kw_only=True):
    """Keyword-only fields, so that a subclass's own fields keep their positions."""

    automatic: bool = False
    command: list[str] | None = None
    tool: str | None = None
    exit_code: int | None = None
    hosts: list[str] | None = None
    signed: bool | None = None
    after_gap: bool | None = None


class CheckpointInfo(_Details, frozen=True):
    """A checkpoint in the history of a machine or a repository.

    If a checkpoint is encrypted and no identity can decrypt it, only the information in its tags is
    known, and `id`, `message`, `machine`, `parent`, `platform` and `has_memory` are None.

    Attributes:
        id: The checkpoint's bundle id.
        created: When it was taken, in RFC 3339 format.
        message: The message that it was given, if any.
        machine: The name of the machine that it was taken from.
        parent: The id of the previous checkpoint, or of the bundle that the machine came from.
        platform: Its platform, such as `linux/amd64`.
        has_memory: Whether it includes the machine's memory.
        encrypted: Whether it is stored encrypted.
        reference: The string to pass to `smolpack.open` or `smolpack.boot`.
        tags: Its tags in the repository.
        automatic: Whether a schedule took it.
        command: The command that `each_exec` took it after, or the arguments of `tool`.
        tool: The MCP tool that it was taken after, unless that ran a command.
        exit_code: The exit code of that command or tool.
        hosts: The hosts that the machine connected to since the step before.
        signed: Whether one of the keys signed it, or None if that was not checked.
        after_gap: Whether its parent is missing, or None if that was not checked.
    """

    id: str | None
    created: str
    message: str | None
    machine: str | None
    parent: str | None
    platform: str | None
    has_memory: bool | None
    encrypted: bool
    reference: str
    tags: list[str]


class KeptCheckpoint(CheckpointInfo, frozen=True):
    """A checkpoint that `smolpack.prune` kept.

    Attributes:
        reasons: Why it was kept. Each is `last`, `daily`, `monthly`, `within`, `encrypted`, `tag
            TAG` or `index TAG`.
    """

    reasons: list[str]


class Pruned(msgspec.Struct, frozen=True):
    """The result of `smolpack.prune`.

    Attributes:
        kept: The checkpoints that were kept.
        removed: The checkpoints that were removed, or that would be removed in a dry run.
        bytes_freed: The space freed in a folder or a bucket. It is None for a dry run, and for a
            machine or a registry, where garbage collection frees the space later.
        dry_run: Whether this was a dry run.
    """

    kept: list[KeptCheckpoint]
    removed: list[CheckpointInfo]
    bytes_freed: int | None
    dry_run: bool


@translated_errors()
def history(
    source: StrPath,
    *,
    since: When | None = None,
    until: When | None = None,
    path: str | None = None,
    verify: bool = False,
    verify_key: StrPath | Sequence[StrPath] | None = None,
    identity: IdentityLike | None = None,
    plain_http: bool = False,
) -> list[CheckpointInfo]:
    """List the checkpoints of a machine or a repository, newest first.

    Args:
        source: A machine's name, a registry repository, `s3://BUCKET/PREFIX`, or a layout folder
            as `oci:DIR` or a `Path`.
        since: List only checkpoints from this time onwards. It is a date, a time, or a duration
            before now, such as `3d`. The default time zone is UTC.
        until: List only checkpoints up to this time, given as for `since`. A date includes that
            whole day.
        path: List only checkpoints in which this guest path differs from the same machine's
            previous checkpoint.
        verify: Check each signature against the trusted keys and this library's key for archives,
            and check the chain of parents. Look at `signed` and `after_gap`, since neither raises.
        verify_key: Do the same with these public keys only.
        identity: The private keys for reading encrypted checkpoints. The default is
            `SMOLPACK_IDENTITY`.
        plain_http: Use HTTP instead of TLS to reach the registry.

    Returns:
        The matching checkpoints.

    Raises:
        UsageError: A date is invalid, or `source` has a tag or a digest.
        NotFoundError: The machine or repository does not exist.
        IdentityError: A checkpoint cannot be decrypted, and is to be compared or verified.
        TransferError: The registry could not be reached, or refused a request.
    """
    if is_remote(source):
        from smolpack.api.elsewhere import addresses

        how = {"verify": verify or None, "verify_key": verify_key, "identity": identity}
        dates = {"since": since, "until": until, "plain_http": plain_http}
        return addresses.list_at(source, CheckpointInfo, "history", path=path, **dates, **how)
    library = Library.default()
    keys = _keys(library, verify_key) if verify or verify_key is not None else None
    listing = list_checkpoints(
        library, source, since, until, identity, plain_http, with_previous=bool(path or keys)
    )
    found = listing.selected
    if path is not None:
        from smolpack.catalog.by_path import changed_in  # slow to import

        with library.in_use():
            found = changed_in(found, listing.every, path)
    if keys is None:
        return list(map(checkpoint_info, found))
    from smolpack.catalog import audit  # slow to import

    gaps = audit.after_gaps(listing.every).intersection(each.reference for each in found)
    if gaps and since is not None:  # after a rollback, a parent may be older
        gaps = audit.after_gaps(
            list_checkpoints(library, source, None, until, identity, plain_http).every
        )
    return [
        CheckpointInfo(**_fields(each), signed=is_signed, after_gap=each.reference in gaps)
        for each, is_signed in zip(found, audit.signed(found, keys), strict=True)
    ]


class Listing(NamedTuple):
    selected: list[Archived]
    every: list[Archived]  # all that were read, newest first
    is_repository: bool


def list_checkpoints(
    library: Library,
    source: StrPath,
    since: When | None,
    until: When | None,
    identity: IdentityLike | None,
    plain_http: bool,
    *,
    with_previous: bool = False,
) -> Listing:
    start = None if since is None else moment(since)
    end = None if until is None else moment(until, end_of_day=True)

    def in_store(
        store: Store, address: Address, end: datetime | None, unwrap: Unwrap
    ) -> list[Archived]:
        cache = _cache_for(library, address)
        return checkpoints_between(
            store,
            start,
            end,
            lambda tagged: store_checkpoints(library, store, address.name, tagged, unwrap, cache),
            with_previous=with_previous,
        )

    def before_recovery(origin: Origin) -> list[Archived]:
        from smolpack.transfer.data_keys import with_kept_keys  # slow to import

        recovered = moment(origin.created)
        if start and start > recovered:
            return []
        store, address = open_repository(
            library, origin.repository, origin.plain_http or plain_http
        )
        unwrap = with_kept_keys(library, address.identity, unwrapper(identity))
        found = in_store(store, address, recovered, unwrap)
        return [
            each
            for each in found
            if each.created <= recovered
            and (each.opened is None or each.lineage.machine == origin.machine)
        ]

    if (name := _machine_meant(library, source)) is None:
        every = in_store(*open_repository(library, source, plain_http), end, unwrapper(identity))
    else:
        every = machine_checkpoints(library, name)
        origin = folder_of(library, name) and ScheduleStore(find_machine(library, name)).origin()
        try:
            with translated_errors():
                earlier = before_recovery(origin) if origin else []
        except Error as error:
            report.note(f"the history before {name} was recovered is left out: {error.message}")
        else:
            known = {each.reference for each in every}
            every += [each for each in earlier if not (each.opened and each.opened.id in known)]
            every.sort(key=lambda each: each.created, reverse=True)
    found = [each for each in every if start is None or start <= each.created]
    return Listing([each for each in found if end is None or each.created <= end], every, not name)


def _keys(library: Library, given: StrPath | Sequence[StrPath] | None) -> "list[PublicKey]":
    from smolpack.api.schedules import library_key  # slow to import

    if given is not None:
        keys = list(map(public_key, [given] if isinstance(given, str | os.PathLike) else given))
    else:
        own = library_key(library, create=False)
        keys = [*trusted_keys(library), *([own.public] if own else [])]
    if not keys:
        raise UsageError("there is no key to verify with", "Pass --verify-key PUBKEY.")
    return keys


@translated_errors()
def prune(
    source: StrPath,
    *,
    keep_last: int | None = None,
    keep_daily: int | None = None,
    keep_monthly: int | None = None,
    keep_within: Span | None = None,
    dry_run: bool = False,
    by_tag: bool = False,
    identity: IdentityLike | None = None,
    plain_http: bool = False,
) -> Pruned:
    """Remove the checkpoints that no retention rule keeps.

    A checkpoint stays if any rule keeps it. The rules apply to each machine's checkpoints
    separately, and days and months are in UTC.

    Args:
        source: A machine's name, a registry repository, `s3://BUCKET/PREFIX`, or a layout folder
            as `oci:DIR` or a `Path`.
        keep_last: Keep this many of the newest checkpoints. With no other rule, 0 keeps none.
        keep_daily: Keep the newest checkpoint of each day, for this many days that have one.
        keep_monthly: Keep the newest checkpoint of each month, for this many months that have one.
        keep_within: Keep every checkpoint within this long of the newest. It is a number of
            seconds, a `timedelta`, or a duration such as `30d`.
        dry_run: Report what would be removed, without removing anything.
        by_tag: Also prune checkpoints that cannot be decrypted. They are dated by their tags, and
            treated as the checkpoints of one machine.
        identity: The private keys for reading encrypted checkpoints. The default is
            `SMOLPACK_IDENTITY`.
        plain_http: Use HTTP instead of TLS to reach the registry.

    Returns:
        The checkpoints that were kept and removed.

    Raises:
        UsageError: No rule was given, a rule is invalid, or `source` has a tag or a digest.
        NotFoundError: The machine or repository does not exist.
        IdentityError: None of the checkpoints can be decrypted, and `by_tag` is not set.
        TransferError: The registry could not be reached, or refused a request.
    """
    policy = make_policy(keep_last, keep_daily, keep_monthly, keep_within)
    if is_remote(source):
        from smolpack.api.elsewhere import addresses

        counts = {"keep_last": keep_last, "keep_daily": keep_daily, "keep_monthly": keep_monthly}
        pruned: Pruned = addresses.call_at(
            source, Pruned, "prune", keep_within=keep_within, dry_run=dry_run, **counts
        )
        return pruned
    library = Library.default()
    store, name = None, _machine_meant(library, source)
    if name is None:
        store, address = open_repository(library, source, plain_http)
        name = address.name
    return prune_checkpoints(
        library, store, name, policy, unwrapper(identity), dry_run=dry_run, by_tag=by_tag
    )


def prune_checkpoints(
    library: Library,
    store: Store | None,
    name: str,
    policy: Policy,
    unwrap: Unwrap,
    *,
    dry_run: bool = False,
    by_tag: bool = False,
    machine: str | None = None,
) -> Pruned:
    """Prune a store, or else the machine `name`. With `machine`, others' are ignored."""
    if store is None:
        every, pruner = machine_checkpoints(library, name), None
    else:
        tagged, cache = read_tags(store, store.tags()), _cache_for(library, parse_address(name))
        every = store_checkpoints(library, store, name, tagged, unwrap, cache)
        every = [each for each in every if machine in (None, each.lineage.machine)]
        pruner = Pruner(store, tagged)

    reasons = decide_what_stays(name, every, policy, pruner, by_tag=by_tag)
    removed = [each for each in every if not reasons[each.reference]]
    freed = None
    if not dry_run:
        if pruner:
            freed = pruner.remove([digest for each in removed[::-1] for digest in each.digests])
        else:
            drop_checkpoints(library, name, [each.reference for each in removed])
    kept = [
        KeptCheckpoint(**_fields(each), reasons=why)
        for each in every
        if (why := reasons[each.reference])
    ]
    return Pruned(kept, list(map(checkpoint_info, removed)), freed, dry_run)


def _machine_meant(library: Library, source: StrPath) -> str | None:
    """Return the machine's name, or None if the source is a repository."""
    if isinstance(source, str):
        if has_machine_or_history(library, source):
            return source
        if source and files.is_layout_folder(Path(source)):
            hint = f"To use the folder, write {parse_address(Path(source)).prefix}{source}"
            raise UsageError(f"there is no machine called {source!r}", hint)
        if not is_address(source):
            raise NotFoundError(
                f"there is no machine called {source!r}, and no checkpoint of one",
                f"Run `smolpack ps` to list machines. {REPOSITORY_FORMS}",
            )
    return None


def open_repository(library: Library, source: StrPath, plain_http: bool) -> tuple[Store, Address]:
    address = parse_address(source).caching_in(library.manifest_cache)
    if tag := address.tag or address.digest:
        raise UsageError(f"{tag} names one bundle, not a repository", f"Write just {address.name}")
    store = open_store(address, plain_http=plain_http)
    if not store.exists():
        raise NotFoundError(f"there is no repository {address.name}")
    return store, address


def _cache_for(library: Library, address: Address) -> Path | None:
    return library.manifest_cache if address.is_remote else None


def checkpoint_info(checkpoint: Archived) -> CheckpointInfo:
    return CheckpointInfo(**_fields(checkpoint))


def _fields(checkpoint: Archived) -> dict[str, Any]:
    opened, lineage = checkpoint.opened, checkpoint.lineage
    step = lineage.step
    return {
        "id": opened and opened.id,
        "created": checkpoint.created.isoformat("T", "milliseconds").replace("+00:00", "Z"),
        "message": lineage.message,
        "machine": lineage.machine,
        "parent": lineage.parent,
        "platform": opened and str(opened.config.platform),
        "has_memory": opened and lineage.memory is not None,
        "encrypted": checkpoint.encrypted,
        "reference": checkpoint.reference,
        "tags": checkpoint.tags,
        "automatic": lineage.automatic,
        "command": step and list(step.command),
        "tool": step and step.tool,
        "exit_code": step and step.exit_code,
        "hosts": step and list(step.hosts),
    }
