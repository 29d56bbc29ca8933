"""The types that settings, requests and grants are built from."""

from typing import Annotated

from msgspec import Meta, Struct

Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
Texts = tuple[Text, ...]


class Value(Struct, frozen=True, omit_defaults=True):
    pass
