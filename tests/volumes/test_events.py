"""An edit on either side raises inotify events in the guest."""

import pytest

# Each is a line of Python, and the events that it must raise.
EDITS = {
    "create": ("Path('new').write_text('x')", ["create new", "close_write new"]),
    "write": ("Path('old').write_text('edited')", ["modify old", "close_write old"]),
    "chmod": ("os.chmod('old', 0o600)", ["attrib old"]),
    "delete": ("os.unlink('old')", ["delete old"]),
    "move": ("os.rename('old', 'new')", ["moved_from old", "moved_to new"]),
    "mkdir": ("os.mkdir('new')", ["create new"]),
    "rmdir": ("os.rmdir('empty')", ["delete empty"]),
    "symlink": ("os.symlink('old', 'new')", ["create new"]),
}


@pytest.fixture(autouse=True)
def files(guest):
    """The guest makes them, so that no event of theirs is still on its way."""
    guest("Path('old').write_text('old'); os.mkdir('empty')")


def snapshot(folder):
    statuses = {path.name: path.lstat() for path in folder.iterdir()}
    return {name: (each.st_ino, each.st_ctime_ns) for name, each in statuses.items()}


@pytest.mark.parametrize("mount", ["/v/", "/ro/"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_host_edit_raises_events_that_change_nothing(guest, host, folder, edit, mount):
    code, events = EDITS[edit]
    guest(f"fd = watch('{folder.guest.replace('/v/', mount, 1)}')")
    host(code)
    edited = snapshot(folder.host)
    assert guest(f"missing_events(fd, *{events})") == []
    assert snapshot(folder.host) == edited


@pytest.mark.parametrize("edit", EDITS)
def test_a_guest_edit_raises_events(guest, edit):
    code, events = EDITS[edit]
    assert guest(f"fd = watch('.'); {code}; missing_events(fd, *{events})") == []


def test_a_watch_on_one_file_fires_for_every_edit(guest, folder):
    guest("fd = watch('old')")
    for turn in range(3):
        (folder.host / "old").write_text(f"edit {turn}")
        assert guest("missing_events(fd, 'modify', 'close_write')") == []
        assert guest("Path('old').read_text()") == f"edit {turn}"


def test_a_folder_that_the_host_has_just_made_can_be_watched(guest, folder):
    guest("fd = watch('.')")
    (folder.host / "a/b").mkdir(parents=True)
    assert guest("missing_events(fd, 'create a')") == []
    guest("inner = watch('a/b')")
    (folder.host / "a/b/file").touch()
    assert guest("missing_events(inner, 'create file')") == []


def test_no_event_of_a_burst_is_lost(guest, folder):
    guest("fd = watch('.')")
    for number in range(200):
        (folder.host / str(number)).touch()
    assert guest("missing_events(fd, *(f'create {number}' for number in range(200)))") == []
