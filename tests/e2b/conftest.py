import pytest

import smolpack
from helpers import SMALL_MACHINE, downloads, need_file
from helpers.places import lasting_server_home, place  # noqa: F401 (they are fixtures)
from helpers.ssh import sshd  # noqa: F401


@pytest.fixture(scope="session")
def template(lasting_home):
    """The flag for a template that has bash."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(lasting_home))
        if not any("debian" in each.names for each in smolpack.bundles()):
            (lasting_home / "Smolfile").write_text(SMALL_MACHINE)
            smolpack.build(lasting_home, image=need_file(downloads.DEBIAN_TOOLS), name="debian")
    return "--template=base=debian"
