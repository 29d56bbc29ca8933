"""The machine's side of a sync: reads a copy straight from its disk, and writes through a guest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from smolpack.errors import UnsupportedError
from smolpack.fs.ext4.read import Ext4Inode
from smolpack.fs.overlay import File
from smolpack.guest.file_client import Do, FileClient, Request
from smolpack.guest.file_entry import Entry, Item, to_text
from smolpack.guest.file_operations import below
from smolpack.limits import MAX_COPY_DEPTH, MAX_SYNCED_SIZE, MIB
from smolpack.machine.copy.from_bundle import entry_of
from smolpack.machine.copy.rules import GuestPath
from smolpack.machine.setup import Mount
from smolpack.machine.sync.folder import HostFolder
from smolpack.machine.sync.merge import Listing, all_ancestors
from smolpack.machine.sync.versions import Base, Hasher, Scope, version_of
from smolpack.support import report
from smolpack.support.text import format_size


class Copy:
    """A machine's copy of a volume, on disks that no longer change. All of it is untrusted."""

    def __init__(self, top: File, scope: Scope, base: Base, *, is_new: bool = False) -> None:
        """If the copy `is_new`, it was just written at the base's versions, and is not read."""
        self._files = dict(_walk(top, scope))
        self.entries = {path: entry_of(file) for path, file in self._files.items()}
        self._drop_ways_to_mounts(scope, base)
        sizes = (each.size for each in self.entries.values() if each.kind == "file")
        if sum(sizes) > MAX_SYNCED_SIZE:
            raise UnsupportedError(
                f"the copy of the volume has more than {format_size(MAX_SYNCED_SIZE)} of files",
                "Delete or move the largest files in the machine. Holes in a file count.",
            )
        self._stamps = {path: _stamp(self._files[path]) for path in self.entries}
        if is_new:
            base = Base(base.versions, {p: stamp for p, stamp in self._stamps.items() if stamp})
        self.listing = {path: self._version(path, base) for path in self.entries}

    def read(self, path: str) -> Iterator[bytes]:
        file = self._files[path]
        size = file.status.size if file.is_file else 0
        return (file.content.read(at, min(MIB, size - at)) for at in range(0, size, MIB))

    def base_with(self, versions: Listing) -> Base:
        """Return a base, with a stamp for each of our files that is at its version."""
        stamps = {
            path: stamp
            for path, stamp in self._stamps.items()
            if stamp and versions.get(path) == self.listing[path]
        }
        return Base(versions, stamps)

    def _version(self, path: str, base: Base) -> str:
        if path in base.versions and self._stamps[path] == base.stamps.get(path, False):
            return base.versions[path]
        return version_of(path, self.entries[path], self.read(path))

    def _drop_ways_to_mounts(self, scope: Scope, base: Base) -> None:
        """Forget the folders that were created only to hold a mount point."""
        ways = all_ancestors(scope.holes) - base.versions.keys() - {""}
        ways = {path for path in ways if path in self._files and self._files[path].is_folder}
        for path in ways - all_ancestors(self.entries.keys() - ways) if ways else ():
            del self.entries[path]


def _walk(top: File, scope: Scope) -> Iterator[tuple[str, File]]:
    """Yield the files, folders and symlinks. No other kind of file is ever synced."""
    pending = [("", top)]
    while pending:
        path, file = pending.pop()
        if len(file.path) - len(top.path) > MAX_COPY_DEPTH:
            raise UnsupportedError(
                f"the copy of the volume has folders more than {MAX_COPY_DEPTH} deep"
            )
        if (file.is_file or file.is_folder or file.is_symlink) and not scope.skips(path):
            yield path, file
            for name, child in file.children().items():
                pending.append((f"{path}/{to_text(name)}".removeprefix("/"), child))


def _stamp(file: File) -> str | None:
    """No program can set a file's ctime, so a write always changes the stamp."""
    inode = file.inode
    if not (file.is_file and isinstance(inode, Ext4Inode)):
        return None
    return f"{inode.number:x} {inode.status.size:x} {inode.status.mode:o} {inode.raw_ctime.hex()}"


def names_of(path: str) -> tuple[str, ...]:
    return tuple(path.split("/")) if path else ()


def in_guest(mount: Mount, path: str) -> str:
    return below(mount.guest, names_of(path))


def remove_from_copy(client: FileClient, top: str, entries: Mapping[str, Entry]) -> None:
    client.order(
        Request(Do.UNLINK, below(top, names_of(path)), (entries[path].kind == "folder",))
        for path in sorted(entries, reverse=True)
    )


def write_to_copy(
    client: FileClient, top: str, folder: HostFolder, entries: Mapping[str, Entry]
) -> Listing:
    """Copy entries from the host, and return the versions that were sent.

    A file is hashed as it is sent, because the host may be editing it.
    """
    hashers = {path: Hasher(path, entries[path]) for path in sorted(entries)}
    files = [path for path in hashers if entries[path].kind == "file"]
    with report.progress("Copying", sum(entries[path].size for path in files)) as advance:
        contents: Iterator[Iterable[bytes]] = (
            report.counted(hashers[path].passing(folder.read(path)), advance) for path in files
        )
        items: Sequence[Item] = [Item(names_of(path), entries[path]) for path in hashers]
        GuestPath(client, top).write(None, items, contents)
    return {path: hasher.version() for path, hasher in hashers.items()}


def without_special(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {path: entry for path, entry in entries.items() if entry.kind != "special"}
