"""The public names. `__init__.py` reads this file, and imports each name on first use."""

from . import aio as aio, errors as errors
from .api.archive import (
    CheckpointInfo as CheckpointInfo,
    KeptCheckpoint as KeptCheckpoint,
    Pruned as Pruned,
    history as history,
    prune as prune,
)
from .api.bisect import Bisected as Bisected, bisect as bisect
from .api.build import build as build, build_all as build_all
from .api.bundle import Bundle as Bundle, open as open, open_all as open_all
from .api.checkpoints import Checkpoint as Checkpoint, Restored as Restored
from .api.commands import Result as Result, Timing as Timing
from .api.create import boot as boot
from .api.doctor import Finding as Finding, doctor as doctor
from .api.export import Exported as Exported, export as export
from .api.files import Entry as Entry, Match as Match
from .api.jobs import Job as Job
from .api.keys import (
    Identity as Identity,
    KeyPair as KeyPair,
    keygen as keygen,
    load_key as load_key,
)
from .api.library import (
    BundleInfo as BundleInfo,
    Checked as Checked,
    Collected as Collected,
    bundles as bundles,
    check as check,
    gc as gc,
    remove_bundles as remove_bundles,
)
from .api.machine import Machine as Machine
from .api.machine_info import MachineInfo as MachineInfo, machines as machines
from .api.ports import Forwarding as Forwarding, Port as Port
from .api.registries import Server as Server, login as login, logout as logout, serve as serve
from .api.rekey import Rekeyed as Rekeyed, rekey as rekey
from .api.schedules import ArchiveInfo as ArchiveInfo
from .api.ssh_config import ssh_config as ssh_config
from .api.transfers import Transfer as Transfer, pull as pull, push as push, save as save
from .api.trust import (
    Signed as Signed,
    TrustedKey as TrustedKey,
    TrustPolicy as TrustPolicy,
    Verified as Verified,
    attest as attest,
    sign as sign,
    trust_add as trust_add,
    trust_list as trust_list,
    trust_remove as trust_remove,
    trust_require as trust_require,
    verify as verify,
)
from .bundle.diff import Change as Change
from .e2b.server import ApiServer as ApiServer, serve_api as serve_api
from .errors import (
    BuildError as BuildError,
    DamagedError as DamagedError,
    DockerfileError as DockerfileError,
    Error as Error,
    GuestError as GuestError,
    IdentityError as IdentityError,
    LaunchError as LaunchError,
    NotFoundError as NotFoundError,
    SmolfileError as SmolfileError,
    StepError as StepError,
    TransferError as TransferError,
    UnsupportedError as UnsupportedError,
    UntrustedError as UntrustedError,
    UsageError as UsageError,
)
from .guest.process import Output as Output, Process as Process
from .machine.setup import Grants as Grants, Mount as Mount
from .machine.sync.apply import SyncChange as SyncChange, Synced as Synced
from .remote.addresses import manifests as manifests
from .remote.driver import HandedOff as HandedOff, handoff as handoff
from .smolfile.credentials import Credential as Credential, Secret as Secret
from .smolfile.settings import (
    Health as Health,
    Network as Network,
    Requests as Requests,
    Restart as Restart,
    Settings as Settings,
)
from .support.report import Reporter as Reporter, reporting as reporting
from .trust.keys import SigningKey as SigningKey

__version__: str
