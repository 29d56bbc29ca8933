"""A Linux host under QEMU's emulator, which has a real /dev/kvm, and no network device."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# The emulator implements these CPUs' virtualisation extensions.
_QEMU = {
    "amd64": "qemu-system-x86_64 -M q35 -cpu EPYC,+svm,+npt,check=off",
    "arm64": "qemu-system-aarch64 -M virt,virtualization=on,gic-version=3 -cpu neoverse-n1",
}
_CONSOLE = {"amd64": "console=ttyS0 no_timer_check", "arm64": "console=ttyAMA0"}
# Everything is tens of times slower than on hardware.
_ENVIRONMENT = "export SMOLPACK_GUEST_TIMEOUT=10m"


class Done(NamedTuple):
    code: int
    stdout: str
    stderr: str


class Host:
    """`shared` is a folder that the host sees as /shared."""

    def __init__(self, image, shared, stream, console):
        self.image, self.shared, self._stream, self._console = image, shared, stream, console

    def run(self, script, code=0):
        """Run a shell script as an ordinary user in the kvm group. `code=None` allows any."""
        self._stream.write(json.dumps(f"{_ENVIRONMENT}\n{script}").encode() + b"\n")
        self._stream.flush()
        answer = self._stream.readline()
        assert answer, f"{self.image} has stopped:\n{self._console.read_text()[-3000:]}"
        done = Done(*json.loads(answer))
        assert code in (None, done.code), f"{script}\n{done.stdout}{done.stderr}"
        return done

    def __call__(self, script):
        """Return the script's output. A note means that smolpack fell back on something."""
        done = self.run(script)
        assert "note:" not in done.stderr, f"{script}\n{done.stderr}"
        return done.stdout.strip()


@contextmanager
def running(image, shared, console):
    shutil.copy(Path(__file__).with_name("agent.py"), shared)
    ours, theirs = socket.socketpair()
    disk, folder = (str(each).replace(",", ",,") for each in (image.folder / "disk", shared))
    command = [
        *_QEMU[image.architecture].split(),
        *("-accel", "tcg", "-smp", "1", "-m", "4G"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-serial", f"file:{console}"),
        *("-kernel", image.folder / "kernel", "-initrd", image.folder / "initramfs"),
        *("-append", f"{_CONSOLE[image.architecture]} quiet panic=-1 mitigations=off"),
        *("-drive", f"file={disk},format=raw,if=virtio,snapshot=on,cache=unsafe"),
        *("-virtfs", f"local,path={folder},mount_tag=shared,security_model=none"),
        *("-chardev", f"socket,id=agent,fd={theirs.fileno()}"),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent,nr=1"),
        *("-device", "virtio-rng-pci"),
    ]
    with theirs:
        qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    with qemu, ours, ours.makefile("rwb") as stream:
        try:
            yield Host(image, shared, stream, console)
        finally:
            qemu.kill()
