"""Starts a bundle's machine, whether or not the library has all of the bundle."""

from collections.abc import Mapping

from smolpack.bundle.opened import OpenedBundle
from smolpack.launcher.launch import Accel
from smolpack.machine.disks import bundle_disks
from smolpack.machine.running import RunningMachine
from smolpack.smolfile.settings import Settings


def start_machine(
    bundle: OpenedBundle,
    settings: Settings,
    secrets: Mapping[str, str],
    *,
    accel: Accel,
    cold: bool,
) -> RunningMachine:
    bundle.pull()
    disks = bundle_disks(bundle, settings)
    return RunningMachine(bundle, settings, disks, secrets, accel=accel, cold=cold)
