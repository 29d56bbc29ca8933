"""What went into the fixtures in v1/, and so what must come out of them."""

from helpers import tar_file, tar_folder, tar_link, tar_symlink

# The library fixture has paths in this folder. It exists only while the fixtures are made.
WORKSHOP = "/tmp/smolpack-fixtures"
REFERENCE = "registry.example.com/team/notes:v1"
PASSWORD = "for tests only"

LONG = b"".join(b"line %d\n" % (number % 50) for number in range(80_000))  # two chunks
IMAGE = [
    tar_file("etc/motd", b"Hello from format 1.\n", uid=7, gid=8, mode=0o640),
    tar_file("etc/obsolete", b"to be deleted\n"),
    tar_file("srv/long.txt", LONG),
    tar_link("srv/motd", "etc/motd"),
    tar_symlink("srv/latest", "long.txt"),
    tar_file("srv/old/page", b"moves with its folder\n"),
    tar_file("var/cache/stale", b"hidden with its folder\n"),
    tar_folder("workspace"),
    tar_file("workspace/plan.md", b"no plan\n"),
]

SMOLFILE = """\
image = "image.tar"
cpus = 1
memory = 512
storage = 1
overlay = 1
env = ["FORMAT=1"]
volumes = ["./shared:/shared"]
ports = ["8080:80"]

[network]
allow_hosts = ["example.com"]

[secrets]
TOKEN = { from_env = "NOTES_TOKEN" }
"""

# The arm64 bundle has this one. It is never booted, so it can have every setting.
FULL_SMOLFILE = """\
image = "image.tar"
entrypoint = ["/serve"]
cmd = ["--quiet"]
env = ["FORMAT=1"]
workdir = "/srv"
user = "7:8"
cpus = 2
memory = 256
storage = 1
overlay = 2
init = ["prepare"]
volumes = ["./shared:/shared:ro"]
ports = ["8080:80"]
stop_on_exit = true
stop_signal = "SIGINT"
stop_timeout = 5

[network]
allow_hosts = ["example.com"]
allow_host_patterns = ["*.example.org"]
allow_cidrs = ["192.0.2.0/24"]
deny_cidrs = ["192.0.2.7/32"]
allow_udp = ["192.0.2.0/24:53"]
allow_private = ["10.1.0.0/16"]
block_private = true

[secrets]
TOKEN = { from_env = "NOTES_TOKEN" }

[auth]
ssh_agent = true

[health]
exec = ["/probe"]
interval = "10s"
timeout = "2s"
startup_grace = "1m"
retries = 4

[restart]
policy = "on-failure"
max_retries = 5
max_backoff = "30s"

[smolpack]
idle_timeout = "10m"
on_start = ["greet"]
"""
FULL_SETTINGS = {
    "entrypoint": ["/serve"],
    "cmd": ["--quiet"],
    "env": ["FORMAT=1"],
    "workdir": "/srv",
    "user": "7:8",
    "cpus": 2,
    "memory": 256,
    "storage": 1,
    "overlay": 2,
    "init": ["prepare"],
    "on_start": ["greet"],
    "idle_timeout": 600,
    "stop_on_exit": True,
    "stop_signal": 2,
    "stop_timeout": 5,
    "network": {
        "allow_hosts": ["example.com"],
        "allow_host_patterns": ["*.example.org"],
        "allow_cidrs": ["192.0.2.0/24"],
        "deny_cidrs": ["192.0.2.7/32"],
        "allow_udp": ["192.0.2.0/24:53"],
        "allow_private": ["10.1.0.0/16"],
        "block_private": True,
    },
    "health": {"exec": ["/probe"], "interval": 10, "timeout": 2, "startup_grace": 60, "retries": 4},
    "restart": {"policy": "on-failure", "max_retries": 5, "max_backoff": 30},
    "requests": {
        "volumes": ["./shared:/shared:ro"],
        "ports": ["8080:80"],
        "secrets": [{"name": "TOKEN", "source": "env", "key": "NOTES_TOKEN"}],
        "ssh_agent": True,
    },
}

# What the guest did before each of its two checkpoints, and after them.
FIRST_WORK = "echo 'plan A' > /workspace/plan.md; echo installed > /etc/tool; rm /etc/obsolete"
SECOND_WORK = (
    "echo 'plan B' > /workspace/plan.md; mv /srv/old /srv/new; "
    "rm -r /var/cache; mkdir /var/cache; echo fresh > /var/cache/fresh"
)
UNSAVED_WORK = "echo 'plan C' > /workspace/plan.md; echo unsaved > /etc/tool"


def _after(files, changes):
    return {path: data for path, data in (files | changes).items() if data is not None}


BUILT_FILES = {
    "/etc/motd": b"Hello from format 1.\n",
    "/etc/obsolete": b"to be deleted\n",
    "/srv/long.txt": LONG,
    "/srv/motd": b"Hello from format 1.\n",
    "/srv/old/page": b"moves with its folder\n",
    "/var/cache/stale": b"hidden with its folder\n",
    "/workspace/plan.md": b"no plan\n",
}
FIRST_FILES = _after(
    BUILT_FILES,
    {"/workspace/plan.md": b"plan A\n", "/etc/tool": b"installed\n", "/etc/obsolete": None},
)
SECOND_FILES = _after(
    FIRST_FILES,
    {
        "/workspace/plan.md": b"plan B\n",
        "/srv/old/page": None,
        "/srv/new/page": b"moves with its folder\n",
        "/var/cache/stale": None,
        "/var/cache/fresh": b"fresh\n",
    },
)
UNSAVED_FILES = _after(SECOND_FILES, {"/workspace/plan.md": b"plan C\n", "/etc/tool": b"unsaved\n"})
