"""OpenSSH's clients, set up to reach machines with the block from `smolpack ssh-config`."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import smolpack
from helpers import eventually, need


class Clients:
    def __init__(self):
        need("ssh", "scp", "sftp")
        self.config = Path("ssh_config").absolute()
        self.config.write_text(smolpack.ssh_config())

    def words(self, program, *arguments):
        return [program, "-F", str(self.config), *map(str, arguments)]

    def run(self, program, *arguments, code=0, stdin=b"", **options):
        words = self.words(program, *arguments)
        done = subprocess.run(words, input=stdin, capture_output=True, **options)
        assert done.returncode == code, done.stderr.decode(errors="replace")
        assert b"Traceback" not in done.stderr, done.stderr.decode(errors="replace")
        return done

    def ssh(self, *arguments, **options):
        return self.run("ssh", *arguments, **options)

    @contextmanager
    def started(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(self.words("ssh", *arguments), **pipes | options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def sharing(self, host):
        """Make every client use one connection, as an editor does. Its server must not fail."""
        block = self.config.read_text()
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
            self.config.write_text(f"ControlPath {folder}/control\n{block}")
            with self.started("-MN", host) as master:
                eventually(
                    lambda: os.listdir(folder) == ["control"] or master.poll() is not None, 120
                )
                yield Path(folder)
                self.ssh("-O", "exit", host)
                said = master.stderr.read().decode().splitlines()
                expected = ("note: ", "mux_", "channel ")  # the last two are from ssh
                assert all(line.startswith(expected) for line in said), said
        self.config.write_text(block)
