"""Implements `smolpack.handoff`: checks both ends, then runs the steps in a resumable order."""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Literal, TypeAlias, Unpack, get_args

import msgspec
from msgspec.structs import replace

from smolpack.api.arguments import check_options, parsed
from smolpack.api.env_files import with_env_files
from smolpack.api.keys import KeyLike, signing_key
from smolpack.api.machine_options import MachineOptions
from smolpack.api.resolve import BundleHandle, BundleLike, opened_of
from smolpack.bundle.signatures.signing import canonical_manifest
from smolpack.errors import Error, NotFoundError, UnsupportedError, UsageError
from smolpack.format.config import KIT_PARTS, MEMORY, decode_config
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.limits import MAX_SIGNATURES
from smolpack.machine.grants import guest_path
from smolpack.machine.sync.apply import Synced
from smolpack.remote import protocol
from smolpack.remote.calls import plain_options
from smolpack.remote.endpoints import Endpoint, connect, parse_endpoint
from smolpack.remote.kubernetes.machine import kept_listed, with_volume
from smolpack.remote.peer import LocalEnd
from smolpack.remote.protocol import Done, Offer, Plan, Volumes
from smolpack.remote.remote_end import RemoteEnd, send_bundle
from smolpack.remote.stream import HANDOFF
from smolpack.smolfile.syntax import parse_ports, parse_volume
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.text import printable
from smolpack.support.threads import on_cancel
from smolpack.trust.rules import sign_documents

if TYPE_CHECKING:
    from smolpack.trust.keys import SigningKey


End: TypeAlias = LocalEnd | RemoteEnd
VolumeContents = Literal["copy", "omit", "sync"]

_ATTEMPTS = 3  # the source may be started again while it is being sent


class Move:
    def __init__(
        self,
        source: End,
        destination: End,
        endpoints: tuple[Endpoint, Endpoint],
        plan: Plan,
        key: "SigningKey | None",
        *,
        discard_edits: bool,
        awaits_edits: bool,
    ) -> None:
        self._discard_edits, self._awaits_edits = discard_edits, awaits_edits
        self._source, self._destination, self._plan, self._key = source, destination, plan, key
        self._name, to = endpoints[0].name, endpoints[1]
        # A bare name would mean nothing on the source's host.
        is_return = endpoints[0].host and not to.host
        self._to = f"{to.name} on {socket.gethostname()}" if is_return else to.text
        self.checkpoint: str | None = None
        self.bytes_moved = self.bytes_moved_stopped = 0
        self.left_behind: list[str] = []
        self.synced: Synced | None = None

    def carry_out(self, onto_from: End | None) -> None:
        plan = self._plan
        if onto_from and plan.onto:
            self._send(onto_from, plan.onto, sign=plan.signs_onto)
        # A running machine's disk has its staged copies, which may not be meant to travel.
        if plan.source.running and set(plan.source.staged).issubset(plan.copied):
            report.step(f"Copying {self._name}")
            self._copy_early()
        early = self.bytes_moved
        try:
            self._send_until_marked()
        except KeyboardInterrupt:
            report.note(
                f"{self._name} may be stopped; run the same command again to finish the handoff"
            )
            raise
        self.bytes_moved_stopped = self.bytes_moved - early
        self._start()

    def conclude(self) -> None:
        """Finish a handoff whose machine reached the destination in an earlier run."""
        self.checkpoint = self._plan.source.checkpoint
        if not self._mark():
            raise Error(
                f"{self._name} was started during the handoff", "Run the same command again."
            )
        self._start()

    def _copy_early(self) -> None:
        offer, onto = self._save(stop=False), self._plan.onto
        self._send(self._source, offer)
        disks = ["workspace"] if onto else list(WRITABLE_DISKS)
        self._destination.ask(protocol.Unpack(offer.id, disks), Done)
        self._destination.ask(protocol.Unpack((onto or offer).id, [*KIT_PARTS, "rootfs"]), Done)

    def _send_until_marked(self) -> None:
        for _ in range(_ATTEMPTS):
            try:
                self._send_the_rest()
            except Error:
                with suppress(Error), translated_errors():
                    self._source.ask(protocol.Finish(self._name, restart=True), Done)
                raise
            if self._mark():
                return
            report.note(f"{self._name} was started again during the handoff, and may have changed")
        raise Error(
            f"something keeps starting {self._name}, so it has not been handed off",
            "Stop whatever is running commands in the machine, and run the same command again.",
        )

    @translated_errors()
    def _send_the_rest(self) -> None:
        offer = self._save(stop=True)
        self.checkpoint = offer.id
        if self._plan.copied or self._plan.source.staged:
            self._survey_volumes()
            request = protocol.CopyVolumes(self._name, offer.id, self._plan.copied, self._plan.sync)
            offer = self._source.ask(request, Offer)
        # Our signature would let the memory be resumed, and QEMU's migration code is not hardened.
        if MEMORY in decode_config(offer.config).parts:
            raise protocol.broken("it offered saved memory")
        self._send(self._source, offer, sign=True)
        arrival = protocol.Arrive(self._plan, self.checkpoint, offer.id)
        arrived = self._destination.ask(arrival, protocol.Arrived)
        self.left_behind = list(map(printable, arrived.left_behind))

    def _survey_volumes(self) -> None:
        """Fingerprint the volumes again, since the machine could write to them until it stopped."""
        source = self._plan.source
        others = [each for each in source.volumes if each not in self._plan.copied]
        # The check for edits ran before the handoff began.
        request = protocol.Describe(self._name, "copy", others, True, self._plan.sync)
        now = self._source.ask(request, protocol.Description)
        self._plan = replace(self._plan, source=replace(source, contents=now.contents))

    def _save(self, *, stop: bool) -> Offer:
        request = protocol.Save(self._name, self._to, stop, self._plan.sync, self._discard_edits)
        return self._source.ask(request, Offer)

    def _mark(self) -> bool:
        assert self.checkpoint is not None
        request = protocol.Mark(self._name, self._to, self.checkpoint)
        return self._source.ask(request, protocol.Marked).unchanged

    def _start(self) -> None:
        """Start the destination. The source must be marked first, so the two never run together."""
        if self._awaits_edits:
            self._apply_edits()
        if self._plan.source.running:
            try:
                self._destination.ask(protocol.Start(self._plan.name), Done)
            except Error as error:
                raise type(error)(
                    f"the machine has been handed off, but not started: {error.message}",
                    error.hint or "Run the same command to try again.",
                ) from None
        self._source.ask(protocol.Finish(self._name), Done)

    def _apply_edits(self) -> None:
        try:
            applied = self._destination.ask(protocol.ApplyEdits(self._plan.name), protocol.Applied)
        except Error as error:
            raise type(error)(
                f"the machine has been handed off, but its edits are not applied: {error.message}",
                error.hint or "Run the same command to try again.",
            ) from None
        self.synced = applied.synced

    def _send(self, sender: End, offer: Offer, *, sign: bool = False) -> None:
        if sign and self._key:
            manifest = canonical_manifest(offer.config)
            ours = sign_documents(self._key, offer.id, [manifest])
            offer = replace(offer, signatures=[ours, *offer.signatures][:MAX_SIGNATURES])
        self.bytes_moved += send_bundle(offer, sender.fetch, self._destination)


class HandoffOptions(MachineOptions, total=False):
    """Machine options for a handoff. Paths refer to the destination host, except `env_file`."""

    remove_secrets: Sequence[str]
    """The names of secrets to drop at the destination. The source keeps them."""
    remove_credentials: Sequence[str]
    """The names of credentials to drop at the destination. The source keeps them."""
    remove_ports: Sequence[str]
    """The published ports to drop at the destination, each as `HOST:GUEST`."""


class HandedOff(msgspec.Struct, frozen=True):
    """The result of a handoff.

    Attributes:
        source: The source, as it was given.
        destination: The destination, as it was given.
        checkpoint: The id of the checkpoint of the source's final state, or None after a dry run.
        started: Whether the destination was started, or would be after a dry run.
        bytes_moved: The number of bytes that were sent.
        bytes_moved_stopped: The part of `bytes_moved` that was sent after the source stopped.
        left_behind: The files that `onto` did not move, as lines for display.
        synced: The edits that came back to volumes that were sent with `"sync"`, or None if there
            are no such volumes, or after a dry run. A conflict is not an error, so check for one.
    """

    source: str
    destination: str
    checkpoint: str | None
    started: bool
    bytes_moved: int = 0
    bytes_moved_stopped: int = 0
    left_behind: list[str] = []
    synced: Synced | None = None


@translated_errors()
def handoff(
    source: str,
    destination: str,
    *,
    volume_contents: VolumeContents | None = None,
    discard_edits: bool = False,
    onto: BundleLike | None = None,
    emulate: bool = False,
    dry_run: bool = False,
    sign_key: "KeyLike | None" = None,
    plain_http: bool = False,
    **options: Unpack[HandoffOptions],
) -> HandedOff:
    """Move a named machine to another host or to a cluster, or bring it back.

    The source is stopped, but not deleted. If it was running, the destination is started. To finish
    an interrupted handoff, repeat the call.

    Args:
        source: The name of a local machine, `ssh://[USER@]HOST[:PORT]/NAME`, or
            `k8s://NAMESPACE/NAME`.
        destination: Where to move the machine, in the same form as `source`.
        volume_contents: `"copy"` copies the contents of the volumes to the machine's own disk, and
            `"sync"` also applies the edits to the folders when the machine returns. `"omit"` leaves
            them behind. This is the command's `--volumes`.
        discard_edits: Let `"copy"` or `"sync"` overwrite edits that were made to an earlier copy of
            a volume.
        onto: Move only the workspace and home folders, and put them on this bundle.
        emulate: Run the machine under emulation if the destination has another architecture.
        dry_run: Only check for problems.
        sign_key: Sign the machine's checkpoint with this private key, on the local host.
        plain_http: Connect to the registry of `onto` without TLS.
        **options: Settings and grants, which apply at the destination.

    Returns:
        The final checkpoint and the number of bytes sent.

    Raises:
        UsageError: The arguments are invalid, or conflict with each other.
        TransferError: The SSH login failed, or the connection was lost.
        Error: The checks before the handoff found problems. A single error lists them all.
    """
    check_options(options, HandoffOptions)
    if volume_contents not in (None, *get_args(VolumeContents)):
        raise UsageError(f"volume_contents must be copy, sync or omit, not {volume_contents!r}")
    if discard_edits and volume_contents not in ("copy", "sync"):
        raise UsageError("--discard-edits needs --volumes copy or --volumes sync")
    if onto is not None and emulate:
        raise UsageError("--onto cannot be used with --emulate")
    endpoints = parse_endpoint(source), parse_endpoint(destination)
    options["env"] = with_env_files(options.get("env"), options.pop("env_file", None))
    key, flags = signing_key(sign_key), plain_options(options)
    remove_secrets = list(parsed(str, flags.pop("remove_secrets", None)))
    remove_ports = list(parsed(str, flags.pop("remove_ports", None)))
    remove_credentials = list(parsed(str, flags.pop("remove_credentials", None)))
    parsed(parse_ports, remove_ports)
    regranted = [guest_path(v) for v in parsed(parse_volume, flags.get("volumes")) if v.host]
    with ExitStack() as stack:
        here = stack.enter_context(closing(LocalEnd()))
        sender = _open(endpoints[0], stack) or here
        # A refused handoff leaves no volume behind, but an interrupted one keeps what was sent.
        until_checked = stack.enter_context(ExitStack())
        can_ask = until_checked.enter_context(with_volume(endpoints[1], dry_run=dry_run))
        receiver = (_open(endpoints[1], stack) or here) if can_ask else None
        is_sync = volume_contents == "sync"
        mode: Volumes | None = "copy" if volume_contents == "sync" else volume_contents
        describe = protocol.Describe(endpoints[0].name, mode, regranted, discard_edits, is_sync)
        machine = sender.ask(describe, protocol.Description)
        volumes = [each for each in machine.volumes if each not in regranted]
        problems = [each.error() for each in machine.problems]
        if volumes and volume_contents is None:
            problems.append(_undecided(volumes))
        if volumes and is_sync and not machine.can_sync:
            problems.append(_cannot_sync(source))
        if receiver is None:
            if problems:
                raise _all_of(problems)
            report.note(f"{destination} has no volume yet, so only the source was checked")
            return HandedOff(source, destination, None, machine.running)
        base, holder = (None, None) if onto is None else _find(onto, here, receiver, plain_http)
        plan = protocol.Plan(
            endpoints[1].name,
            replace(machine, problems=[]),  # the problems name files on the source's host
            carry_grants=sender is here,
            same_library=sender is receiver,
            options=flags,
            remove_secrets=remove_secrets,
            remove_ports=remove_ports,
            copied=volumes if mode == "copy" else [],
            onto=base,
            emulate=emulate,
            signer=key.fingerprint if key else None,
            # A peer must not get our signature on a bundle of its own choosing.
            signs_onto=key is not None and holder is here,
            sync=is_sync,
            remove_credentials=remove_credentials,
        )
        verdict = receiver.ask(plan, protocol.Verdict)
        if is_sync and not volumes and verdict.awaits_edits is None:
            problems.append(_cannot_sync(destination))
        if not verdict.knows_network and _has_newer_network(plan):
            problems.append(
                UnsupportedError(
                    f"the smolpack of {destination} is too old for the machine's credentials or "
                    "network rules",
                    "Upgrade smolpack there.",
                )
            )
        if problems := problems + [each.error() for each in verdict.problems]:
            raise _all_of(problems)
        until_checked.close()
        for each in () if dry_run else endpoints:
            stack.enter_context(kept_listed(each))
        move = Move(
            sender,
            receiver,
            endpoints,
            plan,
            key,
            discard_edits=discard_edits,
            awaits_edits=bool(verdict.awaits_edits),
        )
        if verdict.has_arrived:
            report.note(f"{source} is already at {destination}")
            if not dry_run:
                move.conclude()
        elif not dry_run:
            move.carry_out(holder)
    return HandedOff(
        source=source,
        destination=destination,
        checkpoint=move.checkpoint,
        started=machine.running,
        bytes_moved=move.bytes_moved,
        bytes_moved_stopped=move.bytes_moved_stopped,
        left_behind=move.left_behind,
        synced=move.synced,
    )


def _open(endpoint: Endpoint, stack: ExitStack) -> RemoteEnd | None:
    if endpoint.host is None:
        return None
    stream = stack.enter_context(closing(connect(endpoint, HANDOFF)))
    on_cancel(stream.kill)
    return RemoteEnd(stream, endpoint.label)


def _has_newer_network(plan: Plan) -> bool:
    network = plan.source.settings.network
    names = {each.name for each in plan.source.credentials}.difference(plan.remove_credentials)
    return bool(names or (network and (network.check_sni or network.names_ports)))


def _find(onto: BundleLike, here: LocalEnd, receiver: End, plain_http: bool) -> tuple[Offer, End]:
    """Find the `onto` bundle, locally and then at the destination, preferring a native one."""
    if isinstance(onto, BundleHandle):
        return here.offer(opened_of(onto)), here
    text = os.fspath(onto)
    native = receiver.ask(protocol.Greet(), protocol.Host).architecture
    misses = []
    for platform in (native, None):
        for end in dict.fromkeys([here, receiver]):
            try:
                request = protocol.Find(text, {"platform": platform, "plain_http": plain_http})
                return end.ask(request, Offer), end
            except NotFoundError as error:
                misses.append(error)
    raise misses[0]


def _undecided(volumes: list[str]) -> UsageError:
    return UsageError(
        f"the machine has volumes, which are folders on its host: {printable(', '.join(volumes))}",
        "Pass --volumes copy to copy their contents to the machine's own disk, --volumes sync to "
        "also bring the edits back, --volumes omit to leave them behind, or -v FOLDER:PATH to "
        "mount a folder on the destination host.",
    )


def _cannot_sync(endpoint: str) -> UnsupportedError:
    return UnsupportedError(
        f"the smolpack at {endpoint} is too old for --volumes sync",
        "Upgrade smolpack on that host, or pass --volumes copy.",
    )


def _all_of(problems: list[Error]) -> Error:
    if len(problems) == 1:
        return problems[0]
    kinds = set(map(type, problems))
    lines = [f"- {each.message}" + (f"\n  {each.hint}" if each.hint else "") for each in problems]
    kind: type[Error] = kinds.pop() if len(kinds) == 1 else Error
    return kind("\n".join([f"{len(problems)} problems prevent the handoff:", *lines]))
