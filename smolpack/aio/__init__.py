"""The smolpack API for asyncio. Cancelling a call kills its processes in the guest.

Errors and result classes are the same as in `smolpack`.
"""

import smolpack
from smolpack.aio.handles import (
    Bundle as Bundle,
    Checkpoint as Checkpoint,
    Machine as Machine,
    Process as Process,
    awaited,
    awaited_as,
)


def _bundles(blocking: list[smolpack.Bundle]) -> list[Bundle]:
    return list(map(Bundle, blocking))


boot = awaited_as(smolpack.boot, Machine)
build = awaited_as(smolpack.build, Bundle)
build_all = awaited_as(smolpack.build_all, _bundles)
open = awaited_as(smolpack.open, Bundle)
open_all = awaited_as(smolpack.open_all, _bundles)

attest = awaited(smolpack.attest)
bisect = awaited(smolpack.bisect)
bundles = awaited(smolpack.bundles)
check = awaited(smolpack.check)
doctor = awaited(smolpack.doctor)
export = awaited(smolpack.export)
gc = awaited(smolpack.gc)
handoff = awaited(smolpack.handoff)
history = awaited(smolpack.history)
keygen = awaited(smolpack.keygen)
load_key = awaited(smolpack.load_key)
login = awaited(smolpack.login)
logout = awaited(smolpack.logout)
machines = awaited(smolpack.machines)
manifests = awaited(smolpack.manifests)
prune = awaited(smolpack.prune)
pull = awaited(smolpack.pull)
push = awaited(smolpack.push)
rekey = awaited(smolpack.rekey)
remove_bundles = awaited(smolpack.remove_bundles)
save = awaited(smolpack.save)
serve = awaited(smolpack.serve)
serve_api = awaited(smolpack.serve_api)
sign = awaited(smolpack.sign)
ssh_config = awaited(smolpack.ssh_config)
trust_add = awaited(smolpack.trust_add)
trust_list = awaited(smolpack.trust_list)
trust_remove = awaited(smolpack.trust_remove)
trust_require = awaited(smolpack.trust_require)
verify = awaited(smolpack.verify)
