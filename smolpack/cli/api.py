"""The `api` command."""

from contextlib import suppress
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned, setup_options
from smolpack.cli.output import say


def _templates(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [each.partition("=")[::2] for each in texts]
    if not all(name and bundle for name, bundle in pairs) or len(dict(pairs)) < len(pairs):
        raise click.BadParameter("write NAME=BUNDLE, and give each name only once.")
    return dict(pairs)


@click.command(cls=Sectioned)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:3000",
    show_default=True,
    help="The address to listen on. Any address other than loopback needs TLS. Port 0 picks a free "
    "port.",
)
@click.option(
    "--api-key-file", metavar="FILE", required=True, help="Accept the API keys in this file."
)
@options.repeatable(
    "--template",
    "templates",
    metavar="NAME=BUNDLE",
    callback=_templates,
    help="Offer this bundle as a template. The SDKs ask for `base` by default.",
)
@click.option(
    "--max-machines",
    type=click.IntRange(1),
    metavar="N",
    default=20,
    show_default=True,
    help="The most sandboxes that may exist, running or paused.",
)
@click.option("--on", metavar="ADDRESS", help="Keep the machines at ssh://HOST or k8s://NAMESPACE.")
@click.option("--tls-cert", metavar="FILE", help="Serve TLS with this PEM certificate chain.")
@click.option("--tls-key", metavar="FILE", help="The private key for --tls-cert.")
@setup_options
@options.bundle_options
@options.debug_option
def api(**rest: Any) -> None:
    """Serve the E2B SDKs, and print the server's URL.

    Each sandbox is a machine. The machine flags apply to all of them, and are a ceiling: a client
    cannot ask for more CPUs, memory or network. This command needs smolpack's `api` extra.

    \b
    smolpack api --api-key-file api.key --template base=agent --memory 2048 --net
    """
    # SIGTERM arrives as an interrupt too. For a server, either is the ordinary way to end.
    with smolpack.serve_api(**rest) as server, suppress(KeyboardInterrupt):
        say(f"Set E2B_API_URL and E2B_SANDBOX_URL to {server.url}. Press Ctrl-C to stop.")
        print(server.url, flush=True)
        server.wait()
