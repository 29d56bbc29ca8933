"""Pack, ship and boot Linux machines. docs/python.md is the guide.

Each name is imported when it is first used, so that a boot does not pay for what a build needs.
"""

import importlib
from typing import TYPE_CHECKING

from smolpack.errors import (
    BuildError,
    DamagedError,
    Error,
    GuestError,
    LaunchError,
    NotFoundError,
    SmolfileError,
    StepError,
    TransferError,
    UnsupportedError,
    UsageError,
)
from smolpack.version import VERSION

__version__ = VERSION

__all__ = [
    "BuildError",
    "Bundle",
    "Checked",
    "Collected",
    "DamagedError",
    "Error",
    "Finding",
    "GuestError",
    "LaunchError",
    "Listing",
    "Machine",
    "NotFoundError",
    "Process",
    "Reporter",
    "Result",
    "SmolfileError",
    "StepError",
    "Timing",
    "Transfer",
    "TransferError",
    "UnsupportedError",
    "UsageError",
    "boot",
    "build",
    "build_all",
    "bundles",
    "check",
    "doctor",
    "gc",
    "open",
    "open_all",
    "pull",
    "push",
    "remove_bundles",
    "reporting",
    "save",
]

_HOMES = {
    "api.booting": ("boot",),
    "api.building": ("build", "build_all"),
    "api.bundle": ("Bundle", "Transfer", "open", "open_all", "pull", "push", "save"),
    "api.diagnosis": ("Finding", "doctor"),
    "api.library": ("Checked", "Collected", "Listing", "bundles", "check", "gc", "remove_bundles"),
    "api.machine": ("Machine", "Result", "Timing"),
    "machine.process": ("Process",),
    "support.report": ("Reporter", "reporting"),
}

if TYPE_CHECKING:
    from smolpack.api.booting import boot
    from smolpack.api.building import build, build_all
    from smolpack.api.bundle import Bundle, Transfer, open, open_all, pull, push, save
    from smolpack.api.diagnosis import Finding, doctor
    from smolpack.api.library import Checked, Collected, Listing, bundles, check, gc, remove_bundles
    from smolpack.api.machine import Machine, Result, Timing
    from smolpack.machine.process import Process
    from smolpack.support.report import Reporter, reporting
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
