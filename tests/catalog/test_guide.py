import os
import re
from pathlib import Path

import smolpack
from helpers.downloads import PROJECT
from helpers.guides import examples, run_shell
from smolpack.api.archive import history, prune


def test_the_tour(kits, monkeypatch):
    os.symlink(PROJECT / "examples", "examples")
    monkeypatch.setenv("SMOLPACK_PASSWORD", "correct horse")
    try:
        shown = run_shell(*examples("docs/archive.md", "sh")).decode()
        rolled_back = smolpack.Machine.get("notes").read_file("/workspace/plan.md")
    finally:
        for each in smolpack.machines():
            smolpack.Machine.get(each.name).delete(force=True)

    assert re.search(r" final +oci:archive:\d+T\S+\n.* draft +oci:archive:", shown)
    assert re.search(r" \$ touch /workspace/done +0 +signed +oci:backups:", shown)
    assert shown.count("first draft\n") == 2
    assert "Would keep 2 and remove 0\n" in shown
    assert "Kept 1 and removed 1; freed" in shown
    assert [path.read_text() for path in Path("recovered").rglob("plan.md")] == ["first draft\n"]
    assert rolled_back == b"first draft\n"
    assert [each.message for each in history("oci:archive", identity="owner.key")] == ["final"]
    smolpack.check("oci:archive", identity="owner.key", verify_key="signer.pub")
    assert len(prune("notes", keep_last=0).removed) == 1
