"""Resolves BUNDLE arguments. Every API call uses this module, so none can skip `verify_key`."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, get_args

from smolpack.api.arguments import StrPath, check_options, is_remote
from smolpack.api.keys import IdentityLike, public_key, unwrapper
from smolpack.builder.supplied_kit import SuppliedKit, is_kit_supplied
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import (
    ALL,
    Artifact,
    PullPolicy,
    ResolveOptions,
    resolve,
)
from smolpack.bundle.signatures.admission import require_signature
from smolpack.errors import UsageError
from smolpack.format.manifest import no_such_platform
from smolpack.library.library import Library
from smolpack.platforms import parse_platform
from smolpack.support.failures import translated_errors

if TYPE_CHECKING:
    from smolpack.machine.state import MachineState, Readable


class Converter:
    """Converts smolvm files to bundles. With `no_cache`, it ignores earlier conversions."""

    def __init__(self, *, no_cache: bool = False) -> None:
        self._no_cache = no_cache
        self._sources: list[tuple[Path | Artifact, bool]] = []

    def convert(
        self, library: Library, kit: SuppliedKit | None, source: Path | Artifact
    ) -> OpenedBundle:
        from smolpack.interop.conversions import converted

        bundle, was_read = converted(library, source, kit, no_cache=self._no_cache)
        self._sources.append((source, was_read))
        return bundle

    def sizes(self) -> tuple[int, int]:
        """Return the total size of the sources, and the size of those that had to be read."""
        if not self._sources:
            return 0, 0
        from smolpack.interop.conversions import size_of

        sizes = [(size_of(source), was_read) for source, was_read in self._sources]
        return sum(size for size, _ in sizes), sum(size for size, was_read in sizes if was_read)


class OpenOptions(TypedDict, total=False):
    """How to find, verify and decrypt a bundle."""

    platform: str | None
    """A platform such as `linux/arm64`. The default is the bundle's only one, or the host's."""
    pull: PullPolicy | None
    """When to ask the registry for a tag.

    By default, smolpack asks every time, and uses the library's copy if the registry is
    unreachable. `always` fails in that case, `missing` prefers the library's copy, and `never` uses
    only the library.
    """
    plain_http: bool
    """Use HTTP instead of TLS. Loopback registries use HTTP by default."""
    verify_key: StrPath | None
    """A public key that must have signed the bundle, as a file or `env://VARIABLE`."""
    identity: IdentityLike | None
    """Private age or SSH keys to decrypt with. The default is the file in `SMOLPACK_IDENTITY`."""


class BundleHandle:
    """The base of `smolpack.Bundle` and `smolpack.aio.Bundle`, so that calls accept either."""

    def __init__(self, opened: "Readable") -> None:
        self._opened = opened

    @property
    def id(self) -> str:
        """The bundle's id, which is a hash that covers all of its contents.

        A machine's current state has no id, and raises `UsageError`.
        """
        return opened_of(self).id

    @property
    def kind(self) -> str:
        """`machine` for an ordinary bundle, `checkpoint`, or `state` for a machine's state."""
        return "state" if state_of(self) else self._opened.config.kind

    @property
    def platform(self) -> str:
        """The bundle's platform, such as `linux/amd64`."""
        return str(self._opened.config.platform)

    def __repr__(self) -> str:
        state = state_of(self)
        return f"<Bundle {f'{state.name}:' if state else self.id[:19]} {self.platform}>"


BundleLike = BundleHandle | StrPath


def opened_of(bundle: BundleHandle) -> OpenedBundle:
    """Return the private `OpenedBundle` inside a handle, for use by lower layers."""
    opened = bundle._opened
    if not isinstance(opened, OpenedBundle):
        raise UsageError(
            f"the current state of {opened.name} is not stored as a bundle, and can only be read",
            "Take a checkpoint of the machine, and use that.",
        )
    return opened


def state_of(bundle: BundleHandle) -> "MachineState | None":
    return None if isinstance(bundle._opened, OpenedBundle) else bundle._opened


class Finder:
    """Finds bundles according to a call's `OpenOptions`, which it validates and reads once."""

    @translated_errors()
    def __init__(
        self, library: Library, options: OpenOptions, converter: Converter | None = None
    ) -> None:
        platform, policy = options.get("platform"), options.get("pull")
        source = options.get("verify_key")
        self.library = library
        self.key = None if source is None else public_key(source)
        if policy not in (None, *get_args(PullPolicy)):
            raise UsageError(f"pull must be always, missing or never, not {policy!r}")
        self.options = ResolveOptions(
            platform if platform in (None, ALL) else parse_platform(platform or ""),
            policy,
            options.get("plain_http", False),
            unwrapper(options.get("identity")),
        )
        # As with an image, only `build` and `--pull always` look up the kit's tag again.
        for_kit = self.options._replace(pull=policy or "missing")
        self.supplied_kit = SuppliedKit(library, for_kit) if is_kit_supplied() else None
        convert = partial((converter or Converter()).convert, library, self.supplied_kit)
        self.options = self.options._replace(convert=convert)

    @translated_errors()
    def all(self, bundle: BundleLike) -> list[OpenedBundle]:
        wanted = self.options.architecture
        if isinstance(bundle, BundleHandle):
            found = [opened_of(bundle)]
            if wanted and wanted not in (ALL, found[0].config.architecture):
                raise no_such_platform(f"the bundle {bundle.id[:19]}", [bundle.platform], wanted)
        else:
            if is_remote(bundle):
                raise UsageError(
                    f"{bundle} is a machine, and not a bundle",
                    f"Make a bundle of it with `smolpack checkpoint {bundle} -o FILE`.",
                )
            text = bundle if isinstance(bundle, str) else os.path.abspath(bundle)
            found = resolve(self.library, text, self.options)
        for each in found:
            if self.key:
                require_signature(each, [self.key], self.key.name)
                each.verified_by = self.key
        return found

    def one(self, bundle: BundleLike) -> OpenedBundle:
        if self.options.architecture == ALL:
            raise UsageError(
                "only one platform can be used here", "Give one platform, such as linux/amd64."
            )
        return self.all(bundle)[0]

    def for_workspace(self, key: StrPath | None) -> "Finder":
        """Return a finder for a workspace, which has its own key and may be of any platform."""
        other = copy.copy(self)
        other.key = None if key is None else public_key(key)
        other.options = self.options._replace(architecture=None)
        return other


@translated_errors()
def finder_for(
    options: OpenOptions, known: object = OpenOptions, converter: Converter | None = None
) -> Finder:
    """Return a finder in the user's library. `known` is the TypedDict of the call's options."""
    # A misspelt verify_key or sign_key must fail, instead of skipping the check or the signature.
    check_options(options, known)
    return Finder(Library.default(), options, converter)


def refuse_verify_key(options: OpenOptions) -> None:
    """Reject `verify_key` in a call that has no bundle, since nothing would be verified."""
    if options.get("verify_key") is not None:
        raise UsageError("--verify-key checks a bundle, but none was given")


def every_platform(options: OpenOptions) -> OpenOptions:
    return {**options, "platform": options.get("platform") or ALL}
