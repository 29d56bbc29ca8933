"""Pulls, pushes and saves bundles."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from smolpack.api.arguments import StrPath, check_output
from smolpack.api.keys import KeyLike, RecipientsLike, read_recipients, signing_key, unwrapper
from smolpack.api.resolve import (
    BundleHandle,
    BundleLike,
    Converter,
    OpenOptions,
    every_platform,
    finder_for,
)
from smolpack.bundle.cipher import PLAIN
from smolpack.bundle.cleartext import (
    note_if_it_came_encrypted,
    refuse_if_confidential,
)
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import UsageError
from smolpack.platforms import native_or_first
from smolpack.stores import Address, open_store, parse_destination
from smolpack.support.failures import translated_errors
from smolpack_registry.reference import DEFAULT_TAG

if TYPE_CHECKING:
    from smolpack.transfer.push import ChooseCipher
    from smolpack.trust.age import Recipients
    from smolpack.trust.keys import SigningKey


class WriteOptions(OpenOptions, total=False):
    """How to sign and encrypt a bundle that is being written."""

    sign_key: "KeyLike | None"
    """Sign with this private key: a file, `env://VARIABLE`, or a `SigningKey`."""
    encrypt_to: RecipientsLike | None
    """Encrypt to these recipients. Each is an age or SSH public key, or a file of them."""


class PushOptions(WriteOptions, total=False):
    """What a push may reuse at its destination, whether it may be unencrypted, and provenance."""

    base: str | None
    """A bundle in the same registry whose packs to reuse. By default, smolpack looks for one."""
    leftovers: bool
    """Whether to reuse packs that also contain other bundles' chunks. The default is True."""
    no_encrypt: bool
    """Push unencrypted, even if the destination or the bundle has been encrypted before."""
    provenance: bool
    """Attach SLSA provenance, as recorded when the bundle was built here. It needs `sign_key`."""


class Transfer(msgspec.Struct, frozen=True):
    """The result of a pull, a push or a save.

    Attributes:
        id: The bundle's id. With several platforms, it is the id for the host's platform if there
            is one, and otherwise the first.
        digest: The digest of the manifest or index in the store, or None if there is none.
        bytes_total: The total size of the bundle's data, in bytes.
        bytes_moved: The number of bytes that had to be transferred.
        ids: The id of each bundle, by platform.
        bytes_compacted: The part of `bytes_moved` that was sent again only to compact existing
            packs.
    """

    id: str
    digest: str | None
    bytes_total: int
    bytes_moved: int
    ids: dict[str, str]
    bytes_compacted: int = 0


@translated_errors()
def pull(
    bundle: BundleLike, *, output: StrPath | None = None, **options: Unpack[WriteOptions]
) -> Transfer:
    """Download a whole bundle into the library, fetching only the missing chunks.

    Args:
        bundle: A `Bundle`, a file, a layout folder, a name or id in the library, or a registry
            reference.
        output: Also write the bundle to this file.
        **options: How to open the bundle, and how to sign and encrypt it. Pass `platform="all"` to
            pull every platform.

    Returns:
        The bundle's id and the number of bytes fetched.

    Raises:
        UsageError: `output` is not writable, `encrypt_to` was given without `output`, or the file
            must be encrypted and `encrypt_to` is missing.
        TransferError: The download failed.
        DamagedError: A chunk does not match its hash.
        Error: The bundle could not be opened. `smolpack.open` lists the errors.
    """
    encrypt_to = options.get("encrypt_to")
    if output is not None:
        check_file(output, encrypt_to)
    is_encrypting = read_recipients(encrypt_to) is not None
    if is_encrypting and output is None:
        raise UsageError(
            "--encrypt-to needs a file to write, since the library is not encrypted", "Add -o FILE."
        )
    key = signing_key(options.get("sign_key"))
    converter = Converter()
    bundles = finder_for(options, WriteOptions, converter).all(bundle)
    if output is not None and not is_encrypting:
        for each in bundles:
            refuse_if_confidential(each)
    library = bundles[0].library
    with library.in_use():
        for each in bundles:
            # Their requests go one by one, so they are made while the chunks download.
            each.fetch_parts(each.config.parts, meanwhile=partial(_keep_attachments, each))
            each.record()
            if not library.names_of(each.id):
                library.pin(each.id)
        deliver(bundles, output, key, encrypt_to)
    total, moved = converter.sizes()
    for remote in filter(None, (each.remote for each in bundles)):
        total += remote.bytes_total
        moved += remote.bytes_moved
    return _transfer(bundles, bundles[0].digest, total, moved)


def _keep_attachments(bundle: OpenedBundle) -> None:
    from smolpack.bundle.signatures.attesting import keep_attestations  # slow to import
    from smolpack.bundle.signatures.signing import keep_found

    keep_found(bundle)
    keep_attestations(bundle)


@translated_errors()
def push(
    bundles: BundleLike | Sequence[BundleLike], destination: StrPath, **options: Unpack[PushOptions]
) -> Transfer:
    """Push bundles to a registry or a layout folder, sending only the missing chunks.

    Every platform is pushed unless `platform` is given, and several platforms become one index.
    Without `encrypt_to`, the push is encrypted to the recipients that were last used at the
    destination, if there were any.

    Args:
        bundles: A bundle, or one bundle for each platform.
        destination: A registry reference, `oci:DIR[:TAG]`, or the `Path` of a layout folder.
        **options: How to open, sign and encrypt the bundles, and which packs to reuse.

    Returns:
        The pushed digest and the number of bytes sent.

    Raises:
        UsageError: The destination or an option is invalid, the push must be encrypted and its
            recipients are unknown, or `provenance` is set and the bundle was not built here.
        TransferError: The registry could not be reached, or refused a request.
        Error: The bundle could not be opened. `smolpack.open` lists the errors.
    """
    from smolpack.bundle.signatures.attesting import AttestingAttacher, provenance_of
    from smolpack.transfer import read_hints
    from smolpack.transfer.bases import Reuse
    from smolpack.transfer.push import push as push_to
    from smolpack.transfer.recipients import remember_recipients

    address, plain_http = parse_destination(destination), options.get("plain_http", False)
    key = signing_key(options.get("sign_key"))
    if options.get("provenance") and key is None:
        raise UsageError("--provenance needs a key to sign it with", "Add --sign-key KEY.")
    opened = _find_each(bundles, options, PushOptions)
    predicates = {each.id: provenance_of(each) for each in opened if options.get("provenance")}
    library, attacher = opened[0].library, AttestingAttacher(opened, key, predicates)
    address = address.caching_in(library.manifest_cache)
    recipients = push_recipients(opened, address, options)
    choose_cipher = _cipher(opened, recipients, options, address.identity)
    with library.in_use():
        store = open_store(address, write=True, plain_http=plain_http)
        base, leftovers = options.get("base"), options.get("leftovers", True)
        reuse = Reuse(address, store, base, leftovers, plain_http)

        def attach(*manifest: Any) -> None:
            attacher(*manifest)
            read_hints.publish(*manifest)

        pushed = push_to(opened, store, address.target, reuse, attach, choose_cipher)
        attacher.keep()
    remember_recipients(library, address, recipients.spellings if recipients else (), pushed.cipher)
    return _transfer(opened, *pushed[:4])


def push_recipients(
    bundles: Sequence[OpenedBundle], address: Address, options: PushOptions
) -> "Recipients | None":
    """Choose a push's recipients. This has no side effects, so it can run before slow work."""
    from smolpack.transfer.recipients import default_recipients

    given = read_recipients(options.get("encrypt_to"))
    if given and options.get("no_encrypt"):
        raise UsageError("--no-encrypt cannot be combined with --encrypt-to")
    if given or options.get("no_encrypt"):
        return given
    plain_http = options.get("plain_http", False)
    return read_recipients(default_recipients(bundles, address, plain_http=plain_http))


@translated_errors()
def save(
    bundles: BundleLike | Sequence[BundleLike], path: StrPath, **options: Unpack[WriteOptions]
) -> Transfer:
    """Write bundles to a single file, which appears only when it is complete.

    Args:
        bundles: A bundle, or one bundle for each platform.
        path: The file to create or replace.
        **options: How to open, sign and encrypt the bundles.

    Returns:
        The saved digest and the number of bytes written.

    Raises:
        UsageError: The path is not writable, an option is invalid, or the file must be encrypted
            and `encrypt_to` is missing.
        Error: The bundle could not be opened. `smolpack.open` lists the errors.
    """
    from smolpack.bundle.signatures.attesting import AttestingAttacher
    from smolpack.transfer.push import push as push_to
    from smolpack_registry.archive import write_archive

    key, recipients = (
        signing_key(options.get("sign_key")),
        read_recipients(options.get("encrypt_to")),
    )
    file = check_file(path, options.get("encrypt_to"))
    opened = _find_each(bundles, options, WriteOptions)
    attacher, choose_cipher = AttestingAttacher(opened, key), _cipher(opened, recipients, options)
    for bundle in () if recipients else opened:
        note_if_it_came_encrypted(bundle)
    with opened[0].library.in_use(), write_archive(file) as archive:
        pushed = push_to(opened, archive, DEFAULT_TAG, None, attacher, choose_cipher)
    attacher.keep()
    return _transfer(opened, *pushed[:4])


def check_file(path: StrPath, encrypt_to: RecipientsLike | None) -> Path:
    """Check that a bundle may be written to `path`, and return the file's real path."""
    file = check_output(path)
    if not encrypt_to and file.exists():
        from smolpack.transfer.recipients import refuse_if_encrypted_file

        refuse_if_encrypted_file(file)
    return file


def deliver(
    bundles: Sequence[OpenedBundle],
    output: StrPath | None,
    key: "SigningKey | None",
    encrypt_to: RecipientsLike | None = None,
) -> None:
    """Save new bundles to `output`. If there is no output, `key` signs the library's copy."""
    if output is not None:
        save([BundleHandle(each) for each in bundles], output, sign_key=key, encrypt_to=encrypt_to)
    elif key is not None:
        from smolpack.bundle.signatures.signing import sign_in_place

        sign_in_place([each.in_library() for each in bundles], key, indexes=False)


def _find_each(
    bundles: BundleLike | Sequence[BundleLike], options: WriteOptions, known: object
) -> list[OpenedBundle]:
    several = [bundles] if isinstance(bundles, BundleHandle | str | os.PathLike) else bundles
    if not several:
        raise UsageError("no bundle was given")
    finder = finder_for(every_platform(options), known)
    return [each for bundle in several for each in finder.all(bundle)]


def _cipher(
    found: list[OpenedBundle],
    recipients: "Recipients | None",
    options: WriteOptions,
    destination: str | None = None,
) -> "ChooseCipher":
    if recipients is None:
        for each in found:
            refuse_if_confidential(each)
        return lambda _: PLAIN
    from smolpack.transfer.data_keys import KeyChooser

    return KeyChooser(recipients, unwrapper(options.get("identity")), found, destination)


def _transfer(
    bundles: list[OpenedBundle], digest: str | None, total: int, moved: int, compacted: int = 0
) -> Transfer:
    ids = {str(each.config.platform): each.id for each in bundles}
    return Transfer(native_or_first(ids), digest, total, moved, ids, compacted)
