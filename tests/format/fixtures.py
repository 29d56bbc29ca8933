"""Where the frozen files are, and how their contents are listed."""

from pathlib import Path

V1 = Path(__file__).parent / "v1"
SIGNER = V1 / "test-only-signer.pub"
IDENTITY, RECIPIENT = V1 / "test-only-age.key", V1 / "test-only-age.pub"


def files_of(bundle):
    """Without /etc/hosts, which a launcher writes."""
    paths = (path for path, entry in bundle.walk("/") if entry.kind == "file")
    return {path: bundle.read_file(path) for path in paths if path != "/etc/hosts"}
