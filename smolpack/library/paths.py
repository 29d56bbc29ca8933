"""The names of the library's folders and files. They exist on disk, so they must never change."""

import os
from enum import StrEnum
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


def default_home() -> Path:
    if home := os.environ.get("SMOLPACK_HOME"):
        return Path(os.path.expanduser(home)).absolute()
    import platformdirs

    return platformdirs.user_data_path("smolpack")
