"""Options that several commands take."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any, TypeVar

import click

import smolpack

Function = TypeVar("Function", bound=Callable[..., Any])


class Invocation:
    """The state that `main` needs to report a command's failure."""

    name: str | None = None
    command: click.Command | None = None
    debug = False
    has_printed_json = False

    def wants_json(self, arguments: Iterable[str]) -> bool:
        """Look for smolpack's own `--json`. The parser may have failed before it got that far."""
        group = self.command.commands.values() if isinstance(self.command, click.Group) else ()
        with_values = {
            flag
            for command in filter(None, (self.command, *group))
            for option in command.params
            if isinstance(option, click.Option) and not option.is_flag
            for flag in option.opts
        }
        words = takewhile(lambda word: word != "--", arguments)
        for word in words:
            if word == "--json":
                return True
            if word in with_values:
                next(words, None)
        return False


def _note_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.ensure_object(Invocation).debug |= value


def repeatable(*names: str, help: str, **rest: Any) -> Callable[[Function], Function]:
    return click.option(*names, multiple=True, help=f"{help} Repeatable.", **rest)


def with_flags(flags: Sequence[Callable[[Function], Function]], function: Function) -> Function:
    for flag in reversed(flags):
        function = flag(function)
    return function


debug_option = click.option(
    "--debug",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_note_debug,
    help="Show the traceback of an error.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
plain_http_option = click.option(
    "--plain-http", is_flag=True, help="Connect to the registry without TLS."
)
secret_option = repeatable(
    "--secret",
    "secrets",
    metavar="NAME=env:VAR|file:PATH|cmd:COMMAND",
    help="Set the variable NAME in the guest from a host variable, file or command, or give the "
    "credential that has this variable its value. The value is never stored.",
)
_TRAFFIC_FLAGS = [
    click.option(
        "--check-sni/--no-check-sni",
        default=None,
        help="Let a connection to an allowed host's address ask only for an allowed name.",
    ),
    repeatable(
        "--credential",
        "credentials",
        metavar="NAME=VAR@HOST[,HOST]",
        help="Put a placeholder in the guest's VAR, and replace it with the host's VAR in HTTPS "
        "requests to these hosts. Add :body to fill in forms too, or :set-header=HEADER to set a "
        "header. This turns the network on.",
    ),
    click.option(
        "--proxy",
        metavar="URL",
        help="Send allowed connections through this HTTP proxy, except to the hosts in NO_PROXY. "
        "env:VAR, file:PATH or cmd:COMMAND can stand for the URL.",
    ),
    click.option("--ca", metavar="FILE", help="Make the guest trust these CA certificates."),
]


def traffic_options(function: Function) -> Function:
    return with_flags(_TRAFFIC_FLAGS, function)


grant_option = click.option(
    "--grant",
    is_flag=True,
    help="Also grant the requests added to the Smolfile since its first use.",
)
cold_option = click.option(
    "--cold", is_flag=True, help="Boot from scratch, without using saved RAM."
)
accel_option = click.option(
    "--accel",
    type=click.Choice(["auto", "hardware", "emulate"]),
    help="Use hardware virtualisation or emulation. The default, `auto`, emulates only if "
    "hardware cannot run the guest.",
)


def password_prompt(text: str, *, confirm: bool = False) -> Callable[[], str] | None:
    """Return a function that prompts for a password, or None if there is no terminal."""
    if not (os.isatty(0) or os.isatty(2)):
        return None
    return lambda: str(
        click.prompt(
            text, "", hide_input=True, confirmation_prompt=confirm, show_default=False, err=True
        )
    )


def unlock_key(_: click.Context, __: click.Parameter, source: str | None) -> object:
    """Load a private key now, so that the password prompt does not follow a long build."""
    if source is None:
        return None
    return smolpack.load_key(source, ask=password_prompt("Password for the key"))


sign_key_option = click.option(
    "--sign-key",
    metavar="KEY",
    callback=unlock_key,
    help="Sign with this private key: a file, or env://VAR.",
)
encrypt_to_option = repeatable(
    "--encrypt-to",
    metavar="RECIPIENT",
    help="Encrypt to this age or SSH public key, or to the keys in this file.",
)
no_encrypt_option = click.option(
    "--no-encrypt",
    is_flag=True,
    help="Push without encryption, even if DEST or the bundle was encrypted before.",
)


def _identities(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> object:
    """Wrap the identities so that they prompt for a password only if a bundle is encrypted."""
    from smolpack.api.keys import Identity, default_identities  # `exec` does not need this

    sources = given or default_identities()
    return [Identity(each, ask=password_prompt(f"Password for {each}")) for each in sources] or None


identity_option = repeatable(
    "--identity",
    metavar="FILE",
    callback=_identities,
    help="Decrypt with this private age or SSH key. Default: SMOLPACK_IDENTITY.",
)


_BUNDLE_FLAGS = [
    click.option(
        "--platform",
        metavar="PLATFORM",
        help="Choose linux/amd64 or linux/arm64 from a multi-platform bundle.",
    ),
    click.option(
        "--pull",
        type=click.Choice(["always", "missing", "never"]),
        help="When to contact the registry. By default, smolpack tries the registry, and uses the "
        "library's copy if the registry is unreachable.",
    ),
    click.option("--verify-key", metavar="PUBKEY", help="Fail unless this key signed the bundle."),
    identity_option,
    plain_http_option,
]


def bundle_options(function: Function) -> Function:
    """Add the flags of every command that reads a BUNDLE. They match `OpenOptions`."""
    return with_flags(_BUNDLE_FLAGS, function)
