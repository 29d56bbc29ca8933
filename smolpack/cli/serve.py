from contextlib import suppress
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import say


@click.command()
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:5000",
    show_default=True,
    help="Any but loopback needs --htpasswd. Port 0 takes a free one.",
)
@click.option("--root", metavar="DIR", help="Keep repositories here, and not in SMOLPACK_HOME.")
@click.option("--htpasswd", metavar="FILE", help="Admit only these users. Hashes must be bcrypt.")
@click.option("--tls-cert", metavar="FILE", help="Speak TLS, with this PEM certificate chain.")
@click.option("--tls-key", metavar="FILE", help="The certificate's key.")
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
        say(f"Serving {server.root} at {server.url}. Ctrl-C stops it.")
        print(server.address, flush=True)
        server.wait()
