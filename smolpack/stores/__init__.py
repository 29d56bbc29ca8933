"""Parses store addresses and opens stores. Only this package knows the kinds of store."""

import os
from pathlib import Path

from smolpack.errors import UsageError
from smolpack.stores.base import Address as Address, Store as Store
from smolpack.stores.bucket import BucketAddress
from smolpack.stores.layout import LayoutAddress
from smolpack.stores.registry import RegistryAddress
from smolpack_registry.reference import names_a_host

# Each kind of store whose addresses start with a prefix. Any other address is a registry's.
KINDS: list[type[Address]] = [LayoutAddress, BucketAddress]


def has_prefix(text: str) -> bool:
    return _kind_of(text) is not RegistryAddress


def is_address(text: str) -> bool:
    """Return whether the text names a store, and not a bundle in the library."""
    return has_prefix(text) or names_a_host(text)


def parse_address(given: str | os.PathLike[str]) -> Address:
    """Parse a store's address. A path object names a layout folder or a bundle file."""
    if isinstance(given, str):
        return _kind_of(given).parse(given)
    return LayoutAddress.of_path(Path(given))


def parse_image(text: str) -> Address:
    """Parse an address like `parse_address`, but look for `alpine:3` and the like on Docker Hub."""
    return parse_address(text) if has_prefix(text) else RegistryAddress.parse_short(text)


def parse_destination(given: str | os.PathLike[str]) -> Address:
    """Parse an address like `parse_address`, but reject one that cannot be pushed to."""
    if isinstance(given, str) and not is_address(given) and "://" not in given:
        raise UsageError(
            f"{given!r} does not include a registry, and push has no default registry",
            "Use registry.example.com/team/name:tag, s3://BUCKET/PREFIX, or oci:DIR.",
        )
    address = parse_address(given)
    if address.digest:
        raise UsageError(f"cannot push to a digest: {given}", "Push to a tag instead.")
    return address


def open_store(address: Address | str, *, write: bool = False, plain_http: bool = False) -> Store:
    """Open a store. With `write`, one that does not exist yet is created."""
    parsed = parse_address(address) if isinstance(address, str) else address
    return parsed.open(write=write, plain_http=plain_http)


def anchored(text: str, folder: Path) -> str:
    """Return the address with any relative path in it resolved against `folder`."""
    return _kind_of(text).anchored(text, folder)


def _kind_of(text: str) -> type[Address]:
    return next((kind for kind in KINDS if text.startswith(kind.prefix)), RegistryAddress)
