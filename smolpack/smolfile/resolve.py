"""Turns a validated Smolfile into settings, following smolvm's precedence among its tables."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from smolpack.platforms import parse_platform
from smolpack.smolfile.credentials import credential_of
from smolpack.smolfile.keys import IGNORED
from smolpack.smolfile.settings import DECLARED, Settings
from smolpack.smolfile.syntax import Copy, parse_copy
from smolpack.support.text import parse_duration

_DURATIONS = ("interval", "timeout", "startup_grace", "max_backoff")


class Smolfile:
    """A validated Smolfile. Its relative paths start at `folder`."""

    def __init__(self, text: str, path: Path, document: dict[str, Any], digest: str) -> None:
        self.text, self.digest = text, digest  # the digest is of the file's bytes
        self.path, self.folder = path, path.parent
        self._document = document
        self._own = document.get("smolpack", {})
        self._artifact = document.get("pack", {}) | document.get("artifact", {})

    @property
    def image(self) -> str | None:
        image: str | None = self._document.get("image")
        return image

    @property
    def architecture(self) -> str | None:
        platform = self._artifact.get("oci_platform")
        return parse_platform(platform) if platform else None

    @property
    def kernel(self) -> Path | None:
        return self.folder / self._own["kernel"] if "kernel" in self._own else None

    @property
    def dockerfile(self) -> Path | None:
        return self.folder / self._own["dockerfile"] if "dockerfile" in self._own else None

    @property
    def build_arguments(self) -> dict[str, str]:
        return dict(self._own.get("build_args", {}))

    @property
    def copies(self) -> list[Copy]:
        return self._copies("copy")

    @property
    def copies_after_init(self) -> list[Copy]:
        return self._copies("copy_after_init")

    def _copies(self, key: str) -> list[Copy]:
        return [
            Copy(str(self.folder / source), destination)
            for source, destination in map(parse_copy, self._own.get(key, ()))
        ]

    @property
    def exclusions(self) -> list[str]:
        return list(self._own.get("exclude", ()))

    @property
    def host_inputs(self) -> list[Path]:
        """Every path that a build may read. The image is included even if it is not a path."""
        image = (self.image or "").removeprefix("oci:")
        images = {image, image.rpartition(":")[0]} - {""}  # a layout may be followed by a tag
        return [
            *(self.folder / os.path.expanduser(each) for each in images),
            *(Path(each.source) for each in self.copies + self.copies_after_init),
            *filter(None, [self.kernel, self.dockerfile]),
        ]

    @property
    def has_dev_table(self) -> bool:
        return bool(self._document.get("dev"))

    @property
    def refuses_network(self) -> bool:
        """Whether `net = false` is set. Unlike omitting `net`, that disables a bundle's network."""
        return self._document.get("net") is False and _network(self._document) is None

    def ignored_keys(self) -> list[str]:
        """List the keys that are set but that smolpack does not support."""
        return [key for key in IGNORED if self._is_set(key)]

    def _is_set(self, dotted: str) -> bool:
        table, _, key = dotted.rpartition(".")
        values = self._document.get(table, {}) if table else self._document
        return bool(values.get(key))

    def settings(self, *, dev: bool) -> Settings:
        """Return the settings, with [dev] applied for a local run or [artifact] for a build."""
        values = dict(self._document)
        if dev:
            table = values.get("dev", {})
            values |= {key: value for key, value in table.items() if value}
            values["env"] = self._document.get("env", []) + table.get("env", [])
        else:
            values |= self._artifact

        fields = {}
        for name, setting in DECLARED.items():
            home, _, key = (setting.key or "").rpartition(".")
            if (value := (values.get(home, {}) if home else values).get(key)) is not None:
                fields[name] = _parsed(value, setting.parse) if setting.parse else value
        fields |= {
            key: _with_seconds(values[key]) for key in ("health", "restart") if key in values
        }
        if values.get("health", {}).get("exec") == []:  # timings alone would adjust the image's
            fields["health"] = {}
        fields["network"] = _network(values)
        fields["requests"] = {
            "volumes": values.get("volumes", ()),
            "ports": values.get("ports", ()),
            "ssh_agent": values.get("auth", {}).get("ssh_agent", False),
            "docker_socket": values.get("docker_socket", False),
            "secrets": [
                {"name": name, "source": source.removeprefix("from_"), "key": key}
                for name, table in values.get("secrets", {}).items()
                for source, key in table.items()
            ],
            "credentials": list(
                map(credential_of, values.get("network", {}).get("credentials", ()))
            ),
        }
        return msgspec.convert(fields, Settings)


def _parsed(value: Any, parse: Callable[[str], object]) -> object:
    return list(map(parse, value)) if isinstance(value, list) else parse(value)


def _with_seconds(table: dict[str, Any]) -> dict[str, Any]:
    return {key: parse_duration(table[key]) if key in _DURATIONS else table[key] for key in table}


def _network(values: dict[str, Any]) -> dict[str, Any] | None:
    """Return the network rules, or None. Any rule except `credentials` turns the network on."""
    rules = {key: rule for key, rule in values.get("network", {}).items() if key != "credentials"}
    if not (values.get("net") or any(rules.values())):
        return None
    return rules | {"check_sni": values.get("smolpack", {}).get("check_sni", False)}
