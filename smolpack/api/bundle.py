"""The `Bundle` class, and the functions that open one."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from smolpack.api.arguments import StrPath, check_options, is_remote
from smolpack.api.readable import find_readable, find_state, parent_of
from smolpack.api.resolve import (
    BundleHandle,
    BundleLike,
    OpenOptions,
    every_platform,
    finder_for,
    state_of,
)
from smolpack.api.transfers import PushOptions, Transfer, WriteOptions, push, save
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import NotFoundError, UsageError
from smolpack.guest.file_entry import AnyPath, Entry, path_text, path_texts
from smolpack.support.failures import translated_errors

if TYPE_CHECKING:
    from smolpack.api.elsewhere import addresses
    from smolpack.bundle.diff import Change, Compared
    from smolpack.fs.overlay import File
    from smolpack.machine.state import Readable


Value = TypeVar("Value")


class BundleFiles:
    """The methods of `Bundle` that read its files."""

    _opened: "Readable"

    @translated_errors()
    def read_file(self, path: AnyPath, offset: int = 0, size: int | None = None) -> bytes:
        """Read a file from the bundle.

        Args:
            path: The file's path in the guest.
            offset: The position of the first byte to read.
            size: The maximum number of bytes to read. The default is the rest of the file.

        Returns:
            The data, which is shorter than `size` if the file ends first.

        Raises:
            NotFoundError: The path does not exist.
            UsageError: `offset` or `size` is out of range.
            UnsupportedError: The data is larger than 512 MiB. Use `Bundle.stream_file` instead.
            Error: The path is not a regular file.
        """
        from smolpack.machine.copy.from_bundle import read_file

        return read_file(self._file(path), offset, size)

    @translated_errors()
    def stream_file(
        self, path: AnyPath, offset: int = 0, size: int | None = None
    ) -> Iterator[bytes]:
        """Read a file of any size from the bundle, in blocks.

        Args:
            path: The file's path in the guest.
            offset: The position of the first byte to read.
            size: The maximum number of bytes to read. The default is the rest of the file.

        Yields:
            Each block of the data, in order.

        Raises:
            NotFoundError: The path does not exist.
            UsageError: `offset` or `size` is out of range.
            Error: The path is not a regular file.
        """
        from smolpack.machine.copy.from_bundle import read_blocks

        return self._translated(read_blocks(self._file(path), offset, size))

    @translated_errors()
    def list_dir(self, path: AnyPath = ".") -> list[Entry]:
        """List a folder in the bundle.

        Args:
            path: The folder's path in the guest.

        Returns:
            The folder's entries, sorted by name.

        Raises:
            NotFoundError: The path does not exist.
            Error: The path is not a folder.
        """
        from smolpack.machine.copy.from_bundle import list_folder

        return list_folder(self._file(path))

    @translated_errors()
    def walk(self, path: AnyPath = ".", *, recursive: bool = True) -> Iterator[tuple[str, Entry]]:
        """List everything below a folder in the bundle.

        Each folder comes immediately before its contents. Symlinks below `path` are not followed.

        Args:
            path: A path in the guest. If it is a file, only that file is listed.
            recursive: Whether to include the contents of subfolders.

        Yields:
            The absolute path and the `Entry` of each file or folder.

        Raises:
            NotFoundError: The path does not exist.
            UnsupportedError: The bundle has too many files, or its folders are nested too deeply.
        """
        from smolpack.fs.overlay import walk
        from smolpack.machine.copy.from_bundle import entry_of, path_of

        top = self._file(path, follow=False)
        target = top.view.find(b"/".join(top.path)) if top.is_symlink else None
        top = target if target and target.is_folder else top
        files = walk(top) if recursive or not top.is_folder else top.children().values()
        wanted = (file for file in files if file is not top or not top.is_folder)
        return self._translated((path_of(file), entry_of(file)) for file in wanted)

    @translated_errors()
    def extract(self, path: AnyPath, output: AnyPath) -> None:
        """Copy a file or a folder from the bundle to the host.

        Nothing outside `output` is changed.

        Args:
            path: The path in the guest. If it ends in `/.`, only the folder's contents are copied.
            output: The host folder to copy into.

        Raises:
            NotFoundError: The path does not exist.
            UnsupportedError: The folders are nested too deeply.
            Error: The path is a device, a FIFO or a socket, or the copy could not be written.
        """
        from smolpack.machine.copy.from_bundle import extract

        # Take the name from the caller's path, because names in the bundle are untrusted.
        name = posixpath.basename(path_text(path).rstrip("/"))
        extract(self._file(path), None if name in ("", ".", "..") else name, path_text(output))

    @translated_errors()
    def diff(
        self, other: BundleLike | None = None, path: AnyPath | Sequence[AnyPath] = "/"
    ) -> list["Change"]:
        """Compare this bundle's files with those of another bundle, or with its own earlier state.

        Args:
            other: The bundle or the machine's name to treat as the newer one. Without it, this
                checkpoint or machine is the newer one. It is compared with the checkpoint before
                it, or else with the bundle that the machine came from.
            path: Compare only this guest path, or these paths, and everything below.

        Returns:
            The files that were added, removed or changed in the newer one, in path order.

        Raises:
            UsageError: `other` is missing, and this is an ordinary bundle.
            NotFoundError: The path exists in neither, or the earlier state is not in the library.
            Error: `other` could not be opened. `smolpack.open` lists the errors.
        """
        if remote := _remote_comparison(self, other, path):
            return remote.changes()
        return [each.change for each in _compare(self._sources(other), path_texts(path))]

    @translated_errors()
    def patch(
        self,
        other: BundleLike | None = None,
        path: AnyPath | Sequence[AnyPath] = "/",
        *,
        relative: AnyPath | None = None,
    ) -> bytes:
        """Compare files as `Bundle.diff` does, and return a patch that `git apply` accepts.

        A patch has contents, symlinks and the execute bit. It has no owners, empty folders or
        devices, and nothing that is in a `.git` folder.

        Args:
            other: The newer bundle or machine, as for `Bundle.diff`.
            path: Compare only this guest path, or these paths, and everything below.
            relative: Leave out what is not in this folder, and name files from there instead of
                from `/`.

        Returns:
            The patch, which is empty if nothing differs.

        Raises:
            UnsupportedError: A file that differs is larger than 64 MiB.
            Error: The bundles could not be compared. `Bundle.diff` lists the errors.
        """
        return b"".join(self._patch_blocks(other, path, relative))

    @translated_errors()
    def _patch_blocks(
        self, other: BundleLike | None, path: AnyPath | Sequence[AnyPath], relative: AnyPath | None
    ) -> Iterator[bytes]:
        from smolpack.bundle.patch import write_patch

        if remote := _remote_comparison(self, other, path):
            return remote.patch(relative)
        sources = self._sources(other)
        top = () if relative is None else _folder_in(sources, path_text(relative))
        if top and path_texts(path) == ["/"]:
            path = b"/" + b"/".join(top)
        blocks = write_patch(_compare(sources, path_texts(path)), top)
        return Bundle(sources[1])._translated(Bundle(sources[0])._translated(blocks))

    def _sources(self, other: BundleLike | None) -> "tuple[Readable, Readable]":
        if other is None:
            return parent_of(self._opened), self._opened
        return self._opened, find_readable(finder_for({}), other)

    def _file(self, path: AnyPath, *, follow: bool = True) -> "File":
        from smolpack.bundle.view import absolute, open_view

        source, where = self._opened, path_text(path)
        if isinstance(source, OpenedBundle):
            return open_view(source).get(absolute(source, where), follow=follow)
        from smolpack.machine.state_view import file_in  # slow to import

        return file_in(source, where, follow=follow)

    def _translated(self, values: Iterator[Value]) -> Iterator[Value]:
        """As a method, this also keeps a machine's layers open until the last value is read."""
        with translated_errors():
            yield from values


class Bundle(BundleHandle, BundleFiles):
    """An immutable bundle, which contains everything that a machine needs to boot.

    Get one from `smolpack.build` or `smolpack.open`. Opening a bundle reads only its config, and
    chunks are fetched when they are needed. Any method that reads chunks can therefore raise
    `TransferError` or `DamagedError`.

    The file methods take paths in the guest, and do not check permissions. A relative path starts
    at the bundle's workdir.

    A bundle that was opened by a machine's name shows the machine at that instant. You can inspect
    it and read its files. To push, save or boot it, take a checkpoint instead.
    """

    @translated_errors()
    def inspect(self) -> dict[str, Any]:
        """Describe the bundle's parts, settings, requests, signatures and attestations.

        Returns:
            The same data that `smolpack inspect --json` prints.
        """
        from smolpack.api.bundle_info import describe_bundle  # slow to import

        return describe_bundle(self._opened)

    def push(self, destination: StrPath, **options: Unpack[PushOptions]) -> Transfer:
        """Push the bundle to a registry or a layout folder, sending only the missing chunks.

        Without `encrypt_to`, the push is encrypted to the recipients that were last used at the
        destination, if there were any.

        Args:
            destination: A registry reference, `oci:DIR[:TAG]`, or the `Path` of a layout folder.
            **options: How to sign and encrypt the bundle, and which packs to reuse.

        Returns:
            The pushed digest and the number of bytes sent.

        Raises:
            UsageError: The destination or an option is invalid, or the push must be encrypted and
                its recipients are unknown.
            TransferError: The registry could not be reached, or refused a request.
        """
        return push([self], destination, **options)

    def save(self, path: StrPath, **options: Unpack[WriteOptions]) -> Transfer:
        """Write the bundle to a single file, which appears only when it is complete.

        Args:
            path: The file to create or replace.
            **options: How to sign and encrypt the bundle.

        Returns:
            The saved digest and the number of bytes written.

        Raises:
            UsageError: The path is not writable, an option is invalid, or the file must be
                encrypted and `encrypt_to` is missing.
        """
        return save([self], path, **options)


def open(bundle: BundleLike, **options: Unpack[OpenOptions]) -> Bundle:
    """Open a bundle, reading only its config, or open a machine's current state.

    Args:
        bundle: A `Bundle`, a file, a layout folder, a name or id in the library, a registry
            reference, or a machine's name or address. If a bundle has the same name, the machine is
            `NAME:`.
        **options: How to find, verify and decrypt the bundle.

    Returns:
        The bundle for one platform.

    Raises:
        UsageError: The reference or an option is invalid.
        NotFoundError: The bundle does not exist, or does not have the requested platform.
        TransferError: The registry could not be reached, or refused a request.
        UntrustedError: The bundle is not signed by `verify_key`.
        IdentityError: The bundle is encrypted, and no identity can decrypt it.
        DamagedError: The bundle's data is corrupt.
        UnsupportedError: The data is not a bundle, or uses a newer format.
    """
    return _remote_state(bundle, options) or Bundle(find_readable(finder_for(options), bundle))


def open_all(bundle: BundleLike, **options: Unpack[OpenOptions]) -> list[Bundle]:
    """Open a bundle for every platform that it has, or only for `platform` if that is given.

    Args:
        bundle: Anything that `smolpack.open` accepts.
        **options: How to find, verify and decrypt the bundle.

    Returns:
        One bundle for each platform.

    Raises:
        Error: The bundle could not be opened. `smolpack.open` lists the errors.
    """
    if remote := _remote_state(bundle, options):
        return [remote]
    finder = finder_for(every_platform(options))
    state = find_state(finder, bundle)
    return [Bundle(state)] if state else list(map(Bundle, finder.all(bundle)))


def describe(bundle: str, **options: Unpack[OpenOptions]) -> dict[str, Any]:
    """Like `open(bundle).inspect()`, but a machine's disks are not frozen, so it may be hung."""
    if remote := _remote_state(bundle, options):
        return remote.inspect()
    return Bundle(find_readable(finder_for(options), bundle, with_files=False)).inspect()


def _address_in(given: object) -> str | None:
    state = state_of(given) if isinstance(given, BundleHandle) else None
    name = state.name if state else given
    return name if is_remote(name) else None


def _remote_state(given: BundleLike, options: OpenOptions) -> Bundle | None:
    if (address := _address_in(given)) is None:
        return None
    from smolpack.api.elsewhere import addresses

    check_options(options, OpenOptions)
    return addresses.state_at(address, options)


def _remote_comparison(first: Any, second: Any, path: object) -> "addresses.Comparison | None":
    if not (_address_in(first) or _address_in(second)):
        return None
    from smolpack.api.elsewhere import addresses

    return addresses.comparison(first, second, path)


def _compare(sources: "tuple[Readable, Readable]", paths: Sequence[str]) -> "Iterator[Compared]":
    if len(paths) == 1:
        return _compare_at(*sources, paths[0])
    found = {each.change.path: each for path in paths for each in _compare_at(*sources, path)}
    return (found[path] for path in sorted(found, key=lambda path: path.split("/")))


def _compare_at(old: "Readable", new: "Readable", path: str) -> "Iterator[Compared]":
    from smolpack.bundle.diff import compared_at
    from smolpack.bundle.view import absolute, open_view

    if not (isinstance(old, OpenedBundle) and isinstance(new, OpenedBundle)):
        from smolpack.machine.state_view import differences  # slow to import

        yield from differences(old, new, path)
    elif first := next(found := compared_at(old, new, path), None):
        yield first
        yield from found
    elif not open_view(new).find(absolute(new, path), follow=False):
        # This raises, so that a typo does not look like "no changes".
        open_view(old).get(absolute(old, path), follow=False)


def _folder_in(sources: "tuple[Readable, Readable]", path: str) -> tuple[bytes, ...]:
    try:
        folder = Bundle(sources[1])._file(path)
    except NotFoundError:
        folder = Bundle(sources[0])._file(path)
    if not folder.is_folder:
        raise UsageError(f"--relative takes a folder, which {path!r} is not")
    return folder.path
