"""What a machine gets of its host, and what it asked for and does not get."""

import os
from collections.abc import Iterable, Iterator

from smolpack.errors import NotFoundError, UsageError
from smolpack.limits import MAX_SECRET
from smolpack.smolfile.settings import Secret, Settings
from smolpack.support import report


def read_secrets(granted: Iterable[Secret]) -> dict[str, str]:
    """The values live only in memory, and in the environment of the guest's processes."""
    return {each.name: _read_secret(each) for each in granted if each.source != "keychain"}


def note_withheld(settings: Settings, secrets: Iterable[str]) -> None:
    for name in sorted({each.name for each in settings.requests.secrets} - set(secrets)):
        report.note(f"the secret {name} was not granted; pass --secret {name}=env:VARIABLE")
    if unapplied := list(_unapplied(settings)):
        report.note(f"this version does not apply {', '.join(unapplied)}; the machine runs without")


def _unapplied(settings: Settings) -> Iterator[str]:
    requests = settings.requests
    wishes = {
        "the network": settings.network is not None,
        "volumes": requests.volumes,
        "ports": requests.ports,
        "the SSH agent": requests.ssh_agent,
        "[health]": settings.health is not None,
        "[restart]": settings.restart is not None,
        "idle_timeout": settings.idle_timeout,
    }
    return (name for name, wished in wishes.items() if wished)


def _read_secret(secret: Secret) -> str:
    if secret.source == "env":
        if secret.key not in os.environ:
            raise NotFoundError(f"the secret {secret.name} needs ${secret.key}, which is not set")
        return os.environ[secret.key]
    try:
        with open(os.path.expanduser(secret.key), "rb") as file:
            data = file.read(MAX_SECRET + 1)
    except FileNotFoundError:
        raise NotFoundError(
            f"the secret {secret.name} needs {secret.key}, which is missing"
        ) from None
    if len(data) > MAX_SECRET or b"\0" in data:
        raise UsageError(f"the secret {secret.name} is too long for a variable, or holds a NUL")
    return os.fsdecode(data.removesuffix(b"\n").removesuffix(b"\r"))
