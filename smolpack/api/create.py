"""Creates or boots a machine from a bundle, an image or a Smolfile."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Unpack

from msgspec.structs import replace

from smolpack.api.arguments import StrPath, check_options, check_utf8, is_remote
from smolpack.api.commands import Command, words_of
from smolpack.api.machine import Machine
from smolpack.api.machine_options import MachineOptions, parse_flags, read_smolfile
from smolpack.api.resolve import BundleLike, Finder, OpenOptions, refuse_verify_key
from smolpack.bundle.signatures.admission import Admitted, admit, may_resume
from smolpack.errors import UsageError
from smolpack.library.library import Library, cache_limit
from smolpack.machine.choices import Choices
from smolpack.machine.ephemeral import EphemeralMachine, start_machine
from smolpack.machine.host_paths import check_volume_path, record_exposure
from smolpack.machine.host_values import check_host_values, read_host_values
from smolpack.machine.layers import new_chains
from smolpack.machine.provisioning import initialise, prepare_workload
from smolpack.machine.record import Record, add_machine, check_free
from smolpack.machine.setup import Setup, check_recordable
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.platforms import parse_platform
from smolpack.support import report
from smolpack.support.failures import translated_errors

if TYPE_CHECKING:
    from smolpack.api.bundle import Bundle
    from smolpack.transfer.read_hints import Recording


def find_workspace(finder: Finder, bundle: BundleLike, key: StrPath | None) -> Admitted:
    admitted = admit(finder.library, finder.for_workspace(key).one(bundle))
    if key is None and finder.key is not None:
        report.note(
            "the workspace was not verified, because --verify-key covers only the bundle; "
            "--workspace-key verifies it"
        )
    return admitted


def check_workspace_key(bundle: BundleLike | None, key: StrPath | None) -> None:
    """Reject a key that would be ignored, since the user would assume that it was checked."""
    if key is not None and bundle is None:
        raise UsageError("--workspace-key needs --workspace-from")


def with_workspace_of(
    library: Library, base: Admitted, workspace_source: Admitted, machine: Admitted | None = None
) -> Admitted:
    """Rebase a workspace onto `base`. The caller must hold `library.in_use()`."""
    from smolpack.builder.rebase.assemble import rebase  # slow to import

    rebased = rebase(base.bundle, workspace_source.bundle, machine.bundle if machine else None)
    for each in rebased.left_behind:
        report.note(f"stays behind: {each}")
    return admit(library, rebased.bundle)


class BootOptions(MachineOptions, OpenOptions, total=False):
    """What a new machine starts from."""

    image: StrPath | None
    """An image to use instead of a bundle. It is built first if it has changed."""
    workspace_from: BundleLike | None
    """Take the workspace and home folders from this bundle, which may be of any architecture."""
    workspace_key: StrPath | None
    """A public key that must have signed `workspace_from`. `verify_key` covers only the bundle."""
    trust_memory: bool
    """Resume saved memory even if it was neither saved here nor signed by a trusted key."""


class Prepared(NamedTuple):
    admitted: Admitted
    setup: Setup
    resumes: bool
    commit: Callable[[], None]  # call this after the last check that can fail


def create_machine(
    bundle: BundleLike | None,
    name: str,
    command: Command | None,
    options: BootOptions,
    *,
    will_start: bool = False,
) -> NamedMachine:
    library = Library.default()
    check_free(library, name)
    check_utf8("the command", *words_of(command or ()))
    with _in_use(library, bundle):
        admitted, setup, resumes, commit = prepare(library, bundle, command, options)
        if will_start:
            check_host_values(library, setup.grants)
        opened = admitted.bundle
        opened.pull()  # the machine must be able to start without the bundle's source
        settings = setup.over(opened.config.settings)

        def fill(folder: Path) -> Record:
            disks = new_chains(folder, opened, settings)
            return Record.of(opened, setup, disks, resumes=resumes)

        stored = add_machine(library, name, fill)
        commit()
        if opened.source and opened.config.checkpoint:
            from smolpack.api.checkpoints import note_origin  # few machines come from an archive

            note_origin(stored, opened, plain_http=options.get("plain_http", False))
        record_exposure(library, setup.grants.volumes)
        return NamedMachine(stored)


def create_remote(
    bundle: BundleLike | None,
    address: str,
    command: Command | None,
    options: BootOptions,
    *,
    will_start: bool = False,
) -> Machine:
    from smolpack.api.elsewhere import addresses

    machine = addresses.machine_at(address)
    machine.create_from(bundle, command, options, will_start=will_start)
    return machine


def build_project(options: BootOptions) -> "Bundle":
    """Build the image or the Smolfile for a machine on another host, unless it is unchanged."""
    with _in_use(library := Library.default(), None):
        bundle, choices, _ = _build(library, options)
    choices.commit()
    return bundle


def _in_use(library: Library, bundle: BundleLike | None) -> AbstractContextManager[None]:
    """Block `gc`. If there may be a build, first trim its cache, which needs the library alone."""
    if bundle is None:
        from smolpack.library import step_cache  # most boots build nothing

        step_cache.trim(library, cache_limit())
    return library.in_use()


def prepare(
    library: Library,
    bundle: BundleLike | None,
    command: Command | None,
    options: BootOptions,
    *,
    cold: bool = False,
) -> Prepared:
    """Find or build the bundle, and choose the setup. The caller must hold `library.in_use()`."""
    check_options(options, BootOptions)
    if bundle is not None and options.get("image") is not None:
        raise UsageError("give a bundle or an image, not both")
    if bundle is None:
        refuse_verify_key(options)
    workspace, workspace_key = options.get("workspace_from"), options.get("workspace_key")
    check_workspace_key(workspace, workspace_key)
    if bundle is None:
        bundle, choices, finder = _build(library, options)
    else:
        file = read_smolfile(options.get("smolfile"), needed=False)
        choices, finder = Choices(library, file, parse_flags(options)), Finder(library, options)
    admitted, resumes = admit(library, finder.one(bundle)), False
    if workspace is not None:
        source = find_workspace(finder, workspace, workspace_key)
        admitted = with_workspace_of(library, admitted, source)
    elif not cold:
        is_vouched = options.get("trust_memory", False) or finder.key is not None
        resumes = may_resume(library, admitted.bundle, is_vouched=is_vouched)
    config = admitted.bundle.config
    setup = choices.for_new(config)
    for volume in setup.grants.volumes:
        check_volume_path(volume)
    if command is not None:
        setup = replace(setup, settings=replace(setup.settings, cmd=words_of(command)))
    check_recordable(config, setup)
    return Prepared(admitted, setup, resumes, choices.commit)


def _build(library: Library, options: BootOptions) -> tuple["Bundle", Choices, Finder]:
    """Build the image or the Smolfile, unless it is unchanged."""
    # A boot of a bundle need not import these.
    from smolpack.api.bundle import Bundle
    from smolpack.api.recipes import find_project, make_recipe
    from smolpack.builder.bases import Bases
    from smolpack.builder.recipe import build_if_changed

    project = find_project(options.get("smolfile"), options.get("image"))
    choices = Choices(library, project.smolfile, parse_flags(options))
    finder = Finder(library, options)
    recipe = make_recipe(project, choices, {}, dev=True)._replace(
        plain_http=options.get("plain_http", False),
        supplied_kit=finder.supplied_kit,
        bases=Bases(library, finder.options),
    )
    platform = options.get("platform")
    architecture = parse_platform(platform) if platform else None
    no_cache = options.get("pull") == "always"
    built = build_if_changed(library, recipe, architecture, no_cache=no_cache)
    return Bundle(built), choices, finder


@translated_errors()
def boot(
    bundle: BundleLike | None = None,
    *,
    name: str | None = None,
    detach: bool = False,
    command: Command | None = None,
    cold: bool = False,
    record_reads: bool = False,
    **options: Unpack[BootOptions],
) -> Machine:
    """Create a machine and start it.

    Only the `init` and `on_start` steps run, unless you pass `detach`. Without a name, the machine
    is ephemeral, and is deleted when it is closed or when this process ends.

    Args:
        bundle: A `Bundle`, a file, a layout folder, a name or id in the library, or a registry
            reference. Without one, `image` or the Smolfile is built first, if it has changed.
        name: Create a named machine, which keeps its disks until you delete it. This may be an
            address, as for `Machine.get`.
        detach: Also start the workload, in the background. This needs `name`.
        command: A command that replaces the bundle's `cmd`.
        cold: Boot the kernel instead of resuming any saved memory.
        record_reads: Note which chunks an ephemeral machine reads until it is closed. `push` then
            publishes the list, which makes a boot from the registry quicker.
        **options: The machine's source, settings and grants.

    Returns:
        The running machine.

    Raises:
        UsageError: An option is invalid, or `detach` was given without `name`.
        NotFoundError: The bundle, or the source of a granted secret, does not exist.
        UntrustedError: The bundle is not signed by `verify_key`, or by a required trusted key.
        StepError: An `init` or `on_start` step failed.
        LaunchError: The machine could not start.
        Error: The name is in use, or the bundle could not be opened or built. `smolpack.open` and
            `smolpack.build` list those errors.
    """
    if name is None and detach:
        raise UsageError("a machine that runs in the background needs a name", "Add --name NAME.")
    if name is not None and record_reads:
        raise UsageError("reads can be recorded only in a machine with no name", "Remove --name.")
    with ExitStack() as on_failure:
        if is_remote(name):
            machine = create_remote(bundle, name, command, options, will_start=True)
            is_own_library = name.startswith("k8s://")
            on_failure.callback(machine.delete, force=True, checkpoints=is_own_library)
            machine.start(cold=cold, workload=detach)
        elif name is not None:
            machine = Machine(create_machine(bundle, name, command, options, will_start=True))
            on_failure.callback(machine.delete, force=True)
            machine.start(cold=cold, workload=detach)
        else:
            library = Library.default()
            with _in_use(library, bundle):
                admitted, setup, resumes, commit = prepare(
                    library, bundle, command, options, cold=cold
                )
                recording = _recording(admitted) if record_reads else None
                running = start_machine(
                    admitted,
                    setup,
                    read_host_values(library, setup.grants),
                    cold=cold,
                    resume=resumes,
                    recording=recording,
                )
                on_failure.enter_context(running)
                commit()
            if options.get("idle_timeout"):
                report.note("the idle timeout applies only to a machine with a name")
            initialise(running)
            prepare_workload(running)
            if recording:
                on_failure.callback(recording.keep)
            machine = Machine(EphemeralMachine(running, on_failure.pop_all()))
        on_failure.pop_all()
    return machine


def _recording(admitted: Admitted) -> "Recording":
    from smolpack.transfer.read_hints import Recording  # few boots record

    admitted.bundle.pull()
    return Recording(admitted.bundle)
