"""The commands `ssh` and `ssh-config`."""

import os
import shlex

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.attach import attach
from smolpack.cli.run import WithGuestCommand, tty_option


@click.command(cls=WithGuestCommand)
@click.argument("name")
@tty_option
@click.option(
    "--stdio",
    is_flag=True,
    help="Be an SSH server on standard input and output. The block from `smolpack ssh-config` "
    "runs this.",
)
@options.debug_option
def ssh(name: str, command: list[str], tty: bool, stdio: bool) -> int:
    """Open the user's shell in a machine, starting the machine if needed.

    USER@NAME chooses another user. The shell runs COMMAND if there is one. A single word is a line
    of shell code, and several words are passed on unchanged. The exit code is the command's own, or
    125 if smolpack failed.

    For scp, rsync, git, port forwarding and editors, see `smolpack ssh-config`.

    \b
    smolpack ssh agent
    smolpack ssh root@agent -- 'dmesg | tail'
    """
    from smolpack.api.ssh_config import OWN_USER, machine_at
    from smolpack.ssh.login import Login

    if stdio:
        if command or tty:
            raise click.UsageError("--stdio cannot be used with -t or a command.")
        from smolpack.ssh.stdio import serve_stdio

        serve_stdio(machine_at(name))
        return 0
    before, slashes, rest = name.partition("://")  # an address may have a user of its own
    user, has_user, before = before.rpartition("@")
    name = before + slashes + rest
    line = command[0] if len(command) == 1 else shlex.join(command) or None
    tty = tty or (line is None and os.isatty(0))
    with Login(smolpack.Machine.get(name), user if has_user else OWN_USER) as login:
        how = {"user": login.user}
        return attach(login.machine, login.command(line), how, interactive=True, tty=tty).exit_code


@click.command("ssh-config")
@click.argument("address", required=False)
@options.debug_option
def ssh_config(address: str | None) -> None:
    """Print the configuration with which `ssh NAME.smolpack` reaches a machine.

    Put it at the top of ~/.ssh/config, or in a file that it includes. One block covers every
    machine, and also serves scp, sftp, rsync, git and editors. A machine needs no sshd and no
    network. Connecting needs smolpack's `ssh` extra. A remote machine needs a block of its own, for
    which you give its ADDRESS.

    \b
    smolpack ssh-config > smolpack.conf
    ssh -F smolpack.conf agent.smolpack
    """
    click.echo(os.fsencode(smolpack.ssh_config(address)), nl=False)
