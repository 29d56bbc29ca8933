"""Finds the volumes that a machine keeps on its root disk, which outlive a change of bundle."""

from msgspec.structs import replace

from smolpack.builder.rebase.homes import Home, is_within
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import open_view
from smolpack.format.config import Config
from smolpack.machine.volumes import kept_folders
from smolpack.smolfile.settings import Requests, Settings, overlay_settings


def find_volumes(machine: OpenedBundle) -> dict[str, Home]:
    """Return the outermost volumes by guest path. As in Docker, an empty one is filled anew."""
    view, found = open_view(machine), {}
    for path in kept_folders(machine.config.settings.requests.volumes, ()):
        name = path.encode(errors="surrogateescape")
        folder = view.find(name)
        if folder and folder.is_folder and folder.is_in_overlay and folder.path:
            found[path] = Home(tuple(filter(None, name.split(b"/"))), folder)
    outermost: dict[str, Home] = {}
    for path, volume in sorted(found.items(), key=lambda each: len(each[1].folder.path)):
        if volume.folder.children() and not is_within(volume.folder.path, [*outermost.values()]):
            outermost[path] = volume
    return outermost


def with_volumes(config: Config, paths: list[str], old: Config) -> Config:
    """Keep requesting volumes that the new bundle lacks, or the next change would drop them."""
    own = kept_folders(config.settings.requests.volumes, ())
    added = tuple(each for each in paths if each not in own)
    return replace(
        config,
        settings=overlay_settings(config.settings, Settings(requests=Requests(added))),
        image_volumes=(*config.image_volumes, *(e for e in added if e in old.image_volumes)),
    )
