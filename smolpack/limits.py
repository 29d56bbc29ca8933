"""Every limit on input, with its reason. Writers enforce the limits that readers do.

docs/limits.md states them for users.
"""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# The format. spec/README.md repeats these.

MAX_CHUNK = 4 * MIB  # each core decompresses one chunk in memory
MAX_PLAIN_FRAME = MAX_CHUNK + 32 * KIB  # zstd's worst case adds 16 KiB
MAX_FRAME = MAX_CHUNK + 64 * KIB  # as stored in a pack; leaves room to seal any plain frame
MAX_PAGE_ENTRIES = 1024  # so a page is at most 40 KiB
MAX_INDEX_LEVEL = 24  # enough for MAX_EXTENTS even with two entries a page
MAX_EXTENTS = 1 << 25  # pages can be shared, so a small index could otherwise take forever to walk
MAX_PART = 16 * 1024 * GIB  # the most that 32-bit block numbers can address
MAX_KIT_PART = 1 * GIB  # QEMU holds the kernel and the initramfs in memory
MAX_PARTS = 64
MAX_CONFIG = 1 * MIB
MAX_BLOBS = 190  # GitLab allows 200 references in a manifest
MAX_TABLES = 8  # a push and a pull read them all
# for all tables together, which are held in memory; enough for 900 GiB of disk data
MAX_TABLE = 512 * MIB
MAX_MODULES = 512  # their paths fit init's buffer

# Signatures. spec/trust.md repeats these.

MAX_SIGNATURE = 64 * KIB  # a signature with certificates and a log proof is about 10 KiB
MAX_SIGNED_DOCUMENTS = 5  # a manifest, plus as many nested indexes as a reader follows
# for all signed documents together; a manifest with MAX_BLOBS is about 40 KiB
MAX_SIGNED_BYTES = 256 * KIB
MAX_REFERRERS = 256  # per manifest; each referrer costs a few requests
MAX_SIGNATURES = 128  # copied with a bundle; leaves room for other referrers
MAX_SIGNATURES_BY_KEY = 8  # in the library; each signed push of a bundle may add one
MAX_KEY_FILE = 256 * KIB  # a file of MAX_RECIPIENTS fits

# Attestations. spec/attestations.md repeats these.

MAX_PREDICATE = 32 * MIB  # it is parsed in memory; twice what GitHub allows an SBOM
MAX_PREDICATE_TYPE = 1024  # it goes into an annotation, which every list of referrers repeats
MAX_ATTESTATION = 44 * MIB  # a predicate in base64, with its statement and signature
MAX_SEALED_ATTESTATION = 60 * MIB  # a blob and its documents, in base64
MAX_ATTESTATIONS = 64  # read or copied for a bundle; with MAX_SIGNATURES, within MAX_REFERRERS
MAX_ATTESTED_BYTES = 256 * MIB  # for all of a bundle's attestations, which are held in memory

# Read hints. spec/read-hints.md repeats these.

MAX_HINTED_CHUNKS = 8192
MAX_READ_HINTS = 8  # read for a bundle
MAX_HINTED_BYTES = 128 * MIB  # fetched ahead of the rest, for all of a bundle's hints

# Encryption. spec/encryption.md repeats these.

MAX_RECIPIENTS = 256
MAX_WRAPPED_KEY = 256 * KIB  # the largest RSA key adds about 720 bytes
MAX_SEALED_SIGNATURE = 512 * KIB  # a blob and its documents, in base64

# Smolfiles

MAX_SMOLFILE = 128 * KIB  # it goes into the config twice: as text and as settings
MAX_PORTS = 3500  # QEMU gets all ports in one argument, which Linux limits to 128 KiB
MAX_EXCLUSIONS = 1024  # each pattern is tested against every copied file
MAX_DISK_GIB = 8192  # within MAX_PART

# Images, and the files on a bundle's disks

MAX_LAYERS = 1024  # eight times what Docker can run
MAX_FILES = 2_000_000  # each file is held in memory, yet compresses to almost nothing
MAX_DEPTH = 2048  # no path that Linux accepts is deeper
MAX_NAME = 255  # Linux's NAME_MAX
MAX_LINK_TARGET = 4095  # Linux's PATH_MAX, less the NUL
MAX_SYMLINK_HOPS = 40  # as in Linux
MAX_TAR_METADATA = 16 * MIB  # an entry's long names, PAX headers and sparse map are read whole
MAX_TAR_DEFAULTS = 8 * KIB  # global PAX headers are searched for every entry
MAX_INDEX_DEPTH = 4  # nested OCI indexes, for bundles too; `docker save` nests two
MAX_NESTED_INDEXES = 64  # each costs a request
MAX_LAYER_WINDOW = 2 * GIB  # the zstd window that `--long=31` needs
MAX_IMAGE_JSON = 16 * MIB
MAX_BUILD_SETTINGS = MAX_CONFIG - 64 * KIB  # the rest is for parts, modules and a lineage
MAX_SHIPPED_LIST = 128 * MIB  # the list is read whole; MAX_FILES names of 30 bytes fit
MAX_DOCKERFILE = 1 * MIB  # also for an ignore file
MAX_INSTRUCTIONS = 2000  # in a Dockerfile; Docker allows only 127 layers in a stage
MAX_STAGES = 500  # each name is looked up among all of them
MAX_STAGE_DEPTH = 40  # planning and building recurse through the stages that use each other
MAX_EXPANSION = 4 * MIB  # characters from all of a file's variables; each ENV could double a value
MAX_DOWNLOAD = 16 * GIB  # for one source of an ADD; a server could otherwise fill the disk
MAX_SUBMODULES = 256  # at every depth together, since a repository can list itself
MAX_OWNER = (1 << 32) - 2  # the next id means "no change" to Linux

# Chunks can repeat, so without these limits a small bundle could describe endless metadata.

MAX_FOLDER = 1 * GIB  # room for MAX_FILES of the longest names
MAX_FILE_EXTENTS = 1 << 22  # a 16 GiB file with no two blocks adjacent
MAX_METADATA_BLOCKS = 1 << 20  # folder and block-map blocks, beyond one per folder
MAX_JOURNAL_BLOCKS = 1 << 20  # logged or revoked blocks; mke2fs creates a quarter of this

# smolvm's files

MAX_SMOLVM_MANIFEST = 16 * MIB
MAX_SMOLVM_INDEX = 64 * MIB  # a store's index takes about 75 bytes per MiB of data
MAX_SMOLVM_UNPACKED = 128 * GIB  # as in smolvm
MAX_SMOLVM_RULES = 1024  # per list of egress rules or exceptions, which are compared in pairs
MAX_SMOLVM_CHAIN = 64  # as in smolvm
MAX_SMOLVM_WINDOW = 128 * MIB  # the zstd window; smolvm refuses a larger one too

# Guests

MAX_CAPTURED_OUTPUT = 16 * MIB  # per stream; the end is kept
MAX_ACCOUNT_FILE = 16 * MIB  # /etc/passwd and /etc/group
MAX_SECRET = 120 * KIB  # Linux allows a variable 128 KiB, with its name
MAX_ENV_FILE = 512 * KIB  # its variables must fit in a checkpoint's config
MAX_ENV_LINE = 64 * KIB  # Docker stops here too; Linux allows a variable 128 KiB
MAX_VOLUMES = 16  # each is a device, and an x86 guest has room for 24
MAX_LABELS = 16 * KIB  # together; `ps --json` prints them for every machine
MAX_FORWARDED = 128  # connections to one socket; each is a process, and the guest has room for 256
MAX_LOG = 16 * MIB  # per machine log; the previous log file is kept too
MAX_RUNNING_JOBS = 64  # the guest runs 256 commands at once, and other calls need some of those
MAX_ENDED_JOBS = 100  # kept for each machine, each with its log
MAX_ROOTLESS_USERS = 64  # each takes two mounts for its containers' data
MAX_REQUEST = 4 * MIB  # a command with its environment; guest/init/init.h has the same
CONSOLE_TAIL = 16 * KIB  # a panic's trace fits

# A guest's files. The guest controls their number and size.

MAX_READ = 512 * MIB  # the data is held in memory
MAX_LISTED = 512 * MIB  # memory for the entries that one call lists, about a million
MAX_LISTED_NAME = 1024  # a volume on macOS has names of 255 characters, not bytes
MAX_COPY_DEPTH = 256  # far beyond real trees, and within what the host's own tools can remove
MAX_UNSIZED_FILE = 16 * MIB  # a file in /proc reports a size of 0
MAX_ALTERNATIVES = 256  # per pattern; each pair of braces multiplies the count
MAX_SEARCHED_FILE = 1 * GIB  # a file might never end
MAX_SEARCHED_LINE = 1 * MIB  # a line is held in memory; the rest of a longer line is skipped
MAX_SHOWN_LINE = 2000  # characters; one line of minified code would swamp a result

# A guest's volumes, together

MAX_VOLUME_DESCRIPTORS = 16384  # open files and lock owners; each is a descriptor on the host
MAX_VOLUME_NODES = 500_000  # cached files and folders; each takes about 1 KiB on the host
MAX_VOLUME_DEPTH = 2048  # as deep as a path of 4,096 bytes goes
MAX_VOLUME_WATCHES = 65536  # further folders are polled, and the user keeps some inotify watches
MAX_VOLUME_EVENTS = 16384  # waiting to be raised in the guest; inotify's own queue is this long
MAX_LOCK_WAITERS = 1024  # each is tried again many times a second
MAX_VOLUME_STATE = 256 * MIB  # the server's tables, as saved with a guest's memory

# Syncing a volume. The guest controls its copy, and the base that is stored beside it.

MAX_SYNCED_SIZE = 256 * GIB  # every byte may be hashed, and holes cost a guest nothing
MAX_SYNC_BASE = 256 * MIB  # it is read whole; about a million files fit
MAX_GIT_INDEX = 128 * MIB  # it is parsed in memory; a larger one is compared byte for byte

# A guest's network

MAX_FLOWS = 8192  # per protocol; QEMU has a socket for each flow, and runs out of sockets first
MAX_ADMISSIONS = 8192  # a guest can make up any number of subdomains
MAX_LOOK_UPS = 64  # concurrent lookups; each needs a thread, since getaddrinfo blocks
MAX_BACKLOG = 4 * MIB  # queued for a side that is not reading; further frames are dropped
MAX_INTERCEPTED = 1024  # connections; each has two descriptors, and buffers of about 1 MiB
MAX_CLIENT_HELLO = 64 * KIB  # with post-quantum keys, one takes 2 KiB
MAX_UNCLAIMED = 256  # connections that have sent no token yet; any user of the host can open them
MAX_HTTP_HEAD = 256 * KIB  # a request's or a response's; few servers accept a quarter of that
MAX_FORM = 1 * MIB  # it is held in memory to fill in its placeholders; a longer one is streamed
MAX_HELD_FRAMES = 4096  # of a WebSocket, waiting behind what may be the start of a credential
MAX_CREDENTIALS = 64
MAX_PLACEHOLDERS = 64  # in one request, since each may grow to MAX_CREDENTIAL
MAX_CREDENTIAL = 16 * KIB  # it goes into a header, and this much of a response may be held back
MAX_PAST_VALUES = 8  # per credential; each is searched for in every response
MAX_CA_FILE = 2 * MIB  # ten times the public roots; it must fit in a request to the guest

# Archives

MAX_BUCKET_PREFIX = 800  # S3 allows 1,024 bytes in a key, and ours add up to 147
MAX_STEP_COMMAND = 4 * KIB  # characters; a checkpoint's config records this much of its command
MAX_STEP_HOSTS = 64  # the hosts that it records
MAX_PATCHED_FILE = 64 * MIB  # both versions of a file are held in memory

# Handoffs

MAX_MESSAGE = 32 * MIB  # a message is read whole
MAX_BANNER = 64 * KIB  # what a login script prints before the greeting
MAX_NAMES = 1 << 16  # chunk names per request, so that the request fits in a message
MAX_SEEN = 64  # ancestors recorded for a machine; the oldest are dropped

# Remote machines

MAX_CHANNELS = 1024  # calls at once on a connection; further calls use another
CHANNEL_WINDOW = 2 * MIB  # what one call may send before its reader has taken any of it
MAX_REMOTE_ANSWER = 640 * MIB  # an answer that is held in memory; above MAX_READ
MAX_CLUSTER_CONFIG = 64 * KIB

# The E2B API

MAX_API_BODY = 16 * MIB  # a JSON body or a frame is read whole; an upload has no limit
MAX_API_METADATA = 256 * KIB  # a sandbox's metadata and variables, which every save rewrites
MAX_API_RULES = 256  # entries in allowOut, and in denyOut
MAX_API_COMMANDS = 192  # at once in a sandbox; the guest's init can run 256
MAX_UPLOADED_FILES = 10_000  # in one request, whose answer lists them
MAX_SANDBOX_LIFETIME = 366 * 86400  # seconds
MAX_SNAPSHOTS = 1000  # they take space on the owner's disk

# SSH

MAX_SSH_CHANNELS = 192  # per connection; each is a process, and the guest's init can run 256

# The MCP tools

MAX_TOOL_CALLS = 32  # concurrent calls; further calls wait
MAX_TOOL_RESULT = 40_000  # characters; clients refuse or cut a result of some 25,000 tokens
MAX_TOOL_MATCHES = 200  # a model does better to search again than to read more
MAX_TOOL_IMAGE = 3660 * KIB  # under 5 MB as base64, the most that common model APIs accept
MAX_TOOL_FILE = 32 * MIB  # the file is held in memory, to count lines or to edit
