"""Every limit on input, with its reason. Writers enforce the limits that readers do."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# The format. spec/README.md repeats these.

MAX_CHUNK = 4 * MIB  # one chunk is unpacked in memory, on each core
MAX_FRAME = MAX_CHUNK + 64 * KIB  # zstd's worst case, and room for a seal
MAX_PAGE_ENTRIES = 1024  # so a page is at most 40 KiB
MAX_INDEX_LEVEL = 24  # enough for MAX_EXTENTS even with two entries a page
MAX_EXTENTS = 1 << 25  # pages can be shared, so a small index could otherwise take for ever to walk
MAX_PART = 16 * 1024 * GIB  # all that 32-bit block numbers reach
MAX_KIT_PART = 1 * GIB  # QEMU holds the kernel and the initramfs in memory
MAX_PARTS = 64
MAX_CONFIG = 1 * MIB
MAX_BLOBS = 190  # GitLab allows 200 references in a manifest
MAX_TABLES = 8  # a push and a pull read them all
MAX_TABLE = 1280 * MIB  # MAX_EXTENTS entries
MAX_MODULES = 512  # their paths fit init's buffer

# Signatures. spec/trust.md repeats these.

MAX_SIGNATURE = 64 * KIB  # one with certificates and a log's proof has about 10
MAX_SIGNED_DOCUMENTS = 5  # a manifest, under as many indexes as a reader follows
MAX_SIGNED_BYTES = 256 * KIB  # of those together; a manifest with MAX_BLOBS has about 40
MAX_REFERRERS = 256  # of one manifest; each costs a few requests
MAX_SIGNATURES = 128  # that travel with a bundle, which leaves room for other referrers
MAX_SIGNATURES_BY_KEY = 8  # in the library; each signed push of a bundle may make another
MAX_KEY_FILE = 256 * KIB  # a file of MAX_RECIPIENTS fits

# Encryption. spec/encryption.md repeats these.

MAX_RECIPIENTS = 256
MAX_WRAPPED_KEY = 256 * KIB  # the largest RSA key adds about 720 bytes
MAX_SEALED_SIGNATURE = 512 * KIB  # a blob and its documents, in base64

# Smolfiles

MAX_SMOLFILE = 128 * KIB  # it goes into the config twice: as text and as settings
MAX_PORTS = 4096  # as in smolvm
MAX_DISK_GIB = 8192  # within MAX_PART

# Images

MAX_LAYERS = 1024  # eight times what Docker can run
MAX_FILES = 10_000_000  # each costs a few hundred bytes of memory
MAX_NAME = 255  # Linux's NAME_MAX
MAX_LINK_TARGET = 4095  # Linux's PATH_MAX, less the NUL
MAX_SYMLINK_HOPS = 40  # as in Linux
MAX_TAR_METADATA = 16 * MIB  # a long name, a PAX header or a sparse map is read whole
MAX_IMAGE_JSON = 16 * MIB
MAX_OWNER = (1 << 32) - 2  # the next one means "no change" to Linux

# smolvm's files

MAX_SMOLVM_MANIFEST = 16 * MIB
MAX_SMOLVM_INDEX = 64 * MIB  # a store's; it names each MiB in about 75 bytes
MAX_SMOLVM_UNPACKED = 128 * GIB  # as in smolvm
MAX_SMOLVM_RULES = 1024  # of a list of egress rules or exceptions, which are compared in pairs
MAX_SMOLVM_CHAIN = 64  # as in smolvm
MAX_SMOLVM_WINDOW = 128 * MIB  # of zstd; smolvm refuses a larger one too

# Guests

MAX_CAPTURED_OUTPUT = 16 * MIB  # of each stream; the end is kept
MAX_ACCOUNT_FILE = 16 * MIB  # /etc/passwd and /etc/group
MAX_SECRET = 120 * KIB  # Linux allows a variable 128 KiB, with its name
MAX_VOLUMES = 16  # each is a device, and an x86 guest has room for 24
MAX_LOG = 16 * MIB  # of each of a machine's logs; the file before it is kept too
CONSOLE_TAIL = 16 * KIB
