"""The names of the library's folders and files. They exist on disk, so they must never change."""

import os
import sys
from enum import StrEnum

TYPE_CHECKING = False  # the short path imports neither typing nor pathlib
if TYPE_CHECKING:
    from pathlib import Path


class Folder(StrEnum):
    PACKS = "packs"
    MACHINES = "machines"
    KEYS = "keys"
    HANDOFFS = "handoffs"
    ATTESTATIONS = "attestations"
    PROVENANCE = "provenance"
    READ_HINTS = "reads"
    DISK_CACHE = "parts"
    SAVED_GUESTS = "warm"
    HOST_CACHE = "host"
    PUSH_CACHE = "receipts"
    MANIFEST_CACHE = "manifests"
    SERVED = "registry"  # the default root of `smolpack serve`
    API = "api"  # the sandboxes of `smolpack api`
    SCRATCH = "tmp"


NEWEST_VERSION = 2  # of the library; database.py says when one reaches it
DATABASE, BACKUP, PAST_PUSHES = "library.db", "smolpack-backup.sql", "pushes.json"

AUTHORITY_SECRET, ARCHIVE_KEY = "authority", "archive.der"  # in KEYS
MACHINE_FILE, SOCKET, SUPERVISOR_LOG = "machine.json", "socket", "supervisor.log"
ARCHIVE = "archive"  # the folder of a machine's schedule
SUSPENDED = "suspended"  # the folder of a suspended machine's memory
# Marks a machine's folder while `create` or `rm` is running. gc deletes only marked or empty
# folders.
INCOMPLETE = "incomplete"

# smolpack deletes only the entries whose names match these.
LAYER_NAME = r"(delta|workspace)(-[0-9a-f]{24})?\.(qcow2|raw)"
DISK_CACHE_NAME = "([0-9a-f]{64}|blank-delta|blank-workspace)-[0-9]+"
SAVED_GUEST_NAME = "[0-9a-f]{32}"
ATTESTATION_NAME = "[0-9a-f]{64}-[0-9a-f]{16}-[0-9a-f]{16}"
BUILD_RECORD_NAME = READ_HINT_NAME = "[0-9a-f]{64}"
PUSH_CACHE_NAME = "[0-9a-f]{64}-[0-9a-f]{16}"


def default_home() -> "Path":
    from pathlib import Path

    return Path(home_name())


def home_name() -> str:
    if home := os.environ.get("SMOLPACK_HOME"):
        home = os.path.expanduser(home)
        return home if os.path.isabs(home) else os.path.join(os.getcwd(), home)
    if sys.platform == "linux" and "XDG_DATA_HOME" not in os.environ:
        return os.path.expanduser("~/.local/share/smolpack")  # the import would slow each `exec`
    import platformdirs

    return platformdirs.user_data_dir("smolpack")
