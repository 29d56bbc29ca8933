"""The commands that push, pull, log in and serve."""

import sys
from contextlib import suppress
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned
from smolpack.cli.output import print_json, say, transfer_summary
from smolpack.errors import UsageError
from smolpack.limits import MAX_SECRET


@click.command(cls=Sectioned)
@click.argument("bundles", nargs=-1, required=True, metavar="BUNDLE...")
@click.argument("destination", metavar="DEST")
@click.option(
    "--base",
    metavar="REF",
    help="Send only the chunks that this bundle or tag at DEST is missing. By default, smolpack "
    "looks for a suitable base.",
)
@click.option(
    "--no-leftovers",
    "leftovers",
    flag_value=False,
    default=True,
    help="Do not reuse packs that also contain chunks of other versions.",
)
@click.option(
    "--provenance",
    is_flag=True,
    help="Attach SLSA provenance: the commit, recipe, base images and kit of the build. It needs "
    "--sign-key, and a bundle that was built here.",
)
@options.sign_key_option
@options.encrypt_to_option
@options.no_encrypt_option
@options.bundle_options
@options.json_option
@options.debug_option
def push(bundles: tuple[str, ...], destination: str, as_json: bool, **rest: Any) -> None:
    """Push bundles to a registry or a folder, and print the digest.

    DEST is a registry reference, s3://BUCKET/PREFIX[:TAG] or oci:DIR[:TAG]. Only the chunks that
    DEST is missing are sent. To push a multi-platform index, give one bundle for each platform.

    \b
    smolpack push agent registry.example.com/team/agent:v1
    smolpack push agent-amd64 agent-arm64 oci:bundles:v1
    """
    done = smolpack.push(bundles, destination, **rest)
    _report(done, f"Pushed {destination}", "sent", as_json, done.digest or "")


@click.command(cls=Sectioned)
@click.argument("bundle")
@click.option("-o", "--output", metavar="FILE", help="Also write the bundle to a file.")
@options.sign_key_option
@options.encrypt_to_option
@options.bundle_options
@options.json_option
@options.debug_option
def pull(bundle: str, as_json: bool, **rest: Any) -> None:
    """Pull a bundle into the library, and print its id.

    Only the chunks that the library is missing are fetched. Pass `--platform all` to pull every
    platform.

    \b
    smolpack pull registry.example.com/team/agent:v1
    smolpack pull oci:bundles:v1 --platform all -o agent.smolmachine
    """
    done = smolpack.pull(bundle, **rest)
    _report(done, f"Pulled {bundle}", "fetched", as_json, "\n".join(done.ids.values()))


def _report(done: "smolpack.Transfer", what: str, verb: str, as_json: bool, result: str) -> None:
    if as_json:
        print_json(done)
        return
    say(transfer_summary(done, what, verb))
    print(result)


@click.command()
@click.argument("host")
@click.option(
    "-u", "--username", metavar="USER", help="The user name. By default, smolpack prompts for it."
)
@click.option("--password-stdin", is_flag=True, help="Read the password or token from stdin.")
@options.plain_http_option
@options.debug_option
def login(host: str, username: str | None, password_stdin: bool, plain_http: bool) -> None:
    """Log in to a registry, and store the login where Docker does.

    \b
    smolpack login registry.example.com
    echo "$TOKEN" | smolpack login registry.example.com -u ci --password-stdin
    """
    if password_stdin:
        if username is None:
            raise UsageError("--password-stdin needs --username")
        if len(data := sys.stdin.buffer.read(MAX_SECRET + 1)) > MAX_SECRET:
            raise UsageError(f"the password is larger than {MAX_SECRET} bytes")
        try:
            password = data.decode().rstrip("\r\n")
        except UnicodeDecodeError:
            raise UsageError("the password is not UTF-8 text") from None
    elif sys.stdin.isatty():
        username = username or click.prompt("Username", err=True)
        password = click.prompt("Password", hide_input=True, err=True)
    else:
        raise UsageError(
            "cannot prompt for a password without a terminal",
            "Pass --username and --password-stdin.",
        )
    place = smolpack.login(host, username, password, plain_http=plain_http)
    say(f"Logged in to {host}. The login is kept in {place}.")


@click.command()
@click.argument("host")
@options.debug_option
def logout(host: str) -> None:
    """Remove the stored login for a registry.

    \b
    smolpack logout registry.example.com
    """
    say(f"Logged out of {host}." if smolpack.logout(host) else f"There was no login for {host}.")


@click.command()
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:5000",
    show_default=True,
    help="The address to listen on. Any address other than loopback needs --htpasswd. Port 0 "
    "picks a free port.",
)
@click.option(
    "--root", metavar="DIR", help="Store repositories in this folder, instead of in SMOLPACK_HOME."
)
@click.option(
    "--htpasswd",
    metavar="FILE",
    help="Allow only the users in this htpasswd file. The hashes must be bcrypt.",
)
@click.option("--tls-cert", metavar="FILE", help="Serve TLS with this PEM certificate chain.")
@click.option("--tls-key", metavar="FILE", help="The private key for --tls-cert.")
@options.debug_option
def serve(**rest: Any) -> None:
    """Run a small registry, and print its address.

    Each repository is an OCI layout folder: team/agent is also oci:DIR/team/agent.

    \b
    smolpack serve --root bundles
    smolpack push agent 127.0.0.1:5000/team/agent:v1
    """
    # SIGTERM arrives as an interrupt too. For a server, either is the ordinary way to end.
    with smolpack.serve(**rest) as server, suppress(KeyboardInterrupt):
        say(f"Serving {server.root} at {server.url}. Press Ctrl-C to stop.")
        print(server.address, flush=True)
        server.wait()
