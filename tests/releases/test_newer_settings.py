"""The first release ignores the newer settings that it can do without, and refuses the rest."""

from pathlib import Path

import smolpack
from helpers.downloads import RELEASES
from helpers.machines import create
from releases.programs import released_program

HARMLESS = """
docker_socket = true
smolpack = { idle_action = "suspend", labels = ["a=b"], pid1 = false }
ports = ["0:80"]
network.credentials = [{ name = "a", environment_variable = "A", allowed_hosts = ["example.com"] }]
"""
REFUSED = {
    "init": "smolpack.pid1 = true",
    "port": 'network.allow_hosts = ["example.com:443"]',
    "sni": 'network.allow_hosts = ["example.com"]\nsmolpack.check_sni = true',
}


def test_bundles_and_libraries(tiny, home, tmp_path):
    old = released_program(RELEASES[0], tmp_path).at(home)
    for name, text in {"harmless": HARMLESS, **REFUSED}.items():
        Path("Smolfile").write_text(text)
        tiny({name: b"kept"}, smolfile="Smolfile", name=name).save(f"{name}.smolmachine")
    machine = create("harmless")
    assert old("cat", "harmless.smolmachine", "/harmless").stdout == b"kept"
    assert old.machines().keys() == {"agent"}
    for name in REFUSED:
        assert b"Upgrade smolpack" in old("inspect", f"{name}.smolmachine", code=1).stderr
    assert b"Upgrade smolpack" in old("gc", code=1).stderr
    assert smolpack.open("init").read_file("/init") == b"kept"

    machine.update(labels={"own": "label"})
    assert b"has version 2" in old("ps", code=1).stderr
