"""ADD of a URL or a repository: downloads it on the host, or takes it from the step cache."""

import os
import stat
from contextlib import closing
from functools import cache

from smolpack.builder import rootfs
from smolpack.builder.cache import StepCache, step_key
from smolpack.builder.dockerfile.plan import Remote
from smolpack.builder.dockerfile.reach import LOGIN_HINT, Reach, authorization_of, limited
from smolpack.builder.dockerfile.repositories import read_repository
from smolpack.builder.dockerfile.runner import Host
from smolpack.builder.dockerfile.steps import Source
from smolpack.builder.dockerfile.urls import COMMIT, GitSource, WebFile, parse_remote
from smolpack.builder.spool import Spool
from smolpack.errors import DamagedError, NotFoundError, TransferError
from smolpack.fs.content import InOpenFile
from smolpack.fs.tree import FIXED_TIME, SECOND, Node, new_folder
from smolpack.machine.host_values import read_host_values
from smolpack.machine.setup import Grants
from smolpack.platforms import host_architecture
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack_registry.client.retries import parse_date, retrying


def source_for(remote: Remote, host: Host, steps: StepCache, spool: Spool) -> Source:
    """Check an ADD's URL. Nothing is fetched until a step needs the files."""
    wanted = parse_remote(remote)
    files = _Fetched(wanted, host, steps, spool)
    if isinstance(wanted, GitSource):
        return Source(files, "/", is_literal=True)
    return Source(files, wanted.name, is_literal=True, unpacks=remote.unpacks)


class _Fetched:
    def __init__(
        self, wanted: WebFile | GitSource, host: Host, steps: StepCache, spool: Spool
    ) -> None:
        self._wanted, self._host, self._steps, self._spool = wanted, host, steps, spool
        self.tree = cache(self._read)

    def _read(self) -> Node:
        wanted = self._wanted
        if not (
            wanted.checksum or (isinstance(wanted, GitSource) and COMMIT.fullmatch(wanted.ref))
        ):
            return self._fetch()
        key = step_key("ADD", str(wanted.location), *wanted[1:])
        if (entry := self._steps.find(key)) is None:
            parts = {"rootfs": rootfs.store(self._host.library, self._fetch())}
            entry = self._steps.add([key], parts, host_architecture())
        root = rootfs.read(entry.bundle, entry.parts["rootfs"])
        rootfs.prefetch(root)
        return root

    def _fetch(self) -> Node:
        setup = self._host.setup
        grants = Grants(
            proxy=setup.grants.proxy, no_proxy=setup.grants.no_proxy, ca=setup.grants.ca
        )
        values = read_host_values(self._host.library, grants)
        reach = Reach(setup.settings.network, setup.grants.loopback_ports, values=values)
        try:
            with translated_errors():
                if isinstance(self._wanted, WebFile):
                    return _download(self._wanted, reach, self._spool)
                return read_repository(self._wanted, reach, self._host, self._spool)
        except TransferError as error:
            if "--plain-http" in (error.hint or ""):  # that flag is only for registries
                error.hint = "If the server has no TLS, write http:// in the URL."
            raise


def _download(file: WebFile, reach: Reach, spool: Spool) -> Node:
    location, connections = file.location, reach.connections(file.location)
    url = f"{location}?{location.query}" if location.query else str(location)

    def attempt() -> Node:
        # Without a checksum nothing could tell whether a resumed file had changed, so start again.
        answer = connections.request("GET", url, {}, authorization=authorization_of(location))
        with closing(answer):
            if answer.status != 200:
                raise (NotFoundError if answer.status in (404, 410) else TransferError)(
                    f"cannot fetch {location}: {answer.site} answered {answer.summary()}",
                    LOGIN_HINT if answer.status in (401, 403) else None,
                )
            with report.progress(f"Fetching {location}", None) as advance:
                blocks = limited(report.counted(answer.blocks(), advance), location)
                (descriptor, start, end), digest = spool.append(blocks)
        if file.checksum not in (None, digest):
            raise DamagedError(
                f"{location} has the checksum {digest}, not {file.checksum}",
                "If the file was meant to change, update --checksum.",
            )
        date = parse_date(answer.headers.get("Last-Modified", ""))
        mtime = max(int(date.timestamp()), 0) * SECOND if date else FIXED_TIME
        content = InOpenFile(descriptor, start)
        return Node(stat.S_IFREG | 0o600, mtime_ns=mtime, size=end - start, content=content)

    root = new_folder()
    root.children[os.fsencode(file.name)] = retrying(attempt)
    return root
