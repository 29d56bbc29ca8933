from smolpack.launcher.vm import console_ending


def test_a_long_trace_does_not_hide_a_panics_cause():
    panic = b"Kernel panic - not syncing: why" + b"\nframe" * 100
    assert console_ending(b"earlier\n" + panic) == panic


def test_without_a_panic_only_the_last_lines_are_shown():
    assert console_ending(b"old\n" + b"line\n" * 40).split() == [b"line"] * 40
