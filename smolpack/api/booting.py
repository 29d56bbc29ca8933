"""Booting a bundle, an image or a Smolfile."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Unpack

import msgspec

from smolpack.api import bundle as bundles
from smolpack.api.arguments import (
    checked_accel,
    granted_secrets,
    make_recipe,
    parsed,
    read_smolfile,
)
from smolpack.api.bundle import Bundle, BundleLike, OpenOptions
from smolpack.api.keys import StrPath
from smolpack.api.machine import Machine
from smolpack.builder.reuse import build_if_changed
from smolpack.bundle.admission import admit
from smolpack.bundle.library import Library
from smolpack.errors import UsageError
from smolpack.launcher.launch import Accel
from smolpack.machine.grants import read_secrets
from smolpack.machine.start import start_machine
from smolpack.platforms import parse_platform
from smolpack.smolfile.settings import Settings, overlay_settings
from smolpack.smolfile.syntax import check_absolute, check_assignment, check_user
from smolpack.support.failures import translated_errors


@translated_errors()
def boot(
    bundle: BundleLike | None = None,
    *,
    image: StrPath | None = None,
    smolfile: StrPath | None = None,
    cpus: int | None = None,
    memory: int | None = None,
    storage: int | None = None,
    overlay: int | None = None,
    env: Mapping[str, str] | None = None,
    workdir: str | None = None,
    user: str | None = None,
    secrets: Sequence[str] = (),
    accel: Accel | None = None,
    cold: bool = False,
    **options: Unpack[OpenOptions],
) -> Machine:
    """Starts a machine, and runs nothing in it but its `init` and `on_start` steps.

    With no bundle, builds `image` or the Smolfile first, if it has changed. `memory` is in MiB;
    `storage` (the workspace) and `overlay` (the delta) are in GiB.
    """
    if bundle is not None and image is not None:
        raise UsageError("give a bundle or an image, not both")
    if bundle is None and options.get("verify_key") is not None:
        raise UsageError("--verify-key checks a bundle, and none was given")
    accel = checked_accel(accel)
    flags = _settings(
        env, workdir, user, cpus=cpus, memory=memory, storage=storage, overlay=overlay
    )
    file = read_smolfile(smolfile, needed=bundle is None and image is None)
    local = file.settings(dev=True) if file else Settings()
    granted = granted_secrets(local, secrets)
    secret_values = read_secrets(granted)

    library = Library()
    with ExitStack() as on_failure:
        with library.in_use():
            if bundle is None:
                recipe = make_recipe(file, image, dev=True)._replace(
                    secrets=granted, accel=accel, plain_http=options.get("plain_http", False)
                )
                platform = options.get("platform")
                architecture = parse_platform(platform) if platform else None
                opened = build_if_changed(
                    library, recipe, architecture, afresh=options.get("pull") == "always"
                )
                chosen, settings = Bundle(opened), opened.config.settings
            else:
                chosen = bundles.open(bundle, **options)
                opened = chosen._opened
                if local.init == opened.config.init_ran:
                    local = msgspec.structs.replace(local, init=())
                settings = overlay_settings(opened.config.settings, local)
                if file and file.refuses_network:
                    settings = msgspec.structs.replace(settings, network=None)
            settings = overlay_settings(settings, flags)
            admitted = admit(library, chosen._located)
            running = start_machine(admitted, settings, secret_values, accel=accel, cold=cold)
            on_failure.enter_context(running)
        running.run_init()
        running.prepare_workload()
        on_failure.pop_all()
    return Machine(running, chosen)


def _settings(
    env: Mapping[str, str] | None, workdir: str | None, user: str | None, **sizes: int | None
) -> Settings:
    assignments = parsed(
        check_assignment, [f"{name}={value}" for name, value in (env or {}).items()]
    )
    parsed(check_absolute, workdir)
    parsed(check_user, user)
    try:
        checked = msgspec.convert(sizes, Settings)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at ")
        raise UsageError(f"{name.strip('`$.')}: {problem.replace('`int`', 'a number')}") from None
    return msgspec.structs.replace(checked, env=assignments, workdir=workdir, user=user)
