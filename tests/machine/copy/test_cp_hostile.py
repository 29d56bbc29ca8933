"""Copies with a mock file server that lies, and with a host folder that changes underfoot."""

import os
import stat
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

import smolpack
from smolpack.api.files import FileTools
from smolpack.guest import file_client
from smolpack.guest.file_client import Do
from smolpack.machine.copy.host import HostPath, TreeWriter

FOLDER, FILE, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


def record(name, mode, target=b"", size=4, seconds=0):
    return (
        file_client.RECORD.pack(size, seconds, 0, mode, 0, 0, len(name), len(target))
        + name
        + target
    )


def reply(data=b"", status=0):
    return file_client.REPLY.pack(len(data), status) + data


class MockGuest(FileTools):
    """Both the machine and its file server. `listings` maps a path to its records."""

    def __init__(self, top=None, listings=None, fetch=None):
        self.answers = {
            Do.STATUS: lambda _: [reply(top or record(b"", FOLDER))],
            Do.LIST: lambda path: [reply(b"".join((listings or {}).get(path, [])))],
            Do.FETCH: fetch or (lambda _: [reply(b"evil")]),
        }

    def _file_server(self, user):
        self._pending = []
        return nullcontext(self)

    def write(self, data):
        while data:
            size, kind, *_ = file_client.REQUEST.unpack_from(data)
            body, data = (
                data[file_client.REQUEST.size :],
                data[file_client.REQUEST.size + size :],
            )
            self._pending.append(iter(self.answers[kind](body.split(b"\0")[0].decode())))

    def read(self):
        while self._pending:
            if data := next(self._pending[0], None):
                return data, b""
            del self._pending[0]
        return b"", b""

    def wait(self):
        return 137


def hole(size):
    return reply(file_client.HOLE_SIZE.pack(size), file_client.HOLE)


def endless(data):
    while True:
        yield reply(data, file_client.MORE)


@pytest.fixture(autouse=True)
def outside(tmp_path):
    """A folder beside the destination, which every test must leave as it was."""

    def state():
        paths = [folder, *folder.iterdir()]
        return [(path, path.lstat().st_mode, path.lstat().st_ctime_ns) for path in paths]

    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "victim").write_text("safe")
    Path("dest").mkdir()
    before = state()
    yield folder
    assert state() == before
    assert (folder / "victim").read_text() == "safe"
    assert not list(tmp_path.rglob(".smolpack-*"))


@pytest.mark.parametrize("name", [b"", b".", b"..", b"../outside/victim", b"a/b", b"a\0b"])
def test_an_impossible_name_is_refused(name):
    with pytest.raises(smolpack.GuestError, match="invalid name"):
        MockGuest(listings={"/d/.": [record(name, FILE)]}).copy_out("/d/.", "dest")
    entry = smolpack.Entry("", "file", 0, 0o644, 0, 0, 0)
    with closing(TreeWriter("dest")) as writer, pytest.raises(smolpack.DamagedError):
        writer.add((name.decode(),), entry)
    assert os.listdir("dest") == []


def test_a_name_given_as_a_link_and_as_a_folder_is_only_one(outside):
    link, folder = record(b"x", LINK, bytes(outside)), record(b"x", FOLDER)
    beneath = {"/d/x": [record(b"victim", FILE)]}
    MockGuest(listings={"/d": [link, folder], **beneath}).copy_out("/d", "one")
    MockGuest(listings={"/d": [folder, link], **beneath}).copy_out("/d", "two")
    assert Path("one/x/victim").read_text() == "evil"
    assert os.readlink("two/x") == str(outside)


def test_names_that_the_disk_takes_for_one_are_refused(outside):
    """As `a` and `A` are on macOS."""
    link = smolpack.Entry("", "symlink", 0, 0o777, 0, 0, 0, str(outside))
    file, folder = (smolpack.Entry("", kind, 0, 0o755, 0, 0, 0) for kind in ("file", "folder"))
    with closing(TreeWriter("dest")) as writer:
        writer.add(("a",), link)
        for second in (file, folder):
            with pytest.raises(smolpack.Error, match="two names"):
                writer.add(("a",), second)
        with pytest.raises(smolpack.Error, match="dest/a/victim"):
            writer.add(("a", "victim"), file, [b"evil"])


def test_links_left_by_an_earlier_copy_are_not_followed(outside):
    links = [record(b"x", LINK, bytes(outside)), record(b"y", LINK, bytes(outside / "victim"))]
    MockGuest(listings={"/d": links}).copy_out("/d", "dest")
    victim = [record(b"victim", FILE)]
    second = MockGuest(listings={"/d": [record(b"x", FOLDER)], "/d/x": victim, "/x": victim})
    for source, destination in [("/d", "dest"), ("/x", "dest/d"), ("/x", "dest/d/x")]:
        with pytest.raises(smolpack.Error, match="symlink"):
            second.copy_out(source, destination)
    one_file = MockGuest(record(b"", FILE))
    for destination in ("dest/d/x", "dest/d/y"):
        with pytest.raises(smolpack.Error, match="symlink"):
            one_file.copy_out("/victim", destination)
    one_file.copy_out("/y", "dest/d")
    MockGuest(listings={"/d": [record(b"x", FILE)]}).copy_out("/d", "dest")
    assert [path.lstat().st_mode for path in Path("dest/d").iterdir()] == [FILE, FILE]


def test_a_link_that_the_user_names_with_a_slash_is_followed():
    os.symlink("dest", "door")
    MockGuest(record(b"", FILE)).copy_out("/file", "door/")
    assert Path("dest/file").read_text() == "evil"


def test_modes_times_and_devices_are_tamed(outside):
    Path("dest").chmod(0o700)
    listing = [
        record(b"suid", stat.S_IFREG | 0o6755, seconds=(1 << 63) - 1),
        record(b"device", stat.S_IFBLK | 0o666),
        record(b"link", LINK, bytes(outside / "victim")),
    ]
    MockGuest(record(b"", FOLDER | 0o777), {"/d/.": listing}).copy_out("/d/.", "dest")
    assert sorted(os.listdir("dest")) == ["link", "suid"]
    assert [os.stat(each).st_mode & 0o7777 for each in ("dest", "dest/suid")] == [0o700, 0o755]


@pytest.mark.parametrize(
    ("fetch", "message"),
    [
        (lambda _: [reply(b"ev", file_client.MORE), reply(status=-5)], "Input/output"),
        (lambda _: [reply(b"ev", file_client.MORE)], "ended early"),
        (lambda _: endless(b"e"), "more of"),
        (lambda _: endless(b""), "malformed"),
        (lambda _: [file_client.REPLY.pack(1 << 31, 0)], "malformed"),
    ],
)
def test_a_failed_copy_keeps_the_old_file(fetch, message):
    Path("dest/file").write_text("old")
    with pytest.raises(smolpack.Error, match=message):
        MockGuest(record(b"", FILE), fetch=fetch).copy_out("/file", "dest")
    assert Path("dest/file").read_text() == "old"


@pytest.mark.parametrize(
    ("size", "replies", "message"),
    [
        (1 << 20, [hole(1 << 20), reply(b"x")], "more of"),
        (1 << 20, [hole(1 << 62)], "more of"),
        (1 << 20, [hole(0)], "malformed"),
        (1 << 20, [hole(-1)], "malformed"),
        (1 << 20, [reply(b"x", file_client.HOLE)], "malformed"),
        (4, [hole(4)], "malformed"),  # the request for a small file allows no holes
    ],
)
def test_an_impossible_hole_is_refused(size, replies, message):
    with pytest.raises(smolpack.GuestError, match=message):
        MockGuest(record(b"", FILE, size=size), fetch=lambda _: replies).copy_out("/file", "dest")
    assert os.listdir("dest") == []


def test_an_older_init_may_send_a_hole_as_zeros():
    replies = [reply(bytes(1 << 17), file_client.MORE), reply(b"end")]
    guest = MockGuest(record(b"", FILE, size=(1 << 17) + 3), fetch=lambda _: replies)
    guest.copy_out("/file", "dest")
    assert Path("dest/file").read_bytes() == bytes(1 << 17) + b"end"


def test_endless_depth_count_and_size_are_refused(monkeypatch):
    guest = MockGuest()
    guest.answers[Do.LIST] = lambda _: [reply(record(b"d", FOLDER))]
    with pytest.raises(smolpack.UnsupportedError, match="deep"):
        guest.copy_out("/d", "dest")

    monkeypatch.setattr(file_client, "MAX_LISTED", 1 << 20)
    guest.answers[Do.LIST] = lambda _: endless(record(b"f", FILE))
    with pytest.raises(smolpack.UnsupportedError, match="too many"):
        guest.copy_out("/d", "dest")

    def small_disk(_):
        used = sum(path.stat().st_size for path in Path("dest").iterdir())
        return SimpleNamespace(f_frsize=1, f_blocks=1 << 20, f_bavail=(1 << 20) - used)

    monkeypatch.setattr(os, "fstatvfs", small_disk)
    guest = MockGuest(record(b"", FILE, size=1 << 62), fetch=lambda _: endless(b"x" * 9999))
    with pytest.raises(smolpack.Error, match="nearly full"):
        guest.copy_out("/file", "dest")
    assert os.listdir("dest") == []


def test_errors_hold_no_terminal_escapes():
    name = b"\x1b[2J\n"
    Path("dest", name.decode()).mkdir()
    for listed, fetch in [
        (name, None),
        (name + b"/", None),
        (name * 2, lambda _: [reply(b"", -13)]),
    ]:
        with pytest.raises(smolpack.Error) as caught:
            MockGuest(None, {"/d/.": [record(listed, FILE)]}, fetch).copy_out("/d/.", "dest")
        assert caught.value.message.isprintable()


@pytest.mark.parametrize("swap", ["file", "folder", "fifo"])
def test_a_source_that_changes_underfoot_leads_nowhere_else(outside, swap):
    Path("volume/sub").mkdir(parents=True)
    Path("volume/sub/victim").write_text("mine")
    source = HostPath("volume")
    files = [item for item in source.scan() if item.entry.kind == "file"]
    os.unlink("volume/sub/victim")
    if swap == "file":
        os.symlink(outside / "victim", "volume/sub/victim")
    elif swap == "fifo":
        os.mkfifo("volume/sub/victim")
    else:
        os.rmdir("volume/sub")
        os.symlink(outside, "volume/sub")
    with pytest.raises(smolpack.Error, match="volume/sub/victim"):
        [list(blocks) for blocks in source.read(files)]


NAMES = st.lists(st.sampled_from([b".", b"/", b"\0", b"a", b"\xff"]), max_size=3).map(b"".join)
RECORDS = st.builds(
    record, NAMES, st.integers(0, 0xFFFF), NAMES, st.integers(-1, 9), st.integers(-(1 << 63), 9)
)


@given(st.lists(RECORDS | st.binary(max_size=50), max_size=3), st.integers(0, 200))
def test_any_listing_gives_plain_names_or_a_typed_error(pieces, cut):
    entries = []
    with suppress(smolpack.GuestError):
        entries.extend(file_client.parse_listing(b"".join(pieces)[: cut or None]))
    for entry in entries:
        assert os.path.dirname(os.path.normpath(f"/top/{entry.name}")) == "/top"
        assert "\0" not in entry.name + (entry.target or "")
        assert entry.size >= 0


@given(st.lists(st.tuples(st.integers(-200, 1), st.binary(min_size=1))), st.integers(1, 20))
def test_replies_are_the_same_however_they_are_split(replies, step):
    stream = b"".join(reply(data, status) for status, data in replies)
    buffer, taken = bytearray(), []
    for start in range(0, len(stream), step):
        buffer.extend(stream[start : start + step])
        taken += iter(lambda: file_client.take_reply(buffer), None)
    assert taken == replies
