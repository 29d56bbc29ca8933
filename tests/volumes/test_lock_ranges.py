from hypothesis import given, strategies as st

from smolpack.volumes.locks import with_range
from smolpack.volumes.system import UNLOCK, Range

OFFSETS = st.integers(0, 12)


@given(st.lists(st.tuples(st.integers(0, UNLOCK), OFFSETS, OFFSETS)))
def test_the_ranges_give_each_byte_its_latest_lock(changes):
    ranges, expected = [], {}
    for kind, *ends in changes:
        ranges = with_range(ranges, Range(kind, *sorted(ends)))
        expected |= dict.fromkeys(range(min(ends), max(ends) + 1), kind)
    held = [(at, each.kind) for each in ranges for at in range(each.start, each.last + 1)]
    assert sorted(held) == sorted(each for each in expected.items() if each[1] != UNLOCK)
