"""The user's registry logins, as Docker keeps them."""

import base64
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from smolpack_registry.reference import DOCKER_HUB

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_TIMEOUT = 30


class Login(NamedTuple):
    username: str
    password: str

    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.password}".encode()).decode()

    def __repr__(self) -> str:
        return f"Login({self.username!r}, ...)"


def find_login(host: str) -> Login | None:
    """A broken config or helper counts as no login, so that it cannot block a public pull."""
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    try:
        config = json.loads((folder / "config.json").read_bytes())
        helper = config.get("credHelpers", {}).get(key) or config.get("credsStore")
        if helper and (login := _ask_helper(helper, key)):
            return login
        for name, entry in config.get("auths", {}).items():
            if _host_of(name) == _host_of(key) and entry.get("auth"):
                username, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
                return Login(username, password)
    except (OSError, ValueError, AttributeError, TypeError):
        pass
    return None


def _host_of(key: str) -> str:
    return key.rpartition("://")[2].partition("/")[0]


def _ask_helper(helper: str, key: str) -> Login | None:
    try:
        answer = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=key.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT,
            check=True,
        )
        fields = json.loads(answer.stdout)
        return Login(fields["Username"], fields["Secret"])
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        return None
