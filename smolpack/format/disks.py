"""The names of the disks that a guest writes. Unlike `config`, this is quick to import."""

WRITABLE_DISKS = ("delta", "workspace")
