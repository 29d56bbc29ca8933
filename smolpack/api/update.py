"""Declares the options of `Machine.update`, and applies them."""

from collections.abc import Sequence

from smolpack.api.arguments import StrPath, check_options, parsed
from smolpack.api.create import check_workspace_key, find_workspace, with_workspace_of
from smolpack.api.machine_options import MachineOptions, checked_ports, parse_flags, read_smolfile
from smolpack.api.resolve import BundleLike, Finder, OpenOptions, refuse_verify_key
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import Admitted, admit
from smolpack.machine.choices import Choices
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.update import Removals, Update
from smolpack.smolfile.syntax import check_cidr, parse_ports


class UpdateOptions(MachineOptions, OpenOptions, total=False):
    """The changes to make to a named machine."""

    bundle: BundleLike | None
    """Switch to this bundle, keeping the workspace, home folders and volumes. A running machine
    restarts."""
    workspace_from: BundleLike | None
    """Take the workspace and home folders from this bundle."""
    workspace_key: StrPath | None
    """A public key that must have signed `workspace_from`."""
    remove_allow_hosts: Sequence[str]
    """Remove these host rules."""
    remove_allow_cidrs: Sequence[str]
    """Remove these address range rules."""
    remove_allow_loopback: Sequence[int]
    """Revoke access to these loopback ports."""
    remove_volumes: Sequence[str]
    """Revoke the volumes at these guest paths."""
    remove_ports: Sequence[str]
    """Stop publishing these ports, each as `[ADDRESS:]HOST:GUEST[/udp]`."""
    remove_secrets: Sequence[str]
    """Revoke the secrets with these names."""
    remove_credentials: Sequence[str]
    """Revoke the credentials with these names."""
    remove_proxy: bool
    """Stop using the proxy."""
    remove_ca: bool
    """Stop trusting the certificates that `ca` gave."""
    remove_labels: Sequence[str]
    """Remove the labels with these keys."""
    discard_edits: bool
    """Remove or replace a staged volume even if its copy has edits that are not synced."""


def update_machine(machine: NamedMachine, options: UpdateOptions) -> None:
    check_options(options, UpdateOptions)
    bundle, workspace = options.get("bundle"), options.get("workspace_from")
    if bundle is None:
        refuse_verify_key(options)
    check_workspace_key(workspace, workspace_key := options.get("workspace_key"))
    library, file = machine.stored.library, read_smolfile(options.get("smolfile"), needed=False)
    update = Update(machine, Choices(library, file, parse_flags(options)), _removals(options))
    if bundle is None and workspace is None:
        update.apply()
        return
    with library.in_use():
        finder = Finder(library, options)
        base = None if bundle is None else admit(library, finder.one(bundle))
        source = None if workspace is None else find_workspace(finder, workspace, workspace_key)

        def combine(saved: OpenedBundle) -> Admitted:
            own = admit(library, saved)
            return with_workspace_of(library, base or own, source or own, own if base else None)

        update.apply_with_new_disks(base, source, combine)


def _removals(options: UpdateOptions) -> Removals:
    parsed(parse_ports, options.get("remove_ports"))
    return Removals(
        parsed(str, options.get("remove_allow_hosts")),
        parsed(check_cidr, options.get("remove_allow_cidrs")),
        checked_ports(options.get("remove_allow_loopback")),
        tuple(each.rstrip("/") for each in parsed(str, options.get("remove_volumes"))),
        parsed(str, options.get("remove_ports")),
        parsed(str, options.get("remove_secrets")),
        options.get("discard_edits", False),
        parsed(str, options.get("remove_labels")),
        parsed(str, options.get("remove_credentials")),
        options.get("remove_proxy", False),
        options.get("remove_ca", False),
    )
