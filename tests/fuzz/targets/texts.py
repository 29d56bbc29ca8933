"""What people write: Smolfiles, references and patterns. Also a registry's headers."""

import os
import tomllib
from pathlib import Path

from fuzz.target import CUT, sections, target
from helpers import digest
from helpers.downloads import PROJECT
from smolpack.api.arguments import checked_env
from smolpack.api.env_files import parse_env_file
from smolpack.builder.dockerfile.plan import Remote
from smolpack.builder.dockerfile.urls import GitSource, parse_remote, submodule_location
from smolpack.builder.exclusions import Exclusions
from smolpack.network.policy import Policy
from smolpack.smolfile.parse import credential_variables, parse_smolfile
from smolpack.smolfile.private_paths import hide_in_settings, hide_in_smolfile
from smolpack.smolfile.settings import Settings
from smolpack.stores.bucket import BucketAddress
from smolpack.support import documents
from smolpack.support.globs import Glob, expand_braces
from smolpack_registry.client.authorization import merged, parse_challenge
from smolpack_registry.client.retries import is_quota_spent
from smolpack_registry.reference import parse_reference


def _smolfiles():
    paths = [
        PROJECT / "tests/smolfile/every-key.toml",
        *sorted(PROJECT.glob("examples/*/Smolfile")),
    ]
    return [path.read_bytes() for path in paths]


@target(_smolfiles, rounds=100)
def smolfile(data):
    """What it accepts, a bundle's config can hold."""
    credential_variables(data.decode(errors="replace"))  # it reads a bundle's, unvalidated
    found = parse_smolfile(data, Path("Smolfile").absolute())
    found.image, found.architecture, found.kernel, found.copies  # noqa: B018
    settings = found.settings(dev=True)
    assert documents.load(documents.dump(settings), Settings) == settings
    Policy(settings.network)
    hidden = tomllib.loads(hide_in_smolfile(found.text))
    assert hidden.keys() == tomllib.loads(found.text).keys()
    assert set(hide_in_settings(settings).requests.ports) == set(settings.requests.ports)


_ENV_FILE = "\ufeff# c\r\n\t A=b = 'c' \rHOST\nUNSET\n\nÉ.x=\n"


@target(lambda: [_ENV_FILE.encode(), _ENV_FILE.encode("utf-16-le")], rounds=300)
def env_file(data):
    """A machine accepts every variable, and the variables read back the same."""
    found = parse_env_file(data, "env", {"HOST": "value"})
    text = "\ufeff" + "\n".join(checked_env(found))
    assert parse_env_file(text.encode(), "env", {}) == found


@target(
    lambda: [b"localhost:5000/a/b-c:v1", b"[::1]:1/a", f"alpine:3@{digest(b'')}".encode()],
    rounds=300,
)
def reference(data):
    found = parse_reference(os.fsdecode(data), short_names=True)
    assert not set(f"{found.repository}/{found.target}".split("/")) & {"", ".", ".."}
    assert str(found).isascii()
    assert not set(str(found)) & set("?#% \n\\")


@target(lambda: [b"s3://bucket/team/agent:v1", b"s3://a.b-c/@" + digest(b"").encode()])
def bucket_address(data):
    """No prefix reaches into another repository's folders."""
    found = BucketAddress.parse(os.fsdecode(data))
    assert str(BucketAddress.parse(str(found))) == str(found)
    assert not set(found.name.split("/")[3:]) & {"", ".", "..", "blobs", "tags"}


@target(lambda: [b'Bearer realm="r",scope="repository:a:delete,pull b:c:*"' + CUT + b"0;w=21600"])
def registry_headers(data):
    """No challenge takes away an action that the client asks for."""
    challenge, remaining = (each.decode("latin-1") for each in sections(data, 2))
    assert not is_quota_spent({"RateLimit-Remaining": remaining}) or remaining.startswith("0;")
    if found := parse_challenge(challenge):
        first, *_ = merged(("repository:a:pull,push", *found.scopes))
        assert f"{first},".startswith("repository:a:pull,push,")


@target(lambda: [b"src/**/[a-z]*.{ts,t{s,x}?}" + CUT + b"src/a/b/c.ts"])
def glob(data):
    pattern, path = map(os.fsdecode, sections(data, 2))
    names = path.split("/")
    for each in expand_braces(pattern):
        found = Glob(each.split("/"))
        assert found.may_match_below(names[:-1]) or not found.matches(names)


@target(lambda: [b"**/*.py[co]\n/a/../b\\*/\n# c\n! [^a-c]?/**.x" + CUT + b"d1/e/f.x"], rounds=300)
def exclusions(data):
    """A last pattern that matches everything decides, whatever came before it."""
    text, path = map(os.fsdecode, sections(data, 2))
    patterns, names = text.split("\n"), tuple(path.split("/"))
    Exclusions(patterns, Path()).excludes(names)
    assert Exclusions([*patterns, "**"], Path()).excludes(names)
    assert not Exclusions([*patterns, "!**"], Path()).excludes(names)


@target(
    lambda: [
        b"https://me:secret@example.com:8443/a/b%20c.tar?x=1",
        b"https://example.com/a.git?tag=v1&subdir=b&submodules=0" + CUT + b"../b.git",
        b"git@example.com:a/b.git#main:docs" + CUT + b"ssh://git@example.com:2222/c",
    ],
    rounds=300,
    refusals=(ValueError,),
)
def add_url(data):
    """Nothing that it accepts can be taken for an option, or lead out of a folder."""
    url, submodule = map(os.fsdecode, sections(data, 2))
    found = parse_remote(Remote(url, None, False, False))
    assert not str(found.location).startswith("-")
    assert not found.location.host.startswith("-")
    if isinstance(found, GitSource):
        assert not found.ref.startswith(("-", "+"))
        assert ".." not in found.folder.split("/")
        assert submodule_location(found.location, submodule).scheme == found.location.scheme
    else:
        assert "/" not in found.name
        assert found.name not in ("", ".", "..")
