"""Delete a bucket's unused blobs while other hosts push to it, without a lock.

Each side announces itself, and then looks for the other, so at least one of them sees the other. A
push announces the manifest that it is about to tag, and a sweep the blobs that it is about to
delete. spec/transport.md has the steps.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from smolpack_registry import oci
from smolpack_registry.bucket.objects import CONNECTIONS, Listed, Objects
from smolpack_registry.durable import random_name
from smolpack_registry.errors import MissingError, RefusedError, StoreError, UnreachableError

BLOBS, PUSHES, SWEEPS, LAST_SWEEP = "blobs/sha256/", "pushes/", "sweeps/", "last-sweep"
HEX = "[0-9a-f]{64}"

_RANDOM_NAME = "[0-9a-f]{24}"
_ABANDONED = 86400  # seconds, after which a blob or an announcement is no longer part of a push
# A sweep stops deleting long before its announcement expires.
_SWEEP_SECONDS, _SWEEP_EXPIRY = 240, 900
_MAX_SWEPT = 50_000  # blobs in one sweep; the next one takes the rest
_LONGEST_WAIT, _POLL = 60, 0.25


def last_sweep(objects: Objects) -> bytes:
    """Return a value that changes whenever a sweep ends."""
    with suppress(MissingError):
        return objects.get(LAST_SWEEP, oci.MAX_MANIFEST)[0]
    return b""


@contextmanager
def protected(objects: Objects, manifest: bytes, digests: Collection[str]) -> Iterator[bool]:
    """Keep sweeps from deleting a manifest's blobs. Yield whether any sweep is unfinished."""
    objects.put(key := PUSHES + random_name(), manifest)
    try:
        deadline = time.monotonic() + _LONGEST_WAIT
        sweeps = list(objects.listing(SWEEPS, _RANDOM_NAME))
        for sweep in (each for each in sweeps if each.age < _SWEEP_EXPIRY):
            while not _condemned(objects, sweep).isdisjoint(digests):
                if time.monotonic() > deadline:
                    raise UnreachableError(
                        f"a prune of {objects.name} is deleting data that this push needs",
                        "Try again. If that prune was killed, wait for 15 minutes first.",
                    )
                time.sleep(_POLL)
        yield bool(sweeps)
    finally:
        with suppress(RefusedError, UnreachableError):  # it expires
            objects.delete(key)


def _condemned(objects: Objects, sweep: Listed) -> set[str]:
    with suppress(MissingError):
        data = objects.get(SWEEPS + sweep.key, oci.MAX_MANIFEST)[0]
        return set(data.decode(errors="replace").split())
    return set()


def sweep(
    objects: Objects,
    released: Collection[str],
    roots: Callable[[], Iterable[bytes]],
    reach: Callable[[Iterable[bytes]], set[str]],
) -> int:
    """Delete the unused blobs that are old or in `released`, and return the bytes freed.

    `roots` yields the tagged and attached manifests, except those that it has yielded before.
    `reach` returns the digests that some manifests need.
    """

    def needed() -> set[str]:
        # A push writes its tag before it withdraws its announcement, so this order misses neither.
        return reach(list(_announced(objects))) | reach(roots())

    sizes = {
        digest: each.size
        for each in objects.listing(BLOBS, HEX)
        if (digest := f"sha256:{each.key}") in released or each.age > _ABANDONED
    }
    condemned = sorted(sizes.keys() - needed())[:_MAX_SWEPT]
    expired = [each for each in objects.listing(SWEEPS, _RANDOM_NAME) if each.age > _SWEEP_EXPIRY]
    if not (condemned or expired):
        return 0
    # The wall clock, unlike the other, goes on while a laptop sleeps.
    deadlines = time.time() + _SWEEP_SECONDS, time.monotonic() + _SWEEP_SECONDS

    def delete(digest: str) -> int:
        if time.time() > deadlines[0] or time.monotonic() > deadlines[1]:
            return 0
        objects.delete(BLOBS + digest.removeprefix("sha256:"))
        return sizes[digest]

    objects.put(SWEEPS + (name := random_name()), "\n".join(condemned).encode())
    pool, is_certain = ThreadPoolExecutor(CONNECTIONS), True
    try:
        return sum(pool.map(delete, set(condemned) - needed()))
    except UnreachableError:
        is_certain = False  # a request may still arrive, so the announcement is left to expire
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        with suppress(StoreError):
            objects.put(LAST_SWEEP, name.encode())
            for each in [*(each.key for each in expired), *[name] * is_certain]:
                objects.delete(SWEEPS + each)


def _announced(objects: Objects) -> Iterator[bytes]:
    for each in objects.listing(PUSHES, _RANDOM_NAME):
        if each.age > _ABANDONED:
            objects.delete(PUSHES + each.key)
            continue
        with suppress(MissingError):
            yield objects.get(PUSHES + each.key, oci.MAX_MANIFEST)[0]
