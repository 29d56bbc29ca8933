"""Sparse files that have data at both ends and in the middle."""

from pathlib import Path

from smolpack.limits import GIB

HUGE = 100 * GIB


def write_marked(path, size=HUGE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        for offset, data in (0, b"start"), (size // 2 - 3, b"middle"), (size - 3, b"end"):
            file.seek(offset)
            file.write(data)


def assert_marked(read):
    assert read(0, 6) == b"start\0"
    assert read(HUGE // 4, 9999) == bytes(9999)
    assert read(HUGE // 2 - 4, 8) == b"\0middle\0"
    assert read(HUGE - 4, 10) == b"\0end"
