from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, say


@click.command()
@click.argument("smolfile", required=False, metavar="[SMOLFILE|DIR]")
@click.option("--image", metavar="SOURCE", help="The image. With this, no Smolfile is needed.")
@click.option(
    "--platform",
    "platforms",
    multiple=True,
    metavar="P[,P]",
    help="linux/amd64, linux/arm64, or both.",
)
@click.option("--from", "from_machine", metavar="MACHINE", help="Pack this machine as it now is.")
@click.option("-o", "--output", metavar="FILE", help="Also write the bundle to a file.")
@click.option("-t", "--tag", "name", metavar="NAME", help="Name the bundle in the library.")
@click.option("--copy", multiple=True, metavar="SRC:DEST", help="Copy a file or folder in.")
@options.secret_option
@options.grant_option
@click.option("--no-init", is_flag=True, help="Leave the init steps to a machine's first start.")
@click.option("--kit", metavar="BUNDLE", help="Take the kernel and modules from this bundle.")
@click.option("--kernel", metavar="FILE", help="A kernel, or Debian's linux-image package.")
@click.option("--verify-key", metavar="PUBKEY", help="Fail unless this key signed the --kit.")
@options.identity_option
@options.sign_key_option
@options.encrypt_to_option
@options.accel_option
@options.plain_http_option
@options.json_option
@options.debug_option
def build(
    smolfile: str | None, platforms: tuple[str, ...], no_init: bool, as_json: bool, **rest: Any
) -> None:
    """Build a bundle from a Smolfile or an image, and print its id.

    SOURCE is a registry reference, a `docker save` or OCI archive, an OCI layout folder, a root
    filesystem as a tar or a folder, or - for standard input.

    \b
    smolpack build -t agent
    smolpack build --image rootfs.tar -o agent.smolmachine
    """
    wanted = [each for listed in platforms for each in listed.split(",")]
    bundles = smolpack.build_all(smolfile, platforms=wanted, init=not no_init, **rest)
    ids = {bundle.platform: bundle.id for bundle in bundles}
    if as_json:
        print_json({"id": bundles[0].id, "ids": ids, "name": rest["name"], "file": rest["output"]})
        return
    say(f"Built {rest['output'] or rest['name'] or 'a bundle'} for {' and '.join(ids)}")
    print(*ids.values(), sep="\n")
