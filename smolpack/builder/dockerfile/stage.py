"""A stage's variables and settings, and the instructions that change only those."""

import os
import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from smolpack.builder.dockerfile.steps import Step
from smolpack.builder.dockerfile.syntax import Instruction, trigger_text
from smolpack.builder.dockerfile.variables import Expander
from smolpack.builder.images import DEFAULT_SHELL, Details, exposed_port, volume_path
from smolpack.fs.tree import split_path
from smolpack.limits import MAX_DEPTH
from smolpack.smolfile.settings import Health, Settings, overlay_settings
from smolpack.smolfile.syntax import check_user, parse_signal

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_TERM = rf"([0-9]+\.?[0-9]*|\.[0-9]+)({'|'.join(_SECONDS)})"


@dataclass
class Stage:
    step: Step
    settings: Settings
    details: Details
    arguments: dict[str, str] = field(default_factory=dict)
    has_own_cmd: bool = False
    depth: int = 0  # the longest chain of stages that ends in this one

    def child(self) -> "Stage":
        return replace(
            self, arguments=dict(self.arguments), has_own_cmd=False, depth=self.depth + 1
        )

    @property
    def variables(self) -> Mapping[str, str]:
        return ChainMap(self.settings.variables, self.arguments)

    @property
    def workdir(self) -> str:
        return self.settings.workdir or "/"

    def absolute(self, path: str) -> str:
        result = "/" + posixpath.normpath(posixpath.join(self.workdir, path)).lstrip("/")
        if len(split_path(os.fsencode(result))) >= MAX_DEPTH:
            raise ValueError(f"the path is more than {MAX_DEPTH} folders deep")
        return result

    def in_shell(self, command: str) -> tuple[str, ...]:
        return (*(self.details.shell or DEFAULT_SHELL), command)

    def set(self, **settings: object) -> None:
        self.settings = structs.replace(self.settings, **settings)

    def set_details(self, **details: object) -> None:
        self.details = structs.replace(self.details, **details)

    def final_settings(self) -> Settings:
        return overlay_settings(self.settings, self.details.settings)


def declare_arguments(
    instruction: Instruction,
    arguments: dict[str, str],
    expand: Expander,
    given: Mapping[str, str],
    inherited: Mapping[str, str],
) -> None:
    """Apply an ARG. Its value is the user's, or else its default, or else the global one."""
    for word in instruction.arguments:
        name, has_default, default = word.partition("=")
        name = _name(expand(name))
        if name in given:
            arguments[name] = given[name]
        elif has_default:
            arguments[name] = expand(default)
        elif name in inherited:
            arguments[name] = inherited[name]


def _name(text: str) -> str:
    if not text or "=" in text:
        raise ValueError(f"{text!r} is not a valid name")
    return text


def _pairs(instruction: Instruction, expand: Expander) -> dict[str, str]:
    names, values = instruction.arguments[::3], instruction.arguments[1::3]
    return {expand(name): expand(value) for name, value in zip(names, values, strict=True)}


def _env(stage: Stage, instruction: Instruction, expand: Expander) -> None:
    variables = stage.settings.variables | _pairs(instruction, expand)
    stage.set(env=tuple(f"{_name(name)}={value}" for name, value in variables.items()))


def _label(stage: Stage, instruction: Instruction, expand: Expander) -> None:
    labels = _pairs(instruction, expand)
    if "" in labels:
        raise ValueError("a label needs a name")
    stage.set_details(labels=stage.details.labels | labels)


def _maintainer(stage: Stage, instruction: Instruction, _: Expander) -> None:
    author = {"org.opencontainers.image.authors": instruction.arguments[0]}
    stage.set_details(labels=stage.details.labels | author)


def _command(stage: Stage, instruction: Instruction, skipped: int = 0) -> tuple[str, ...] | None:
    words = tuple(instruction.arguments[skipped:])
    # Docker treats [""] as no command, and people use it to clear their base's.
    return None if not any(words) else words if instruction.is_json else stage.in_shell(words[0])


def _cmd(stage: Stage, instruction: Instruction, _: Expander) -> None:
    stage.set(cmd=_command(stage, instruction))
    stage.has_own_cmd = True


def _entrypoint(stage: Stage, instruction: Instruction, _: Expander) -> None:
    cmd = stage.settings.cmd if stage.has_own_cmd else None
    stage.set(entrypoint=_command(stage, instruction), cmd=cmd)


def _shell(stage: Stage, instruction: Instruction, _: Expander) -> None:
    if not (instruction.is_json and instruction.arguments[0]):
        raise ValueError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
    stage.set_details(shell=tuple(instruction.arguments))


def _user(stage: Stage, instruction: Instruction, expand: Expander) -> None:
    user = expand(instruction.arguments[0])
    stage.set(user=check_user(user) if user else None)


def _stop_signal(stage: Stage, instruction: Instruction, expand: Expander) -> None:
    stage.set(stop_signal=parse_signal(expand(instruction.arguments[0])))


def _expose(stage: Stage, instruction: Instruction, expand: Expander) -> None:
    ports = (exposed_port(each) for word in instruction.arguments for each in expand.words(word))
    stage.set_details(ports=tuple(dict.fromkeys((*stage.details.ports, *ports))))


def _volume(stage: Stage, instruction: Instruction, expand: Expander) -> None:
    paths = [expand(each) for each in instruction.arguments]
    if not all(paths) or any(":" in each for each in paths):
        raise ValueError("VOLUME takes paths in the machine, with no colon")
    volumes = (*stage.details.volumes, *map(volume_path, paths))
    stage.set_details(volumes=tuple(dict.fromkeys(volumes)))


def _onbuild(stage: Stage, instruction: Instruction, _: Expander) -> None:
    stage.set_details(onbuild=(*stage.details.onbuild, trigger_text(instruction)))


def _healthcheck(stage: Stage, instruction: Instruction, _: Expander) -> None:
    kind, command = instruction.arguments[0].upper(), _command(stage, instruction, skipped=1)
    if (kind, bool(command)) not in (("NONE", False), ("CMD", True)):
        raise ValueError("HEALTHCHECK takes NONE, or CMD and a command")
    retries = instruction.flag("retries") or "0"
    if not re.fullmatch("[0-9]{1,9}", retries):
        raise ValueError(f"--retries must be a whole number, not {retries!r}")
    health = Health(
        exec=command or (),
        interval=_duration(instruction.flag("interval")),
        timeout=_duration(instruction.flag("timeout")),
        startup_grace=_duration(instruction.flag("start-period")),
        startup_interval=_duration(instruction.flag("start-interval")),
        retries=int(retries) or None,
    )
    stage.set_details(health=health if command else None)


def _duration(text: str | None) -> float | None:
    """Parse a duration as Go does. Zero means the default."""
    if text is None or text == "0":
        return None
    if len(text) > 64 or not re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        raise ValueError(f"{text!r} is not a duration such as 30s or 1m30s")
    terms = re.findall(_DURATION_TERM, text)
    return sum(float(count) * _SECONDS[unit] for count, unit in terms) or None


SETTERS: dict[str, Callable[[Stage, Instruction, Expander], None]] = {
    "CMD": _cmd,
    "ENTRYPOINT": _entrypoint,
    "ENV": _env,
    "EXPOSE": _expose,
    "HEALTHCHECK": _healthcheck,
    "LABEL": _label,
    "MAINTAINER": _maintainer,
    "ONBUILD": _onbuild,
    "SHELL": _shell,
    "STOPSIGNAL": _stop_signal,
    "USER": _user,
    "VOLUME": _volume,
}
