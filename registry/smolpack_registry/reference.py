"""Parse registry references such as `registry.example.com/team/agent:v1`."""

import ipaddress
import re
from typing import NamedTuple

from smolpack_registry.errors import InvalidReferenceError
from smolpack_registry.oci import DIGEST_RULE, is_digest

DOCKER_HUB = "registry-1.docker.io"
DEFAULT_TAG = "latest"
MAX_TAG = 128
MAX_NAME = 255

_DOCKER_HUB_NAMES = ("docker.io", "index.docker.io", DOCKER_HUB)
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::([0-9]{{1,5}}))?"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
TAG = rf"[A-Za-z0-9_][A-Za-z0-9._-]{{0,{MAX_TAG - 1}}}"


class Reference(NamedTuple):
    host: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @property
    def target(self) -> str:
        """The digest or tag to request from the registry."""
        return self.digest or self.tag or DEFAULT_TAG

    def __str__(self) -> str:
        separator = "@" if self.digest else ":"
        return f"{self.host}/{self.repository}{separator}{self.target}"


def names_a_host(text: str) -> bool:
    """Apply Docker's rule: a first component with a dot or port, or localhost, is a host."""
    first, slash, _ = text.partition("/")
    return bool(slash and first.strip(".")) and (
        "." in first or ":" in first or first == "localhost"
    )


def is_repository(text: str) -> bool:
    return re.fullmatch(rf"{_COMPONENT}(?:/{_COMPONENT})*", text) is not None


def is_tag(text: str) -> bool:
    return re.fullmatch(TAG, text) is not None


def login_name(host: str) -> str:
    """Return the name that users give to `login` for a host."""
    return "docker.io" if host == DOCKER_HUB else host


def is_loopback(host: str) -> bool:
    name = re.sub(r":[0-9]+\Z", "", host).strip("[]").lower()
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def canonical_host(host: str) -> str:
    return DOCKER_HUB if host.lower() in _DOCKER_HUB_NAMES else host


def parse_host(text: str) -> str:
    """Parse a host such as `registry.example.com:5000`, or its URL form from Docker's config."""
    host = re.sub(r"\Ahttps?://|/(v[12]/?)?\Z", "", text)
    if not _is_host(host) or not names_a_host(f"{host}/"):
        # The input is not quoted, since it may be a password typed by mistake.
        raise InvalidReferenceError(
            "that is not a valid registry host", "Write it as registry.example.com, with no path."
        )
    return canonical_host(host)


def parse_reference(text: str, *, short_names: bool = False) -> Reference:
    """Parse a reference. With `short_names`, a name such as `alpine:3` is on Docker Hub."""

    def invalid(problem: str) -> InvalidReferenceError:
        shown = re.sub(r"(?<![^/])[^/]*@(?=[^@]*/)", "...@", text)  # as in user:password@host/name
        return InvalidReferenceError(
            f"{shown!r} is not a registry reference: {problem}",
            "Write it as registry.example.com/team/name:tag.",
        )

    if "://" in text:
        raise invalid("it starts with a URL scheme")
    name, at, digest = text.partition("@")
    if names_a_host(name):
        host, _, name = name.partition("/")
    elif short_names:
        host = DOCKER_HUB
    else:
        raise invalid("it has no host")
    repository, colon, tag = name.partition(":")

    if len(host) + 1 + len(repository) > MAX_NAME:
        raise invalid(f"it is longer than {MAX_NAME} characters")
    if not _is_host(host):
        raise invalid("the host is malformed")
    if not is_repository(repository):
        raise invalid(
            "a repository name must be lower-case letters and digits, joined by . _ - or /"
        )
    if colon and not is_tag(tag):
        raise invalid(
            f"a tag must be at most {MAX_TAG} letters, digits, dots, dashes and underscores"
        )
    if at and not is_digest(digest):
        raise invalid(f"a digest must be {DIGEST_RULE}")

    host = canonical_host(host)
    if host == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(host, repository, tag or None, digest or None)


def _is_host(text: str) -> bool:
    match = re.fullmatch(_HOST, text)
    return match is not None and int(match[1] or 0) <= 65535
