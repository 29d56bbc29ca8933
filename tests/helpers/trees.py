"""Writes and reads small folders as dicts. A symlink is "-> TARGET", and an empty folder is {}."""

import os
from pathlib import Path


def make_tree(top, files):
    os.makedirs(top, exist_ok=True)
    for name, content in files.items():
        path = Path(top, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content == {}:
            path.mkdir(exist_ok=True)
        elif content.startswith("-> "):
            path.symlink_to(content[3:])
        else:
            path.write_text(content)


def read_tree(top):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in (*folders, *files)):
            name = str(path.relative_to(top))
            if path.is_symlink():
                found[name] = f"-> {os.readlink(path)}"
            elif not path.is_dir():
                found[name] = path.read_text()
            elif not os.listdir(path):
                found[name] = {}
    return found
