"""What a local Smolfile may grant. A guest may be able to edit it, so it cannot grow unasked."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from smolpack.bundle.library import Library
from smolpack.errors import UsageError
from smolpack.machine.grants import as_mount, private_ranges
from smolpack.machine.host_paths import guest_can_write, is_within
from smolpack.machine.setup import Mount
from smolpack.smolfile.settings import Requests, Secret, Settings
from smolpack.support import report

if TYPE_CHECKING:
    from smolpack.smolfile.resolve import Smolfile


class Remembered:
    """The first use of a file grants all that it asks for. What it stops asking for is dropped."""

    def __init__(self, library: Library, file: "Smolfile", *, grant: bool) -> None:
        self._library = library
        # Not the file's own real path, which a guest could change by making it a symlink.
        self._folder = os.path.realpath(file.folder)
        self._key = os.fsencode(os.path.join(self._folder, file.path.name))
        inputs = set(_inputs(file, self._folder))
        asked = {line for dev in (False, True) for line in _lines(file.settings(dev=dev))} | inputs
        rows = library.database.run("SELECT granted, exposed FROM grants WHERE file = ?", self._key)
        known, is_exposed = (set(json.loads(rows[0][0])), rows[0][1]) if rows else (asked, False)
        # Until a guest has been able to write the file, what a build reads is the user's doing.
        added = sorted(asked - known - (set() if is_exposed else inputs))
        for line in added:
            if grant:
                report.note(f"granted: {line}")
            elif line in inputs:
                raise UsageError(f"{file.path} has come to ask for {line}", "--grant allows it.")
            else:
                report.note(f"{file.path} has come to ask for {line}; --grant allows it")
        self._granted = asked if grant else asked.difference(added)
        if self._granted != known or not rows:
            library.database.run(
                "INSERT INTO grants VALUES (?1, ?2, 0) ON CONFLICT DO UPDATE SET granted = ?2",
                *(self._key, json.dumps(sorted(self._granted))),
            )

    def requests(self, asked: Requests) -> Requests:
        """Those that are granted."""
        return Requests(
            tuple(each for each in asked.volumes if self._allows(_volume(each))),
            tuple(each for each in asked.ports if self._allows(_port(each))),
            tuple(each for each in asked.secrets if self._allows(_secret(each))),
            asked.ssh_agent and self._allows(_AGENT),
        )

    def private_ranges(self, settings: Settings) -> list[str]:
        return [each for each in private_ranges(settings.network) if self._allows(_range(each))]

    def mind_exposure(self, volumes: Iterable[Mount]) -> None:
        if guest_can_write(self._folder, volumes):
            self._library.database.run(
                "UPDATE grants SET exposed = 1 WHERE file = ? AND NOT exposed", self._key
            )

    def _allows(self, line: str | None) -> bool:
        return line is None or line in self._granted


# These lines are stored, so their wording must not change.

_AGENT = "the SSH agent"


def _volume(text: str) -> str | None:
    mount = as_mount(text)
    if mount is None:
        return None
    return f"the volume {mount.host}:{mount.guest}:{'ro' if mount.read_only else 'rw'}"


def _port(text: str) -> str:
    return f"the port {text}"


def _secret(secret: Secret) -> str:
    return f"the secret {secret.name}={secret.source}:{secret.key}"


def _range(cidr: str) -> str:
    return f"the private range {cidr}"


def _lines(settings: Settings) -> Iterator[str]:
    requests = settings.requests
    yield from filter(None, map(_volume, requests.volumes))
    yield from map(_port, requests.ports)
    yield from map(_secret, requests.secrets)
    yield from map(_range, private_ranges(settings.network))
    if requests.ssh_agent:
        yield _AGENT


def _inputs(file: "Smolfile", folder: str) -> Iterator[str]:
    """What a build would read from outside the file's own folder."""
    for path in map(os.path.realpath, file.host_inputs):
        if not is_within(path, folder):
            yield f"the host's {path}"
