"""Runs a build: reads the image, applies copies, adds a kit, runs `init` and stores the parts."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from smolpack.builder import rootfs
from smolpack.builder.bundle_image import open_base
from smolpack.builder.cache import StepCache, step_key
from smolpack.builder.copies import (
    NO_COPIES,
    Copies,
    ListedCopy,
    apply_copy,
    check_mount_points,
    hash_copies,
    list_copies,
)
from smolpack.builder.images import Image, check_settings_fit, settle_architecture
from smolpack.builder.init_steps import InitSteps, Stored
from smolpack.builder.kits import busybox_of, check_kernel_file, custom_kit, default_kit, kit_of
from smolpack.builder.lookahead import Lookahead
from smolpack.builder.provenance import Recorder
from smolpack.builder.recipe import Recipe
from smolpack.builder.sources import ReadImage, busybox_root, open_source
from smolpack.builder.spool import Spool
from smolpack.builder.supplied_kit import blaming_the_variable
from smolpack.builder.writable import take_workspace
from smolpack.bundle.cleartext import inherit_protection
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.signing import keep_found
from smolpack.errors import UsageError
from smolpack.format.config import FORMAT, Config, PartRef, encode_config
from smolpack.format.manifest import no_such_platform
from smolpack.format.part import Part
from smolpack.library.kits import Kit
from smolpack.library.library import Library
from smolpack.library.reach import chunk_names
from smolpack.library.trust_store import record_made
from smolpack.machine.grants import refuse_buckets
from smolpack.machine.host_values import HostValues, read_host_values
from smolpack.machine.layers import wanted_size
from smolpack.machine.setup import check_labels
from smolpack.machine.volumes import kept_folders
from smolpack.platforms import host_architecture
from smolpack.smolfile.private_paths import hide_in_settings, hide_in_smolfile
from smolpack.smolfile.settings import Settings, overlay_settings
from smolpack.support import report
from smolpack.support.text import short_id
from smolpack_registry.oci import Platform


def build_bundles(
    library: Library, recipe: Recipe, architectures: Sequence[str | None], steps: StepCache
) -> list[OpenedBundle]:
    """Build a bundle for each architecture, and add either all of them to the library or none.

    An architecture of None means the image's own.
    """
    if recipe.kernel:
        check_kernel_file(recipe.kernel)
    recorder = Recorder(recipe)
    copies = list_copies(recipe, library.home)
    recipe = recipe._replace(
        settings=hide_in_settings(recipe.settings),
        smolfile=recipe.smolfile and hide_in_smolfile(recipe.smolfile),
    )
    with ExitStack() as stack:
        scratch = stack.enter_context(library.scratch())
        file = stack.enter_context((scratch / "spool").open("xb+"))
        spool = Spool(file.fileno(), lookahead := Lookahead())
        stack.callback(lookahead.close)
        read_image = _open_image(library, recipe, steps, spool, stack, recorder)
        bundles, caches = [], []
        for each in architectures:
            config = build_config(library, recipe, read_image(each), each, copies, steps)
            recorder.platform_done()
            caches.append(cache := steps.remote)  # the next architecture may use another
            bundles.append(OpenedBundle(library, config, cache.remote if cache else None))
    for bundle, cache in zip(bundles, caches, strict=True):
        kit_source = _kit_source(recipe, bundle.config.architecture)
        if kit_source:
            keep_found(kit_source)  # its signatures decide whether the new bundle may boot
        inherit_protection(bundle, *(recipe.bases.used if recipe.bases else ()))
        record_made(library, bundle.id, kit_source.id if kit_source else None)
        recorder.keep(bundle, kit_source, steps.sources)
        library.add(bundle.config_data, origin=_origin(bundle, cache))
    return bundles


def _origin(bundle: OpenedBundle, cache: OpenedBundle | None) -> str | None:
    """Return the address of the imported cache, if some of the bundle's chunks are still there."""
    if cache and cache.remote:
        bundle.surveys(bundle.config.parts)  # this fetches their indexes
        chunks = chunk_names(bundle.library, *bundle.config.parts.values())
        if len(bundle.library.chunks.frame_sizes(chunks)) < len(chunks):
            # A tag outlives the digest, and the next cache there has most of the same chunks.
            address = cache.tag.name if cache.tag else cache.remote.address
            report.note(
                f"unchanged files were not downloaded, so the bundle still needs {address}; "
                f"to fetch them now, run `smolpack pull {short_id(bundle.id)}`"
            )
            return address
    bundle.remote = None
    return None


def _open_image(
    library: Library,
    recipe: Recipe,
    steps: StepCache,
    spool: Spool,
    stack: ExitStack,
    recorder: Recorder,
) -> ReadImage:
    def open_plain(source: str | Path) -> ReadImage:
        manifests = library.manifest_cache
        return open_source(source, spool, stack, plain_http=recipe.plain_http, cache=manifests)

    def open_image(source: str | Path) -> ReadImage:
        read = open_base(recipe.bases, open_plain, source) if recipe.bases else open_plain(source)
        return recorder.watching(source, read)

    if recipe.dockerfile:
        from smolpack.builder.dockerfile.build import open_dockerfile  # slow to import

        kit_for = partial(_choose_kit, library, recipe)
        return open_dockerfile(
            library, recipe, recipe.dockerfile, steps, spool, open_image, kit_for, recorder
        )
    if recipe.image is None:
        return lambda each: busybox_image(library, recipe, each or host_architecture())
    return open_image(recipe.image)


def build_config(
    library: Library,
    recipe: Recipe,
    image: Image,
    requested: str | None,
    listed: Copies = NO_COPIES,
    steps: StepCache | None = None,
) -> bytes:
    """Store the parts and return the config, without adding the bundle to the library."""
    if recipe.bases:
        recipe.bases.check_key_is_used()
    details = image.details() if recipe.dockerfile else image.plain_details()
    settings = overlay_settings(overlay_settings(image.settings, details.settings), recipe.settings)
    check_settings_fit(settings, recipe.smolfile)
    check_labels(settings)
    runs_init = recipe.run_init and bool(settings.init)
    if runs_init:
        refuse_buckets(recipe.settings.requests)
    elif settings.init and listed.after_init:
        raise UsageError(
            "`copy_after_init` needs the `init` steps to run during the build",
            "Leave out --no-init, or move the entries to `copy`.",
        )
    copies = listed.before_init if runs_init else [*listed.before_init, *listed.after_init]
    host_values = read_host_values(library, recipe.setup.grants) if runs_init else HostValues()
    cache = steps if runs_init else None
    if cache and recipe.setup.grants.volumes:
        report.step("The init steps are not cached, because they can read a volume")
        cache = None

    architecture = image.architecture or requested
    if recipe.dockerfile and architecture:  # it has checked each base, and they may be remote
        remote = steps.remote if steps else None
        disks = Stored(_store_files(library, image, copies, settings, runs_init, remote), remote)
    elif cache:
        architecture = architecture or settle_architecture(image.root, None, str(recipe.image))
        disks = _cached_files(library, recipe, image, architecture, copies, settings, cache)
    else:
        architecture = settle_architecture(image.root, architecture, str(recipe.image))
        disks = Stored(_store_files(library, image, copies, settings, runs_init))

    kit = _choose_kit(library, recipe, architecture)
    asked = {*details.users_volumes, *kept_folders(recipe.settings.requests.volumes, ())}
    config = Config(
        FORMAT,
        (),
        "machine",
        Platform("linux", architecture),
        {"kernel": kit.kernel, "initramfs": kit.initramfs, **disks.parts},
        kit.info,
        settings,
        recipe.smolfile,
        labels=details.labels,
        shell=details.shell,
        onbuild=details.onbuild,
        image_volumes=tuple(
            each for each in details.settings.requests.volumes if each not in asked
        ),
    )
    if runs_init:
        config = InitSteps(library, recipe.setup, host_values, cache).run(config, disks.source)
        if listed.after_init:
            from smolpack.builder.late_copies import copy_after_init  # few builds need it

            left = cache.remote if cache else None
            result = OpenedBundle(library, encode_config(config), left.remote if left else None)
            config = replace(
                config, parts=config.parts | copy_after_init(result, listed.after_init)
            )
    return encode_config(config)


def _store_files(
    library: Library,
    image: Image,
    copies: Sequence[ListedCopy],
    settings: Settings,
    runs_init: bool,
    leave_remote: OpenedBundle | None = None,
) -> dict[str, PartRef]:
    """Store the image with the copies applied, as a rootfs and perhaps a workspace."""
    check_mount_points(image.root)
    for copy, files in copies:
        apply_copy(image.root, copy, files, settings.user)
    size = wanted_size("workspace", settings)
    parts = take_workspace(library, image.root, size, is_final=not runs_init)
    return parts | {"rootfs": rootfs.store(library, image.root, leave_remote)}


def _cached_files(
    library: Library,
    recipe: Recipe,
    image: Image,
    architecture: str,
    copies: Sequence[ListedCopy],
    settings: Settings,
    cache: StepCache,
) -> Stored:
    """Return the files that `init` starts from. If they are cached, the image is not read."""
    copied, owner = hash_copies(copies), settings.user if copies else None
    size = wanted_size("workspace", settings)
    key = step_key("files", architecture, image.identify(), copied, owner, size)
    if entry := cache.find(key):
        return Stored(entry.disks, entry.bundle)
    settle_architecture(image.root, architecture, str(recipe.image))
    parts = _store_files(library, image, copies, settings, runs_init=True)
    if hash_copies(copies) == copied:  # otherwise a file was edited, and the key would be wrong
        cache.add([key], parts, architecture)
    return Stored(parts)


def busybox_image(library: Library, recipe: Recipe, architecture: str) -> Image:
    if recipe.supplied_kit:
        bundle = recipe.supplied_kit.open(architecture)
        with blaming_the_variable():
            return Image.of_tree(busybox_root(busybox_of(bundle)), architecture=architecture)
    program = default_kit(library, architecture).busybox
    assert program is not None
    part = Part(program.root, lambda name: library.chunks.read(name) or b"")
    return Image.of_tree(busybox_root(part.read(0, part.size)), architecture=architecture)


def _kit_source(recipe: Recipe, architecture: str) -> OpenedBundle | None:
    """Return the bundle that the kit comes from, if there is one."""
    if not recipe.kits:
        supplied = None if recipe.kernel else recipe.supplied_kit
        return supplied.open(architecture) if supplied else None
    for each in recipe.kits:
        if each.bundle.config.architecture == architecture:
            return each.bundle
    available = [str(each.bundle.config.platform) for each in recipe.kits]
    raise no_such_platform("the bundle given as --kit", available, architecture)


def _choose_kit(library: Library, recipe: Recipe, architecture: str) -> Kit:
    kit = None
    if kit_source := _kit_source(recipe, architecture):
        with nullcontext() if recipe.kits else blaming_the_variable():
            kit = kit_of(kit_source)
    if recipe.kernel:
        return custom_kit(library, recipe.kernel, architecture, kit)
    return kit or default_kit(library, architecture)
