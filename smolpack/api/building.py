"""Building bundles."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from smolpack.api.arguments import (
    checked_accel,
    granted_secrets,
    make_recipe,
    parsed,
    read_smolfile,
)
from smolpack.api.bundle import Bundle, BundleLike, StrPath, check_output, find, save
from smolpack.builder.assemble import build_bundles
from smolpack.bundle.library import Library, check_name
from smolpack.bundle.locate import ALL
from smolpack.launcher.launch import Accel
from smolpack.platforms import parse_platform
from smolpack.smolfile.syntax import parse_copy
from smolpack.support import report
from smolpack.support.failures import translated_errors


class BuildOptions(TypedDict, total=False):
    image: StrPath | None
    """Replaces the Smolfile's. With it, no Smolfile is needed."""
    name: str | None
    output: StrPath | None
    copy: Sequence[str]
    """Each is `SOURCE:/DESTINATION`."""
    secrets: Sequence[str]
    """For `init`. Each is `NAME=env:VARIABLE` or `NAME=file:PATH`."""
    init: bool
    """False leaves the `init` steps to each machine's first start."""
    kit: BundleLike | None
    kernel: StrPath | None
    accel: Accel | None
    plain_http: bool


def build(
    smolfile: StrPath | None = None, *, platform: str | None = None, **options: Unpack[BuildOptions]
) -> Bundle:
    """Builds a Smolfile, or the one in a folder, into the library."""
    return build_all(smolfile, platforms=[platform] if platform else [], **options)[0]


@translated_errors()
def build_all(
    smolfile: StrPath | None = None, *, platforms: Sequence[str], **options: Unpack[BuildOptions]
) -> list[Bundle]:
    """Like `build`, for several platforms under one name, or in one file."""
    name, output, kit = options.get("name"), options.get("output"), options.get("kit")
    if name is not None:
        check_name(name)
    if output is not None:
        check_output(output)
    architectures: list[str | None] = [*dict.fromkeys(parsed(parse_platform, platforms))]
    plain_http = options.get("plain_http", False)

    file = read_smolfile(smolfile, needed=options.get("image") is None)
    recipe = make_recipe(file, options.get("image"), dev=False)
    if file and file.has_dev_table:
        report.note("[dev] is left out of the bundle; it applies to `smolpack boot` in this folder")
    kernel = options.get("kernel")
    recipe = recipe._replace(
        copies=recipe.copies + parsed(parse_copy, options.get("copy")),
        kits=tuple(find(kit, {"platform": ALL, "plain_http": plain_http}).bundles) if kit else (),
        kernel=Path(kernel) if kernel else recipe.kernel,
        secrets=granted_secrets(recipe.settings, options.get("secrets")),
        run_init=options.get("init", True),
        accel=checked_accel(options.get("accel")),
        plain_http=plain_http,
    )

    library = Library()
    with library.in_use():
        built = build_bundles(
            library, recipe, architectures or [file.architecture if file else None]
        )
        if name is not None:
            library.set_name(name, {each.config.architecture: each.id for each in built})
        else:
            for each in built:
                library.pin(each.id)
    bundles = [Bundle(each) for each in built]
    if output is not None:
        save(bundles, output)
    return bundles
