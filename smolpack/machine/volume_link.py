"""Connects a machine to its volume server, and keeps the two in step."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from smolpack.errors import GuestError, LaunchError
from smolpack.guest import lifecycle
from smolpack.guest.accounts import Account
from smolpack.guest.channel import Channel
from smolpack.guest.protocol import Ask, Request
from smolpack.guest.setup import find_disks
from smolpack.guest.spawn import GuestProcess
from smolpack.guest.steps import Step, make_folder, perform, read, write
from smolpack.launcher.boot_modes import note_not_resumed
from smolpack.launcher.host import fingerprint
from smolpack.launcher.vm_config import Memory, Relay
from smolpack.limits import MAX_VOLUME_STATE, MIB
from smolpack.machine.setup import Mount
from smolpack.machine.volumes import remount
from smolpack.volumes.client import VolumeServer
from smolpack.volumes.control import Order, Share

_FUSE_DESCRIPTOR = 200  # any that init is not using
_OPTIONS = (
    f"fd={_FUSE_DESCRIPTOR},rootmode=40000,user_id=0,group_id=0,default_permissions,allow_other"
)
_READ_AHEAD_KIB = b"4096"
_STATE_PIECE = 2 * MIB  # it must fit in one request to init


# Saved memory lists its mounts under this key. Not all of them need be granted again.
_MOUNTS_NEED = "volumes"


def _mark(volume: Mount) -> str:
    return fingerprint(volume.guest, os.path.isfile(volume.host))[:8]


class VolumeLink:
    def __init__(self, volumes: Sequence[Mount], folder: Path) -> None:
        """Start the server, which gets ready while the guest boots."""
        self.volumes = volumes
        self.user = (0, 0)  # whom the host user's files appear to belong to
        shares = [Share(v.guest, v.host, v.read_only, v.uid, v.gid) for v in volumes]
        self._server = VolumeServer(shares, folder / "window")
        self.relay = Relay(self._server.port.fileno(), self._server.window)
        self.close = self._server.close
        self._saved_marks, self._is_original = "", False
        self._as_host_user: list[tuple[GuestProcess, Account]] = []

    def resumable(self, memory: Memory | None) -> Memory | None:
        """Return the memory for the launcher to resume, unless its guest lacks a volume."""
        if memory is None:
            return None
        needs, self._is_original = dict(memory.needs), memory.is_original
        self._saved_marks = needs.pop(_MOUNTS_NEED, "")
        for volume in self.volumes:
            if _mark(volume) not in self._saved_marks.split():
                note_not_resumed(f"it had no such volume at {volume.guest}")
                return None
        return memory._replace(needs=needs)

    def needs(self, *, restored: bool) -> dict[str, str]:
        marks = self._saved_marks if restored else " ".join(map(_mark, self.volumes))
        return {_MOUNTS_NEED: marks}

    def connect(self, channel: Channel, *, restored: bool) -> None:
        """Start serving. In a restored guest, call this before its processes are thawed."""
        self._channel, self._server.on_failure = channel, channel.fail
        self._server.port.close()  # so that the server notices when QEMU exits
        if restored:
            self._ask(Order(0, "begin", state=take_state(channel), is_original=self._is_original))
            perform(channel, [remount(each).optional() for each in self.volumes])
            return
        disks = find_disks(channel, (*lifecycle.DISKS, lifecycle.WINDOW))
        strings = disks[lifecycle.WINDOW], lifecycle.VOLUMES, _OPTIONS
        serve = Step("mount its volumes", Request(Ask.SERVE_VOLUMES, (_FUSE_DESCRIPTOR,), strings))
        perform(channel, [make_folder(lifecycle.VOLUMES), serve])
        self._ask(Order(0, "begin"))

    def read_ahead(self) -> None:
        """Make large reads larger. Call this once a volume is mounted."""
        (table,) = perform(self._channel, [read("/proc/self/mountinfo")])
        if found := re.search(rb"^\d+ \d+ (0:\d+) .* - fuse\.smolpack ", table, re.M):
            setting = f"/sys/class/bdi/{found[1].decode()}/read_ahead_kb"
            perform(self._channel, [write(setting, _READ_AHEAD_KIB).optional()])

    def before_command(self, account: Account) -> None:
        """Make the guest see everything that the host has done so far."""
        self._ask(Order(0, "refresh", self._owner(account)))

    def started(self, process: GuestProcess, account: Account) -> None:
        if self._takes_over(account):
            running = [each for each in self._as_host_user if not each[0].has_exited]
            self._as_host_user = [*running, (process, account)]

    def after_command(self) -> None:
        """Make the host see everything that the guest has done so far."""
        with suppress(LaunchError):  # the machine is stopping, which flushes too
            self._ask(Order(0, "flush", self._owner()))

    @contextmanager
    def saved_in_guest(self) -> Iterator[None]:
        """Pause the relay, with the server's state in the guest's RAM, for a copy to resume."""
        pieces: list[str] = []
        try:
            state = zlib.compress(self._ask(Order(0, "pause")), 1)
            starts = range(0, len(state), _STATE_PIECE)
            pieces = [_state_file(number) for number in range(len(starts))]
            data = (state[start : start + _STATE_PIECE] for start in starts)
            perform(self._channel, [write(*each, 0o600) for each in zip(pieces, data, strict=True)])
            yield
        finally:
            with suppress(LaunchError):
                _remove(self._channel, pieces)
                self._ask(Order(0, "resume"))

    def _owner(self, *starting: Account) -> tuple[int, int]:
        running = [account for process, account in self._as_host_user if not process.has_exited]
        takers = filter(self._takes_over, (*starting, *running))
        return next(((each.uid, each.gid) for each in takers), self.user)

    def _takes_over(self, account: Account) -> bool:
        """Under root, `exec -u "$(id -u)"` owns the volumes while it runs, as it did with 9p."""
        return self.user[0] == 0 and account.uid == os.getuid() != 0

    def _ask(self, order: Order) -> bytes:
        try:
            return self._server.ask(order, self._channel.timeout)
        except LaunchError:
            if self._channel.is_broken():
                raise self._channel.await_end() from None
            raise


def take_state(channel: Channel) -> bytes:
    """Read the server's state out of a resumed guest, and free the RAM that it took."""
    inflater, state = zlib.decompressobj(), b""
    pieces = list(map(_state_file, range(MAX_VOLUME_STATE // _STATE_PIECE)))
    with suppress(zlib.error):
        for count, piece in enumerate(pieces, start=1):
            (data,) = lifecycle.read_files(channel, [piece], _STATE_PIECE)
            state += inflater.decompress(data, MAX_VOLUME_STATE + 1 - len(state))
            if len(state) > MAX_VOLUME_STATE:
                break
            if inflater.eof:
                _remove(channel, pieces[:count])
                return state
    raise GuestError("the saved state of the guest's volumes is damaged")


def _remove(channel: Channel, paths: Sequence[str]) -> None:
    channel.call([Request(Ask.REMOVE, (), (each,)) for each in paths])


def _state_file(number: int) -> str:
    return f"{lifecycle.VOLUMES}.{number}"
