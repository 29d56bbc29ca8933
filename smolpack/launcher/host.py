"""Detects the host's QEMU, hypervisor and CPU, and caches the slow probes."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from smolpack.errors import LaunchError
from smolpack.launcher import advice
from smolpack.launcher.argv import (
    MACHINE_TYPES,
    PROGRAMS,
    SANDBOX,
    Features,
    Qemu,
    hardware_accelerator,
)
from smolpack.launcher.timeouts import extended
from smolpack.platforms import host_architecture
from smolpack_registry.durable import atomic_write

FINGERPRINT = "[0-9a-f]{32}"

OLDEST_QEMU = (7, 2)

_KVM = "/dev/kvm"
_PROBE_TIMEOUT = 30
# In QMP, since new QEMUs can be built without the human monitor.
_QUIT = '{"execute": "qmp_capabilities"}{"execute": "quit"}'
# RHEL and its clones ship only this program, which runs guests of the host's own architecture.
_NATIVE_PROGRAMS = ("/usr/libexec/qemu-kvm", "qemu-kvm")
_DARWIN_WITH_GIC = 24  # macOS 15


def fingerprint(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:32]


_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class HostCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, *key: object) -> str | None:
        try:
            return (self._folder / fingerprint(*key)).read_text(errors="replace")
        except FileNotFoundError:
            return None

    def set(self, *key: object, value: str = "") -> None:
        with atomic_write(self._folder / fingerprint(*key)) as file:
            file.write(value.encode())

    def forget(self, *key: object) -> None:
        (self._folder / fingerprint(*key)).unlink(missing_ok=True)


class Obstacle(NamedTuple):
    problem: str
    remedy: str | None = None


def host_system() -> str:
    return sys.platform


def hypervisor() -> str:
    """Return the name of the hardware accelerator for this host, whether or not it works."""
    return hardware_accelerator(host_system(), host_architecture()) or "a known hypervisor"


def find_qemu(guest: str, host_cache: HostCache) -> Qemu:
    programs = [PROGRAMS[guest], *(_NATIVE_PROGRAMS if guest == host_architecture() else ())]
    path = next(filter(None, map(shutil.which, programs)), None)
    if path is None:
        raise LaunchError(f"{PROGRAMS[guest]} is not installed", advice.install_qemu(guest))
    status = os.stat(path)
    identity = (status.st_mtime_ns, status.st_size)
    key = ("features of", path, identity, os.uname().release)
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(host_cache.get(*key) or "", type=Qemu)
    qemu = _probe(guest, path, identity)
    host_cache.set(*key, value=msgspec.json.encode(qemu).decode())
    return qemu


def _probe(guest: str, path: str, identity: tuple[int, int]) -> Qemu:
    match = re.search(r"version ((\d+)\.(\d+)[.\d]*)", _output_of(path, "-version"))
    if not match:
        raise LaunchError(f"{path} does not run", advice.install_qemu(guest))
    version = (int(match[2]), int(match[3]))
    if version < OLDEST_QEMU:
        oldest = ".".join(map(str, OLDEST_QEMU))
        raise LaunchError(
            f"{path} is version {match[1]}; smolpack needs {oldest} or newer", advice.upgrade_qemu()
        )
    bare = ["-machine", "none", "-nodefaults", "-display", "none"]

    def listed(option: str) -> list[str]:
        answer = _output_of(path, *([] if option == "-machine" else bare), option, "help")
        names = re.findall(r'^ *(?:name ")?([\w.-]+)', answer, re.M)
        if not names:  # do not cache a failure as a missing feature
            raise LaunchError(f"{path} did not answer `{option} help`", advice.install_qemu(guest))
        return names

    is_amd64, offered = guest == "amd64", listed("-machine")
    machine_type = next((each for each in MACHINE_TYPES[guest] if each in offered), None)
    if machine_type is None:
        wanted = " or ".join(MACHINE_TYPES[guest])
        raise LaunchError(f"{path} has no {wanted} machine type", advice.install_qemu(guest))
    devices = listed("-device")
    features = Features(
        microvm=machine_type == "microvm",
        neoverse_n1=not is_amd64 and "neoverse-n1" in listed("-cpu"),
        shares=any(name.startswith("virtio-9p") for name in devices),
        user_network="user" in listed("-netdev"),
        wants_missing_gic=not is_amd64 and version >= (11, 1) and _is_mac_without_gic(),
        balloon=any(name.startswith("virtio-balloon") for name in devices),
    )
    # Every build's help lists -sandbox, so the only way to know is to run with it.
    has_sandbox = "QMP" in _output_of(path, "-sandbox", SANDBOX, *bare, "-qmp", "stdio")
    accelerators = tuple(listed("-accel"))
    return Qemu(path, identity, match[1], accelerators, has_sandbox, machine_type, features)


def _is_mac_without_gic() -> bool:
    return host_system() == "darwin" and int(os.uname().release.split(".")[0]) < _DARWIN_WITH_GIC


def missing_feature(qemu: Qemu, *, shares: bool, network: bool) -> Obstacle | None:
    """Return what this QEMU lacks for a machine with 9p volumes or a network, or None."""
    if shares and not qemu.features.shares:
        return Obstacle(
            f"{qemu.path} was built without 9p, which `:9p` volumes and kits without FUSE need",
            "Leave out `:9p` and use a kit that has FUSE, or use a QEMU that has 9p (virtfs).",
        )
    if network and not qemu.features.user_network:
        return Obstacle(
            f"{qemu.path} was built without user networking, which networks and ports need",
            "Use a QEMU that was built with libslirp.",
        )
    return None


def hardware_obstacle(guest: str, qemu: Qemu) -> Obstacle | None:
    """Return why hardware cannot run this guest, or None. This does not try a boot."""
    system, host = host_system(), host_architecture()
    if guest != host:
        return Obstacle(f"this host is {host}")
    if hypervisor() not in qemu.accelerators:
        return Obstacle(f"this QEMU was built without {hypervisor()}", advice.install_qemu(guest))
    if system == "darwin":
        if _sysctl("kern.hv_support") == "1":
            return None
        return Obstacle("this Mac has no Hypervisor framework, as is usual inside a VM")
    flags = _cpu_fields().get("flags", "").split()
    return kvm_obstacle(host, flags, os.path.exists(_KVM), os.access(_KVM, os.R_OK | os.W_OK))


def kvm_obstacle(host: str, cpu_flags: list[str], exists: bool, may_open: bool) -> Obstacle | None:
    enable = "Turn virtualisation on in the firmware, or nested virtualisation for this VM or WSL2."
    # /dev/kvm can exist without these flags, but a stock kernel then never finishes booting.
    if host == "amd64" and not {"vmx", "svm"} & set(cpu_flags):
        return Obstacle("the CPU offers neither vmx nor svm", enable)
    if not exists:
        return Obstacle(f"there is no {_KVM}", f"{enable} In a container, pass --device {_KVM}.")
    if not may_open:
        return Obstacle(
            f"you may not open {_KVM}", "Run `sudo usermod -aG kvm $USER`, and log in again."
        )
    return None


def cpu_identity() -> str:
    if host_system() == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    keys = ("model name", "stepping", "flags", "CPU implementer", "CPU part", "Features")
    return " ".join(_cpu_fields().get(key, "") for key in keys)


def cpu_name() -> str:
    if host_system() == "darwin":
        return cpu_identity()
    fields = _cpu_fields()
    on_arm = f"implementer {fields.get('CPU implementer')}, part {fields.get('CPU part')}"
    return fields.get("model name", on_arm)


def emulated_tsc_khz() -> int | None:
    """Return an emulated x86's TSC rate: the host's own on x86, and 1 GHz on other hosts."""
    if host_architecture() != "amd64":
        return 1_000_000
    try:
        if host_system() == "darwin":
            return int(_sysctl("machdep.tsc.frequency")) // 1000
        # Linux derives this from the counter's rate; `cpu MHz` changes with the load.
        return round(float(_cpu_fields().get("bogomips", "")) / 2) * 1000
    except ValueError:
        return None


def total_memory_mib() -> int:
    """Return the host's RAM, or the limit of the container that this process is in."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError), open(path) as file:  # it may say "max"
            sizes.append(int(file.read()))
    return min(sizes) >> 20


@cache
def _cpu_fields() -> dict[str, str]:
    """Return the /proc/cpuinfo fields of the first CPU."""
    fields = {}
    try:
        with open("/proc/cpuinfo") as file:
            for line in iter(file.readline, ""):
                key, colon, value = line.partition(":")
                if not colon:
                    break
                fields[key.strip()] = value.strip()
    except OSError:
        pass
    return fields


@cache
def _sysctl(name: str) -> str:
    return _output_of("/usr/sbin/sysctl", "-n", name).strip()


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(
            command,
            input=_QUIT,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=extended(_PROBE_TIMEOUT),
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
