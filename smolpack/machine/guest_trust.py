"""Gives a guest its credentials' placeholders, and makes it trust its own CA and that of --ca."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from smolpack.guest import steps
from smolpack.guest.certificates import Certificates
from smolpack.guest.channel import Channel
from smolpack.library.library import Library
from smolpack.library.paths import AUTHORITY_SECRET, Folder
from smolpack.machine.setup import Grants
from smolpack_registry.durable import atomic_write, locked

if TYPE_CHECKING:
    from smolpack.machine.network_link import Link

_SYSTEMD_SETTINGS = "/run/systemd/system.conf.d/smolpack.conf"


class GuestTrust:
    """`folder` is in the guest's memory, and `scratch` is a private folder on the host."""

    def __init__(
        self, library: Library, channel: Channel, folder: str, scratch: Path, seed: str
    ) -> None:
        self._library, self._channel, self._scratch = library, channel, scratch
        self._certificates, self._folder = Certificates(channel, folder), folder
        # Saved memory has the seed of the CA that its programs have loaded.
        (inherited,) = steps.perform(channel, [steps.read(f"{folder}/seed")])
        self._seed = inherited if re.fullmatch(rb"[\w-]{1,64}", inherited) else seed.encode()
        self._hosts: frozenset[str] = frozenset()
        self._added = b""
        self._placeholders: dict[str, str] = {}

    @property
    def variables(self) -> dict[str, str]:
        return self._certificates.variables | self._placeholders

    def update(self, grants: Grants, ca: str, link: "Link | None") -> None:
        """Follow a change of grants. `refresh` then writes the files."""
        self._placeholders = {
            each.variable: each.placeholder for each in grants.credentials if each.variable
        }
        if link and link.bound_hosts != self._hosts:
            from smolpack.network.interceptor.authority import Authority  # slow to import

            self._hosts = link.bound_hosts
            link.authority = Authority(self._secret(), self._seed, self._hosts, self._scratch)
            seed = steps.write(f"{self._folder}/seed", self._seed, 0o644)
            steps.perform(self._channel, [steps.make_folder(self._folder), seed])
        own = link.authority.certificate if link and link.authority else b""
        self._added = own + (ca.encode() if grants.ca else b"")

    def refresh(self, variables: Mapping[str, str]) -> None:
        """Write the files again if they would differ, as they do once a step has added a CA."""
        if self._added or self._certificates.variables:
            self._certificates.install(self._added, variables)

    def share_with_services(self) -> None:
        """systemd does not pass its own variables on."""
        words = " ".join(f"{name}={value}" for name, value in self.variables.items())
        text = f"[Manager]\nDefaultEnvironment={words}\n".encode()
        folders = steps.make_folders(os.path.dirname(_SYSTEMD_SETTINGS))
        steps.perform(self._channel, [*folders, steps.write(_SYSTEMD_SETTINGS, text, 0o644)])

    def _secret(self) -> bytes:
        keys = self._library.folder(Folder.KEYS)
        with locked(keys):
            if not (path := keys / AUTHORITY_SECRET).exists() or path.stat().st_size != 32:
                with atomic_write(path, mode=0o600) as file:
                    file.write(os.urandom(32))
            return path.read_bytes()
