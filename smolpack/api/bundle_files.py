"""Reading a bundle's files without booting it."""

from smolpack.bundle.opened import OpenedBundle


class BundleFiles:
    _opened: OpenedBundle
