import pytest

from views import tree, with_disks


def linked(*groups):
    """The letters of a group are the names of one file. All files are alike."""
    return {name: node for group in groups for node in [tree(b"same")] for name in group}


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        (["a", "b", "c"], ["ab", "c"], "ab"),
        (["ab", "c"], ["a", "b", "c"], "ab"),
        (["ab", "cd"], ["ac", "bd"], "bcd"),
        (["ab", "cd"], ["cd", "ab"], ""),
    ],
)
def test_a_change_that_is_only_of_hard_links_is_seen(tiny, before, after, changed):
    old = with_disks(tiny(), workspace=linked(*before))
    new = with_disks(tiny(), workspace=linked(*after), size=2 << 30)
    assert [(each.path, each.aspects) for each in old.diff(new)] == [
        (f"/workspace/{name}", ("links",)) for name in changed
    ]
