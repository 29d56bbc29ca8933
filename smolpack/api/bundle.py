"""Opening, pulling, pushing and checking bundles."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, get_args

import msgspec

from smolpack.api.bundle_files import BundleFiles
from smolpack.api.encryption import IdentityLike, RecipientsLike, read_recipients, unwrapper
from smolpack.api.keys import KeyLike, StrPath, public_key, signing_key
from smolpack.bundle import stores
from smolpack.bundle.library import Library
from smolpack.bundle.locate import ALL, Artifact, Found, Located, PullPolicy, Trail, Wanted, locate
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.sealing import PLAIN
from smolpack.bundle.secrecy import note_if_it_came_encrypted, refuse_if_confidential
from smolpack.bundle.signatures.admission import require_signature
from smolpack.errors import UsageError
from smolpack.platforms import host_architecture, parse_platform
from smolpack.support.failures import translated_errors
from smolpack.support.options import check_options
from smolpack_registry.reference import DEFAULT_TAG

if TYPE_CHECKING:
    from smolpack.bundle.push.pushing import ChooseSealing
    from smolpack.bundle.signatures.signing import Attacher
    from smolpack.trust.keys import SigningKey


class OpenOptions(TypedDict, total=False):
    platform: str | None
    """Such as `linux/arm64`. By default, the only bundle there is, or else the host's."""
    pull: PullPolicy | None
    """By default a tag is looked up afresh, and the library serves if the registry cannot."""
    plain_http: bool
    verify_key: StrPath | None
    """A public key's file, or `env://VARIABLE`. Raises UntrustedError unless that key signed it."""
    identity: IdentityLike | None
    """Private age or SSH keys to decrypt with. By default, the file in SMOLPACK_IDENTITY."""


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


class BundleHandle:
    """What `smolpack.Bundle` and `smolpack.aio.Bundle` share, so that either serves as both."""

    def __init__(self, opened: OpenedBundle, trail: Trail | None = None) -> None:
        self._opened = opened
        self._located = Located(opened, trail)

    @property
    def id(self) -> str:
        return self._opened.id

    @property
    def kind(self) -> str:
        return self._opened.config.kind

    @property
    def platform(self) -> str:
        return str(self._opened.config.platform)

    def __repr__(self) -> str:
        return f"<Bundle {self.id[:19]} {self.platform}>"


class Bundle(BundleHandle, BundleFiles):
    """Opening one reads only its config. Its chunks are fetched when they are needed."""

    @translated_errors()
    def inspect(self) -> dict[str, Any]:
        """What `smolpack inspect --json` prints."""
        from smolpack.bundle.signatures.known import describe_signatures

        config, trail = self._opened.config, self._located.trail
        settings = msgspec.json.decode(msgspec.json.encode(config.settings))
        nothing = {"volumes": [], "ports": [], "secrets": [], "ssh_agent": False}
        private = settings.get("network", {}).get("allow_private", [])
        return {
            "id": self.id,
            "kind": self.kind,
            "format": config.format,
            "platform": self.platform,
            "encrypted": bool(trail and trail.sealing.wrapped_key),
            "kernel": config.kit.release,
            "parts": [
                {"name": name, **msgspec.structs.asdict(config.parts[name])}
                for name in config.part_names()
            ],
            "requests": nothing | settings.pop("requests", {}) | {"private_ranges": private},
            "settings": settings,
            "signatures": describe_signatures(Library(), self._located),
            "smolfile": config.smolfile,
            "checkpoint": config.checkpoint and msgspec.structs.asdict(config.checkpoint),
        }

    def push(self, destination: str, **options: Unpack[PushOptions]) -> Transfer:
        return push([self], destination, **options)

    def save(self, path: StrPath, **options: Unpack[WriteOptions]) -> Transfer:
        return save([self], path, **options)


BundleLike = BundleHandle | StrPath


def open(bundle: BundleLike, **options: Unpack[OpenOptions]) -> Bundle:
    """Takes a file, a layout folder, a name or id in the library, or a registry reference."""
    if options.get("platform") == ALL:
        raise UsageError("only one platform can be used here", "Name it, such as linux/amd64.")
    return Bundle(*find(bundle, options).located[0])


def open_all(bundle: BundleLike, **options: Unpack[OpenOptions]) -> list[Bundle]:
    """Like `open`, but gives the bundle of every platform, unless one is named."""
    return [Bundle(*each) for each in find(bundle, every_platform(options)).located]


@translated_errors()
def pull(
    bundle: BundleLike, *, output: StrPath | None = None, **options: Unpack[WriteOptions]
) -> Transfer:
    """Brings a bundle into the library, and into the file `output`. `platform` may be `all`."""
    from smolpack.bundle.signatures.known import keep_found

    if output is not None:
        check_output(output)
    encrypt_to = options.get("encrypt_to")
    is_encrypting = check_recipients(encrypt_to)
    if is_encrypting and output is None:
        raise _nothing_to_encrypt()
    key = signing_key(options.get("sign_key"))
    found = find(bundle, options, WriteOptions)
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
        deliver([Bundle(*each) for each in found.located], output, key, encrypt_to)
    origins = [each.origin for each in bundles if each.origin]
    total, moved = (
        sum(each.bytes_total for each in origins),
        sum(each.bytes_moved for each in origins),
    )
    return _transfer(bundles, found.digest, total, moved)


@translated_errors()
def push(
    bundles: BundleLike | Sequence[BundleLike], destination: str, **options: Unpack[PushOptions]
) -> Transfer:
    """`destination` is a registry reference or `oci:DIR[:TAG]`. Platforms become an index."""
    from smolpack.bundle.push.bases import Reuse
    from smolpack.bundle.push.pushing import push as push_to

    opened, attacher, choose_sealing = _prepare_write(bundles, options, PushOptions)
    with opened[0].library.in_use():
        sink, tag = stores.open_destination(
            destination, plain_http=options.get("plain_http", False)
        )
        reuse = Reuse(
            destination,
            options.get("base"),
            options.get("leftovers", True),
            options.get("plain_http", False),
        )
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
    bundles: Sequence[Bundle],
    output: StrPath | None,
    key: "SigningKey | None",
    encrypt_to: RecipientsLike | None = None,
) -> None:
    """Ends a build or a pull. With no file to sign, a key signs the library's copy."""
    if output is not None:
        save(bundles, output, sign_key=key, encrypt_to=encrypt_to)
    elif check_recipients(encrypt_to):
        raise _nothing_to_encrypt()
    elif key is not None:
        from smolpack.bundle.signatures.signing import sign_in_place

        sign_in_place([Located(each._opened) for each in bundles], key, indexes=False)


def check_recipients(encrypt_to: RecipientsLike | None) -> bool:
    """Fails now, and not after slow work. Returns whether there are any."""
    return read_recipients(encrypt_to) is not None


def _nothing_to_encrypt() -> UsageError:
    return UsageError(
        "--encrypt-to needs a file to write, since the library is not encrypted", "Add -o FILE."
    )


def check_output(path: StrPath) -> Path:
    """Follows links, since the file is replaced and not written in place."""
    resolved = Path(os.path.realpath(path))
    if os.fspath(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise UsageError(f"cannot write a bundle to {path}, which is not a plain file")
    if not resolved.parent.is_dir():
        raise UsageError(f"cannot write {path}: its folder does not exist")
    if not os.access(resolved.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: you may not write in its folder")
    return resolved


@translated_errors()
def find(
    bundle: BundleLike, options: OpenOptions, known: object = OpenOptions, *, afresh: bool = False
) -> Found:
    """Every call finds its bundles here, so none can overlook `verify_key`.

    With `afresh`, a file of smolvm's is read even if it has been converted before.
    """
    # A misspelt verify_key or sign_key must not pass for a check, or a signature.
    check_options(options, known)
    source = options.get("verify_key")
    key = None if source is None else public_key(source)
    found = _locate(bundle, options, afresh)
    if key is not None:
        for each in found.located:
            require_signature(each, [key], key.name)
    return found


def _locate(bundle: BundleLike, options: OpenOptions, afresh: bool) -> Found:
    if isinstance(bundle, BundleHandle):
        opened = bundle._opened
        return Found([bundle._located], opened.tag.digest if opened.tag else None)
    platform, policy = options.get("platform"), options.get("pull")
    if policy not in (None, *get_args(PullPolicy)):
        raise UsageError(f"pull is always, missing or never, not {policy!r}")
    architecture = platform if platform in (None, ALL) else parse_platform(platform or "")
    text = bundle if isinstance(bundle, str) else os.path.abspath(bundle)
    plain_http, unwrap = options.get("plain_http", False), unwrapper(options.get("identity"))
    library = Library()

    def convert(source: Path | Artifact) -> OpenedBundle:
        from smolpack.interop.conversions import converted  # our own bundles never need it

        return converted(library, source, afresh=afresh)

    return locate(library, text, Wanted(architecture, policy, plain_http, unwrap, convert))


def every_platform(options: OpenOptions) -> OpenOptions:
    return {**options, "platform": options.get("platform") or ALL}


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
    native = (each for each in bundles if each.config.architecture == host_architecture())
    ids = {str(each.config.platform): each.id for each in bundles}
    return Transfer(next(native, bundles[0]).id, digest, total, moved, ids, compacted)
