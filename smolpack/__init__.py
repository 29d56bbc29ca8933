"""Pack, ship and boot Linux machines. docs/python.md is the guide.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that a boot does
not pay for what a build needs.
"""

from smolpack.version import VERSION

__version__ = VERSION


def __getattr__(name: str) -> object:
    _attach()
    return globals()[name] if name in globals() else globals()["__getattr__"](name)


def __dir__() -> list[str]:
    _attach()
    return list(globals()["__dir__"]())


def _attach() -> None:
    """Replace the two functions above. Importing lazy_loader would add a third to an `exec`."""
    import lazy_loader

    getter, lister, names = lazy_loader.attach_stub(__name__, __file__)
    public = [name for name in names if name not in ("aio", "errors")]  # `import *` skips modules
    globals().update(__getattr__=getter, __dir__=lister, __all__=public)
