"""Checks what this host can run, and suggests how to fix any problems."""

import getpass
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import msgspec

from smolpack.api.resolve import Finder
from smolpack.builder import debian
from smolpack.builder.kits import default_kit_name
from smolpack.builder.supplied_kit import KIT_VARIABLE, SuppliedKit
from smolpack.errors import Error, NotFoundError
from smolpack.launcher import host
from smolpack.launcher.host import HostCache
from smolpack.launcher.initramfs import init_program
from smolpack.launcher.launch import hardware_failures
from smolpack.library.kits import library_kits
from smolpack.library.library import Library
from smolpack.library.paths import Folder, default_home
from smolpack.limits import GIB
from smolpack.platforms import ARCHITECTURES, host_architecture
from smolpack.support.failures import translated_errors
from smolpack.support.text import format_size
from smolpack.support.threads import usable_cores
from smolpack.version import VERSION

_LOW_SPACE = 2 * GIB  # enough for a modest bundle, its cached disks and two saved guests


class Finding(msgspec.Struct, frozen=True):
    """The result of one check by `smolpack.doctor`.

    Attributes:
        subject: What was checked, such as `library` or `arm64 guests`.
        status: `error` means that this host cannot boot a guest of its own architecture.
        detail: What the check found. It may have several lines.
        remedy: How to fix the problem, or None.
        seconds: How long a step of the boot check took, or None for any other check.
    """

    subject: str
    status: Literal["ok", "warning", "error"]
    detail: str
    remedy: str | None = None
    seconds: float | None = None


def doctor(*, boot: bool = False) -> list[Finding]:
    """Check this host's library, QEMU, hardware acceleration and kits.

    Args:
        boot: Also boot a guest, and try a command, the disks, a memory checkpoint, the network and
            a volume. This fetches the kit if it is missing. The findings then include versions, and
            leave out the user's name and home folder, so that they can go in a bug report.

    Returns:
        One finding for each check. Problems are reported here instead of being raised.
    """
    about = f"{host.host_system()}/{host_architecture()}, {usable_cores()} cores"
    about += f", {host.total_memory_mib()} MiB, Python {platform.python_version()}"
    findings = [Finding("host", "ok", about), *(_versions() if boot else ())]
    try:
        with translated_errors():
            library = Library.default()
            findings.append(_space(library))
            for architecture in sorted(ARCHITECTURES, key=lambda each: each != host_architecture()):
                findings += [*_guests(library, architecture), _kit(library, architecture)]
            if boot and not any(each.status == "error" for each in findings):
                from smolpack.api.boot_check import check_boot  # slow to import

                findings += check_boot(library)
    except Error as error:
        remedy = error.hint or f"Make {default_home()} writable, or set SMOLPACK_HOME."
        findings.append(Finding("library", "error", error.message, remedy))
    return list(map(_anonymous, findings)) if boot else findings


def _versions() -> list[Finding]:
    try:
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        system = f"macOS {version}" if (version := platform.mac_ver()[0]) else "unknown"
    return [
        Finding("smolpack", "ok", VERSION),
        Finding("system", "ok", f"{system}, {platform.system()} {platform.release()}"),
        Finding("CPU", "ok", host.cpu_name()),
    ]


def _anonymous(finding: Finding) -> Finding:
    """Remove the user's home folder and name, and any login that is part of an address."""
    replacements = {r"[^\s'\"]+:\S*@(?!sha\d+:)": "...@"}
    if home := os.path.expanduser("~").rstrip("/"):
        replacements[rf"(?<![\w/]){re.escape(home)}(?![\w-])"] = "~"
    with suppress(KeyError, OSError):  # this user has no name
        if (user := getpass.getuser()) != "root":  # which identifies nobody, and is a common word
            replacements[rf"(?<![^\W_]){re.escape(user)}(?![^\W_])"] = "USER"

    def cleaned(text: str) -> str:
        for pattern, replacement in replacements.items():
            text = re.sub(pattern, replacement, text)
        return text

    remedy = finding.remedy and cleaned(finding.remedy)
    return msgspec.structs.replace(finding, detail=cleaned(finding.detail), remedy=remedy)


def _space(library: Library) -> Finding:
    free = shutil.disk_usage(library.home).free
    detail = f"{library.home}, {format_size(free)} free"
    if free < _LOW_SPACE:
        return Finding(
            "library",
            "warning",
            detail,
            "Run `smolpack gc`, or move SMOLPACK_HOME to a larger disk.",
        )
    return Finding("library", "ok", detail)


def _guests(library: Library, architecture: str) -> Iterator[Finding]:
    subject, is_native = f"{architecture} guests", architecture == host_architecture()
    host_cache = HostCache(library.folder(Folder.HOST_CACHE))
    try:
        init_program(architecture)
        qemu = host.find_qemu(architecture, host_cache)
    except Error as error:
        yield Finding(subject, "error" if is_native else "warning", error.message, error.hint)
        return
    sandbox = "with" if qemu.has_sandbox else "without"
    detail = f"{qemu.path} {qemu.version}, {sandbox} seccomp, machine type {qemu.machine_type}"
    yield Finding(f"{architecture} QEMU", "ok", detail)
    for feature, lack in (
        ("9p volumes", host.missing_feature(qemu, shares=True, network=False)),
        ("networks", host.missing_feature(qemu, shares=False, network=True)),
    ):
        if lack:
            yield Finding(f"{architecture} {feature}", "warning", *lack)
    obstacle = host.hardware_obstacle(architecture, qemu)
    if obstacle is None and (failures := hardware_failures(qemu, host_cache)):
        _, failure = max(failures.values())
        obstacle = host.Obstacle(failure, "Boot once with --accel hardware to try it again.")
    if obstacle is None:
        yield Finding(subject, "ok", f"run on hardware, by {host.hypervisor()}")
    else:
        detail = f"are emulated, because {obstacle.problem}"
        yield Finding(subject, "warning" if is_native else "ok", detail, obstacle.remedy)


def _kit(library: Library, architecture: str) -> Finding:
    subject = f"{architecture} kit"
    try:
        if supplied := Finder(library, {"pull": "never"}).supplied_kit:
            return Finding(subject, "ok", _describe_supplied(supplied, architecture))
    except Error as error:  # bundles that are already built can still boot
        return Finding(subject, "warning", error.message, error.hint)
    if kit := library_kits(library).get(default_kit_name(architecture)):
        return Finding(subject, "ok", f"Linux {kit.info.release}, from Debian, is in the library")
    sources = ", or else ".join(debian.sources(architecture))
    return Finding(subject, "ok", f"the first build will fetch it from {sources}")


def _describe_supplied(kit: SuppliedKit, architecture: str) -> str:
    source = f"{kit.reference} ({KIT_VARIABLE})"
    try:
        return f"Linux {kit.open(architecture).config.kit.release}, from {source}"
    except NotFoundError as error:
        if not kit.is_remote:  # its own hint may name a flag that `doctor` does not have
            remedy = f"To build for {architecture}, name a bundle that has that platform."
            raise NotFoundError(error.message, remedy) from error
        return f"the first build will pull it from {source}"
