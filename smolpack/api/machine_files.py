"""A machine's file tools."""

from abc import ABC, abstractmethod

import msgspec

from smolpack.machine.process import Process


class Entry(msgspec.Struct, frozen=True):
    name: str


class Match(msgspec.Struct, frozen=True):
    path: str


class FileTools(ABC):
    @abstractmethod
    def _file_server(self, user: str | None) -> Process: ...
