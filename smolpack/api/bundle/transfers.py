"""Pulling, pushing and saving bundles."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import msgspec

from smolpack.api.arguments import StrPath, check_output
from smolpack.api.bundle.converting import Converter
from smolpack.api.bundle.finding import BundleHandle, BundleLike, OpenOptions, every_platform, find
from smolpack.api.encryption import RecipientsLike, read_recipients, unwrapper
from smolpack.api.keys import KeyLike, signing_key
from smolpack.bundle import stores
from smolpack.bundle.locate import Located
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.sealing import PLAIN
from smolpack.bundle.secrecy import note_if_it_came_encrypted, refuse_if_confidential
from smolpack.errors import UsageError
from smolpack.platforms import native_or_first
from smolpack.support.failures import translated_errors
from smolpack_registry.reference import DEFAULT_TAG

if TYPE_CHECKING:
    from smolpack.bundle.push.pushing import ChooseSealing
    from smolpack.bundle.signatures.signing import Attacher
    from smolpack.trust.keys import SigningKey


class WriteOptions(OpenOptions, total=False):
    sign_key: "KeyLike | None"
    """A private key's file, `env://VARIABLE`, or what `load_key` gave."""
    encrypt_to: RecipientsLike | None
    """Each is an age or SSH public key, or a file of them."""


class PushOptions(WriteOptions, total=False):
    base: str | None
    """A bundle in the same registry, whose packs to reuse. By default one is looked for."""
    leftovers: bool
    """False reuses only packs that hold nothing but this bundle's chunks."""


class Transfer(msgspec.Struct, frozen=True):
    """With several platforms, `id` is the host's bundle, or else the first, and `ids` has each."""

    id: str
    digest: str | None
    bytes_total: int
    bytes_moved: int
    ids: dict[str, str]
    bytes_compacted: int = 0  # of those moved, how many only tidied what was there


@translated_errors()
def pull(
    bundle: BundleLike, *, output: StrPath | None = None, **options: Unpack[WriteOptions]
) -> Transfer:
    """Brings a bundle into the library, and into the file `output`. `platform` may be `all`."""
    from smolpack.bundle.signatures.known import keep_found

    if output is not None:
        check_output(output)
    encrypt_to = options.get("encrypt_to")
    is_encrypting = read_recipients(encrypt_to) is not None
    if is_encrypting and output is None:
        raise UsageError(
            "--encrypt-to needs a file to write, since the library is not encrypted", "Add -o FILE."
        )
    key = signing_key(options.get("sign_key"))
    converter = Converter()
    found = find(bundle, options, WriteOptions, converter=converter)
    bundles = found.bundles
    if output is not None and not is_encrypting:
        for each in bundles:
            refuse_if_confidential(each)
    library = bundles[0].library
    with library.in_use():
        for located in found.located:
            keep_found(located)
        for each in bundles:
            each.pull(thorough=True)
            if not library.names_of(each.id):
                library.pin(each.id)
        deliver(found.located, output, key, encrypt_to)
    total, moved = converter.sizes()
    for origin in filter(None, (each.origin for each in bundles)):
        total += origin.bytes_total
        moved += origin.bytes_moved
    return _transfer(bundles, found.digest, total, moved)


@translated_errors()
def push(
    bundles: BundleLike | Sequence[BundleLike], destination: str, **options: Unpack[PushOptions]
) -> Transfer:
    """`destination` is a registry reference or `oci:DIR[:TAG]`. Platforms become an index."""
    from smolpack.bundle.push.bases import Reuse
    from smolpack.bundle.push.pushing import push as push_to

    opened, attacher, choose_sealing = _prepare_write(bundles, options, PushOptions)
    plain_http = options.get("plain_http", False)
    reuse = Reuse(destination, options.get("base"), options.get("leftovers", True), plain_http)
    with opened[0].library.in_use():
        sink, tag = stores.open_destination(destination, plain_http=plain_http)
        pushed = push_to(opened, sink, tag, reuse, attacher, choose_sealing)
        attacher.keep()
    return _transfer(opened, *pushed)


@translated_errors()
def save(
    bundles: BundleLike | Sequence[BundleLike], path: StrPath, **options: Unpack[WriteOptions]
) -> Transfer:
    """Writes one file, which appears only when it is whole."""
    from smolpack.bundle.push.pushing import push as push_to
    from smolpack_registry.archive import write_archive

    opened, attacher, choose_sealing = _prepare_write(bundles, options, WriteOptions)
    with opened[0].library.in_use(), write_archive(check_output(path)) as archive:
        pushed = push_to(opened, archive, DEFAULT_TAG, None, attacher, choose_sealing)
    attacher.keep()
    return _transfer(opened, *pushed)


def deliver(
    bundles: Sequence[Located],
    output: StrPath | None,
    key: "SigningKey | None",
    encrypt_to: RecipientsLike | None = None,
) -> None:
    """Ends the making of bundles. With no file to sign, a key signs the library's copy."""
    if output is not None:
        save([BundleHandle(*each) for each in bundles], output, sign_key=key, encrypt_to=encrypt_to)
    elif key is not None:
        from smolpack.bundle.signatures.signing import sign_in_place

        sign_in_place([Located(each.opened) for each in bundles], key, indexes=False)


def _prepare_write(
    bundles: BundleLike | Sequence[BundleLike], options: WriteOptions, known: object
) -> tuple[list[OpenedBundle], "Attacher", "ChooseSealing"]:
    from smolpack.bundle.signatures.signing import Attacher

    several = [bundles] if isinstance(bundles, BundleHandle | str | os.PathLike) else bundles
    if not several:
        raise UsageError("no bundle was given")
    key = signing_key(options.get("sign_key"))
    recipients = read_recipients(options.get("encrypt_to"))
    found = [
        each for bundle in several for each in find(bundle, every_platform(options), known).located
    ]
    opened = [each.opened for each in found]
    if recipients is None:
        for bundle in opened:
            refuse_if_confidential(bundle)
            note_if_it_came_encrypted(bundle)
        return opened, Attacher(found, key), lambda _: PLAIN
    from smolpack.bundle.push.data_keys import KeyChooser

    chooser = KeyChooser(recipients, unwrapper(options.get("identity")), found)
    return opened, Attacher(found, key), chooser


def _transfer(
    bundles: list[OpenedBundle], digest: str | None, total: int, moved: int, compacted: int = 0
) -> Transfer:
    ids = {str(each.config.platform): each.id for each in bundles}
    return Transfer(native_or_first(ids), digest, total, moved, ids, compacted)
