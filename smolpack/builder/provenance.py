"""Records what a build used, as the SLSA provenance that `push --provenance` later signs.

spec/attestations.md lists the fields. None of them may hold a secret or a path on the host.
"""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from smolpack.builder.bases import library_name
from smolpack.builder.git import Checkout, GitError, find_checkout, public_url
from smolpack.builder.images import Image
from smolpack.builder.recipe import STDIN, Recipe
from smolpack.builder.sources import ReadImage
from smolpack.bundle.opened import OpenedBundle
from smolpack.library.attestation_store import BuildRecord, keep_build_record
from smolpack.platforms import platform_name
from smolpack.stores import parse_image
from smolpack.trust.attestation import BUILD_TYPE
from smolpack.version import VERSION
from smolpack_registry import oci

_BUILDER = "urn:smolpack:builder"

_Fields = dict[str, Any]


class Recorder:
    """Watches one build. Create it first, so that it sees the checkout as the build found it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._started = recipe, _now()
        self._checkout: Checkout | None = None
        self._problem: str | None = None
        self._dockerfile = b""
        self._bases: list[tuple[_Fields, Future[str] | None]] = []
        self._bases_of: list[list[_Fields]] = []
        dockerfile, smolfile = recipe.dockerfile, recipe.smolfile_source
        self._folder = dockerfile.context if dockerfile else recipe.folder
        files = [each.path for each in (smolfile, dockerfile) if each]
        try:
            if files or recipe.all_copies:  # an image alone takes nothing from the current folder
                self._checkout = find_checkout(self._folder, files)
        except GitError as error:
            self._problem = str(error)

    def saw_dockerfile(self, data: bytes) -> None:
        self._dockerfile = data

    def watching(self, source: str | Path, read: ReadImage) -> ReadImage:
        """Note each image as it is opened, which happens even if its steps are cached."""
        of_file: list[Future[str]] = []

        def read_and_note(architecture: str | None) -> Image:
            image = read(architecture)
            if not (image.digests or of_file) and isinstance(source, Path) and source.is_file():
                pool = ThreadPoolExecutor(1)  # so that the build does not wait for it
                of_file.append(pool.submit(_file_digest, source))
                pool.shutdown(wait=False)
            self._bases.append((_base(source, image), of_file[0] if of_file else None))
            return image

        return read_and_note

    def platform_done(self) -> None:
        bases = [
            fields | ({"digest": _digest_set(hashing.result())} if hashing else {})
            for fields, hashing in self._bases
        ]
        self._bases_of.append([each for at, each in enumerate(bases) if each not in bases[:at]])
        self._bases = []

    def keep(
        self, bundle: OpenedBundle, kit_source: OpenedBundle | None, caches: Iterable[str]
    ) -> None:
        """Store a bundle's record. Call this for each platform, in the order of the build."""
        used = [
            *self._source(),
            *self._bases_of.pop(0),
            *_kit(bundle, kit_source),
            *({"name": "cache", "digest": _digest_set(each)} for each in sorted(caches)),
        ]
        times = {"startedOn": self._started, "finishedOn": _now()}
        predicate = {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": self._parameters(bundle),
                "resolvedDependencies": used,
            },
            "runDetails": {
                "builder": {"id": _BUILDER, "version": {"smolpack": VERSION}},
                "metadata": _present({"invocationId": _ci_run(), **times}),
            },
        }
        record = BuildRecord(predicate, self._problem, self._warning())
        keep_build_record(bundle.library, bundle.id, record)

    def _warning(self) -> str | None:
        if self._checkout is None:
            return "names no commit, because it was not built from a git checkout"
        return "says that the checkout had uncommitted changes" if self._checkout.is_dirty else None

    def _parameters(self, bundle: OpenedBundle) -> _Fields:
        fields: _Fields = {"platform": str(bundle.config.platform)}
        if smolfile := self._recipe.smolfile_source:
            fields["smolfile"] = self._file(smolfile.path, smolfile.digest)
        if build := self._recipe.dockerfile:
            fields["dockerfile"] = self._file(build.path, oci.digest_of(self._dockerfile))
            fields["target"] = build.target and _text(build.target)
            fields["buildArgumentNames"] = [name for name, _ in build.arguments]
            fields["buildContextNames"] = [_text(name) for name, _ in build.contexts]
        return _present(fields)

    def _file(self, path: Path, digest: str) -> _Fields:
        top = self._checkout.top if self._checkout else Path(os.path.realpath(self._folder))
        real = Path(os.path.realpath(path))
        name = str(real.relative_to(top)) if real.is_relative_to(top) else path.name
        return {"name": _text(name), "digest": _digest_set(digest)}

    def _source(self) -> list[_Fields]:
        if (checkout := self._checkout) is None:
            return []
        fields = {
            "name": "source",
            "uri": checkout.remote and _text(f"git+{checkout.remote}"),
            "digest": {"gitCommit": checkout.commit},
            "annotations": {"dirty": checkout.is_dirty},
        }
        return [_present(fields)]


def _base(source: str | Path, image: Image) -> _Fields:
    if library_name(source) is not None:
        return {"name": "base", "digest": _digest_set(image.digests[-1])}
    path = source if isinstance(source, Path) else None
    if isinstance(source, str) and source != STDIN:
        address = parse_image(source)
        path = address.path
    is_remote = path is None and source != STDIN
    annotations = {
        "file": None
        if is_remote
        else _text(os.path.basename(os.path.abspath(path)) if path else STDIN),
        "platform": image.architecture and platform_name(image.architecture),
        "selected": image.digests[-1] if len(set(image.digests)) > 1 else None,
    }
    fields = {
        "name": "base",
        "uri": f"{'' if address.prefix else 'docker://'}{address}" if is_remote else None,
        "digest": _digest_set(image.digests[0]) if image.digests else None,
        "annotations": _present(annotations),
    }
    return _present(fields)


def _kit(bundle: OpenedBundle, source: OpenedBundle | None) -> list[_Fields]:
    config = bundle.config
    annotations = _present({"release": config.kit.release, "bundle": source and source.id})
    return [
        {
            "name": name,
            "digest": {"smolpackPart": config.parts[name].root.name.hex()},
            "annotations": annotations,
        }
        for name in ("kernel", "initramfs")
    ]


def _ci_run() -> str | None:
    """Return the address of the GitHub Actions run or the GitLab job, if this is one."""
    variable = os.environ.get
    if run := variable("GITHUB_RUN_ID"):
        project = f"{variable('GITHUB_SERVER_URL')}/{variable('GITHUB_REPOSITORY')}"
        url = f"{project}/actions/runs/{run}/attempts/{variable('GITHUB_RUN_ATTEMPT') or 1}"
        return _text((variable("GITHUB_REPOSITORY") and public_url(url)) or run)
    job = public_url(variable("CI_JOB_URL", "")) or variable("CI_JOB_ID")
    return _text(job) if job else None


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def _digest_set(digest: str) -> dict[str, str]:
    algorithm, _, digits = digest.partition(":")
    return {algorithm: digits}


def _present(fields: _Fields) -> _Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _text(text: str) -> str:
    """Make a name from the host valid in JSON, even if it is not UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
