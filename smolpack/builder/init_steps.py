"""Runs a Smolfile's `init` steps, starting after the last one that the step cache has."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.builder.cache import StepCache, step_key
from smolpack.builder.leftovers import Leftovers
from smolpack.builder.writable import InitMachine
from smolpack.bundle.opened import OpenedBundle
from smolpack.format.config import Config, PartRef, encode_config
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest.seeds import keep_run_folders
from smolpack.library.library import Library
from smolpack.machine.credentials import credential_inputs
from smolpack.machine.host_values import HostValues
from smolpack.machine.layers import wanted_size
from smolpack.machine.provisioning import run_step
from smolpack.machine.setup import Setup
from smolpack.machine.volumes import kept_folders
from smolpack.smolfile.settings import Settings
from smolpack.support import report


class Stored(NamedTuple):
    """Parts of the bundle that is being built. `source` has any chunks that the library lacks."""

    parts: Mapping[str, PartRef]
    source: OpenedBundle | None = None


class _Keys(NamedTuple):
    result: str  # the disks after a step, for a build that ends there
    resume: str  # the same disks, if the step left nothing else for the next one


class InitSteps:
    def __init__(
        self, library: Library, requested: Setup, host_values: HostValues, cache: StepCache | None
    ) -> None:
        # Sizes, users and variables that were passed to `boot` must not end up in the bundle.
        grants = replace(requested.grants, ports=(), docker_socket=False)
        self._setup = Setup(Settings(network=requested.settings.network), grants, requested.accel)
        self._library, self._host_values, self._cache = library, host_values, cache

    def run(self, draft: Config, source: OpenedBundle | None) -> Config:
        """Return the config after the steps. `source` has any chunks that the draft lacks.

        Afterwards, only chunks of the cache's `remote` may be missing from the library.
        """
        steps, keys = draft.settings.init, self._keys(draft)
        done, disks = self._find(keys) or (0, Stored(_only(draft.parts, writable=True), source))
        for number, step in enumerate(steps[:done], start=1):
            report.step(f"init {number}/{len(steps)}: {step} (cached)")
        fixed = _only(draft.parts, writable=False)
        config = replace(draft, parts={**fixed, **disks.parts})
        remote = self._cache.remote if self._cache and done == len(steps) else None
        for parts, holder in (Stored(fixed, source), disks):
            if holder and holder.remote and holder is not remote:
                OpenedBundle(self._library, encode_config(config), holder.remote).fetch_parts(parts)
        if done < len(steps):
            config = replace(config, parts=fixed | self._run_from(config, done, keys))
        return replace(config, settings=replace(draft.settings, init=()), init_ran=steps)

    def _keys(self, draft: Config) -> list[_Keys]:
        settings, grants = draft.settings, self._setup.grants
        key = step_key(
            "init, keeping /run",
            draft.architecture,
            sorted(draft.parts.items()),  # the files and the kit
            sorted(settings.variables.items()),
            settings.workdir,
            [wanted_size(name, settings) for name in WRITABLE_DISKS],
            kept_folders(settings.requests.volumes, ()),
            self._setup.settings.network,
            sorted(grants.loopback_ports),
            sorted(each.name for each in grants.secrets),
            grants.ssh_agent,
            *credential_inputs(grants),
        )
        keys = []
        for step in settings.init:
            key = step_key(key, step)
            keys.append(_Keys(step_key("result", key), key))
        return keys

    def _find(self, keys: list[_Keys]) -> tuple[int, Stored] | None:
        """Return the number of steps that need not run, and the disks after them."""
        if self._cache is None:
            return None
        found = None
        # Every step is looked up, and in this order, so that --cache-to keeps the last for sure.
        for count, each in enumerate(keys, start=1):
            is_last = count == len(keys)
            key = each.result if is_last else each.resume
            entry = self._cache.find_private(key) if self._is_private(is_last) else None
            if entry := entry or self._cache.find(key):
                found = count, Stored(_only(entry.disks, writable=True), entry.bundle)
        return found

    def _is_private(self, is_last: bool) -> bool:
        """A step may write a secret, in any encoding, for a later step to use and delete."""
        return bool(self._host_values.secrets) and not is_last

    def _run_from(self, config: Config, done: int, keys: list[_Keys]) -> dict[str, PartRef]:
        steps, disks = config.settings.init, dict[str, PartRef]()
        secrets = [os.fsencode(each) for each in self._host_values.secrets.values() if each]
        draft = OpenedBundle(self._library, encode_config(config))
        with InitMachine(draft, self._setup, self._host_values) as machine:
            leftovers = Leftovers(machine.running) if self._cache else None
            for number in range(done + 1, len(steps) + 1):
                started, is_last = time.monotonic(), number == len(steps)
                run_step(machine.running, "init", steps, number)
                keep_run_folders(machine.running.channel)
                can_resume = bool(leftovers and not leftovers.exist_after(steps[number - 1]))
                if is_last or can_resume:
                    with machine.frozen(is_last=is_last):
                        if is_last or not machine.disks_hold(secrets):
                            disks = machine.store_disks()
                            own = keys[number - 1] if can_resume else [keys[number - 1].result]
                            self._add(own, config, disks, is_last=is_last)
                took = f"init {number}/{len(steps)} took {time.monotonic() - started:.1f} s"
                is_unsaved = self._cache and not (is_last or can_resume)
                report.step(took + ("; the VM has state that cannot be cached" * bool(is_unsaved)))
        return disks

    def _add(
        self, keys: Sequence[str], config: Config, written: dict[str, PartRef], *, is_last: bool
    ) -> None:
        disks = {"rootfs": config.parts["rootfs"], **written}
        if self._cache and self._is_private(is_last):
            for key in keys:
                self._cache.add_private(key, disks, config.architecture)
        elif self._cache:
            self._cache.add(keys, disks, config.architecture)


def _only(parts: Mapping[str, PartRef], *, writable: bool) -> dict[str, PartRef]:
    return {name: part for name, part in parts.items() if (name in WRITABLE_DISKS) == writable}
