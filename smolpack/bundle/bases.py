"""Finds the packs that a destination has already, for a push to list again."""

from typing import NamedTuple


class Reuse(NamedTuple):
    destination: str
    base: str | None = None
    leftovers: bool = True
    plain_http: bool = False
