"""The commands that build and export bundles."""

from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned, variables
from smolpack.cli.output import print_json, say
from smolpack.platforms import native_or_first
from smolpack.support.text import format_size


@click.command()
@click.argument("smolfile", required=False, metavar="[SMOLFILE|DOCKERFILE|DIR]")
@click.option(
    "-f",
    "--file",
    "dockerfile",
    metavar="DOCKERFILE",
    help="Build this Dockerfile, with DIR as its context.",
)
@options.repeatable(
    "--build-arg",
    "build_args",
    metavar="K=V",
    callback=variables,
    help="Set an ARG of the Dockerfile. K alone takes the value from your environment.",
)
@click.option("--target", metavar="STAGE", help="Build this stage instead of the last one.")
@options.repeatable(
    "--build-context",
    "build_contexts",
    metavar="NAME=SOURCE",
    callback=lambda _, __, texts: dict(each.partition("=")[::2] for each in texts),
    help="Use this folder or image wherever the Dockerfile names NAME.",
)
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@options.repeatable("--cache-from", metavar="REF", help="Reuse the steps in this cache.")
@click.option("--cache-to", metavar="DEST", help="Push this build's steps here, as a cache.")
@click.option(
    "--image", metavar="SOURCE", help="Build on this image or bundle. No Smolfile is needed."
)
@click.option(
    "--platform",
    "platforms",
    multiple=True,
    metavar="PLATFORM[,PLATFORM]",
    help="Build for linux/amd64, linux/arm64, or both. Default: the image's platform, or else the "
    "host's.",
)
@click.option(
    "--from",
    "from_machine",
    metavar="MACHINE",
    help="Build the bundle from this machine's current state.",
)
@click.option("-o", "--output", metavar="FILE", help="Also write the bundle to a file.")
@click.option("-t", "--tag", "name", metavar="NAME", help="Name the bundle in the library.")
@options.repeatable(
    "--copy", metavar="SRC:DEST", help="Copy a host file or folder into the bundle."
)
@options.repeatable(
    "--exclude", metavar="PATTERN", help="Skip matching files when copying, as .dockerignore does."
)
@options.secret_option
@click.option(
    "--ssh-agent/--no-ssh-agent",
    default=None,
    help="Let steps sign with the keys of your SSH agent.",
)
@click.option(
    "--net/--no-net",
    default=None,
    help="Turn the steps' network on or off. By default, a Dockerfile's steps have one.",
)
@options.repeatable(
    "--allow-host",
    "allow_hosts",
    metavar="NAME[:PORT]",
    help="Let steps reach only the listed hosts.",
)
@options.repeatable(
    "--allow-loopback",
    type=int,
    metavar="PORT",
    help="Let steps reach this port of the host's loopback address, at 10.0.2.2.",
)
@options.traffic_options
@options.grant_option
@click.option("--no-init", is_flag=True, help="Defer the init steps until a machine first starts.")
@click.option("--kit", metavar="BUNDLE", help="Take the kernel and modules from this bundle.")
@click.option(
    "--kernel", metavar="FILE", help="Use this kernel file, or this Debian linux-image package."
)
@click.option(
    "--verify-key",
    metavar="PUBKEY",
    help="Fail unless this key signed each base bundle, --kit, SMOLPACK_KIT and --cache-from.",
)
@options.identity_option
@options.sign_key_option
@options.encrypt_to_option
@options.accel_option
@options.plain_http_option
@options.json_option
@options.debug_option
def build(
    smolfile: str | None,
    platforms: tuple[str, ...],
    no_init: bool,
    no_cache: bool,
    as_json: bool,
    **rest: Any,
) -> None:
    """Build a bundle from a Smolfile, a Dockerfile or an image, and print its id.

    By default, smolpack builds the current folder's Smolfile, or else its Dockerfile or
    Containerfile. A SOURCE is a registry reference, a `docker save` or OCI archive, an OCI
    layout folder, a root filesystem as a tar or a folder, or - for standard input.

    \b
    smolpack build -t agent
    smolpack build --image rootfs.tar -o agent.smolmachine
    """
    wanted = [each for listed in platforms for each in listed.split(",")]
    bundles = smolpack.build_all(
        smolfile, platforms=wanted, init=not no_init, cache=not no_cache, **rest
    )
    ids = {bundle.platform: bundle.id for bundle in bundles}
    if as_json:
        native = native_or_first(ids)
        print_json({"id": native, "ids": ids, "name": rest["name"], "path": rest["output"]})
        return
    say(f"Built {rest['output'] or rest['name'] or 'a bundle'} for {' and '.join(ids)}")
    print(*ids.values(), sep="\n")


@click.command(cls=Sectioned)
@click.argument("bundle")
@click.option(
    "--format",
    type=click.Choice(["image", "smolvm"]),
    required=True,
    help="Write a container image archive, or a smolvm pack.",
)
@click.option("-o", "--output", metavar="FILE", required=True, help="The file to write.")
@click.option("-t", "--tag", metavar="NAME", help="The image's name, such as agent:v1.")
@click.option(
    "--agent-rootfs",
    metavar="FILE",
    help="smolvm's agent-rootfs.tar[.zst], to include in a smolvm pack. Default: "
    "SMOLVM_AGENT_ROOTFS.",
)
@click.option(
    "--allow-incomplete",
    is_flag=True,
    help="Skip init steps that have not run, and files that the format cannot store.",
)
@options.bundle_options
@options.json_option
@options.debug_option
def export(bundle: str, output: str, as_json: bool, **rest: Any) -> None:
    """Export a bundle as a container image or a smolvm pack.

    The export contains the files that the guest would see, including the delta and the workspace.

    \b
    smolpack export agent --format image --tag agent:v1 -o agent.tar
    smolpack export agent --format smolvm -o for-smolvm.smolmachine
    """
    done = smolpack.export(bundle, output, **rest)
    if as_json:
        print_json(done)
    else:
        say(f"Exported {bundle} to {output}: {format_size(done.size)}")
