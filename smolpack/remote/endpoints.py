"""The addresses of machines on other hosts, and the connection to each kind."""

import os
import re
import shlex
from typing import Literal, NamedTuple

from smolpack.errors import UsageError
from smolpack.machine.record import MACHINE_NAME
from smolpack.remote.stream import PeerProcess, client_program

# ssh puts a host and a user into ProxyCommand and the like, which a shell reads.
_SSH = re.compile(
    r"ssh://(?:(?P<user>[A-Za-z0-9_][A-Za-z0-9_.@+-]*)@)?"
    r"(?:(?P<host>[A-Za-z0-9_][A-Za-z0-9_.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+)\])"
    rf"(?::(?P<port>[0-9]{{1,5}}))?(?:/(?P<name>{MACHINE_NAME})?)?"
)
# A Job's name has at most 63 characters, and ours start with `smolpack-`.
_KUBERNETES = re.compile(
    r"k8s://(?P<host>[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?)"
    r"(?:/(?P<name>[a-z0-9](?:[a-z0-9-]{0,52}[a-z0-9])?)?)?"
)
# These override the user's ssh config. They forward no agent, display or tunnel, allocate no
# terminal that could alter the stream, and detect a dead connection.
_SSH_OPTIONS = (
    *("-T", "-a", "-x"),
    *("-o", "ClearAllForwardings=yes"),
    *("-o", "RemoteCommand=none"),
    *("-o", "ServerAliveInterval=20"),
)
# The variables that decide where an address leads.
VARIABLES = ("SMOLPACK_SSH", "SMOLPACK_REMOTE_PROGRAM", "SMOLPACK_KUBECTL", "KUBECONFIG")


class Endpoint(NamedTuple):
    text: str
    name: str  # empty for a whole host or namespace
    host: str | None = None  # or the namespace; None for a local machine
    user: str | None = None
    port: int | None = None
    scheme: Literal["ssh", "k8s", ""] = ""
    may_start_pod: bool = True

    @property
    def place(self) -> tuple[object, ...]:
        """Equal for two machines of one host or namespace."""
        return self.scheme, self.user, self.host, self.port

    @property
    def library(self) -> tuple[object, ...]:
        """Equal for two machines of one library. In a cluster, each machine has its own."""
        return *self.place, self.scheme == "k8s" and self.name

    @property
    def label(self) -> str:
        return self.text if self.scheme == "k8s" else self.host or ""

    def beside(self, name: str) -> "Endpoint":
        """Return the address of another machine on the same host, or in the same namespace."""
        if not re.fullmatch(MACHINE_NAME, name):
            raise UsageError(f"{name!r} is not a machine name")
        return parse_endpoint(f"{self.text.removesuffix(self.name).rstrip('/')}/{name}")


def parse_endpoint(text: str, *, needs_name: bool = True) -> Endpoint:
    if re.fullmatch(MACHINE_NAME, text):
        return Endpoint(text, text)
    if text.startswith("k8s://"):
        if (match := _KUBERNETES.fullmatch(text)) and (match["name"] or not needs_name):
            return Endpoint(text, match["name"] or "", match["host"], scheme="k8s")
        raise UsageError(
            f"{text!r} is not k8s://NAMESPACE/NAME",
            "In a cluster, a name has up to 54 lower-case letters, digits and hyphens.",
        )
    match = _SSH.fullmatch(text)
    port = int(match["port"]) if match and match["port"] else None
    if match is None or (needs_name and not match["name"]) or port == 0 or (port or 0) >> 16:
        raise UsageError(
            f"{text!r} is not a machine name or address",
            "Write NAME, ssh://[USER@]HOST[:PORT]/NAME or k8s://NAMESPACE/NAME.",
        )
    host = match["host"] or match["ipv6"]
    return Endpoint(text, match["name"] or "", host, match["user"], port, "ssh")


def connect(endpoint: Endpoint, version: int) -> PeerProcess:
    if endpoint.scheme == "k8s":
        from smolpack.remote.kubernetes.cluster import Cluster

        return Cluster(endpoint).connect(version)
    return PeerProcess(ssh_command(endpoint), endpoint.label, version, program=remote_program())


def ssh_command(endpoint: Endpoint) -> list[str]:
    """Return the ssh command that starts the peer. The machine's name is sent in a message."""
    assert endpoint.host is not None
    ssh = client_program("ssh", "SMOLPACK_SSH")
    user = ["-l", endpoint.user] if endpoint.user else []
    port = ["-p", str(endpoint.port)] if endpoint.port else []
    peer = f"{_shell_word(remote_program())} handoff --peer"
    return [*ssh, *_SSH_OPTIONS, *user, *port, "--", endpoint.host, peer]


def remote_program() -> str:
    return os.environ.get("SMOLPACK_REMOTE_PROGRAM") or "smolpack"


def _shell_word(path: str) -> str:
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
