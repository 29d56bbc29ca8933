"""The limits of a machine's jobs."""

import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from fuzz.limits.case import limit
from smolpack.guest.process import Call
from smolpack.machine.jobs import JobRecord, JobStore
from smolpack.machine.supervisor.jobs import Jobs
from smolpack.machine.supervisor.lifetime import Lifetime
from smolpack.machine.supervisor.logs import Logger


def _store():
    return JobStore(SimpleNamespace(name="a", folder=Path(tempfile.mkdtemp(dir="."))))


@limit("MAX_RUNNING_JOBS", "running jobs", lowered=3)
def _running(count):
    ended, running = threading.Event(), mock.MagicMock()
    running.spawn().timed_out = False
    running.spawn().communicate = lambda *_: ended.wait() and 0
    jobs = Jobs(_store(), Lifetime(), Logger(()), lambda *_: None)
    try:
        for _ in range(count):
            jobs.start(running, Call(("true",)), stop_after=False)
    finally:
        ended.set()
        jobs.join(30)


@limit("MAX_ENDED_JOBS", lowered=3)
def _ended(count):
    store = _store()
    for job in range(1, count + 1):
        store.write(JobRecord(job, ("true",), "", job, ending="exited"))
    store.prune()
    return len(store.all())
