"""Holds smolpack and the second reader to each other."""

from pathlib import Path

import smolpack
from format import reader


def read_with_both(path, architecture=None, identity=None, tag=None):
    """They must find the same id, and the same bytes in every part. Gives what each opened."""
    text = identity and Path(identity).read_text()
    second = reader.open_bundle(path, tag, architecture, text)
    place = f"oci:{path}:{tag}" if tag else path
    options = {"platform": architecture, "identity": identity}
    smolpack.pull(place, **options)
    ours = smolpack.open(place, **options)
    assert ours.id == second.id
    assert ours._opened.config.parts.keys() == second.config["parts"].keys()
    for name in second.config["parts"]:
        part = ours._opened.part(name)
        extents = ((offset, part.read_extent(extent)) for offset, extent in part.extents())
        assert all(a == b for a, b in zip(extents, second.extents(name), strict=True))
    return ours, second


def signed_by(key, ours, second):
    """They must agree on that too."""
    verdict = bool(reader.signers(second, [Path(key).read_bytes()]))
    try:
        smolpack.verify(ours, key)
    except smolpack.UntrustedError:
        assert not verdict
    else:
        assert verdict
    return verdict
