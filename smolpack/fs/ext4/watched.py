"""What one scrub of a disk hands on to the next. A machine's record keeps it."""

from msgspec import Struct


class Watched(Struct, frozen=True, omit_defaults=True):
    """Inodes that the next scrub of this disk must look at, though they may not have changed."""

    reserving: tuple[int, ...] = ()  # they have unwritten extents
    orphans: tuple[int, ...] = ()  # deleted but open, and so they can yet get a name
