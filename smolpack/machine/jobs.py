"""A named machine's jobs on disk: a folder for each, with its record and its log."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from smolpack.errors import NotFoundError
from smolpack.limits import MAX_ENDED_JOBS
from smolpack.machine.record import StoredMachine
from smolpack.support import documents
from smolpack.support.files import own_entries
from smolpack.support.text import timestamp
from smolpack_registry.durable import atomic_write, make_folder

Ending = Literal["exited", "killed", "stopped", "crashed"]

_ID, _RECORD = "[1-9][0-9]{0,17}", "job.json"


class JobRecord(Struct, frozen=True, omit_defaults=True):
    id: int
    command: tuple[str, ...]  # with secrets masked
    started: str
    tag: int
    stop_after: bool = False
    ending: Ending | None = None
    ended: str | None = None
    exit_code: int | None = None
    timed_out: bool = False
    time_left: float | None = None  # of its timeout, when it started or was last suspended


class JobStore:
    """Anyone may read the jobs, but only the holder of the disks lock changes them."""

    def __init__(self, machine: StoredMachine) -> None:
        self._name, self._folder = machine.name, machine.folder / "jobs"

    def folder_of(self, job: int) -> Path:
        return self._folder / str(job)

    def all(self) -> list[JobRecord]:
        records = []
        for job in self._ids():
            with suppress(NotFoundError):  # it is being added or pruned
                records.append(self.get(job))
        return records

    def get(self, job: int) -> JobRecord:
        with suppress(FileNotFoundError, ValueError):
            if re.fullmatch(_ID, str(job)):
                data = (self.folder_of(job) / _RECORD).read_bytes()
                record: JobRecord = documents.load(data, JobRecord)
                return record
        raise NotFoundError(
            f"{self._name} has no job {job}", f"Run `smolpack jobs {self._name}` to list its jobs."
        )

    def next_id(self) -> int:
        """The newest job is never pruned, so no id is used twice."""
        return max(self._ids(), default=0) + 1

    def write(self, record: JobRecord) -> None:
        make_folder(self.folder_of(record.id))
        with atomic_write(self.folder_of(record.id) / _RECORD) as file:
            file.write(documents.dump(record))

    def end_unfinished(self, ending: Ending) -> None:
        """Record that the processes of the unfinished jobs are gone."""
        for record in self.all():
            if record.ending is None:
                ended = timestamp() if ending == "stopped" else None
                with suppress(OSError):  # a full disk must not stop a machine
                    self.write(replace(record, ending=ending, ended=ended))

    def prune(self) -> None:
        """Delete the jobs that ended longest ago."""
        records = self.all()
        ended = [each for each in records[:-1] if each.ending]
        ended.sort(key=lambda each: each.ended or each.started)
        room = MAX_ENDED_JOBS - bool(records and records[-1].ending)
        for record in ended[:-room]:
            shutil.rmtree(self.folder_of(record.id), ignore_errors=True)

    def _ids(self) -> list[int]:
        return sorted(int(each.name) for each in own_entries(self._folder, _ID))
