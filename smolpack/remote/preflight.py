"""Checks a handoff before anything changes, and decides which grants move with the machine."""

import shlex
import socket
from collections.abc import Callable, Iterator
from typing import cast

from msgspec.structs import replace

from smolpack.api.arguments import check_options, parsed
from smolpack.api.machine_options import MachineOptions, parse_flags, read_smolfile
from smolpack.bundle.resolve import open_record
from smolpack.bundle.signatures.signing import kept_signatures
from smolpack.errors import (
    Error,
    LaunchError,
    NotFoundError,
    UnsupportedError,
    UntrustedError,
    UsageError,
)
from smolpack.format.config import decode_config
from smolpack.launcher.host import HostCache, find_qemu, hardware_obstacle, missing_feature
from smolpack.library.library import Library
from smolpack.library.paths import Folder
from smolpack.library.trust_store import OWN_KIT, is_required, kit_sources, trusted_keys
from smolpack.machine.checkpoint.capture import checkpoint_settings
from smolpack.machine.choices import Choices
from smolpack.machine.grants import credential_flag, without_private
from smolpack.machine.host_paths import check_volume_path
from smolpack.machine.host_values import read_host_values
from smolpack.machine.record import StoredMachine, check_free
from smolpack.machine.setup import Grants, Mount, Setup
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.sync.trips import may_sync, synced_volumes
from smolpack.network.host import check_ports_are_free
from smolpack.platforms import host_architecture
from smolpack.remote.protocol import Description, Failed, Plan, Verdict
from smolpack.remote.source import local_network_flags, unchanged_as
from smolpack.remote.state import existing, identity_of, read_state
from smolpack.smolfile.credentials import Credential
from smolpack.smolfile.private_paths import hide_in_settings
from smolpack.smolfile.settings import NO_REQUESTS
from smolpack.smolfile.syntax import parse_ports
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.text import printable, short_id
from smolpack.trust.rules import find_proof

_MOVABLE = ("env", "file")


def check(library: Library, plan: Plan) -> Verdict:
    old = existing(library, plan.name)
    problems: list[Error] = []
    if old is None:
        check_free(library, plan.name)
    elif problems := _failure(check_replaceable, old, plan.source):
        if has_arrived(old, plan):
            late = list(map(Failed.of, _late_flags(library, plan, old)))
            return Verdict(late, True, bool(synced_volumes(old)), knows_network=True)
        old = None  # check the rest as if the name were free
    setup = _setup(library, plan, old)
    problems += _grant_problems(library, plan, setup.grants)
    problems += _platform_problems(library, plan, old, setup)
    problems += _trust_problems(library, plan)
    synced = [each for each in synced_volumes(old) if each in setup.grants.volumes] if old else []
    problems += _sync_problems(plan, setup, old, synced)
    for note in notes_on(plan, setup, synced, is_return=old is not None):
        report.note(printable(note))
    return Verdict(list(map(Failed.of, problems)), awaits_edits=bool(synced), knows_network=True)


def _sync_problems(
    plan: Plan, setup: Setup, old: StoredMachine | None, synced: list[Mount]
) -> Iterator[Error]:
    """Refuse a return that would not apply the edits that the user expects it to."""
    if old is None:
        return
    for mount in synced_volumes(old):
        if mount not in synced:
            yield UsageError(
                f"the volume at {mount.guest} has edits to come back, so it cannot be replaced now",
                f"Omit that -v, and run `smolpack update {plan.name}` after the handoff.",
            )
    writable = [each for each in setup.grants.volumes if may_sync(each)]
    if plan.sync and writable and not (synced or plan.copied):
        yield UsageError(
            f"the destination's {plan.name} was not sent with --volumes sync, so smolpack cannot "
            "merge the edits",
            "Omit --volumes sync, and get the edits with `smolpack extract`.",
        )


def _failure(step: Callable[..., object], *arguments: object, hint: str = "") -> list[Error]:
    try:
        with translated_errors():
            step(*arguments)
    except Error as error:
        return [type(error)(f"at the destination, {error.message}", hint) if hint else error]
    return []


def _setup(library: Library, plan: Plan, old: StoredMachine | None) -> Setup:
    before = old.record().setup if old else None
    options = options_for(plan, before.grants if before else None)
    check_options(options, MachineOptions)
    choices = Choices(
        library, read_smolfile(options.get("smolfile"), needed=False), parse_flags(options)
    )
    return choices.apply(before or Setup(), None)


def _late_flags(library: Library, plan: Plan, arrived: StoredMachine) -> Iterator[Error]:
    """Reject new flags on a rerun, which only finishes the handoff and would ignore them."""
    held = arrived.record().setup
    wanted = _setup(library, replace(plan, carry_grants=False), arrived)
    same = {"init": (), "requests": NO_REQUESTS}  # these do not show what the machine has
    if (
        replace(wanted, settings=replace(wanted.settings, **same))
        != replace(held, settings=replace(held.settings, **same))
        or any(each.name in plan.remove_secrets for each in held.grants.secrets)
        or any(each.name in plan.remove_credentials for each in held.grants.credentials)
        or any(each in plan.remove_ports for each in held.grants.ports)
    ):
        yield UsageError(
            "the machine is already at the destination, so these flags would be ignored",
            f"Omit the flags, and run `smolpack update {plan.name}` at the destination.",
        )


def _grant_problems(library: Library, plan: Plan, grants: Grants) -> Iterator[Error]:
    yield from secrets_withheld(plan, grants)
    for secret in grants.secrets:
        if secret.name not in plan.remove_secrets:
            alone = Grants(grants.volumes, secrets=(secret,))
            yield from _failure(read_host_values, library, alone, hint=secret_hint(secret.name))
    for each in grants.credentials:
        if each.name not in plan.remove_credentials:
            alone = Grants(grants.volumes, credentials=(each,))
            yield from _failure(read_host_values, library, alone, hint=credential_hint(each))
    alone = Grants(grants.volumes, proxy=grants.proxy, ca=grants.ca)
    yield from _failure(read_host_values, library, alone, hint="Pass another --proxy or --ca.")
    if grants.ssh_agent:
        hint = "Your SSH agent is not forwarded. Pass --no-ssh-agent to run without an agent."
        yield from _failure(read_host_values, library, Grants(ssh_agent=True), hint=hint)
    for volume in grants.volumes:
        yield from _failure(
            check_volume_path, volume, hint=f"Choose a folder with -v FOLDER:{volume.guest}."
        )
    # On one host, the source's own ports will be free once it has stopped.
    freed = plan.source.ports if plan.source.host == socket.gethostname() else []
    for port in grants.ports:
        if port not in plan.remove_ports and not (plan.source.running and port in freed):
            hint = f"Choose another port with -p, or drop it with --remove-port {port}."
            yield from _failure(check_ports_are_free, [parse_ports(port)], hint=hint)


def _platform_problems(
    library: Library, plan: Plan, old: StoredMachine | None, setup: Setup
) -> Iterator[Error]:
    guest = decode_config(plan.onto.config).architecture if plan.onto else plan.source.architecture
    host, former = host_architecture(), old and old.bundle().config.architecture
    if guest != host and not (plan.onto or plan.emulate or guest == former):
        head = old and former == host and old.record().head
        onto = f"--onto {short_id(head)} (the earlier copy)" if head else "--onto BUNDLE"
        yield UnsupportedError(
            f"the machine is {guest}, and the destination is {host}",
            f"Pass {onto} to move the workspace and home folders to a native bundle, or --emulate "
            "to run the machine unchanged, but slowly.",
        )
        return
    if guest != host and plan.onto:
        report.note(f"the --onto bundle is {guest}, so this {host} host will emulate it")
    try:
        qemu = find_qemu(guest, HostCache(library.folder(Folder.HOST_CACHE)))
    except LaunchError as error:
        yield LaunchError(f"at the destination, {error.message}", error.hint)
        return
    if lack := missing_feature(
        qemu, shares=any(each.use_9p for each in setup.grants.volumes), network=False
    ):
        yield LaunchError(f"at the destination, {lack.problem}", lack.remedy)
    if setup.accel == "hardware" and (obstacle := hardware_obstacle(guest, qemu)):
        yield LaunchError(
            f"the destination cannot run the machine in hardware: {obstacle.problem}",
            obstacle.remedy,
        )


def _trust_problems(library: Library, plan: Plan) -> Iterator[Error]:
    if plan.same_library or not is_required(library):
        return
    keys, source = trusted_keys(library), plan.source
    will_be_signed = plan.signer in [key.fingerprint for key in keys]
    as_signed = None if plan.copied or source.staged else source.checkpoint
    if not (will_be_signed or (as_signed and find_proof(as_signed, source.signatures, keys))):
        why = "does not trust the key of --sign-key" if plan.signer else "needs a signature"
        yield UntrustedError(
            f"`trust require` is on at the destination, which {why}",
            "Pass --sign-key with a key that was added at the destination with `smolpack trust "
            "add`.",
        )
    if (onto := plan.onto) and not (
        (will_be_signed and plan.signs_onto)
        or OWN_KIT in kit_sources(library, onto.id)
        or find_proof(onto.id, onto.signatures + kept_signatures(library, onto.id), keys)
    ):
        yield UntrustedError(
            "`trust require` is on at the destination, and no trusted key signed the --onto bundle",
            "Sign the bundle with `smolpack sign`. --sign-key signs it only if it is on this host.",
        )


def has_arrived(stored: StoredMachine, plan: Plan) -> bool:
    """Return whether an earlier run delivered the source's current state, and it is still there."""
    state, source = read_state(stored), plan.source
    is_same = source.checkpoint and state.seen.get(source.identity) == source.checkpoint
    is_whole = state.bundle == stored.record().bundle and state.arriving is None
    has_volumes = all(
        state.copied.get(each) == source.contents.get(each, "") for each in plan.copied
    )
    is_onto = plan.onto is None or plan.onto.id == state.onto
    return bool(is_same) and is_whole and has_volumes and is_onto


def check_replaceable(stored: StoredMachine, source: Description) -> None:
    """Raise unless the machine is stopped and has no changes that the source is missing."""
    name, state = stored.name, read_state(stored)
    if identity_of(stored) == source.identity:
        raise UsageError(f"FROM and TO are the same machine, {name}")
    is_running = NamedMachine(stored).is_running() or stored.record().suspended is not None
    arriving = state.arriving
    was_interrupted = arriving is not None and arriving.sender == source.identity
    if (
        arriving
        and was_interrupted
        and arriving.started == stored.status().started
        and not is_running
    ):
        return
    left_as = source.seen.get(identity_of(stored))
    landed_as = state.landed if source.identity == state.sender else None
    if not (left_as or landed_as or was_interrupted):
        if source.identity in state.seen:
            raise Error(
                f"the destination's {name} was updated from a third machine, so it may have "
                "changes that the source is missing",
                f"Choose another name to keep both, or run `smolpack rm {name}` at the "
                "destination.",
            )
        raise Error(
            f"the destination has a machine called {name}, which is not the one being handed off",
            f"Choose another name, or remove that one with `smolpack rm {name}`.",
        )
    if unchanged_as(stored) not in {left_as, landed_as} - {None}:
        raise _changed(stored, left_as, landed_as)
    if is_running:
        raise Error(f"the destination's {name} is running", f"Run `smolpack stop {name}` there.")


def _changed(stored: StoredMachine, *checkpoints: str | None) -> Error:
    name, library = stored.name, stored.library
    held = next((each for each in checkpoints if each and library.has(each)), None)
    undo = f"`smolpack rm {name}`"
    if held:
        settings, _ = checkpoint_settings(stored.record(), stored.bundle().config)
        if settings == hide_in_settings(open_record(library, held).config.settings):
            undo = f"`smolpack rollback {name} {short_id(held)}`"
        else:  # a rollback would keep the changed settings
            undo += f". If only its settings changed, `smolpack update {name}` can change them back"
    return Error(
        f"the destination's {name} has changed since the last handoff",
        f"Choose another name to keep both, or discard the changes at the destination with {undo}.",
    )


def options_for(plan: Plan, old: Grants | None) -> MachineOptions:
    """Combine the user's flags with the grants that move. `old` is a replaced machine's grants."""
    options = cast(MachineOptions, dict(plan.options))
    if not plan.carry_grants:
        return options
    source = plan.source
    settled = {*plan.remove_secrets, *(each.name for each in (old or Grants()).secrets)}
    given = options.get("secrets") or ()
    carried = (
        each for each in source.secrets if each.source in _MOVABLE and each.name not in settled
    )
    options["secrets"] = [*(f"{each.name}={each.source}:{each.key}" for each in carried), *given]
    flagged = parse_flags(options).settings.requests.credentials
    settled = {
        *plan.remove_credentials,
        *(e.name for e in (*flagged, *(old or Grants()).credentials)),
    }
    sourced = {each.partition("=")[0] for each in given}
    options["credentials"] = [
        *(
            each
            for each in source.credentials
            if each.name not in settled
            and (each.secret_name in sourced or (each.source and each.source.source in _MOVABLE))
        ),
        *(options.get("credentials") or ()),
    ]
    if old is None:
        flags = options.get("ports") or ()
        taken = {each.target for each in parsed(parse_ports, [*flags, *plan.remove_ports])}
        options["ports"] = [
            *(p for p in source.ports if parse_ports(p).target not in taken),
            *flags,
        ]
        if options.get("ssh_agent") is None:
            options["ssh_agent"] = source.ssh_agent
        if options.get("docker_socket") is None:
            options["docker_socket"] = source.docker_socket
    return options


def secrets_withheld(plan: Plan, grants: Grants) -> Iterator[Error]:
    settled = {*plan.remove_secrets, *(each.name for each in grants.secrets)}
    for name in sorted({each.name for each in plan.source.secrets} - settled):
        yield NotFoundError(
            f"the machine has the secret {name}, which the destination has not granted",
            secret_hint(name),
        )
    settled = {*plan.remove_credentials, *(each.name for each in grants.credentials)}
    for each in plan.source.credentials:
        if each.name not in settled:
            yield NotFoundError(
                f"the destination has not granted the machine's credential {each.name}",
                f"Pass --credential {shlex.quote(credential_flag(each))}. {credential_hint(each)}",
            )


def credential_hint(credential: Credential) -> str:
    return (
        "A credential's value is never sent. Say where the destination can find it with --secret "
        f"{credential.secret_name}=file:PATH, or drop it with "
        f"--remove-credential {credential.name}."
    )


def secret_hint(name: str) -> str:
    return (
        "A secret's value is never sent. Say where the destination can find it with "
        f"--secret {name}=file:PATH or env:VARIABLE, or drop it with --remove-secret {name}."
    )


def notes_on(plan: Plan, setup: Setup, synced: list[Mount], *, is_return: bool) -> Iterator[str]:
    source, grants = plan.source, setup.grants
    theirs, ours = without_private(source.settings.network), without_private(setup.settings.network)
    if is_return and theirs != ours:
        yield f"{plan.name} keeps its old network rules, which differ from the source's"
    held = local_network_flags(setup)
    for flag in source.neighbours:
        if flag not in held:
            yield f"{flag} is dropped, because it would reach something else on another host"
    settled = {parse_ports(each).target for each in (*grants.ports, *plan.remove_ports)}
    for port in source.ports:
        if parse_ports(port).target not in settled:
            yield f"the port {port} is dropped; pass -p to publish it"
    if source.ssh_agent and not grants.ssh_agent and plan.options.get("ssh_agent") is None:
        yield "the SSH agent is dropped; pass --ssh-agent to grant the destination's agent"
    if source.docker_socket and not grants.docker_socket and "docker_socket" not in plan.options:
        yield "the Docker socket is dropped; pass --docker-socket to open it at the destination"
    if plan.sync and not (is_return or plan.copied):
        yield f"{plan.name} is a new machine, so no edits are applied to a folder"
    for mount in grants.volumes:
        if mount.guest not in source.volumes and mount not in synced:
            yield (
                f"the volume at {mount.guest} hides any files at that path on the machine's own "
                "disk; use `smolpack extract` to get them from its checkpoint"
            )
