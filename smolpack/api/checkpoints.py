"""Implements `Machine.checkpoint`, `Machine.rollback` and `Machine.restore`."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, cast

import msgspec

from smolpack.api.arguments import StrPath, check_options, check_utf8
from smolpack.api.bundle import Bundle
from smolpack.api.keys import IdentityLike, KeyLike, RecipientsLike, read_recipients, signing_key
from smolpack.api.resolve import BundleLike, Finder, OpenOptions
from smolpack.api.transfers import (
    PushOptions,
    Transfer,
    WriteOptions,
    check_file,
    deliver,
    push_recipients,
    save,
)
from smolpack.bundle.cleartext import inherit_decrypted_mark
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.bundle.signatures.admission import admit, may_resume
from smolpack.errors import UsageError
from smolpack.format.config import MEMORY, Lineage
from smolpack.guest.process import Call
from smolpack.guest.protocol import Program
from smolpack.library.library import Library
from smolpack.machine.checkpoint.take import Freeze, Taken, take
from smolpack.machine.record import MachineStore
from smolpack.machine.schedule import Origin, ScheduleStore
from smolpack.machine.setup import check_recordable
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.stores import Address, open_store, parse_address, parse_destination
from smolpack.support import report
from smolpack.support.text import short_id
from smolpack_registry import oci
from smolpack_registry.errors import UnreachableError
from smolpack_registry.reference import DEFAULT_TAG

if TYPE_CHECKING:
    from smolpack.bundle.diff import Change


class CheckpointOptions(TypedDict, total=False):
    """What a checkpoint includes, and where to send it."""

    message: str | None
    """A description to store in the checkpoint."""
    with_memory: bool
    """Also save the machine's memory, so that its processes can resume."""
    allow_secrets: bool
    """Allow saving memory without encryption, even if the machine has been given secrets."""
    if_changed: bool
    """Reuse the last checkpoint if no file or setting has changed since it was taken."""
    output: StrPath | None
    """Also write the checkpoint to this file."""
    push: StrPath | None
    """Also push the checkpoint here. Without a tag, it is tagged with a timestamp and `latest`."""
    sign_key: "KeyLike | None"
    """Sign with this private key: a file, `env://VARIABLE`, or a `SigningKey`."""
    encrypt_to: RecipientsLike | None
    """Encrypt `output` and `push` to these age or SSH public keys, or files of keys."""
    no_encrypt: bool
    """Push unencrypted, even if the destination or the machine has been encrypted before."""
    identity: IdentityLike | None
    """Private keys that let an encrypted push reuse earlier pushes from another library."""
    plain_http: bool
    """Use HTTP instead of TLS to reach the registry."""


class RollbackOptions(OpenOptions, total=False):
    """How to open and restore the target of a rollback."""

    trust_memory: bool
    """Resume saved memory even if it was neither saved here nor signed by a trusted key."""
    discard: bool
    """Do not checkpoint the current state first. Use this if the disks are too damaged to save."""


class Checkpoint(Bundle):
    """A bundle that records a machine's state, as returned by `Machine.checkpoint`.

    Attributes:
        created (str): When it was taken, in RFC 3339 format.
        parent (str | None): The id of the previous checkpoint, or of the machine's bundle.
        message (str | None): The message that it was given, if any.
        has_memory (bool): Whether it includes the machine's memory.
        changed (bool): False if `if_changed` reused an earlier checkpoint.
        held_ms (float): How long the machine's writes were blocked, in milliseconds.
        reference: Where it was pushed, or None if it was not pushed.
        transfer: The result of the push, or None if it was not pushed.
    """

    def __init__(self, opened: OpenedBundle, *, changed: bool, held_ms: float) -> None:
        super().__init__(opened)
        lineage = cast(Lineage, opened.config.checkpoint)
        self.created, self.parent, self.message = lineage.created, lineage.parent, lineage.message
        self.has_memory = MEMORY in opened.config.parts
        self.changed = changed
        self.held_ms = held_ms
        self.reference: str | None = None
        self.transfer: Transfer | None = None


class Restored(msgspec.Struct, frozen=True):
    """The result of `Machine.restore`.

    Attributes:
        changes: The files that were added, removed or changed in the machine.
        replaced: The id of a checkpoint of the machine as it was before.
    """

    changes: "list[Change]"
    replaced: str


def checkpoint(store: MachineStore, freeze: Freeze, options: CheckpointOptions) -> Checkpoint:
    take_here = partial(take_checked, store, freeze)
    return take_and_write(store.library, partial(ancestors_of, store), take_here, options)


def take_checked(store: MachineStore, freeze: Freeze, message: str | None, **how: Any) -> Taken:
    check_recordable(store.bundle().config, store.record().setup, message or "")
    with store.layers_lock():
        return take(store, freeze, message, **how)


def take_and_write(
    library: Library,
    ancestors: Callable[[], list[OpenedBundle]],
    take_it: Callable[..., Taken],
    options: CheckpointOptions,
) -> Checkpoint:
    check_options(options, CheckpointOptions)
    output, push = options.get("output"), options.get("push")
    destination = None if push is None else parse_destination(push)
    key, recipients = signing_key(options.get("sign_key")), options.get("encrypt_to")
    plain_http = options.get("plain_http", False)
    if read_recipients(recipients) is not None and output is None and destination is None:
        raise UsageError("only a file or a push can be encrypted", "Add -o or --push.")
    check_utf8("the message", options.get("message"))
    if output is not None:
        check_file(output, recipients)
    how = WriteOptions(
        sign_key=key, encrypt_to=recipients, identity=options.get("identity"), plain_http=plain_http
    )
    pushing = cast(PushOptions, {**how, "no_encrypt": options.get("no_encrypt", False)})
    outage = None
    if destination is not None:
        destination = destination.caching_in(library.manifest_cache)
        try:
            audience = push_recipients(ancestors(), destination, pushing)
            pushing["encrypt_to"] = audience.spellings if audience else None
            pushing["no_encrypt"] = audience is None
        except UnreachableError as error:
            outage = error  # the local checkpoint is still worth having
        open_store(destination, write=True, plain_http=plain_http)
    bundle, changed, held_ms = take_it(
        message=options.get("message"),
        with_memory=options.get("with_memory", False),
        allow_secrets=options.get("allow_secrets", False),
        will_encrypt=bool(recipients),
        if_changed=options.get("if_changed", False),
    )
    taken = Checkpoint(bundle, changed=changed, held_ms=held_ms)
    if output is not None:
        save(taken, output, **how)
    if outage:
        raise outage
    if destination is not None:
        push_checkpoint(taken, destination, pushing)
    elif output is None:
        deliver([bundle], None, key)
    return taken


def rollback(
    machine: NamedMachine, bundle: BundleLike, options: RollbackOptions
) -> Checkpoint | None:
    from smolpack.machine.checkpoint.rollback import replace_disks  # slow to import

    check_options(options, RollbackOptions)
    library = machine.stored.library
    with library.in_use():
        finder = Finder(library, options)
        target = admit(library, finder.one(bundle))
        is_vouched = options.get("trust_memory", False) or finder.key is not None
        resumes = may_resume(library, target.bundle, is_vouched=is_vouched)
        target.bundle.pull()
        message = f"before a rollback to {short_id(target.bundle.id)}"
        saved = replace_disks(
            machine,
            None if options.get("discard") else message,
            lambda _: target,
            machine.stored.record().setup,
            resumes=resumes,
        )
    return Checkpoint(saved.bundle, changed=True, held_ms=saved.held_ms) if saved else None


def restore(
    machine: NamedMachine, bundle: BundleLike, paths: Sequence[str], options: OpenOptions
) -> Restored:
    from smolpack.guest.file_client import FileClient  # slow to import
    from smolpack.machine.checkpoint import restore as restoring

    check_options(options, OpenOptions)
    if not paths:
        raise UsageError("no path was given", "To restore everything, use `smolpack rollback`.")
    stored, was_running = machine.stored, machine.is_running()
    volumes = stored.record().setup.grants.volumes
    with stored.library.in_use():
        source = admit(stored.library, Finder(stored.library, options).one(bundle)).bundle
        wanted = restoring.wanted_files(source, paths, volumes)
        with stored.layers_lock():
            message = f"before restoring paths from {short_id(source.id)}"
            saved = take(stored, machine.freeze, message, if_changed=True).bundle
        if changes := restoring.plan(saved, wanted, volumes):
            report.note(f"the previous state is saved in the checkpoint {short_id(saved.id)}")
            inherit_decrypted_mark(saved, source)  # and so every later checkpoint has it
            call = Call(user="0", workdir="/", program=Program.FILE_SERVER)
            stop_after = not (was_running or stored.record().suspended)
            with machine.spawn(call, stop_after=stop_after) as process:
                FileClient(process).order(restoring.orders(changes))
                process.communicate(None, len, len)
    return Restored([each.change for each in changes], saved.id)


def note_origin(stored: MachineStore, bundle: OpenedBundle, *, plain_http: bool) -> None:
    """Let a machine that comes from an archive show that history, and continue with its key."""
    from smolpack.transfer.data_keys import keep_if_vouched  # slow to import

    source, lineage = bundle.source, bundle.config.checkpoint
    if (
        source
        and lineage
        and (source.address.is_remote or os.path.isdir(source.address.path or ""))
    ):
        address = parse_address(source.address.path) if source.address.path else source.address
        origin = Origin(address.name, lineage.machine, lineage.created, plain_http)
        ScheduleStore(stored).set_origin(origin)
        keep_if_vouched(bundle)


def ancestors_of(store: MachineStore) -> list[OpenedBundle]:
    """Return the bundles that decide whether a machine's next checkpoint must be encrypted."""
    bundle, head = store.bundle(), store.record().head
    is_marked = head and head != bundle.id and store.library.is_marked_decrypted(head)
    return [bundle, open_record(store.library, head)] if head and is_marked else [bundle]


def time_tag(taken: Checkpoint) -> str:
    return re.sub("[-:]", "", taken.created)


def push_checkpoint(
    taken: Checkpoint, address: Address, how: PushOptions, *, is_latest: bool = True
) -> None:
    taken.reference = f"{address.name}:{address.tag or time_tag(taken)}"
    taken.transfer = taken.push(taken.reference, **how)
    if address.tag is None and is_latest:
        store = open_store(address, write=True, plain_http=how.get("plain_http", False))
        manifest = store.get_manifest(taken.transfer.digest)
        store.put_manifest(oci.describe(oci.MANIFEST, manifest), manifest, DEFAULT_TAG)
