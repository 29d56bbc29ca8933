"""The limits of buckets, recorded steps and patches."""

from types import SimpleNamespace

from fuzz.limits.case import limit
from smolpack.bundle.patch import write_patch
from smolpack.format.config import Step
from smolpack.machine.supervisor.archiving import recordable
from smolpack.stores import parse_address


@limit("MAX_BUCKET_PREFIX", "too long")
def _prefix(size):
    parse_address("s3://bucket/" + "a" * size)


@limit("MAX_STEP_COMMAND")
def _command(size):
    return "".join(recordable(Step(("a" * size,), 0), [], []).command).count("a")


@limit("MAX_STEP_HOSTS")
def _hosts(count):
    return recordable(Step(("a",), 0), ["host"] * count, []).hosts.count("host")


@limit("MAX_PATCHED_FILE", "too large for a patch")
def _patched(size):
    status = SimpleNamespace(size=size)
    file = SimpleNamespace(path=(b"a",), is_file=True, is_symlink=False, status=status)
    write_patch([(SimpleNamespace(aspects=()), None, file)])
