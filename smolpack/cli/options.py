"""Options that several commands take."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

import smolpack

Function = TypeVar("Function", bound=Callable[..., Any])


class Invocation:
    """What `main` must know after a command has failed."""

    command: str | None = None
    debug = False


def _note_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.ensure_object(Invocation).debug |= value


debug_option = click.option(
    "--debug",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_note_debug,
    help="Show tracebacks.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
plain_http_option = click.option("--plain-http", is_flag=True, help="Reach a registry without TLS.")
secret_option = click.option(
    "--secret",
    "secrets",
    multiple=True,
    metavar="NAME=env:VAR|file:PATH",
    help="Put a secret in the environment. Its value is never stored.",
)
grant_option = click.option(
    "--grant", is_flag=True, help="Grant what the Smolfile has come to ask for since its first use."
)
cold_option = click.option("--cold", is_flag=True, help="Boot afresh, with no saved RAM.")
accel_option = click.option(
    "--accel",
    type=click.Choice(["auto", "hardware", "emulate"]),
    help="How to run the guest. `auto` uses hardware where it works.",
)
verify_key_option = click.option(
    "--verify-key", metavar="PUBKEY", help="Fail unless this key signed the bundle."
)


def password_prompt(text: str, *, confirm: bool = False) -> Callable[[], str] | None:
    """None if nobody is there to answer."""
    if not (os.isatty(0) or os.isatty(2)):
        return None
    return lambda: str(
        click.prompt(
            text, "", hide_input=True, confirmation_prompt=confirm, show_default=False, err=True
        )
    )


def unlock_key(_: click.Context, __: click.Parameter, source: str | None) -> object:
    """Asks for the password before the work begins, and not after a long build."""
    if source is None:
        return None
    return smolpack.load_key(source, ask=password_prompt("Password for the key"))


sign_key_option = click.option(
    "--sign-key", metavar="KEY", callback=unlock_key, help="Sign with this file, or env://VAR."
)
encrypt_to_option = click.option(
    "--encrypt-to",
    multiple=True,
    metavar="RECIPIENT",
    help="Encrypt to this age or SSH public key, or a file of them. Repeatable.",
)


def _identities(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> object:
    """A password is asked for only if a bundle turns out to be encrypted."""
    sources = given or list(filter(None, [os.environ.get("SMOLPACK_IDENTITY")]))
    if not sources:
        return None
    from smolpack.api.encryption import Identity

    return [Identity(each, ask=password_prompt(f"Password for {each}")) for each in sources]


identity_option = click.option(
    "--identity",
    multiple=True,
    metavar="FILE",
    callback=_identities,
    help="Decrypt with this private age or SSH key. Default: SMOLPACK_IDENTITY.",
)


def bundle_options(function: Function) -> Function:
    """The flags of every command that reads a BUNDLE. They match `OpenOptions`."""
    function = verify_key_option(identity_option(plain_http_option(function)))
    function = click.option(
        "--pull",
        type=click.Choice(["always", "missing", "never"]),
        help="When to ask the registry. By default always, with the library to fall back on.",
    )(function)
    return click.option("--platform", metavar="P", help="linux/amd64 or linux/arm64.")(function)
