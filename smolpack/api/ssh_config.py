"""The block of OpenSSH's configuration that reaches machines, and the names that it uses."""

import os
import shlex
import sys

from smolpack.api.arguments import is_remote
from smolpack.api.machine import Machine
from smolpack.errors import UsageError
from smolpack.library.library import Library
from smolpack.library.machines import machine_folders
from smolpack.library.paths import default_home
from smolpack.support.failures import translated_errors

OWN_USER = "smolpack"  # ssh always sends a login name, so this one means the machine's user
_SUFFIX = ".smolpack"

# Unlike %h, %n keeps a name's capitals. ssh puts it into a shell command as it is, so the block
# leaves out any name that could end the quotes. The host key proves nothing over a local pipe.
_BLOCK = """\
Host {pattern}
    ProxyCommand {command} {target}
    User {user}
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    GlobalKnownHostsFile /dev/null
    LogLevel ERROR
"""


def ssh_config(address: str | None = None) -> str:
    """Return a `Host` block for OpenSSH, with which `ssh NAME.smolpack` reaches any named machine.

    The block names this Python, and `SMOLPACK_HOME` if that is set. Connecting needs smolpack's
    `ssh` extra.

    Args:
        address: Return a block for this remote machine instead. Its name for ssh is
            `NAME.HOST.smolpack-remote`, where HOST may be a namespace.

    Returns:
        The text to put in `~/.ssh/config`, or in a file for `ssh -F`.

    Raises:
        UsageError: The address is invalid, or the path of Python or of `SMOLPACK_HOME` cannot be
            written in the block.
    """
    # Use -P, because a guest may be able to write to the current folder.
    words = [sys.executable, "-P", "-m", "smolpack", "ssh", "--stdio"]
    # An editor may not have been started from this shell.
    variables = {"SMOLPACK_HOME": str(default_home())} if os.environ.get("SMOLPACK_HOME") else {}
    pattern, target = f'*{_SUFFIX} "!*\'*"', "'%n'"
    if address is not None:
        if not is_remote(address):
            raise UsageError(f"{address!r} is not an ssh:// or k8s:// address")
        from smolpack.api.elsewhere import addresses

        endpoint = addresses.parse_endpoint(address)
        pattern, target = f"{endpoint.name}.{endpoint.host}{_SUFFIX}-remote", shlex.quote(address)
        names = (*addresses.VARIABLES, "SMOLPACK_KUBERNETES")
        variables |= {name: os.environ[name] for name in names if os.environ.get(name)}
    if variables:
        words = ["env", *(f"{name}={value}" for name, value in variables.items()), *words]
    for word in words:
        if set(word) & set("\n\r\\"):
            raise UsageError(
                f"ssh's configuration cannot hold {word!r}",
                "Use a path that has no line break or backslash.",
            )
    command = shlex.join(words).replace("%", "%%")
    return _BLOCK.format(pattern=pattern, command=command, target=target, user=OWN_USER)


@translated_errors()
def machine_at(host: str) -> Machine:
    """Look up `NAME.smolpack`. Case is ignored if it can be, since some clients change it."""
    if is_remote(host):
        return Machine.get(host)
    name = host.removesuffix(_SUFFIX)
    alike = [each for each in machine_folders(Library.default()) if each.lower() == name.lower()]
    return Machine.get(alike[0] if len(alike) == 1 else name)
