import pytest
from hypothesis import given, strategies as st

from helpers import noise
from smolpack import DamagedError, UnsupportedError
from smolpack.format.index import HOLE, Extent, Page, build_index, decode_page, encode_page
from smolpack.format.packs import name_of
from smolpack.format.part import Part
from smolpack.limits import MAX_CHUNK, MAX_PART


class Chunks(dict):
    def put(self, chunk):
        self[name_of(chunk)] = chunk
        return name_of(chunk)

    def extent(self, chunk):
        return Extent(len(chunk), self.put(chunk) if any(chunk) else HOLE)

    def page(self, level, *extents):
        page = Page(level, extents)
        return Extent(page.size, self.put(encode_page(page)))

    def part(self, pieces):
        return Part(build_index(map(self.extent, pieces), self.put), self.__getitem__)


pieces = st.lists(st.binary(min_size=1, max_size=9) | st.integers(1, 50).map(bytes), min_size=1)


@given(pieces, st.integers(1, 60), st.data())
def test_any_range_reads_back(some, repeats, data):
    whole = b"".join(some * repeats)
    part = Chunks().part(some * repeats)
    offset, size = (
        data.draw(st.integers(0, len(whole) + 5)),
        data.draw(st.integers(0, len(whole) + 5)),
    )
    assert part.size == len(whole)
    assert part.read(offset, size) == whole[offset : offset + size]
    assert set(part.survey().chunks) == {name_of(each) for each in some if any(each)}


def test_an_insertion_rewrites_few_pages():
    some = [noise(8, seed) for seed in range(20_000)]
    before = set(Chunks().part(some).survey().pages)
    after = set(Chunks().part([*some[:77], b"new", *some[77:]]).survey().pages)
    assert len(before) > 200
    assert 1 <= len(after - before) <= 6


def test_a_huge_hole_costs_one_page():
    chunks = Chunks()
    part = Part(
        build_index([Extent(100 << 30, HOLE), chunks.extent(b"end")], chunks.put), chunks.get
    )
    assert len(part.survey().pages) == 1
    assert part.read((100 << 30) - 2, 9) == b"\0\0end"


@given(st.binary(max_size=200).map(b"SPIX\0\0\0\0".__add__) | st.binary(max_size=100))
def test_bytes_are_a_page_or_are_refused(data):
    try:
        page = decode_page(data)
    except DamagedError:
        return
    assert encode_page(page) == data


@pytest.mark.parametrize(
    "make",
    [
        lambda c: c.page(0, Extent(0, c.put(b"x"))),
        lambda c: c.page(0, Extent(MAX_CHUNK + 1, c.put(b"x"))),
        lambda c: c.page(0, Extent(2, c.put(b"x"))),
        lambda c: c.page(0, c.extent(b"x"), Extent(2, c.put(b"x"))),
        lambda c: c.page(0, c.extent(b"x"))._replace(size=2),
        lambda c: c.page(2, c.page(0, c.extent(b"x"))),
        lambda c: c.page(1, c.page(1, c.page(0, c.extent(b"x")))),
        lambda c: c.page(1, c.extent(b"not a page")),
        lambda c: c.page(99, Extent(1, HOLE)),
        lambda c: c.page(0, *[Extent(1, HOLE)] * 1025),
    ],
)
def test_an_index_that_breaks_a_rule_is_refused(make):
    chunks = Chunks()
    part = Part(make(chunks), chunks.__getitem__)
    with pytest.raises(DamagedError):
        part.survey() and part.read(0, 10)


def test_shared_pages_cannot_make_an_endless_walk():
    chunks = Chunks()
    top = chunks.page(0, *[chunks.extent(b"x")] * 1000)
    for level in (1, 2, 3):
        top = chunks.page(level, *[top] * 1000)
    with pytest.raises(DamagedError, match="more than"):
        Part(top, chunks.__getitem__).survey()


def test_the_writer_keeps_the_limits():
    with pytest.raises(UnsupportedError):
        build_index([Extent(MAX_PART + 1, HOLE)], Chunks().put)
    with pytest.raises(DamagedError):
        build_index([Extent(MAX_CHUNK + 1, b"n" * 32)], Chunks().put)


@given(pieces, st.integers(1, 300), st.data())
def test_differences_cover_every_byte_that_differs(some, repeats, data):
    old, chunks = [each + b"%d" % n * any(each) for n in range(repeats) for each in some], Chunks()
    new = list(old)
    for at in data.draw(st.lists(st.integers(0, len(old) - 1), max_size=3)):
        size = len(new[at])
        new[at : at + 1] = data.draw(
            st.sampled_from([[bytes(size)], [b"?" * size], [b"!", bytes(size - 1)]])
        )
    before, after = bytearray(b"".join(old)), b"".join(new)
    ranges = list(chunks.part(old).differences(chunks.part(filter(None, new))))
    for start, size in ranges:
        before[start : start + size] = after[start : start + size]
    assert before == after
    assert len(ranges) <= 9


def test_differences_read_only_the_pages_that_differ():
    some, chunks, read = [noise(8, seed) for seed in range(20_000)], Chunks(), []
    roots = [chunks.part(each).root for each in (some, [*some[:77], b"replaced", *some[78:]])]
    old, new = (Part(root, lambda name: read.append(name) or chunks[name]) for root in roots)
    assert (list(old.differences(new)), len(read) < 12) == ([(77 * 8, 8)], True)
