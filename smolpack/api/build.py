"""Builds bundles from a Smolfile, an image or a machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, cast

from smolpack.api.arguments import StrPath, check_options, parsed
from smolpack.api.build_cache import CacheOptions, export_cache, open_cache
from smolpack.api.bundle import Bundle
from smolpack.api.keys import IdentityLike, KeyLike, RecipientsLike, read_recipients, signing_key
from smolpack.api.machine_options import MachineOptions, parse_flags
from smolpack.api.recipes import DockerfileOptions, find_project, make_recipe
from smolpack.api.resolve import BundleLike, Finder, OpenOptions
from smolpack.api.transfers import PushOptions, check_file, deliver
from smolpack.builder.assemble import build_bundles
from smolpack.builder.bases import UNUSED_KEY, Bases
from smolpack.builder.recipe import Recipe
from smolpack.builder.supplied_kit import SuppliedKit, is_kit_supplied
from smolpack.bundle.cleartext import inherit_protection
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import ALL
from smolpack.bundle.signatures.admission import admit
from smolpack.errors import UsageError
from smolpack.launcher.vm_config import Accel
from smolpack.library import step_cache
from smolpack.library.library import Library, cache_limit, check_name
from smolpack.machine.choices import Choices
from smolpack.platforms import parse_platform
from smolpack.smolfile.credentials import Credential
from smolpack.smolfile.syntax import parse_copy
from smolpack.support import report
from smolpack.support.failures import translated_errors

_INPUTS = ("image", "copy", "exclude", "kit", "kernel", "secrets", "verify_key", "credentials")
_FOR_STEPS = (
    *("secrets", "grant", "accel", "ssh_agent", "net", "allow_hosts", "allow_loopback"),
    *("check_sni", "credentials", "proxy", "ca"),
)
_DOCKERFILE_INPUTS = (*DockerfileOptions.__optional_keys__, "cache_from", "cache_to")


class BuildOptions(DockerfileOptions, CacheOptions, total=False):
    """The inputs and outputs of a build."""

    image: StrPath | None
    """The image or bundle to build on instead of the Smolfile's. It makes a Smolfile optional."""
    from_machine: str | None
    """Pack this machine's current state instead of building. No other input is allowed."""
    name: str | None
    """The name to give the bundle in the library."""
    output: StrPath | None
    """Also write the bundle to this file."""
    copy: Sequence[str]
    """Host files or folders to copy into the bundle, each as `SOURCE:/DESTINATION`."""
    exclude: Sequence[str]
    """Patterns for files not to copy, in .dockerignore syntax. They apply after the Smolfile's."""
    secrets: Sequence[str]
    """Secrets for `init` steps and secret mounts, as `NAME=env:VARIABLE`, `NAME=file:PATH` or
    `NAME=cmd:COMMAND`."""
    credentials: Sequence[str | Credential]
    """Keys that the host adds to the steps' HTTPS requests, as `NAME=VARIABLE@HOST[,HOST]`."""
    proxy: str | None
    """An HTTP proxy for the steps and for `ADD`: a URL, or a source such as `env:HTTPS_PROXY`."""
    ca: StrPath | None
    """A file of CA certificates for the steps and `ADD` to trust."""
    ssh_agent: bool | None
    """Whether `init` steps and SSH mounts may sign with the keys of the host's SSH agent."""
    net: bool | None
    """Whether steps can reach public addresses. By default, a Dockerfile's can."""
    allow_hosts: Sequence[str]
    """Let steps reach only these hosts and their subdomains, besides the Smolfile's."""
    check_sni: bool | None
    """Whether a step's connection to an allowed host's address must ask for an allowed name."""
    allow_loopback: Sequence[int]
    """Ports on the host's loopback address that steps may reach, at 10.0.2.2."""
    grant: bool
    """Grant the `init` steps any requests that were added to the Smolfile after its first use."""
    init: bool
    """Whether to run the `init` steps now (the default), or at each machine's first start."""
    kit: BundleLike | None
    """Take the kernel and its modules from this bundle. The default is `SMOLPACK_KIT`, if set."""
    kernel: StrPath | None
    """Use this kernel file, or this Debian linux-image package."""
    accel: Accel | None
    """How to run the `init` steps. The default, `auto`, emulates only if it has to."""
    plain_http: bool
    """Use HTTP instead of TLS to reach registries."""
    sign_key: "KeyLike | None"
    """Sign with this private key: a file, `env://VARIABLE`, or a `SigningKey`."""
    encrypt_to: RecipientsLike | None
    """Encrypt `output` and `cache_to` to these age or SSH public keys, or files of them."""
    identity: IdentityLike | None
    """The private keys for decrypting `kit`, `cache_from` and base bundles."""
    verify_key: StrPath | None
    """A public key that must have signed `kit`, `cache_from`, base bundles and `SMOLPACK_KIT`."""


def build(
    smolfile: StrPath | None = None, *, platform: str | None = None, **options: Unpack[BuildOptions]
) -> Bundle:
    """Build a bundle, and store it in the library.

    Args:
        smolfile: A Smolfile, a Dockerfile, or a folder that contains either. The default is the
            current folder, unless `image` or `from_machine` is given.
        platform: The platform to build for, such as `linux/arm64`. The default is the Smolfile's
            platform, or else the image's. If the image has several, the host's is used.
        **options: What to build from, and where to put the result.

    Returns:
        The new bundle.

    Raises:
        UsageError: An option is invalid, or conflicts with another.
        SmolfileError: The Smolfile is invalid.
        DockerfileError: The Dockerfile is invalid, or uses something that is not supported.
        NotFoundError: The Smolfile, the image or another input does not exist.
        BuildError: The image could not be converted to a bundle.
        StepError: A `RUN` or `init` step failed.
        LaunchError: The VM for the `init` steps could not start.
        TransferError: The image or the kit could not be downloaded.
        UntrustedError: `kit` or a base is not signed by `verify_key`, or by a required trusted key.
    """
    return build_all(smolfile, platforms=[platform] if platform else [], **options)[0]


@translated_errors()
def build_all(
    smolfile: StrPath | None = None, *, platforms: Sequence[str], **options: Unpack[BuildOptions]
) -> list[Bundle]:
    """Build a bundle for each of several platforms, under one name or in one file.

    Args:
        smolfile: A Smolfile, a Dockerfile or a folder, as for `smolpack.build`.
        platforms: The platforms to build for, such as `linux/amd64` and `linux/arm64`. If this is
            empty, the default platform is built.
        **options: What to build from, and where to put the result.

    Returns:
        One bundle for each platform.

    Raises:
        Error: The build failed. `smolpack.build` lists the errors.
    """
    check_options(options, BuildOptions)
    name, output = options.get("name"), options.get("output")
    if name is not None:
        check_name(name)
    if output is not None:
        check_file(output, options.get("encrypt_to"))
    key, recipients = signing_key(options.get("sign_key")), options.get("encrypt_to")
    if read_recipients(recipients) is not None and not (output or options.get("cache_to")):
        raise UsageError("only a file can be encrypted", "Add -o, or encrypt when you push.")
    library, cache_size = Library.default(), cache_limit()
    with library.in_use():
        if (machine := options.get("from_machine")) is None:
            built = _build(library, smolfile, platforms, options, key)
        elif smolfile or platforms or any(map(options.get, _INPUTS + _DOCKERFILE_INPUTS)):
            raise UsageError("--from packs an existing machine, so it takes no other input")
        else:
            from smolpack.builder.rebase.workspace import without_staged_copies
            from smolpack.machine.checkpoint.take import pack_machine

            built = [pack_machine(library, machine, without_staged_copies)]
        # Write the file first, so that the name is unchanged if the write fails.
        deliver(built, output, key, recipients if output else None)
        if name is not None:
            library.set_name(name, {each.config.architecture: each.id for each in built})
        else:
            for each in built:
                library.pin(each.id)
    step_cache.trim(library, cache_size)
    return [Bundle(each) for each in built]


def _build(
    library: Library,
    path: StrPath | None,
    platforms: Sequence[str],
    options: BuildOptions,
    key: "KeyLike | None",
) -> list[OpenedBundle]:
    architectures: list[str | None] = [*dict.fromkeys(parsed(parse_platform, platforms))]
    project = find_project(path, options.get("image"), options.get("dockerfile"))
    file = project.smolfile
    if file and file.has_dev_table:
        report.note("[dev] is left out of the bundle; it applies to `smolpack boot` in this folder")
    for_steps = cast(
        MachineOptions, {key: each for key, each in options.items() if key in _FOR_STEPS}
    )
    choices = Choices(library, file, parse_flags(for_steps), dev=False)
    recipe = make_recipe(project, choices, options, dev=False)
    copies = recipe.copies + parsed(parse_copy, options.get("copy"))
    exclusions = recipe.exclusions + parsed(str, options.get("exclude"))
    if options.get("exclude") and not (copies or recipe.copies_after_init or recipe.dockerfile):
        raise UsageError("--exclude applies to copied files, but this build copies nothing")
    kernel = options.get("kernel")
    recipe = recipe._replace(
        copies=copies,
        exclusions=exclusions,
        dockerfile=recipe.dockerfile and recipe.dockerfile._replace(exclusions=exclusions),
        kernel=Path(kernel) if kernel else recipe.kernel,
        run_init=options.get("init", True),
        plain_http=options.get("plain_http", False),
    )
    wanted = OpenOptions(
        platform=ALL,
        plain_http=recipe.plain_http,
        verify_key=options.get("verify_key"),
        identity=options.get("identity"),
    )
    recipe = _with_kits(library, recipe, options, wanted)
    steps = open_cache(library, options, wanted)
    built = build_bundles(
        library, recipe, architectures or [file.architecture if file else None], steps
    )
    choices.commit()
    if destination := options.get("cache_to"):
        pushing = PushOptions(
            plain_http=recipe.plain_http,
            identity=options.get("identity"),
            sign_key=key,
            encrypt_to=options.get("encrypt_to"),
        )
        cache = steps.export(built[0].config.architecture)
        inherit_protection(cache, *(recipe.bases.used if recipe.bases else ()))
        export_cache(cache, destination, pushing)
    return built


def _with_kits(
    library: Library, recipe: Recipe, options: BuildOptions, wanted: OpenOptions
) -> Recipe:
    """Add the bundles that `kit` and SMOLPACK_KIT name, and the means to open bases.

    `verify_key` covers each that is used.
    """
    kit = options.get("kit")
    uses_kit = bool(kit) or (is_kit_supplied() and recipe.needs_default_kit)
    has_use = uses_kit or bool(options.get("cache_from"))
    if wanted["verify_key"] is not None and not (has_use or recipe.image or recipe.dockerfile):
        raise UsageError(UNUSED_KEY)
    finder = Finder(library, wanted)
    bases = Bases(library, finder.options, finder.key, has_other_use=has_use)
    recipe = recipe._replace(bases=bases)
    if not uses_kit:
        return recipe
    return recipe._replace(
        kits=tuple(admit(library, each) for each in finder.all(kit)) if kit else (),
        supplied_kit=SuppliedKit(library, finder.options, finder.key)
        if is_kit_supplied()
        else None,
    )
