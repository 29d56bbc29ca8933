"""Removes host paths from a bundle. They are useless on other hosts, and may be private."""

import json
import posixpath
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.settings import Settings, overlay_settings
from smolpack.smolfile.syntax import without_address

_HIDDEN = "/hidden"  # absolute, so that a request and a Smolfile stay valid
_COMMENT_OR_STRING = re.compile(
    r"#.*"
    r'|"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{3,5}'
    r"|'''(?:[^']|'(?!''))*+'{3,5}"
    r'|"(?:[^"\\]|\\.)*+"'
    r"|'[^']*+'"
)


def hide_in_settings(settings: Settings) -> Settings:
    """Hide host paths in requests, keeping the guest's side: the path and mode, or the variable."""
    requests = settings.requests
    hidden = replace(
        requests,
        volumes=tuple(map(_hide_source, requests.volumes)),
        ports=tuple(map(without_address, requests.ports)),
        secrets=tuple(map(_hide_secret, requests.secrets)),
    )
    if hidden == requests:
        return settings
    return overlay_settings(Settings(), replace(settings, requests=hidden))  # this drops duplicates


def hide_in_smolfile(text: str) -> str:
    """Hide host paths in a valid Smolfile, preserving its layout and comments."""
    changes = {old: new for old, new in _hidden_values(tomllib.loads(text)) if old != new}

    def change(found: re.Match[str]) -> str:
        value = None if found[0].startswith("#") else tomllib.loads(f"v = {found[0]}")["v"]
        if value not in changes:
            return found[0]
        return json.dumps(changes[value], ensure_ascii=False).replace("\x7f", r"\u007f")

    return _COMMENT_OR_STRING.sub(change, text) if changes else text


def _hidden_values(document: dict[str, Any]) -> Iterator[tuple[str, str]]:
    own, image = document.get("smolpack", {}), document.get("image", "")
    volumes = (*document.get("volumes", ()), *document.get("dev", {}).get("volumes", ()))
    files = (each.get("from_file", "") for each in document.get("secrets", {}).values())
    copies = (*own.get("copy", ()), *own.get("copy_after_init", ()))
    yield from ((each, _hide_source(each)) for each in (*volumes, *copies))
    inputs = (image, own.get("kernel", ""), own.get("dockerfile", ""))
    yield from ((each, _hide(each)) for each in (*inputs, *files))
    if image.startswith("oci:"):
        yield image, "oci:" + _hide(image.removeprefix("oci:"))


def _hide_secret(secret: Secret) -> Secret:
    if secret.source == "cmd":  # only a flag can name a command
        return Secret(secret.name, "env", secret.name)
    return replace(secret, key=_hide(secret.key)) if secret.source == "file" else secret


def _hide_source(text: str) -> str:
    """Hide the host side of `HOST:/GUEST...`. A lone `/GUEST` has no host side."""
    source, separator, rest = text.partition(":/")
    return _hide(source) + separator + rest if separator else text


def _hide(path: str) -> str:
    """Hide a path outside the project. A path inside it is the same for everyone."""
    is_outside = path.startswith(("/", "~", "$")) or posixpath.normpath(path).split("/")[0] == ".."
    return _HIDDEN if is_outside else path
